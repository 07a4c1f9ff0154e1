"""Makes a gateway of protocol 1 say in its status that it needs an upgrade.

Version 0.1.0 shows no text from its coordinator, and takes another protocol for silence. But if it
is offered a bundle in a later format, it stores nothing of it and shows "upgrade fedward".
"""

from coordinator.fleet.deliveries import Deliveries
from coordinator.fleet.sessions import GatewaySession
from edge_sdk.protocol.envelope import in_version
from edge_sdk.protocol.secagg_group import Outgoing
from edge_sdk.trust.bundle_file import LATER_FORMAT
from edge_sdk.trust.identity import Identity

FIRST_PROTOCOL = 1
_REPEAT_S = 3600  # a gateway forgets the notice when it restarts


class UpgradeNotice:
    """An empty bundle, offered as the release after `last_release`.

    Args:
        recorded: Any entry of the ledger, and its position. A gateway checks that the entry is
            there, and refuses the format before it reads what the entry says.
    """

    def __init__(
        self,
        identity: Identity,
        deliveries: Deliveries,
        last_release: int,
        recorded: tuple[bytes, int],
    ) -> None:
        self._identity, self._offered_at = identity, dict[str, float]()
        release = identity.epoch, last_release + 1
        self._transfer = deliveries.transfer_of(release, LATER_FORMAT, *recorded)

    def offer(self, session: GatewaySession, now: float) -> list[Outgoing]:
        name = session.certificate.name
        if name in self._offered_at and now < self._offered_at[name] + _REPEAT_S:
            return []
        self._offered_at[name] = now
        return self.send(session)

    def send(self, session: GatewaySession) -> list[Outgoing]:
        return [
            Outgoing(to, in_version(FIRST_PROTOCOL, self._identity, wire))
            for to, wire in self._transfer.send(session)
        ]
