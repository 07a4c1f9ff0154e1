"""What triage must know of the network around it: DHCP leases, and the gateway's own traffic."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from edge_sdk.errors import InputError
from edge_sdk.incidents.devices import read_leases
from edge_sdk.incidents.rules import Rule
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import read_text


def own_traffic(servers: Iterable[tuple[str, int]]) -> Iterator[Rule]:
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


def leases_in(path: Path, health: Health) -> dict[str, str] | None:
    try:
        leases = read_leases(read_text(path))
    except InputError as error:
        health.raise_alarm("leases", f"devices are not known by their leases: {error}")
        return None
    health.clear_alarm("leases")
    return leases
