"""Keeps the DHCP leases, and the rules for the gateway's own traffic, up to date."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress

from edge_sdk.errors import InputError
from edge_sdk.gateway.settings import GatewaySettings
from edge_sdk.incidents.devices import read_leases
from edge_sdk.incidents.rules import Rule
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import read_text
from edge_sdk.service.workers import Worker

_REFRESH_S = 30
_MAX_RULES = 64


class LocalNetwork:
    """The `refresher` thread replaces `leases` and `own_traffic`. Any may read them."""

    def __init__(
        self, settings: GatewaySettings, brokers: list[tuple[str, int]], health: Health
    ) -> None:
        self._brokers, self._health = brokers, health
        self.leases: dict[str, str] = {}
        self.own_traffic: tuple[Rule, ...] = ()
        self.refresher = Worker("local-network", self.refresh, health)
        self.follow(settings)

    def follow(self, settings: GatewaySettings) -> None:
        sinks = [sink.server[1:] for sink in settings.sinks if not sink.file]
        self._leases_file, self._servers = settings.leases, sinks + self._brokers
        self.refresher.wake()

    def refresh(self) -> float:
        # Old rules are kept through a DNS outage, when the gateway's retries look most suspicious.
        rules = dict.fromkeys([*_own_traffic(self._servers), *self.own_traffic])
        self.own_traffic = tuple(rules)[:_MAX_RULES]
        self.load_leases()
        return _REFRESH_S

    def load_leases(self) -> None:
        try:
            path = self._leases_file
            self.leases = read_leases(read_text(path)) if path else {}
            self._health.clear_alarm("leases")
        except InputError as error:
            self._health.raise_alarm("leases", f"devices are not known by their leases: {error}")


def _own_traffic(servers: Iterable[tuple[str, int]]) -> Iterator[Rule]:
    """Rules for this host's connections to these servers, and for no other host's.

    Looking up a name may take seconds. A server that cannot be found or reached gives no rule.
    """
    for host, port in servers:
        with suppress(OSError, UnicodeError):
            for family, kind, _, _, server in socket.getaddrinfo(host, port, 0, socket.SOCK_DGRAM):
                # Connecting a datagram socket sends nothing, but picks the source address.
                with suppress(OSError), socket.socket(family, kind) as probe:
                    probe.connect(server)
                    source = probe.getsockname()[0]
                    yield Rule("the gateway's own traffic", source, str(server[0]), port)
