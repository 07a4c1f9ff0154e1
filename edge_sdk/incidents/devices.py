"""Identifies a flow's devices across changes of address, and gives their criticality."""

import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_network
from itertools import islice, repeat
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from edge_sdk.flows.layout import Batch

Texts = NDArray[Any]
Network = IPv4Network | IPv6Network
Text = Annotated[str, Meta(min_length=1, max_length=256)]

MISS_FACTORS = {"low": 0.4, "normal": 1.0, "high": 3.0, "critical": 10.0}
"""The factor on the cost of a miss, for each criticality."""

_MAC = re.compile(r"[0-9a-f]{2}([-:][0-9a-f]{2}){5}|[0-9a-f]{4}(\.[0-9a-f]{4}){2}", re.IGNORECASE)
_MAX_DEVICE_ADDRESSES = 2  # an old lease and a new one; a MAC with more is a router's
_MAX_PAIRS = 8192
_PAIRS_PER_BATCH = 256


class Device(Struct, frozen=True, forbid_unknown_fields=True):
    """A device that the settings name. `address` may be a whole network of similar devices."""

    name: Text
    id: str = ""
    mac: str = ""
    address: str = ""
    criticality: Literal["low", "normal", "high", "critical"] = "normal"

    def __post_init__(self) -> None:
        if not (self.id or self.mac or self.address):
            raise ValueError(f"{self.name!r} needs an id, a mac or an address")
        if self.mac and not _MAC.fullmatch(self.mac):
            raise ValueError(f"{self.mac!r} is not a MAC address")
        if self.address and not as_network(self.address):
            raise ValueError(f"{self.address!r} is not an IP address or network")


@lru_cache(maxsize=4096)
def as_network(text: str) -> Network | None:
    try:
        return ip_network(text.strip(), strict=False)
    except ValueError:
        return None


@lru_cache(maxsize=4096)
def spelling(text: str) -> str:
    """An address or a MAC as flows spell it. Any other text stays as it is."""
    if _MAC.fullmatch(text):
        return bytes.fromhex(re.sub("[-:.]", "", text)).hex(":")
    network = as_network(text)
    return str(network.network_address) if network and network.num_addresses == 1 else text


@lru_cache(maxsize=8192)
def _packed(address: str) -> bytes:
    if ":" in address:
        return b"6" + socket.inet_pton(socket.AF_INET6, address)
    return b"4" + socket.inet_aton(address)


def within(addresses: Texts, network: Network) -> NDArray[np.bool_]:
    packed = np.array(list(map(_packed, addresses.tolist())), "S17")
    low, high = (np.array(_packed(str(network[end])), "S17") for end in (0, -1))
    return (packed >= low) & (packed <= high)


def among(texts: Texts, known: set[str] | Mapping[str, object]) -> NDArray[np.bool_]:
    return np.fromiter(map(known.__contains__, texts.tolist()), bool, len(texts))


def read_leases(text: str) -> dict[str, str]:
    """Address to MAC, from the leases of dnsmasq, Kea or ISC dhcpd. The latest lease counts."""
    pairs = re.findall(r"^\d+ (\S{17}) (\S+)", text, re.MULTILINE)
    for pattern in r"^([\d.]+),(\S{17}),", r"^lease (\S+) \{[^}]*?hardware ethernet (\S{17});":
        pairs += [(mac, address) for address, mac in re.findall(pattern, text, re.MULTILINE)]
    return {address: spelling(mac) for mac, address in pairs if _MAC.fullmatch(mac)}


class Directory:
    """Maps addresses, MACs and ids to host names.

    Attributes:
        leases: Address to MAC.
        names: Each id, MAC and address of a device in the settings, to its name.
    """

    def __init__(self, devices: Sequence[Device] = ()) -> None:
        self.leases: Mapping[str, str] = {}
        self.names: dict[str, str] = {}
        self.factors = {device.name: MISS_FACTORS[device.criticality] for device in devices}
        self._networks: list[tuple[Network, float]] = []
        for device in devices:
            keys = [device.id, device.mac]
            if (network := as_network(device.address)) and network.num_addresses > 1:
                self._networks.append((network, self.factors[device.name]))
            else:
                keys.append(device.address)
            self.names |= {spelling(key): device.name for key in keys if key}
        self._networks.sort(key=lambda entry: entry[0].prefixlen)
        self._pairs: set[tuple[str, str]] = set()
        self._addresses: dict[str, int] = {}
        self._routers: set[str] = set()
        self._last_seen_at: dict[str, str] = {}

    def observe(self, batch: Batch) -> None:
        """Learn which MACs belong to routers, and so do not identify a flow's sender."""
        if "src_mac" not in batch:
            return
        if len(self._pairs) > _MAX_PAIRS:
            self._pairs, self._addresses, self._last_seen_at = set(), {}, {}
            self._routers = set(islice(self._routers, _PAIRS_PER_BATCH))
        rows = ~among(batch["src_mac"], self._routers) & (batch["src_mac"] != "")
        pairs = zip(batch["src_mac"][rows].tolist(), batch["src_ip"][rows].tolist(), strict=True)
        for mac, address in islice(set(pairs) - self._pairs, _PAIRS_PER_BATCH):
            self._pairs.add((mac, address))
            if mac in self.names:
                self._last_seen_at[address] = self.names[mac]
            elif "." in address and address != "0.0.0.0":  # a device has many IPv6 addresses
                self._addresses[mac] = self._addresses.get(mac, 0) + 1
                if self._addresses[mac] > _MAX_DEVICE_ADDRESSES:
                    self._routers.add(mac)

    def sources(self, flows: Batch) -> Texts:
        """Each source's name in the settings, else its id, its MAC, or its address."""
        identifiers = []
        if "src_mac" in flows:
            identifiers.append(
                np.where(among(flows["src_mac"], self._routers), "", flows["src_mac"])
            )
        if "device" in flows:
            identifiers.append(flows["device"])
        return self._identify(flows["src_ip"], identifiers)

    def targets(self, flows: Batch) -> Texts:
        targets = self._identify(flows["dst_ip"], [])
        return _look_up(self._last_seen_at, targets, targets)

    def miss_factors(self, hosts: Texts, addresses: Texts) -> NDArray[np.float64]:
        """For each host that the settings describe, its factor; NaN for the others."""
        factors = np.full(len(hosts), np.nan)
        for network, factor in self._networks:
            factors[within(addresses, network)] = factor
        return np.fromiter(map(self.factors.get, hosts.tolist(), factors.tolist()), np.float64)

    def _identify(self, addresses: Texts, identifiers: list[Texts]) -> Texts:
        if self.leases:
            identifiers = [_look_up(self.leases, addresses, repeat("")), *identifiers]
        hosts = addresses
        for column in identifiers:
            hosts = np.where(column != "", column, hosts)
        for column in (addresses, *identifiers) if self.names else ():
            hosts = _look_up(self.names, column, hosts)
        return hosts


def _look_up(table: Mapping[str, str], keys: Texts, otherwise: Iterable[str]) -> Texts:
    return np.fromiter(map(table.get, keys.tolist(), otherwise), object, len(keys))
