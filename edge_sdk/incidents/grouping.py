"""Which flagged flows belong together. The work is per incident, never per flow.

Flows merge by host and class. Two more cases keep one attack one incident, both only towards the
same peer or port. A flow of another class joins early on or within a burst, since a detector
wavers between classes. A flow from another stranger joins within a burst, since sources can be
spoofed.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.layout import Batch

QUIET_S = 600.0
"""An incident closes after so long without a flow."""

BURST_S = 10.0
LISTED = 8
"""Sources, peers and ports that an incident lists. More hosts than this are a crowd."""

_EARLY_FLOWS = 4  # too few to tell the class by, however slowly they come
_PASSING_FLOWS = 3  # a stranger that sends more than this is a host in its own right

Rows = NDArray[np.intp]


class FlaggedFlows:
    """A batch's flagged flows, with `host`, `class`, `stranger` and `clock` among the columns."""

    def __init__(self, flows: Batch) -> None:
        self.flows = flows
        self.hosts, self.peers, self.classes = (
            np.fromiter(map(hash, flows[name].tolist()), np.int64, len(flows[name]))
            for name in ("host", "dst_ip", "class")
        )
        self.ports, self.clock = flows["dst_port"], flows["clock"]
        self.strangers = flows["stranger"]
        self.left = np.ones(len(self.hosts), bool)


@dataclass(eq=False)
class FlowGroup:
    """The flows of one open incident, in sum."""

    host: str
    peer: str
    port: int
    class_: str
    of_strangers: bool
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
    def is_crowd(self) -> bool:
        return len(self.hosts) > LISTED or not self.host

    def claim(self, suspects: FlaggedFlows) -> Rows:
        """The rows that belong here, of those that are left."""
        own = suspects.hosts == hash(self.host)
        alike = suspects.classes == hash(self.class_)
        to_peer = suspects.peers == hash(self.peer)
        related = to_peer | (suspects.ports == self.port)
        certain = own & alike
        if self.flows < _EARLY_FLOWS:
            soon = suspects.left & own & related & (suspects.clock <= self.clock + QUIET_S)
            early = soon.nonzero()[0][: _EARLY_FLOWS - self.flows]
            certain[early] = True
            if len(early):
                certain |= own & (suspects.classes == suspects.classes[early[-1]])
        if self.of_strangers and self.is_crowd:
            certain |= suspects.strangers & to_peer & alike
        possible = related & ((own | suspects.strangers) if self.of_strangers else own)
        rows: Rows = (suspects.left & (certain | possible)).nonzero()[0]

        if not certain[rows].all():
            bursts = (self._gaps(suspects, rows) > BURST_S).cumsum()
            joined = np.zeros(bursts[-1] + 1, bool)
            joined[0] = joined[bursts[certain[rows]]] = True
            rows = rows[joined[bursts]]
            if self.of_strangers and not self.is_crowd:
                rows = rows[own[rows] | self._are_passing(suspects.hosts[rows])]
        (pauses,) = (self._gaps(suspects, rows) > QUIET_S).nonzero()
        return rows[: pauses[0]] if len(pauses) else rows

    def absorb(self, suspects: FlaggedFlows, rows: Rows) -> None:
        flows = suspects.flows
        suspects.left[rows] = False
        starts = flows["ts"][rows]
        self.first = min(self.first, float(starts.min()))
        self.last = max(self.last, float((starts + flows["duration"][rows]).max()))
        self.clock = max(self.clock, float(suspects.clock[rows[-1]]))
        self.flows += len(rows)
        self.classes.update(flows["class"][rows].tolist())
        self.class_ = max(self.classes, key=self.classes.__getitem__)
        if self.of_strangers and not self.is_crowd:
            self.hosts.update(suspects.hosts[rows[:1024]].tolist())
        _note(self.sources, flows["src_ip"], rows)
        _note(self.peers, flows["dst_ip"], rows)
        _note(self.ports, flows["dst_port"], rows)

    def _gaps(self, suspects: FlaggedFlows, rows: Rows) -> NDArray[np.float64]:
        times = np.concatenate([[self.clock], suspects.clock[rows]])
        gaps: NDArray[np.float64] = times[1:] - times[:-1]
        return gaps

    def _are_passing(self, hosts: NDArray[np.int64]) -> NDArray[np.bool_]:
        counts = self.hosts + Counter(hosts.tolist())
        if len(counts) > LISTED:
            return np.ones(len(hosts), bool)
        return np.isin(hosts, [host for host, count in counts.items() if count <= _PASSING_FLOWS])


def _note(listed: list[Any], column: NDArray[Any], rows: Rows) -> None:
    if len(listed) < LISTED:
        listed[:] = list(dict.fromkeys(listed + column[rows].tolist()))[:LISTED]


class FlowGroups:
    """The open incidents. Past `most` of them, flows go into one with no host.

    Strangers may fill only half, so that they cannot crowd out the devices that live here.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._open: list[FlowGroup] = []
        self._ended: list[FlowGroup] = []

    def __len__(self) -> int:
        return len(self._open)

    def sort(self, suspects: FlaggedFlows) -> Iterator[tuple[FlowGroup, Rows]]:
        """Give every row to a group, old or new."""
        flows = suspects.flows
        hosts, peers, ports = (set(flows[name].tolist()) for name in ("host", "dst_ip", "dst_port"))
        claimants = [group for group in self._open if group.host in hosts] + [
            group
            for group in self._open
            if group.of_strangers
            and group.host not in hosts
            and (group.peer in peers or group.port in ports)
        ]
        for group in claimants:
            if len(rows := group.claim(suspects)):
                group.absorb(suspects, rows)
                yield group, rows
        while suspects.left[row := int(suspects.left.argmax())]:
            group, rows = self._start(suspects, row)
            group.absorb(suspects, rows)
            yield group, rows

    def end_quiet(self, now: float) -> list[FlowGroup]:
        """Remove and return those that have had no flow for `QUIET_S`."""
        self._retire(now)
        ended, self._ended = self._ended, []
        return ended

    def _retire(self, now: float) -> None:
        self._ended += [group for group in self._open if now - group.clock > QUIET_S]
        self._open = [group for group in self._open if now - group.clock <= QUIET_S]

    def _start(self, suspects: FlaggedFlows, row: int) -> tuple[FlowGroup, Rows]:
        names = ("host", "dst_ip", "dst_port", "class", "stranger", "clock")
        group = FlowGroup(*(suspects.flows[name].item(row) for name in names))
        room = self._most // 2 if group.of_strangers else self._most
        if len(self._open) >= room:
            self._retire(group.clock)
        if len(self._open) < room:
            self._open.append(group)
            return group, group.claim(suspects)
        soon = suspects.left & (suspects.clock <= group.clock + QUIET_S)
        (rows,) = (soon & (suspects.strangers == group.of_strangers)).nonzero()
        overflow = next((each for each in self._open if not each.host), None)
        if overflow is None:
            overflow = FlowGroup("", "", -1, group.class_, False, group.clock)
            self._open.append(overflow)
        return overflow, rows
