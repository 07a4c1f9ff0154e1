"""What the operator says of each device: its name, type and criticality."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import asdict
from numpy.typing import NDArray

from edge_sdk.devices.addresses import HomeNetworks, pack
from edge_sdk.devices.identity import DeviceTable, KnownDevice, Stated
from edge_sdk.flows.batches import text_column
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.repeats import map_texts, without_repeats

Texts = NDArray[Any]
Network = IPv4Network | IPv6Network
Text = Annotated[str, Meta(min_length=1, max_length=256)]

MISS_FACTORS = {"low": 0.4, "normal": 1.0, "high": 3.0, "critical": 10.0}
"""The factor on the cost of a miss, for each criticality."""

_MAC = re.compile(r"[0-9a-f]{2}([-:][0-9a-f]{2}){5}|[0-9a-f]{4}(\.[0-9a-f]{4}){2}", re.IGNORECASE)
_IPV4 = re.compile(r"\d{1,3}(\.\d{1,3}){3}")
_NOTHING_STATED = Stated()
_pack = lru_cache(maxsize=8192)(pack)
_DOMAIN = re.compile(r"([a-z0-9_*-]+\.)+[a-z][a-z0-9-]+\.?", re.IGNORECASE)


class Device(Struct, frozen=True, forbid_unknown_fields=True):
    """A device that the settings name. `address` may be a whole network of similar devices.

    Attributes:
        type: Overrules the type that follows from what it says of itself.
        general_purpose: Whether it may talk to anyone on the Internet. By default this is learned.
    """

    name: Text
    id: str = ""
    mac: str = ""
    address: str = ""
    criticality: Literal["low", "normal", "high", "critical"] = "normal"
    type: str = ""
    general_purpose: bool | None = None
    location: str = ""
    owner: str = ""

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


def is_mac(text: str) -> bool:
    return bool(_MAC.fullmatch(text))


def is_domain(text: str) -> bool:
    return bool(_DOMAIN.fullmatch(text))


def matches_domain(name: str, pattern: str) -> bool:
    """`*` in the pattern stands for any text, dots included."""
    return fnmatchcase(name.lower().rstrip("."), pattern.lower().rstrip("."))


def within(addresses: Texts, network: Network) -> NDArray[np.bool_]:
    packed = np.array(list(map(_pack, addresses.tolist())), "S17")
    low, high = (np.array(_pack(str(network[end])), "S17") for end in (0, -1))
    return (packed >= low) & (packed <= high)


def among(texts: Texts, known: set[str] | Mapping[str, object]) -> NDArray[np.bool_]:
    return map_texts(known.__contains__, texts, bool) if known else np.zeros(len(texts), bool)


def read_leases(text: str) -> dict[str, str]:
    """Address to MAC, from the leases of dnsmasq, Kea or ISC dhcpd. The latest lease counts."""
    pairs = re.findall(r"\blease (\S+) \{[^}]*?hardware ethernet (\S{17});", text)
    for line in () if pairs else text.splitlines():
        cells = re.split(r"[\s,;\"]+", line)
        addresses = filter(_IPV4.fullmatch, cells)
        pairs.append((next(addresses, ""), next(filter(is_mac, cells), "")))
    return {address: spelling(mac) for address, mac in pairs if address and is_mac(mac)}


class Directory:
    """Gives the operator's entry for a device. The device table says which device it is.

    Args:
        assets: Further devices. Where `devices` has one too, they only fill its blanks.

    Attributes:
        names: Each id, MAC and address of a listed device, to its name.
        factors: For each name, the factor on the cost of a miss.
        fleet: What the fleet states. It only fills in types that the site leaves open.
    """

    def __init__(self, devices: Sequence[Device] = (), assets: Sequence[Device] = ()) -> None:
        self.factors = {device.name: MISS_FACTORS[device.criticality] for device in devices}
        self.fleet: Directory | None = None
        self._entries: dict[str, Device] = {}
        self._assets = {spelling(each.mac or each.address): each for each in assets}
        # An address may have gone to another device since, so it counts only if no MAC is known.
        self._assets_at = {spelling(it.address): it for it in assets if it.mac and it.address}
        self._networks: list[tuple[Network, Device]] = []
        for device in devices:
            keys = [device.id, device.mac]
            if (network := as_network(device.address)) and network.num_addresses > 1:
                self._networks.append((network, device))
            else:
                keys.append(device.address)
            self._entries |= {spelling(key): device for key in keys if key}
        self.names = {key: each.name for key, each in (self._assets | self._entries).items()}
        self._networks.sort(key=lambda entry: entry[0].prefixlen)
        self._ranges = [(HomeNetworks([str(at)]), each) for at, each in reversed(self._networks)]

    @property
    def labels(self) -> list[str]:
        """The names and ids by which a rule may refer to devices."""
        ids = [each.id for each in self._entries.values() if each.id]
        return [*self.factors, *(each.name for each in self._assets.values()), *ids]

    def entry_for(self, address: str, mac: str, id_: str) -> Device | None:
        """All that is stated of a host. The more specific of two entries counts."""
        entries = self._matching(address, mac, id_)
        if len(entries) < 2:
            return next(iter(entries), None)
        fields: dict[str, Any] = {}
        for entry in reversed(entries):
            fields |= {k: v for k, v in asdict(entry).items() if v not in ("", None)}
        return Device(**fields)

    def stated(self, device: KnownDevice) -> Stated:
        is_empty = not (self.names or self._ranges)
        entry = None if is_empty else self.entry_for(device.address, device.mac, device.id)
        own = Stated(entry.type, entry.general_purpose) if entry else _NOTHING_STATED
        if not self.fleet:
            return own
        fleet = self.fleet.stated(device)
        purpose = fleet.general_purpose if own.general_purpose is None else own.general_purpose
        return Stated(own.type or fleet.type, purpose)

    def labels_of(self, address: str, device: KnownDevice | None) -> set[str]:
        """Its MAC, its id, and the names of all the entries that hold it, in lower case."""
        keys = (device.address, device.mac, device.id) if device else (address, "", "")
        names = (each.name for each in self._matching(*keys))
        return {label.lower() for label in (*keys[1:], *names) if label}

    def host(self, address: str, device: KnownDevice | None, id_: str = "") -> str:
        """Its name in the settings, else its id, its MAC, or its address."""
        mac = device.mac if device and not device.is_router else ""
        id_, known_at = id_ or (device.id if device else ""), device.address if device else ""
        named = self.names.get
        name = named(id_) or named(mac) or named(address) or named(known_at)
        if not (name or id_ or mac) and (asset := self._assets_at.get(address)):
            name = named(spelling(asset.mac))
        return name or id_ or mac or address

    def name_of(self, device: KnownDevice) -> str:
        listed = (each for each in reversed(device.addresses) if each in self.names)
        return self.host(next(listed, device.address), device)

    def sources(self, flows: Batch, table: DeviceTable) -> Texts:
        """The `host` of each flow's source."""
        blank = text_column("", len(flows["ts"]))
        ends = flows["src_ip"], flows.get("src_mac", blank), flows.get("device", blank)
        return self._hosts(*ends, flows["ts"], table)

    def targets(self, flows: Batch, table: DeviceTable) -> Texts:
        blank = text_column("", len(flows["ts"]))
        return self._hosts(flows["dst_ip"], blank, blank, flows["ts"], table)

    def _hosts(
        self, addresses: Texts, macs: Texts, ids: Texts, ts: NDArray[np.float64], table: DeviceTable
    ) -> Texts:
        """Each host's name at the time of its latest flow. Most of an attack's have none."""
        kept, places = without_repeats(addresses, macs, ids)
        hosts, macs, ids, ts = addresses[kept], macs[kept], ids[kept], ts[kept]
        rows = among(macs, table.by_hardware) | ids.astype(bool)
        for known in table.by_address, table.handovers, self.names, self._assets_at:
            rows |= among(hosts, known)
        keys = list(zip(*(each[rows].tolist() for each in (hosts, macs, ids)), strict=True))
        latest = dict(zip(keys, ts[rows].tolist(), strict=True))
        names = {
            (address, mac, id_): self.host(address, table.sender(address, mac, id_, at), id_)
            for (address, mac, id_), at in latest.items()
        }
        hosts[rows] = np.fromiter(map(names.__getitem__, keys), object, len(keys))
        return hosts[places]

    def miss_factors(self, hosts: Texts, addresses: Texts) -> NDArray[np.float64]:
        """For each host that the settings describe, its factor; NaN for the others."""
        factors = np.full(len(hosts), np.nan)
        for network, device in self._networks:
            factors[within(addresses, network)] = self.factors[device.name]
        return np.fromiter(map(self.factors.get, hosts.tolist(), factors.tolist()), np.float64)

    def _matching(self, address: str, mac: str, id_: str) -> list[Device]:
        if not mac and (asset := self._assets_at.get(address)):
            mac = spelling(asset.mac)
        tables, keys = (self._entries, self._assets), (id_, mac, address)
        own = [table[key] for table in tables for key in keys if key in table]
        return own + [each for ranges, each in self._ranges if address and address in ranges]
