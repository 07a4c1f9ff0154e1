"""A gateway's side of one round, from its advert to its last shares.

This is the protocol of Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving
Machine Learning" (CCS 2017), with the additions for an active adversary.
"""

from hashlib import sha256

from nacl.exceptions import CryptoError
from nacl.public import Box, PrivateKey, PublicKey
from nacl.utils import random

from edge_sdk.protocol import shamir
from edge_sdk.protocol.envelope import Envelope, Header, Kind, seal, seal_chunks
from edge_sdk.protocol.masking import Vector, pair_seed, seed_hash
from edge_sdk.protocol.messages import (
    AdvertiseKeys,
    Announcement,
    Confirmations,
    Reveal,
    Roster,
    Shares,
    Survivors,
    threshold,
)
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.trust.encoding import decode, digest, encode
from edge_sdk.trust.identity import COORDINATOR, Certificate, Identity, Trust
from edge_sdk.trust.refusal import RefusedError, require


class SecAggClient:
    """Holds one round's secrets, in memory only, and answers each stage once.

    `expects` is the one request that `answer` takes next. A request that fails a check raises
    `RefusedError` and ends the round for this gateway.
    """

    def __init__(
        self,
        identity: Identity,
        trust: Trust,
        to_coordinator: Box,
        announcement: Announcement,
        task: Task,
        contribution: Contribution,
        *,
        min_cohort: int,
    ) -> None:
        self._identity, self._trust, self._to_coordinator = identity, trust, to_coordinator
        self._announcement, self._task, self._contribution = announcement, task, contribution
        self._share_key, self._mask_key = PrivateKey.generate(), PrivateKey.generate()
        self._seed = random(32)
        self._advert = AdvertiseKeys(
            bytes(self._share_key.public_key),
            bytes(self._mask_key.public_key),
            seed_hash(self._seed),
            digest("announcement", announcement),
            min_cohort,
            trust.revocations.number,
        )
        self._group, self._seat, self._quorum = b"", 0, min_cohort
        self._members: list[Certificate] = []
        self._adverts: list[AdvertiseKeys] = []
        self._boxes: dict[int, Box] = {}
        self._held: dict[int, bytes] = {}  # by sharer: a share of its seed, then of its mask key
        self._survivors: frozenset[int] = frozenset()
        self.advert = seal(identity, self._header(Kind.ADVERTISE_KEYS), encode(self._advert))
        self.expects: Kind | None = Kind.ROSTER

    def answer(self, request: Envelope) -> list[bytes]:
        """Answer a request whose signature, epoch and round have been checked."""
        kind, self.expects = self.expects, None
        if request.header.kind is not kind:
            raise RefusedError("forbidden", f"a request for {request.header.kind.name} out of turn")
        if kind is Kind.ROSTER:
            self._group = sha256(request.body).digest()
        require(request.header.group == self._group, "a request for another group")
        stage, following = _STEPS[kind]
        answer = stage(self, request.body)
        self.expects = following
        return answer

    def _share(self, body: bytes) -> list[bytes]:
        self._check_roster(decode(body, Roster))
        seats = len(self._members)
        seeds, keys = (
            shamir.split(secret, seats=seats, threshold=threshold(seats))
            for secret in (self._seed, bytes(self._mask_key))
        )
        boxed = {}
        for seat, advert in enumerate(self._adverts):
            pair = seeds[seat] + keys[seat]
            if seat == self._seat:
                self._held[seat] = pair
                continue
            try:
                box = self._boxes[seat] = Box(self._share_key, PublicKey(advert.share_key))
            except CryptoError as error:
                raise RefusedError("forbidden", "a member advertised a weak share key") from error
            boxed[seat] = box.encrypt(pair, self._nonce(self._seat, seat)).ciphertext
        return [seal(self._identity, self._header(Kind.SHARES), encode(Shares(boxed)))]

    def _check_roster(self, roster: Roster) -> None:
        names = [certificate.name for certificate, _ in roster.members]
        require(names == sorted(set(names)), "the roster is unsorted or repeats a name")
        self._quorum = max(self._quorum, threshold(len(names)))
        self._demand_quorum(len(names), "in the roster")
        own = (self._identity.certificate, self.advert)
        require(own in roster.members, "the roster leaves this gateway out")
        self._seat = roster.members.index(own)
        keys = set()
        for certificate, wire in roster.members:
            self._trust.check(certificate, "gateway")
            advert = decode(self._signed_by(certificate, wire, Kind.ADVERTISE_KEYS), AdvertiseKeys)
            name = certificate.name
            require(advert.announcement == self._advert.announcement, f"{name} saw another task")
            up_to_date = advert.revocations <= self._trust.revocations.number
            require(up_to_date, f"{name} holds a later revocation list than this gateway")
            # X25519 ignores a key's top bit, so the last byte cannot tell keys apart.
            keys |= {key[:31] for key in (certificate.sign_key, advert.share_key, advert.mask_key)}
            self._members.append(certificate)
            self._adverts.append(advert)
        require(len(keys) == 3 * len(names), "the roster repeats a key")

    def _mask(self, body: bytes) -> list[bytes]:
        boxes = decode(body, Shares).boxes
        require(boxes.keys() <= self._boxes.keys(), "shares from outside the roster")
        self._demand_quorum(len(boxes) + 1, "that shared")
        vector = Vector(self._task, len(self._members))
        vector.write(self._contribution)
        vector.mask(self._seed)
        for seat, boxed in boxes.items():
            peer = self._members[seat].name
            try:
                self._held[seat] = self._boxes[seat].decrypt(boxed, self._nonce(seat, self._seat))
            except CryptoError as error:
                raise RefusedError("forbidden", f"the shares of {peer} do not open") from error
            require(
                len(self._held[seat]) == 2 * shamir.SHARE_BYTES, f"{peer} sent no pair of shares"
            )
            seed = pair_seed(
                bytes(self._mask_key),
                self._adverts[seat].mask_key,
                self._advert.announcement,
                self._group,
                (self._identity.name, peer),
            )
            vector.mask(seed, subtract=seat < self._seat)
        boxed = bytes(self._to_coordinator.encrypt(bytes(vector)))
        return seal_chunks(self._identity, self._header(Kind.MASKED), boxed)

    def _confirm(self, body: bytes) -> list[bytes]:
        survivors = decode(body, Survivors).seats
        require(self._seat in survivors, "the survivors leave this gateway out")
        require(survivors <= self._held.keys(), "a survivor that this gateway did not mask with")
        self._demand_quorum(len(survivors), "that survived")
        # A peer that refuses to confirm has uploaded already. Only its peers can hold its terms.
        strictest = max(self._adverts[seat].min_cohort for seat in survivors)
        require(len(survivors) >= strictest, f"{len(survivors)} survived; one needs {strictest}")
        self._survivors = survivors
        header = self._header(Kind.CONFIRMATION)
        return [seal(self._identity, header, survivors_hash(survivors))]

    def _unmask(self, body: bytes) -> list[bytes]:
        unheard = {self._members[seat].name: self._members[seat] for seat in self._survivors}
        signed, confirmed = decode(body, Confirmations).signed, survivors_hash(self._survivors)
        self._demand_quorum(len(signed), "that confirmed")
        for wire in signed[: self._quorum]:
            member = unheard.pop(Envelope.parse(wire).header.sender, None)
            if member is None:
                raise RefusedError("forbidden", "a confirmation twice, or from no survivor")
            self._trust.check_not_revoked(member)
            same = self._signed_by(member, wire, Kind.CONFIRMATION) == confirmed
            require(same, f"{member.name} confirmed other survivors")
        # The list that this gateway signed picks the share; the request has no say in it.
        cut = shamir.SHARE_BYTES
        shares = {
            seat: pair[:cut] if seat in self._survivors else pair[cut:]
            for seat, pair in self._held.items()
        }
        boxed = bytes(self._to_coordinator.encrypt(encode(Reveal(shares))))
        return [seal(self._identity, self._header(Kind.REVEAL), boxed)]

    def _signed_by(self, member: Certificate, wire: bytes, kind: Kind) -> bytes:
        """The body of a peer's answer, relayed by the coordinator."""
        envelope = Envelope.parse(wire)
        envelope.verify(member)
        here = envelope.header == self._header(kind, member.name)
        require(here, f"an answer that {member.name} gave to another round, group or stage")
        return envelope.body

    def _header(self, kind: Kind, sender: str | None = None) -> Header:
        group = b"" if kind is Kind.ADVERTISE_KEYS else self._group
        epoch, number = self._announcement.epoch, self._announcement.round
        return Header(kind, epoch, number, group, sender or self._identity.name, COORDINATOR)

    def _nonce(self, sender: int, recipient: int) -> bytes:
        # A box opens only under its nonce, so this binds shares to their group and direction at
        # no cost in bytes. It cannot repeat: a share key boxes one message to each peer.
        names = self._members[sender].name, self._members[recipient].name
        return digest("shares", self._group, *names)[: Box.NONCE_SIZE]

    def _demand_quorum(self, count: int, which: str) -> None:
        require(count >= self._quorum, f"{count} gateways {which}; this one needs {self._quorum}")


def survivors_hash(seats: frozenset[int]) -> bytes:
    """What a confirmation signs."""
    return digest("survivors", sorted(seats))


_STEPS = {
    Kind.ROSTER: (SecAggClient._share, Kind.SHARERS),
    Kind.SHARERS: (SecAggClient._mask, Kind.SURVIVORS),
    Kind.SURVIVORS: (SecAggClient._confirm, Kind.CONFIRMATIONS),
    Kind.CONFIRMATIONS: (SecAggClient._unmask, None),
}
REQUESTS = frozenset(_STEPS)
