"""Brings each gateway the release that is meant for it."""

from typing import Protocol

from coordinator.fleet.sessions import ChunkedTransfer, GatewaySession, LedgerProofs
from edge_sdk.protocol.backoff import Backoff
from edge_sdk.protocol.envelope import Kind
from edge_sdk.protocol.messages import ReleaseOffer
from edge_sdk.protocol.secagg_group import Outgoing
from edge_sdk.trust.bundle_file import ReleaseId
from edge_sdk.trust.identity import Identity, Trust


class PublishedReleases(Protocol):
    """The part of `Registry` that says what to deliver."""

    trust: Trust

    def meant_for(self, name: str) -> ReleaseId: ...
    def release(self, release: ReleaseId) -> tuple[bytes, bytes, int]: ...


class Deliveries:
    """Repeats each offer until a heartbeat shows that the gateway has taken or rejected it."""

    def __init__(
        self, identity: Identity, ledger: LedgerProofs, published: PublishedReleases
    ) -> None:
        self._identity, self._ledger, self._published = identity, ledger, published
        self._transfers: dict[ReleaseId, ChunkedTransfer] = {}
        self._pending: dict[str, tuple[GatewaySession, ReleaseId, Backoff]] = {}

    def update(self, session: GatewaySession, now: float) -> list[Outgoing]:
        """Start sending a gateway the release meant for it, or stop once it has that."""
        name, heartbeat = session.certificate.name, session.heartbeat
        release = self._published.meant_for(name)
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
            recorded = self._published.release(release)
            self._transfers[release] = self.transfer_of(release, *recorded)
        remind = Backoff(now, first_s=2, longest_s=heartbeat.interval_s)
        self._pending[name] = session, release, remind
        return self._transfers[release].send(session)

    def stop(self, name: str) -> None:
        self._pending.pop(name, None)

    def forget_unused(self) -> None:
        wanted = {release for _, release, _ in self._pending.values()}
        self._transfers = {release: self._transfers[release] for release in wanted}

    def reminders(self, now: float) -> list[Outgoing]:
        outgoing = []
        for name, (session, release, remind) in list(self._pending.items()):
            if remind.due(now):
                if session.is_online(now):
                    outgoing.append(self._transfers[release].remind(session))
                else:
                    self.stop(name)  # its next heartbeat restarts the delivery
        return outgoing

    def offered_to(self, name: str) -> ChunkedTransfer | None:
        return self._transfers[self._pending[name][1]] if name in self._pending else None

    def transfer_of(
        self, release: ReleaseId, bundle: bytes, entry: bytes, position: int
    ) -> ChunkedTransfer:
        """Its offers prove that the ledger has this entry at this position."""

        def offer(session: GatewaySession, chunks_follow: bool) -> Outgoing:
            head, trust = self._ledger.head, self._published.trust
            body = ReleaseOffer(
                release,
                transfer.blob,
                entry,
                position,
                self._ledger.inclusion_proof(position, head.size),
                head.note,
                trust.revocations.number,
                session.catch_up(self._ledger, head.size, trust),
                chunks_follow,
            )
            return session.seal_message(Kind.RELEASE, release[1], b"", body)

        transfer = ChunkedTransfer(self._identity, release[1], bundle, offer)
        return transfer
