"""Lays out who talks to whom: callers on the left, their peers on the right, and lines between.

Each side names single hosts while they fit, and groups them when they do not.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_network
from statistics import fmean, median
from typing import NamedTuple

from edge_sdk.incidents.devices import as_network
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.inventory import InventoryEntry
from edge_sdk.text import counted

MOST_ROWS, _SINGLE_ROWS = 20, 8
NORMAL, REFERRAL, INTRUSION = range(3)


class _Call(NamedTuple):
    caller: str
    peer: str
    service: str
    alarm: int = NORMAL


class _Label(NamedTuple):
    name: str
    noun: str  # for what the row counts


@dataclass
class MapRow:
    label: _Label
    hosts: set[str] = field(default_factory=set)
    alarm: int = NORMAL

    @property
    def note(self) -> str:
        """How many hosts it stands for, or the address of a single one."""
        if len(self.hosts) > 1 or self.label.noun == "device":
            return counted(len(self.hosts), self.label.noun)
        (host,) = self.hosts
        return "" if host == self.label.name else host


@dataclass
class MapLink:
    """`left` and `right` are row numbers."""

    left: int
    right: int
    callers: set[str] = field(default_factory=set)
    services: Counter[str] = field(default_factory=Counter)
    alarm: int = NORMAL


class SiteMap(NamedTuple):
    """The lines of incidents come last, so that they are drawn on top."""

    callers: list[MapRow]
    peers: list[MapRow]
    links: list[MapLink]


def site_map(devices: Sequence[InventoryEntry], incidents: Iterable[Incident]) -> SiteMap:
    by_address = {address: each for each in devices for address in each.addresses}
    calls = [*_usual_calls(devices), *_incident_calls(incidents, by_address)]
    left = _labels([(call.caller, call.peer, call.alarm) for call in calls], by_address)
    right = _labels([(call.peer, call.caller, call.alarm) for call in calls], by_address)
    callers, peers = _rows(left), _rows(right)

    # A peer is placed level with its callers, so that few lines cross.
    left_row = {row.label: n for n, row in enumerate(callers)}
    levels = defaultdict(set)
    for call in calls:
        levels[right[call.peer]].add(left_row[left[call.caller]])
    peers.sort(key=lambda row: fmean(levels[row.label]))
    right_row = {row.label: n for n, row in enumerate(peers)}

    links: dict[tuple[int, int], MapLink] = {}
    for call in calls:
        ends = left_row[left[call.caller]], right_row[right[call.peer]]
        link = links.setdefault(ends, MapLink(*ends))
        link.callers.add(call.caller)
        link.services[call.service] += 1
        for part in link, callers[link.left], peers[link.right]:
            part.alarm = max(part.alarm, call.alarm)
    return SiteMap(callers, peers, sorted(links.values(), key=lambda it: (it.alarm, it.left)))


def type_name(device: InventoryEntry) -> str:
    """A type that is only a MAC prefix or a checksum means little without its vendor."""
    is_code = device.vendor and device.type.startswith(device.mac[:8])
    return f"{device.vendor} ({device.type})" if is_code else device.type


def _usual_calls(devices: Iterable[InventoryEntry]) -> Iterator[_Call]:
    for device in devices:
        for peer, _, service in (words.rpartition(" ") for words in device.talks_to):
            yield _Call(next(iter(device.addresses), device.mac), peer, service)


def _incident_calls(
    incidents: Iterable[Incident], by_address: dict[str, InventoryEntry]
) -> Iterator[_Call]:
    for incident in incidents:
        if incident.kind not in ("attack", "violation", "change"):
            continue
        flow = incident.examples[0].flow
        alarm = INTRUSION if incident.action == "intrusion" else REFERRAL
        peer = flow.dst_ip if flow.dst_ip in by_address else flow.dst_name or flow.dst_ip
        service = f"{flow.proto}/{flow.dst_port}" if flow.dst_port else str(flow.proto)
        callers = incident.addresses if len(incident.addresses) > 1 else [flow.src_ip]
        for caller in callers if flow.src_ip in callers else [flow.src_ip]:
            yield _Call(caller, peer, service, alarm)


def _labels(
    ends: list[tuple[str, str, int]], by_address: dict[str, InventoryEntry]
) -> dict[str, _Label]:
    """Each host's row, at the finest grouping that fits.

    A few hosts keep a row to themselves: those of intrusions, and the servers that many call.
    If no grouping fits, the rows with incidents and then the largest stay, and the rest share one.
    """
    alarms = {host: alarm for host, _, alarm in sorted(ends, key=lambda end: end[2])}
    contacts = Counter(host for host, _ in {end[:2] for end in ends})
    many = 3 * median(contacts.values() or [0])
    notable = [host for host in alarms if alarms[host] == INTRUSION or contacts[host] > many]
    single = sorted(notable, key=lambda host: (-alarms[host], -contacts[host], host))[:_SINGLE_ROWS]
    groupings: list[tuple[Callable[[InventoryEntry], _Label], Callable[[str], _Label]]] = [
        (_by_device, lambda host: _Label(host, "host")),
        (_by_device, _by_domain),
        (_by_type, _by_domain),
    ]
    for local, outside in groupings:
        labels = {
            host: local(by_address[host]) if host in by_address else outside(host)
            for host in alarms
        }
        labels |= {
            host: _by_device(by_address[host]) if host in by_address else _Label(host, "host")
            for host in single
        }
        if len(sizes := Counter(labels.values())) <= MOST_ROWS:
            return labels
    worst = {labels[host]: alarm for host, alarm in sorted(alarms.items(), key=lambda it: it[1])}
    ranked = sorted(sizes, key=lambda label: (-worst[label], -sizes[label], label))
    kept = list(dict.fromkeys([*map(labels.__getitem__, single), *ranked]))[: MOST_ROWS - 1]
    rest = _Label(f"{len(sizes) - len(kept):,} smaller groups", "host")
    return {host: label if label in kept else rest for host, label in labels.items()}


def _by_device(device: InventoryEntry) -> _Label:
    return _Label(device.name or device.addresses[0], "host")


def _by_type(device: InventoryEntry) -> _Label:
    if device.type:
        return _Label(type_name(device), "device")
    address = device.addresses[0]
    network = ip_network((address, 64 if ":" in address else 24), strict=False)
    return _Label(f"no type, in {network}", "device")


def _by_domain(host: str) -> _Label:
    if as_network(host):
        return _Label("unnamed hosts", "host")
    return _Label(".".join(host.split(".")[-2:]), "host")


def _rows(labels: dict[str, _Label]) -> list[MapRow]:
    rows: dict[_Label, MapRow] = {}
    for host, label in labels.items():
        rows.setdefault(label, MapRow(label)).hosts.add(host)
    return sorted(rows.values(), key=lambda row: (-len(row.hosts), row.label))
