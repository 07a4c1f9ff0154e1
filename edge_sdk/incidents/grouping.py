"""Groups flagged flows into incidents. The work is per incident, never per flow.

Flows merge by host and class. Two more rules keep one attack in one incident, and both apply only
to flows to the same peer or port. A flow of another class joins early on or within a burst, since
a detector's class varies within an attack. A flow from another unknown source joins within a
burst, since sources can be spoofed.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.events import LISTED

QUIET_S = 600.0
"""An incident closes after this long without a flow."""

BURST_S = 10.0

_EARLY_FLOWS = 4  # too few to tell the class by, however slowly they come
_MAX_SPOOFED_FLOWS = 3  # an unknown source with more flows gets its same_host incident

Rows = NDArray[np.intp]


class FlaggedFlows:
    """A batch's flagged flows, with the columns `host`, `class`, `unknown_source` and `clock`."""

    def __init__(self, flows: Batch) -> None:
        self.flows = flows
        self.hosts, self.peers, self.classes = (
            np.fromiter(map(hash, flows[name].tolist()), np.int64, len(flows[name]))
            for name in ("host", "dst_ip", "class")
        )
        self.ports, self.clock = flows["dst_port"], flows["clock"]
        self.unknown_source = flows["unknown_source"]
        self.unassigned = np.ones(len(self.hosts), bool)


@dataclass(eq=False)
class FlowGroup:
    """A summary of one open incident's flows."""

    host: str
    peer: str
    port: int
    class_: str
    unknown_source: bool
    clock: float
    first: float = np.inf
    last: float = 0.0
    flows: int = 0
    classes: Counter[str] = field(default_factory=Counter)
    hosts: Counter[int] = field(default_factory=Counter)
    sources: list[str] = field(default_factory=list)
    peers: list[str] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)

    @property
    def has_many_sources(self) -> bool:
        return len(self.hosts) > LISTED or not self.host

    def matching_rows(self, flagged: FlaggedFlows) -> Rows:
        """The rows that belong here, of those that are unassigned."""
        same_host = flagged.hosts == hash(self.host)
        same_class = flagged.classes == hash(self.class_)
        to_peer = flagged.peers == hash(self.peer)
        related = to_peer | (flagged.ports == self.port)
        certain = same_host & same_class
        if self.flows < _EARLY_FLOWS:
            soon = (
                flagged.unassigned & same_host & related & (flagged.clock <= self.clock + QUIET_S)
            )
            early = soon.nonzero()[0][: _EARLY_FLOWS - self.flows]
            certain[early] = True
            if len(early):
                certain |= same_host & (flagged.classes == flagged.classes[early[-1]])
        if self.unknown_source and self.has_many_sources:
            certain |= flagged.unknown_source & to_peer & same_class
        possible = related & (
            (same_host | flagged.unknown_source) if self.unknown_source else same_host
        )
        rows: Rows = (flagged.unassigned & (certain | possible)).nonzero()[0]

        if not certain[rows].all():
            bursts = (self._gaps(flagged, rows) > BURST_S).cumsum()
            joined = np.zeros(bursts[-1] + 1, bool)
            joined[0] = joined[bursts[certain[rows]]] = True
            rows = rows[joined[bursts]]
            if self.unknown_source and not self.has_many_sources:
                rows = rows[same_host[rows] | self._may_be_spoofed(flagged.hosts[rows])]
        (pauses,) = (self._gaps(flagged, rows) > QUIET_S).nonzero()
        return rows[: pauses[0]] if len(pauses) else rows

    def add(self, flagged: FlaggedFlows, rows: Rows) -> None:
        flows = flagged.flows
        flagged.unassigned[rows] = False
        starts = flows["ts"][rows]
        self.first = min(self.first, float(starts.min()))
        self.last = max(self.last, float((starts + flows["duration"][rows]).max()))
        self.clock = max(self.clock, float(flagged.clock[rows[-1]]))
        self.flows += len(rows)
        self.classes.update(flows["class"][rows].tolist())
        self.class_ = max(self.classes, key=self.classes.__getitem__)
        if self.unknown_source and not self.has_many_sources:
            self.hosts.update(flagged.hosts[rows[:1024]].tolist())
        _extend_list(self.sources, flows["src_ip"], rows)
        _extend_list(self.peers, flows["dst_ip"], rows)
        _extend_list(self.ports, flows["dst_port"], rows)

    def _gaps(self, flagged: FlaggedFlows, rows: Rows) -> NDArray[np.float64]:
        times = np.concatenate([[self.clock], flagged.clock[rows]])
        gaps: NDArray[np.float64] = times[1:] - times[:-1]
        return gaps

    def _may_be_spoofed(self, hosts: NDArray[np.int64]) -> NDArray[np.bool_]:
        counts = self.hosts + Counter(hosts.tolist())
        if len(counts) > LISTED:
            return np.ones(len(hosts), bool)
        return np.isin(
            hosts, [host for host, count in counts.items() if count <= _MAX_SPOOFED_FLOWS]
        )


def _extend_list(listed: list[Any], column: NDArray[Any], rows: Rows) -> None:
    if len(listed) < LISTED:
        listed[:] = list(dict.fromkeys(listed + column[rows].tolist()))[:LISTED]


class FlowGroups:
    """The open incidents. Past `most` of them, flows go into one with no host.

    Unknown sources may fill only half, so that they cannot displace the site's devices.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._open: list[FlowGroup] = []
        self._ended: list[FlowGroup] = []

    def __len__(self) -> int:
        return len(self._open)

    def sort(self, flagged: FlaggedFlows) -> Iterator[tuple[FlowGroup, Rows]]:
        """Give every row to a group, old or new."""
        flows = flagged.flows
        hosts, peers, ports = (set(flows[name].tolist()) for name in ("host", "dst_ip", "dst_port"))
        candidates = [group for group in self._open if group.host in hosts] + [
            group
            for group in self._open
            if group.unknown_source
            and group.host not in hosts
            and (group.peer in peers or group.port in ports)
        ]
        for group in candidates:
            if len(rows := group.matching_rows(flagged)):
                group.add(flagged, rows)
                yield group, rows
        while flagged.unassigned[row := int(flagged.unassigned.argmax())]:
            group, rows = self._start(flagged, row)
            group.add(flagged, rows)
            yield group, rows

    def end_quiet(self, now: float) -> list[FlowGroup]:
        """Remove and return those that have had no flow for `QUIET_S`."""
        self._retire(now)
        ended, self._ended = self._ended, []
        return ended

    def _retire(self, now: float) -> None:
        self._ended += [group for group in self._open if now - group.clock > QUIET_S]
        self._open = [group for group in self._open if now - group.clock <= QUIET_S]

    def _start(self, flagged: FlaggedFlows, row: int) -> tuple[FlowGroup, Rows]:
        names = ("host", "dst_ip", "dst_port", "class", "unknown_source", "clock")
        group = FlowGroup(*(flagged.flows[name].item(row) for name in names))
        room = self._most // 2 if group.unknown_source else self._most
        if len(self._open) >= room:
            self._retire(group.clock)
        if len(self._open) < room:
            self._open.append(group)
            return group, group.matching_rows(flagged)
        soon = flagged.unassigned & (flagged.clock <= group.clock + QUIET_S)
        (rows,) = (soon & (flagged.unknown_source == group.unknown_source)).nonzero()
        overflow = next((each for each in self._open if not each.host), None)
        if overflow is None:
            overflow = FlowGroup("", "", -1, group.class_, False, group.clock)
            self._open.append(overflow)
        return overflow, rows
