"""Makes a gateway of protocol 1 say in its status that it needs an upgrade.

Version 0.1.0 shows no text from its coordinator, and takes another protocol for silence. But if it
is offered a bundle in a later format, it stores nothing of it and shows "upgrade fedward".
"""

from math import inf

from coordinator.fleet.ports import RegistryPort
from coordinator.fleet.sessions import GatewaySession
from coordinator.fleet.transfers import release_transfer
from edge_sdk.protocol.envelope import Outgoing, in_version
from edge_sdk.trust.bundle_file import LATER_FORMAT

FIRST_PROTOCOL = 1
_REPEAT_S = 3600  # a gateway forgets the notice when it restarts


class UpgradeNotice:
    """An empty bundle, offered as the release after the last."""

    def __init__(self, registry: RegistryPort) -> None:
        self._identity, self._offered_at = registry.identity, dict[str, float]()
        release = registry.identity.epoch, registry.last_release[1] + 1
        # Any entry will do: a gateway checks that the ledger has it, and refuses the format before
        # it reads what the entry says.
        self._transfer = release_transfer(registry, release, LATER_FORMAT, *registry.last_enrolment)

    def offer(self, session: GatewaySession, now: float) -> list[Outgoing]:
        if now < self._offered_at.get(session.name, -inf) + _REPEAT_S:
            return []
        self._offered_at[session.name] = now
        return self.send(session)

    def send(self, session: GatewaySession) -> list[Outgoing]:
        return [
            Outgoing(to, in_version(FIRST_PROTOCOL, self._identity, wire))
            for to, wire in self._transfer.send(session)
        ]
