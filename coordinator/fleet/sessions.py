"""The coordinator's session with each gateway, and chunked transfers over it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Protocol

from nacl.public import Box
from nacl.utils import random

from edge_sdk.protocol.envelope import EVERYONE, Header, Kind, box_between, seal, seal_chunks
from edge_sdk.protocol.heartbeat import TICKET_BYTES
from edge_sdk.protocol.messages import CatchUp, Heartbeat, HeartbeatStatus, SyncState, encrypt_blob
from edge_sdk.protocol.secagg_group import Outgoing
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId
from edge_sdk.trust.encoding import WireStruct, encode
from edge_sdk.trust.identity import Certificate, Identity, Trust
from edge_sdk.trust.merkle import Checkpoint

_MISSED_HEARTBEATS = 3


class LedgerProofs(Protocol):
    """The part of `Ledger` that the server reads. All of it is held in memory."""

    head: Checkpoint

    def inclusion_proof(self, position: int, size: int) -> tuple[bytes, ...]: ...
    def proof_between(self, one_size: int, other_size: int) -> tuple[bytes, ...]: ...


@dataclass
class GatewaySession:
    """What the coordinator knows of a gateway since it started.

    `sync_state` is a guess. A wrong one costs a round trip, as the gateway then states its own.
    """

    me: Identity
    certificate: Certificate
    sync_state: SyncState = field(default_factory=SyncState)
    ticket: bytes = field(default_factory=lambda: random(TICKET_BYTES))
    heartbeat: Heartbeat | None = None
    heard_at: float = -inf
    upgrade: str = ""

    @cached_property
    def box(self) -> Box:
        return box_between(self.me, self.certificate)

    def is_online(self, now: float) -> bool:
        if self.heartbeat is None:
            return False
        return now - self.heard_at <= _MISSED_HEARTBEATS * self.heartbeat.interval_s

    def seal_message(
        self, kind: Kind, number: int, group: bytes, body: WireStruct, *, introduce: bool = True
    ) -> Outgoing:
        """A message that only this gateway can read."""
        me, name = self.me, self.certificate.name
        certificate = me.certificate if introduce else None
        header = Header(kind, me.epoch, number, group, me.name, name, certificate=certificate)
        return Outgoing(name, seal(me, header, bytes(self.box.encrypt(encode(body)))))

    def catch_up(self, ledger: LedgerProofs, size: int, trust: Trust) -> CatchUp:
        """What the gateway needs to accept the checkpoint of this size."""
        since = self.sync_state.ledger_size
        behind = self.sync_state.revocations < trust.revocations.number
        return CatchUp(
            since, ledger.proof_between(since, size), trust.revocations if behind else None
        )


class ChunkedTransfer:
    """A task or a bundle, encrypted and signed once for all its recipients.

    Only the small offer is ever repeated unasked. A gateway then names the chunks that it lacks,
    so one that is away or busy training costs no bandwidth.
    """

    def __init__(
        self,
        me: Identity,
        number: int,
        content: bytes,
        offer: Callable[[GatewaySession, bool], Outgoing],
    ) -> None:
        """`offer` makes one gateway's offer. Its flag says whether chunks will follow."""
        self.blob, ciphertext = encrypt_blob(content)
        header = Header(Kind.BLOB, me.epoch, number, self.blob.sha256, me.name, EVERYONE)
        self._chunks, self._offer = seal_chunks(me, header, ciphertext), offer

    def send(self, session: GatewaySession, parts: Iterable[int] | None = None) -> list[Outgoing]:
        """The offer, then these chunks, or with None all of them."""
        wanted = None if parts is None else set(parts)
        chunks = (chunk for n, chunk in enumerate(self._chunks) if wanted is None or n in wanted)
        name = session.certificate.name
        return [self._offer(session, True), *(Outgoing(name, chunk) for chunk in chunks)]

    def remind(self, session: GatewaySession) -> Outgoing:
        return self._offer(session, False)


@dataclass(frozen=True)
class Presence:
    """A snapshot of an enrolled gateway, as of its last heartbeat since the coordinator started.

    Attributes:
        meant: The release that it should hold.
        online: It has not missed three heartbeats in a row.
        silent_s: Seconds since that heartbeat; None if there has been none.
        release: The release that it holds.
        rejected: The last release that it would not take. `status.problem` says why.
        version: Of its software.
        unconfirmed: It joined by invite, and waits for `fedward fleet confirm`.
        upgrade: If it speaks another version of the protocol, which end needs an upgrade.
    """

    meant: ReleaseId
    revoked: bool
    online: bool = False
    silent_s: float | None = None
    release: ReleaseId = NO_RELEASE
    rejected: ReleaseId = NO_RELEASE
    status: HeartbeatStatus = field(default_factory=HeartbeatStatus)
    version: str = ""
    unconfirmed: bool = False
    min_cohort: int | None = None
    upgrade: str = ""
