"""Sends a task or a bundle to gateways: a small offer, and then chunks."""

from collections.abc import Callable

from coordinator.fleet.ports import RegistryPort
from coordinator.fleet.sessions import GatewaySession
from edge_sdk.protocol.envelope import EVERYONE, Header, Kind, Outgoing, seal_chunks
from edge_sdk.protocol.messages import Need, ReleaseOffer, encrypt_blob
from edge_sdk.trust.bundle_file import ReleaseId
from edge_sdk.trust.identity import Identity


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

    def send(self, session: GatewaySession) -> list[Outgoing]:
        return [self._offer(session, True), *(Outgoing(session.name, it) for it in self._chunks)]

    def resend(self, session: GatewaySession, need: Need) -> list[Outgoing]:
        """The offer, with a proof from where the gateway stands, then the chunks that it lacks."""
        session.sync_state, missing = need.sync_state, set(need.missing)
        offer, *chunks = self.send(session)
        return [offer, *(chunk for part, chunk in enumerate(chunks) if part in missing)]

    def remind(self, session: GatewaySession) -> Outgoing:
        return self._offer(session, False)


def release_transfer(
    registry: RegistryPort, release: ReleaseId, bundle: bytes, entry: bytes, position: int
) -> ChunkedTransfer:
    """Its offers prove that the ledger has this entry at this position."""

    def offer(session: GatewaySession, chunks_follow: bool) -> Outgoing:
        head = registry.ledger.head
        body = ReleaseOffer(
            release,
            transfer.blob,
            entry,
            position,
            registry.ledger.inclusion_proof(position, head.size),
            head.note,
            registry.trust.revocations.number,
            session.catch_up(head.size),
            chunks_follow,
        )
        return session.seal_message(Kind.RELEASE, release[1], b"", body)

    transfer = ChunkedTransfer(registry.identity, release[1], bundle, offer)
    return transfer
