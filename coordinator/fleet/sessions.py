"""The coordinator's session with each gateway, and a snapshot of it for other threads."""

from dataclasses import dataclass, field
from math import inf

from nacl.utils import random

from coordinator.fleet.ports import RegistryPort
from edge_sdk.protocol.envelope import (
    Envelope,
    Header,
    Kind,
    Outgoing,
    box_between,
    seal,
)
from edge_sdk.protocol.heartbeat import TICKET_BYTES
from edge_sdk.protocol.messages import (
    CatchUp,
    Heartbeat,
    HeartbeatStatus,
    SyncState,
)
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId
from edge_sdk.trust.encoding import WireStruct, encode
from edge_sdk.trust.identity import Certificate

_MISSED_HEARTBEATS = 3


class GatewaySession:
    """What the coordinator knows of a gateway since it started.

    `sync_state` is a guess. A wrong one costs a round trip, as the gateway then states its own.
    """

    def __init__(self, registry: RegistryPort, certificate: Certificate) -> None:
        self._registry, self.certificate, self.name = registry, certificate, certificate.name
        self.box = box_between(registry.identity, certificate)
        self.sync_state, self.ticket = SyncState(), random(TICKET_BYTES)
        self.heartbeat: Heartbeat | None = None
        self.heard_at, self.upgrade = -inf, ""

    def is_online(self, now: float) -> bool:
        if self.heartbeat is None:
            return False
        return now - self.heard_at <= _MISSED_HEARTBEATS * self.heartbeat.interval_s

    def take_heartbeat(self, message: Envelope, now: float) -> Heartbeat:
        """It spends the ticket."""
        self.heartbeat, self.heard_at = message.read(self.box, Heartbeat), now
        self.sync_state = self.heartbeat.sync_state
        self.ticket, self.upgrade = random(TICKET_BYTES), ""
        return self.heartbeat

    def seal_message(
        self, kind: Kind, number: int, group: bytes, body: WireStruct, *, introduce: bool = True
    ) -> Outgoing:
        """A message that only this gateway can read."""
        me = self._registry.identity
        certificate = me.certificate if introduce else None
        header = Header(kind, me.epoch, number, group, me.name, self.name, certificate=certificate)
        return Outgoing(self.name, seal(me, header, bytes(self.box.encrypt(encode(body)))))

    def catch_up(self, size: int) -> CatchUp:
        """What the gateway needs to accept the checkpoint of this size."""
        since, revocations = self.sync_state.ledger_size, self._registry.trust.revocations
        proof = self._registry.ledger.proof_between(since, size)
        behind = self.sync_state.revocations < revocations.number
        return CatchUp(since, proof, revocations if behind else None)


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
