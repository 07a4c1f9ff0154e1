"""Sums up an incident's flows in bounded memory."""

from collections import Counter
from typing import Any

import numpy as np

from edge_sdk.devices.addresses import network_of
from edge_sdk.devices.measures import HOUR
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.events import LISTED, LISTED_DEVICES
from edge_sdk.incidents.flagged import Rows
from edge_sdk.incidents.scope import AnswerScope

_MAX_COUNTED = 1024
_MAX_SCOPE_PEERS = 64
_SHORTEST_PERIOD_S = 10  # faster calls are a burst, which need not go on
_COLUMNS = (
    *("host", "src_ip", "subject", "address", "type", "other"),
    *("party", "name", "dst_ip", "dst_port", "class"),
)
_NOTHING = Counter[Any]()


class ValueCounts:
    """Counts the values of a few columns. Past a limit, it keeps only the commonest.

    Attributes:
        is_partial: The columns that have passed that limit.
        period: The time between its latest calls, if they are regular; else 0.
    """

    __slots__ = ("_counts", "_hour", "_peak", "first", "flows", "is_partial", "last", "period")

    def __init__(self) -> None:
        self.flows, self.first, self.last, self.period = 0, np.inf, 0.0, 0.0
        self.is_partial: frozenset[str] = frozenset()
        self._counts: dict[str, Counter[Any]] = {}
        self._hour = (-np.inf, 0, 0)  # when it began, flows and bytes
        self._peak = (0, 0)

    def __getitem__(self, column: str) -> Counter[Any]:
        return self._counts.get(column, _NOTHING)

    def add(self, flows: Batch, rows: Rows) -> None:
        starts = flows["ts"][rows]
        self.flows += len(rows)
        self.first = min(self.first, float(starts.min()))
        self.last = max(self.last, float((starts + flows["duration"][rows]).max()))
        self.period = flows["period"].item(rows[-1])
        self._counts = self._counts or {name: Counter() for name in _COLUMNS}
        for name, counts in self._counts.items():
            values = flows[name][rows].tolist()
            # Most columns have one value throughout, which is ten times as fast to count so.
            is_one = values[0] == values[-1] and values.count(values[0]) == len(values)
            counts.update({values[0]: len(values)} if is_one else values)
            if len(counts) > _MAX_COUNTED:
                self._counts[name] = Counter(dict(counts.most_common(_MAX_COUNTED // 4)))
                self.is_partial |= {name}

        began, count, size = self._hour
        if (clock := flows["clock"].item(rows[0])) - began >= HOUR:
            began, count, size = clock, 0, 0
        size += int(flows["src_bytes"][rows].sum() + flows["dst_bytes"][rows].sum())
        self._hour = began, count + len(rows), size
        self._peak = max(self._peak[0], count + len(rows)), max(self._peak[1], size)

    def main(self, column: str) -> Any:
        counts = self._counts[column]
        return max(counts, key=counts.__getitem__)

    def is_mostly_one(self, column: str) -> bool:
        return 2 * max(self._counts[column].values()) > self.flows

    def listed(self, column: str, most: int = LISTED) -> list[Any]:
        """The commonest first, without the empty text."""
        return [each for each, _ in self[column].most_common() if each != ""][:most]

    def scope(self, *, with_classes: bool, with_hosts: bool) -> AnswerScope:
        hosts = self.listed("host", LISTED_DEVICES) if with_hosts else []
        peers, networks = self._all("party"), set[str]()
        if not peers and "dst_ip" not in self.is_partial:
            networks = set(map(network_of, self["dst_ip"]))
        flows, size = (-(-peak // max(len(hosts), 1)) for peak in self._peak)
        if self.period >= _SHORTEST_PERIOD_S and flows < (calls := round(HOUR / self.period)):
            # It is first reported after a few calls, and the rest of its hour is no growth.
            flows, size = calls, size * calls // flows
        ports = self._all("dst_port")
        return AnswerScope(
            hosts=tuple(hosts),
            types=tuple(self.listed("type")),
            peers=peers,
            networks=tuple(sorted(networks)) if len(networks) <= _MAX_SCOPE_PEERS else (),
            ports=ports,
            classes=tuple(self["class"]) if with_classes and not (peers and ports) else (),
            flows=flows,
            bytes=size,
        )

    def _all(self, column: str) -> tuple[Any, ...]:
        """Empty if there are too many to list."""
        values = self[column]
        return tuple(values) if len(values) <= _MAX_SCOPE_PEERS else ()
