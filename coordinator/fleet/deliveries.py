"""Brings each gateway the release that is meant for it."""

from collections.abc import Iterable

from coordinator.fleet.ports import RegistryPort
from coordinator.fleet.sessions import GatewaySession
from coordinator.fleet.transfers import ChunkedTransfer, release_transfer
from edge_sdk.protocol.backoff import Backoff
from edge_sdk.protocol.envelope import Envelope, Outgoing
from edge_sdk.protocol.messages import Need
from edge_sdk.trust.bundle_file import ReleaseId
from edge_sdk.trust.refusal import RefusedError


class Deliveries:
    """Repeats each offer until a heartbeat shows that the gateway has taken or rejected it."""

    def __init__(self, registry: RegistryPort) -> None:
        self._registry = registry
        self._transfers: dict[ReleaseId, ChunkedTransfer] = {}
        self._pending: dict[str, tuple[GatewaySession, ReleaseId, Backoff]] = {}

    def update(self, session: GatewaySession, now: float) -> list[Outgoing]:
        """Start sending a gateway the release meant for it, or stop once it has that."""
        name, heartbeat = session.name, session.heartbeat
        release = self._registry.meant_for(name)
        if (
            not heartbeat
            or not session.is_online(now)
            or heartbeat.release >= release
            or heartbeat.rejected == release
            or "release" in heartbeat.status.declines
        ):
            self.stop(name)
            return []
        if name in self._pending and self._pending[name][1] == release:
            return []
        if release not in self._transfers:
            recorded = self._registry.release(release)
            self._transfers[release] = release_transfer(self._registry, release, *recorded)
        remind = Backoff(now, first_s=2, longest_s=heartbeat.interval_s)
        self._pending[name] = session, release, remind
        return self._transfers[release].send(session)

    def update_all(self, sessions: Iterable[GatewaySession], now: float) -> list[Outgoing]:
        """The same after a release is published. Bundles that nobody awaits are let go."""
        outgoing = [message for session in sessions for message in self.update(session, now)]
        awaited = {release for _, release, _ in self._pending.values()}
        self._transfers = {release: self._transfers[release] for release in awaited}
        return outgoing

    def stop(self, name: str) -> None:
        self._pending.pop(name, None)

    def reminders(self, now: float) -> list[Outgoing]:
        outgoing = []
        for name, (session, release, remind) in list(self._pending.items()):
            if remind.due(now):
                if session.is_online(now):
                    outgoing.append(self._transfers[release].remind(session))
                else:
                    self.stop(name)  # its next heartbeat restarts the delivery
        return outgoing

    def on_need(self, message: Envelope, session: GatewaySession) -> list[Outgoing]:
        need, pending = message.read(session.box, Need), self._pending.get(session.name)
        transfer = self._transfers[pending[1]] if pending else None
        if not transfer or transfer.blob.sha256 != message.header.group:
            raise RefusedError("stale", "a request for a blob that is no longer on offer")
        return transfer.resend(session, need)
