"""The secure-aggregation client: a gateway's side of one round.

This is the protocol of Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving
Machine Learning" (CCS 2017), with the additions for an active adversary. The five stages
(advertise, share, mask, confirm, unmask) are the paper's rounds 0 to 4: AdvertiseKeys, ShareKeys,
MaskedInputCollection, ConsistencyCheck and Unmasking.
"""

from hashlib import sha256

from nacl.exceptions import CryptoError
from nacl.public import Box, PrivateKey, PublicKey
from nacl.utils import random

from edge_sdk.protocol import shamir
from edge_sdk.protocol.channel import Channel
from edge_sdk.protocol.envelope import Envelope, Header, Kind, seal, seal_chunks
from edge_sdk.protocol.masking import Vector, pair_seed, seed_hash
from edge_sdk.protocol.messages import (
    AdvertiseKeys,
    Confirmations,
    Reveal,
    Roster,
    RoundDescription,
    Shares,
    Survivors,
    threshold,
)
from edge_sdk.protocol.partners import Partners, may_join
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.trust.encoding import decode, digest, encode
from edge_sdk.trust.identity import COORDINATOR, Certificate
from edge_sdk.trust.refusal import RefusedError, require


class SecAggClient:
    """Holds one round's secrets, in memory only, and answers each stage once.

    `expects` is the one request that `answer` takes next. A request that fails a check raises
    `RefusedError` and ends the round for this gateway.
    """

    def __init__(
        self,
        channel: Channel,
        announcement: RoundDescription,
        task: Task,
        contribution: Contribution,
        *,
        min_cohort: int,
    ) -> None:
        self._identity, self._trust = channel.identity, channel.state.trust
        self._state, self._to_coordinator = channel.state, channel.box
        self._announcement, self._task, self._contribution = announcement, task, contribution
        self._share_key, self._mask_key = PrivateKey.generate(), PrivateKey.generate()
        self._self_mask_seed = random(32)  # b_u
        self._keys = AdvertiseKeys(
            bytes(self._share_key.public_key),
            bytes(self._mask_key.public_key),
            seed_hash(self._self_mask_seed),
            digest("announcement", announcement),
            min_cohort,
            self._trust.revocations.number,
            self._state.stored.partners,
            self._state.released,
        )
        self._group, self._index, self._quorum = b"", 0, min_cohort
        self._members: list[Certificate] = []
        self._peer_keys: list[AdvertiseKeys] = []
        self._partners: dict[Partners, frozenset[int]] = {}  # with their indexes
        self._boxes: dict[int, Box] = {}
        self._shares: dict[int, bytes] = {}  # by sender: a share of b_v, then one of s_v^SK
        self._survivors: frozenset[int] = frozenset()
        self.advertisement = self._seal(Kind.ADVERTISE_KEYS, encode(self._keys))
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

    def _share_keys(self, body: bytes) -> list[bytes]:
        self._check_roster(decode(body, Roster))
        count = len(self._members)
        seeds, keys = (
            shamir.split(secret, count=count, threshold=threshold(count))
            for secret in (self._self_mask_seed, bytes(self._mask_key))
        )
        boxed = {}
        for index, peer in enumerate(self._peer_keys):
            pair = seeds[index] + keys[index]
            if index == self._index:
                self._shares[index] = pair
                continue
            try:
                box = self._boxes[index] = Box(self._share_key, PublicKey(peer.share_key))
            except CryptoError as error:
                raise RefusedError("forbidden", "a member sent a weak share key") from error
            boxed[index] = box.encrypt(pair, self._nonce(self._index, index)).ciphertext
        return [self._seal(Kind.SHARES, encode(Shares(boxed)))]

    def _check_roster(self, roster: Roster) -> None:
        names = [certificate.name for certificate, _ in roster.members]
        require(names == sorted(set(names)), "the roster is unsorted or repeats a name")
        self._quorum = max(self._quorum, threshold(len(names)))
        self._require_quorum(len(names), "in the roster")
        own = (self._identity.certificate, self.advertisement)
        require(own in roster.members, "the roster leaves this gateway out")
        self._index = roster.members.index(own)
        keys = set()
        for certificate, wire in roster.members:
            self._trust.check(certificate, "gateway")
            peer = decode(self._signed_by(certificate, wire, Kind.ADVERTISE_KEYS), AdvertiseKeys)
            name = certificate.name
            require(peer.announcement == self._keys.announcement, f"{name} saw another task")
            up_to_date = peer.revocations <= self._trust.revocations.number
            require(up_to_date, f"{name} holds a later revocation list than this gateway")
            # X25519 ignores a key's top bit, so the last byte cannot tell keys apart.
            keys |= {key[:31] for key in (certificate.sign_key, peer.share_key, peer.mask_key)}
            self._members.append(certificate)
            self._peer_keys.append(peer)
        require(len(keys) == 3 * len(names), "the roster repeats a key")
        self._state.pin(self._members)
        partnered = sorted(name for partners in roster.partners for name in partners.names)
        require(partnered == names, "the roster's partners are not its members")
        self._partners = {each: frozenset(map(names.index, each.names)) for each in roster.partners}
        held, released = self._keys.partners, self._keys.released
        allowed = may_join(self._identity.name, self._own_partners, held, released)
        require(allowed, "the roster gives this gateway other partners than its own")

    @property
    def _own_partners(self) -> Partners:
        return next(each for each, indexes in self._partners.items() if self._index in indexes)

    def _mask_input(self, body: bytes) -> list[bytes]:
        boxes = decode(body, Shares).boxes
        require(boxes.keys() <= self._boxes.keys(), "shares from outside the roster")
        self._require_quorum(len(boxes) + 1, "that shared")
        vector = Vector(self._task, len(self._members))
        vector.write(self._contribution)
        vector.mask(self._self_mask_seed)
        for index, boxed in boxes.items():
            peer = self._members[index].name
            try:
                pair = self._boxes[index].decrypt(boxed, self._nonce(index, self._index))
            except CryptoError as error:
                raise RefusedError("forbidden", f"the shares of {peer} do not open") from error
            require(len(pair) == 2 * shamir.SHARE_BYTES, f"{peer} sent no pair of shares")
            self._shares[index] = pair
            seed = pair_seed(
                bytes(self._mask_key),
                self._peer_keys[index].mask_key,
                self._keys.announcement,
                self._group,
                (self._identity.name, peer),
            )
            vector.mask(seed, subtract=index < self._index)
        # Stored before the vector leaves, since the gateway may never hear that it was summed.
        partners = sorted(self._partners[self._own_partners])
        require(self._shares.keys() >= set(partners), "a partner of this gateway did not share")
        certificates = tuple(self._members[index] for index in partners)
        self._state.save(partners=self._own_partners, partner_certificates=certificates)
        boxed = bytes(self._to_coordinator.encrypt(bytes(vector)))
        return seal_chunks(self._identity, self._header(Kind.MASKED), boxed)

    def _check_consistency(self, body: bytes) -> list[bytes]:
        survivors = decode(body, Survivors).indexes
        require(self._index in survivors, "the survivors leave this gateway out")
        require(survivors <= self._shares.keys(), "a survivor that this gateway did not mask with")
        self._require_quorum(len(survivors), "that survived")
        # A peer has uploaded already, so its own refusal to confirm would not protect it. Every
        # member therefore enforces every survivor's `min_cohort` and partners.
        strictest = max(self._peer_keys[index].min_cohort for index in survivors)
        require(len(survivors) >= strictest, f"{len(survivors)} survived; one needs {strictest}")
        whole = all(each <= survivors or not each & survivors for each in self._partners.values())
        require(whole, "a survivor without all of its partners")
        self._survivors = survivors
        return [self._seal(Kind.CONFIRMATION, survivors_hash(survivors))]

    def _unmask(self, body: bytes) -> list[bytes]:
        unconfirmed = {self._members[index].name: self._members[index] for index in self._survivors}
        signed, confirmed = decode(body, Confirmations).signed, survivors_hash(self._survivors)
        self._require_quorum(len(signed), "that confirmed")
        for wire in signed[: self._quorum]:
            member = unconfirmed.pop(Envelope.parse(wire).header.sender, None)
            if member is None:
                raise RefusedError("forbidden", "a repeated confirmation, or a non-survivor's")
            self._trust.check_not_revoked(member)
            same = self._signed_by(member, wire, Kind.CONFIRMATION) == confirmed
            require(same, f"{member.name} confirmed other survivors")
        # The signed list alone selects the share, so no request can obtain both for one peer.
        half = shamir.SHARE_BYTES
        shares = {
            index: pair[:half] if index in self._survivors else pair[half:]
            for index, pair in self._shares.items()
        }
        boxed = bytes(self._to_coordinator.encrypt(encode(Reveal(shares))))
        return [self._seal(Kind.REVEAL, boxed)]

    def _signed_by(self, member: Certificate, wire: bytes, kind: Kind) -> bytes:
        """Verify a peer's answer that the coordinator relayed, and return its body."""
        envelope = Envelope.parse(wire)
        envelope.verify(member)
        here = envelope.header == self._header(kind, member.name)
        require(here, f"an answer that {member.name} gave to another round, group or stage")
        return envelope.body

    def _seal(self, kind: Kind, body: bytes) -> bytes:
        return seal(self._identity, self._header(kind), body)

    def _header(self, kind: Kind, sender: str | None = None) -> Header:
        group = b"" if kind is Kind.ADVERTISE_KEYS else self._group
        epoch, number = self._announcement.epoch, self._announcement.round
        return Header(kind, epoch, number, group, sender or self._identity.name, COORDINATOR)

    def _nonce(self, sender: int, recipient: int) -> bytes:
        # A box opens only under its nonce, so this binds shares to their group and direction at
        # no cost in bytes. It cannot repeat: a share key boxes one message to each peer.
        names = self._members[sender].name, self._members[recipient].name
        return digest("shares", self._group, *names)[: Box.NONCE_SIZE]

    def _require_quorum(self, count: int, which: str) -> None:
        require(count >= self._quorum, f"{count} gateways {which}; this one needs {self._quorum}")


def survivors_hash(indexes: frozenset[int]) -> bytes:
    """The hash of the survivors' indexes, which each confirmation signs."""
    return digest("survivors", sorted(indexes))


_STEPS = {
    Kind.ROSTER: (SecAggClient._share_keys, Kind.SHARERS),
    Kind.SHARERS: (SecAggClient._mask_input, Kind.SURVIVORS),
    Kind.SURVIVORS: (SecAggClient._check_consistency, Kind.CONFIRMATIONS),
    Kind.CONFIRMATIONS: (SecAggClient._unmask, None),
}
REQUESTS = frozenset(_STEPS)
