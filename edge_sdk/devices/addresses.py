"""Where an address lies: on the site's own networks, in a group, or on the Internet."""

import socket
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_network

Network = IPv4Network | IPv6Network

PRIVATE_NETWORKS = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16", "127.0.0.0/8"),
    *("fc00::/7", "fe80::/10", "::1/128"),
)

_REMEMBERED = 8192  # addresses


class Scope(IntEnum):
    INTERNET = 0
    LOCAL = 1
    GROUP = 2  # multicast, broadcast, or a host that has no address yet


class HomeNetworks:
    """The site's own address ranges."""

    def __init__(self, networks: Iterable[str] = PRIVATE_NETWORKS) -> None:
        self.networks: list[str] = []
        self._ranges: list[tuple[bytes, bytes]] = []
        self._scopes: dict[str, Scope] = {}
        for network in networks:
            self.add(network)

    def add(self, network: str) -> bool:
        """Returns whether it adds any address."""
        parsed = ip_network(network, strict=False)
        low, high = pack(str(parsed[0])), pack(str(parsed[-1]))
        if any(first <= low and high <= last for first, last in self._ranges):
            return False
        self.networks.append(str(parsed))
        self._ranges.append((low, high))
        self._scopes.clear()
        return True

    def __contains__(self, address: str) -> bool:
        packed = pack(address)
        return any(low <= packed <= high for low, high in self._ranges)

    def ipv4_ranges(self) -> list[list[int]]:
        """The first and last address of each, as numbers."""
        ranges = (each for each in self._ranges if each[0][0] == 4)
        return [[int.from_bytes(end[1:], "big") for end in each] for each in ranges]

    def scope(self, address: str) -> Scope:
        if (scope := self._scopes.get(address)) is None:
            if len(self._scopes) >= _REMEMBERED:
                self._scopes.clear()
            scope = self._scopes[address] = self._find_scope(address)
        return scope

    def _find_scope(self, address: str) -> Scope:
        packed = pack(address)
        if packed[1] >= (224 if packed[0] == 4 else 255) or not any(packed[1:]):
            return Scope.GROUP
        return Scope.LOCAL if address in self else Scope.INTERNET


def pack(address: str) -> bytes:
    """The IP version, then the address, so that the addresses of one network sort together."""
    if ":" in address:
        return b"\x06" + socket.inet_pton(socket.AF_INET6, address)
    return b"\x04" + socket.inet_aton(address)


@lru_cache(1024)
def network_of(address: str) -> str:
    """The smallest block that the Internet routes: a server that moves within it is the same."""
    if ":" in address:
        return socket.inet_ntop(socket.AF_INET6, pack(address)[1:7] + bytes(10)) + "/48"
    return address.rpartition(".")[0] + ".0/24"


def networks_of(addresses: list[str]) -> list[str]:
    """`network_of` each, for addresses that seldom repeat."""
    return list(map(network_of.__wrapped__, addresses))


def provider_of(network: str) -> str:
    """The /16 or /32 around a result of `network_of`, which one operator usually holds."""
    separator = ":" if ":" in network else "."
    return separator.join(network.split(separator)[:2])
