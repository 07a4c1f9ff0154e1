"""The server's side of secure aggregation for one group, from its roster to its sum."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256

from nacl.public import Box, PrivateKey

from edge_sdk.protocol import shamir
from edge_sdk.protocol.backoff import Backoff
from edge_sdk.protocol.envelope import (
    BOX_OVERHEAD,
    EVERYONE,
    Chunks,
    Envelope,
    Header,
    Outgoing,
    decrypt,
    seal,
)
from edge_sdk.protocol.masking import Vector, pair_seed, seed_hash
from edge_sdk.protocol.messages import (
    STAGES,
    AdvertiseKeys,
    Confirmations,
    Reveal,
    Roster,
    Shares,
    Stage,
    Survivors,
    threshold,
)
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.secagg_client import survivors_hash
from edge_sdk.protocol.tasks import GroupSum, Task
from edge_sdk.trust.encoding import WireStruct, decode, encode
from edge_sdk.trust.identity import Certificate, Identity
from edge_sdk.trust.refusal import RefusedError, require

_BOXED_PAIR_BYTES = 2 * shamir.SHARE_BYTES + BOX_OVERHEAD - Box.NONCE_SIZE


@dataclass
class Candidate:
    """A gateway that has advertised its keys, and its progress through the round."""

    certificate: Certificate
    box: Box
    keys: AdvertiseKeys
    signed_keys: bytes
    stage_seconds: dict[Stage, float] = field(default_factory=dict)
    left_out: str = ""
    timed_out: bool = False


class SecAggGroup:
    """Runs rounds 1 to 4 of Bonawitz et al. for one roster.

    A masked vector joins the running sum once all its partners' have arrived. Otherwise they all
    count as dropped, and their self masks keep their vectors hidden. When `finished`, `sum` is the
    exact sum or None, and each candidate that is not in it has a reason in `left_out`.
    """

    def __init__(
        self,
        identity: Identity,
        number: int,
        task: Task,
        candidates: Sequence[Candidate],
        partners: Sequence[Partners],
        *,
        stage_deadline_s: float,
        recipients: int,
    ) -> None:
        self._identity, self._number, self._deadline_s = identity, number, stage_deadline_s
        self._members = sorted(candidates, key=lambda each: each.certificate.name)
        self._indexes = {each.certificate.name: index for index, each in enumerate(self._members)}
        entries = tuple((each.certificate, each.signed_keys) for each in self._members)
        self._roster = Roster(entries, tuple(partners))
        self._partners = {
            self._indexes[name]: {self._indexes[peer] for peer in each.names}
            for each in partners
            for name in each.names
        }
        self._hash = sha256(encode(self._roster)).digest()
        self._backoff = partial(Backoff.within, deadline_s=stage_deadline_s, recipients=recipients)
        self._threshold = threshold(len(self._members))
        self._vector = Vector(task, len(self._members))
        self._stage: Stage = "share"
        self._waiting: dict[int, bytes] = {}  # the unanswered request, by member
        self._answered: set[int] = set()
        self._began, self._resend = 0.0, self._backoff(0.0)
        self._shares: dict[int, dict[int, bytes]] = {}
        self._uploads: dict[int, Chunks] = {}
        self._unsummed: dict[int, bytes] = {}  # vectors that wait for a partner's
        self._survivors: frozenset[int] = frozenset()
        self._confirmations: list[bytes] = []
        self._reveals: dict[int, dict[int, bytes]] = {}
        self.finished = False
        self.sum: GroupSum | None = None

    def start(self, now: float) -> list[Outgoing]:
        everyone = range(len(self._members))
        return self._ask("share", dict.fromkeys(everyone, self._seal("share", self._roster)), now)

    def receive(self, answer: Envelope, now: float) -> list[Outgoing]:
        """Take a member's answer, whose signature, epoch and round have been checked."""
        header = answer.header
        index = self._indexes[header.sender]
        awaited = index in self._waiting and header.kind is STAGES[self._stage][1]
        require(awaited, "a repeated or late answer", "stale")
        require(header.group == self._hash, "an answer for another group")
        is_complete = _TAKE[self._stage](self, index, answer)
        # While answers are still arriving, the rest are more likely slow than lost.
        self._resend = self._backoff(now)
        if not is_complete:
            return []
        del self._waiting[index]
        self._answered.add(index)
        self._members[index].stage_seconds[self._stage] = now - self._began
        return [] if self._waiting else self._advance(now)

    def drop(self, name: str, reason: str, now: float) -> list[Outgoing]:
        """Stop waiting for a member."""
        index = self._indexes[name]
        if self._waiting.pop(index, None) is None:
            return []
        self._members[index].left_out = reason
        return [] if self._waiting else self._advance(now)

    def tick(self, now: float) -> list[Outgoing]:
        if self.finished:
            return []
        if now >= self._began + self._deadline_s:
            return self._advance(now)
        if not self._resend.due(now):
            return []
        if self._stage == "unmask" and len(self._answered) >= self._threshold:
            return self._advance(now)  # more shares would change nothing
        return self.requests()

    def requests(self) -> list[Outgoing]:
        """Every request that is still unanswered."""
        return [Outgoing(self._name(index), wire) for index, wire in self._waiting.items()]

    def _take_shares(self, index: int, answer: Envelope) -> bool:
        boxes = decode(answer.body, Shares).boxes
        others, lengths = set(self._indexes.values()) - {index}, set(map(len, boxes.values()))
        require(boxes.keys() == others, "shares for the wrong members")
        require(lengths <= {_BOXED_PAIR_BYTES}, "shares of the wrong length")
        self._shares[index] = boxes
        return True

    def _take_masked(self, index: int, answer: Envelope) -> bool:
        chunks = self._uploads.setdefault(index, Chunks(self._vector.size + BOX_OVERHEAD))
        chunks.add(answer)
        if not chunks.complete:
            return False
        self._unsummed[index] = decrypt(self._members[index].box, self._uploads.pop(index).join())
        if self._partners[index] <= self._unsummed.keys():
            for partner in self._partners[index]:
                self._vector.add(self._unsummed.pop(partner))
        return True

    def _take_confirmation(self, index: int, answer: Envelope) -> bool:
        require(answer.body == survivors_hash(self._survivors), "a confirmation of other survivors")
        self._confirmations.append(answer.wire)
        return True

    def _take_reveal(self, index: int, answer: Envelope) -> bool:
        shares = answer.read(self._members[index].box, Reveal).shares
        require(shares.keys() == self._shares.keys(), "shares of the wrong members")
        self._reveals[index] = shares
        return True

    def _advance(self, now: float) -> list[Outgoing]:
        for index in self._waiting:
            self._members[index].left_out = f"no answer at the {self._stage} stage"
            self._members[index].timed_out = True
        answered, self._waiting = sorted(self._answered), {}
        self._uploads.clear()
        self._unsummed.clear()
        if self._stage in ("share", "mask"):
            answered = self._with_all_partners(answered)
        if len(answered) < self._threshold:
            return self._fail(
                f"its group had {len(answered)} of {len(self._members)} gateways left at the"
                f" {self._stage} stage, and needs {self._threshold}"
            )
        if self._stage == "share":
            self._shares = {index: self._shares[index] for index in answered}
            return self._ask("mask", {index: self._shares_for(index) for index in answered}, now)
        if self._stage == "mask":
            self._survivors = frozenset(answered)
            request = self._seal("confirm", Survivors(self._survivors))
            return self._ask("confirm", dict.fromkeys(answered, request), now)
        if self._stage == "confirm":
            request = self._seal("unmask", Confirmations(tuple(self._confirmations)))
            return self._ask("unmask", dict.fromkeys(answered, request), now)
        try:
            self._unmask(answered[: self._threshold])
        except RefusedError as error:
            return self._fail(f"its group could not be unmasked: {error}")
        survivors = sorted(self._survivors)
        self.finished, self.sum = True, self._vector.read(tuple(map(self._name, survivors)))
        for index in survivors:
            self._members[index].left_out = ""  # its vector counts, even if it left afterwards
        return []

    def _with_all_partners(self, answered: list[int]) -> list[int]:
        for index in answered:
            if lost := self._partners[index] - self._answered:
                self._members[index].left_out = f"its partner {self._name(min(lost))} dropped out"
        return [index for index in answered if self._partners[index] <= self._answered]

    def _unmask(self, responders: list[int]) -> None:
        combiner = shamir.Combiner(responders)
        for index in self._shares:
            secret = combiner.combine(self._reveals[responder][index] for responder in responders)
            keys, name = self._members[index].keys, self._name(index)
            if index in self._survivors:
                require(seed_hash(secret) == keys.seed_hash, f"bad shares of the seed of {name}")
                self._vector.mask(secret, subtract=True)
                continue
            rebuilt = bytes(PrivateKey(secret).public_key) == keys.mask_key
            require(rebuilt, f"bad shares of the mask key of {name}")
            for peer in self._survivors:
                peer_key, names = self._members[peer].keys.mask_key, (name, self._name(peer))
                seed = pair_seed(secret, peer_key, keys.announcement, self._hash, names)
                self._vector.mask(seed, subtract=peer < index)
        require(self._vector.ends_in_zeros, "the masks do not cancel")

    def _fail(self, reason: str) -> list[Outgoing]:
        self.finished = True
        for member in self._members:
            member.left_out = member.left_out or reason
        return []

    def _ask(self, stage: Stage, requests: dict[int, bytes], now: float) -> list[Outgoing]:
        self._stage, self._waiting, self._answered, self._began = stage, requests, set(), now
        self._resend = self._backoff(now)
        return self.requests()

    def _shares_for(self, index: int) -> bytes:
        boxes = {peer: sent[index] for peer, sent in self._shares.items() if peer != index}
        return self._seal("mask", Shares(boxes), self._name(index))

    def _seal(self, stage: Stage, body: WireStruct, to: str = EVERYONE) -> bytes:
        own = self._identity
        header = Header(STAGES[stage][0], own.epoch, self._number, self._hash, own.name, to)
        return seal(own, header, encode(body))

    def _name(self, index: int) -> str:
        return self._members[index].certificate.name


_TAKE = {
    "share": SecAggGroup._take_shares,
    "mask": SecAggGroup._take_masked,
    "confirm": SecAggGroup._take_confirmation,
    "unmask": SecAggGroup._take_reveal,
}
