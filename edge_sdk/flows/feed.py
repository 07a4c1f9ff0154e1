"""Tells a sensor's fault from what devices did, so that the fault raises no incidents."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.flows._direction import from_server
from edge_sdk.flows._records import Floats
from edge_sdk.flows.batches import select
from edge_sdk.flows.flow_file import Captures, Source, source_name
from edge_sdk.flows.layout import FLOWS, Batch
from edge_sdk.flows.names import NameTable
from edge_sdk.flows.problems import OnProblem, Problem, log_problem
from edge_sdk.flows.reader import as_streams, read_flows
from edge_sdk.flows.summary import FeedSummary, two_way
from edge_sdk.text import counted

FAULTS = {
    "one direction": (
        "the sensor sees one direction only, so only lone TCP probes are scored: "
        "mirror both directions, or export both ingress and egress"
    ),
    "no times": (
        "the sensor gives its flows no times, so they are not scored: export their start and end"
    ),
    "no packet counts": (
        "the sensor gives its flows no packet counts, so they are not scored: export those too"
    ),
}

_Mask = NDArray[np.bool_]

_MIN_HOSTS = 3
_MIN_LENGTHS = 10
_MIN_SPAN_S = 30
_SILENCE_S = 300
_SYN_BYTES = 80
"""With IPv6 and the usual options."""
_MIN_TIMELESS, _MAX_TIMELESS = 2, 1000


class _Absence:
    """Evidence that a kind of flow, which every sound feed has, is missing.

    Anyone can add odd flows, but cannot remove other devices' ordinary ones. So one ordinary flow
    ends the suspicion, however many odd ones there were.
    """

    def __init__(self) -> None:
        self._restart(-np.inf)

    def _restart(self, last_ordinary: float) -> None:
        self.proven = False
        self._last_ordinary = last_ordinary
        self._hosts: set[str] = set()
        self._peers: set[str] = set()
        self._lengths: set[int] = set()
        self._first, self._last = np.inf, -np.inf

    def since_ordinary(self, ordinary: _Mask, ends: Floats) -> _Mask:
        """The flows after the last ordinary one."""
        later = np.ones(len(ends), bool)
        if ordinary.any():
            later[: len(ends) - int(ordinary[::-1].argmax())] = False
            self._restart(ends[ordinary].max())
        return later

    def add_conversations(self, peers: NDArray[Any], packets: NDArray[Any]) -> None:
        """Call it before `add`. One host's talks with several servers differ in length, as the
        flows of a scan or flood do not."""
        if len(self._peers) < _MIN_HOSTS:
            self._peers.update(peers)
        if len(self._lengths) < _MIN_LENGTHS:
            self._lengths.update(packets.tolist())

    def add(self, hosts: NDArray[Any], ends: Floats, *, conclusive: bool = False) -> None:
        """Weigh flows that show the fault. `conclusive` ones cannot come from any traffic."""
        if self.proven or not len(ends):
            return
        if len(self._hosts) < _MIN_HOSTS:
            self._hosts.update(hosts)
        self._first, self._last = min(self._first, ends.min()), max(self._last, ends.max())
        varied = len(self._peers) >= _MIN_HOSTS and len(self._lengths) >= _MIN_LENGTHS
        widespread = (
            varied or len(self._hosts) >= _MIN_HOSTS
        ) and self._last - self._first >= _MIN_SPAN_S
        long_absent = self._last - self._last_ordinary >= _SILENCE_S
        self.proven = bool((conclusive or widespread) and long_absent)


class FeedHealth:
    """Judges one feed. `summary.faults` holds what is wrong with it now."""

    def __init__(self, summary: FeedSummary) -> None:
        self.summary = summary
        self._two_way, self._counted = _Absence(), _Absence()
        self._timeless = 0  # how many more recent flows lacked a time than had one

    def check(self, batch: Batch) -> Batch:
        """Count the flows, and return those that can be scored."""
        self.summary.add(batch)
        ends = batch["ts"] + batch["duration"]
        wrong = self._lack_time(batch) | self._lack_counts(batch, ends)
        wrong |= self._lack_direction(batch, ends)
        self._set("no packet counts", self._counted.proven)
        self._set("one direction", self._two_way.proven)
        if not wrong.any():
            return batch
        self.summary.withheld += int(wrong.sum())
        return select(batch, ~wrong)

    def _lack_time(self, batch: Batch) -> _Mask:
        timeless: _Mask = abs(batch["ts"]) <= 14 * 3600
        if not (timeless.any() or self._timeless):
            return timeless
        timeless &= batch["ts"] % 900 == 0  # the start of 1970, in any time zone
        lead = self._timeless + 2 * int(timeless.sum()) - len(timeless)
        self._timeless = min(max(lead, 0), _MAX_TIMELESS)
        if self._timeless >= _MIN_TIMELESS or not self._timeless:
            self._set("no times", self._timeless > 0)
        return timeless & ("no times" in self.summary.faults)

    def _lack_counts(self, batch: Batch, ends: Floats) -> _Mask:
        # Zeek counts no packet with a bad checksum, and real floods are sent with those.
        empty: _Mask = (batch["src_packets"] == 0) & (batch["dst_packets"] == 0)
        suspect = self._counted.since_ordinary(~empty, ends)
        if not empty.any():
            return empty
        impossible: _Mask = empty & (batch["src_bytes"] + batch["dst_bytes"] > 0)
        conclusive = bool((impossible & suspect).any())
        self._counted.add(batch["src_ip"][suspect], ends[suspect], conclusive=conclusive)
        return impossible | (suspect & self._counted.proven)

    def _lack_direction(self, batch: Batch, ends: Floats) -> _Mask:
        suspect = self._two_way.since_ordinary(two_way(batch), ends)
        if not suspect.any():
            return suspect
        packets = batch["src_packets"]
        tcp = (batch["proto"] == "tcp") & (packets > 0)
        bare = tcp & (batch["src_bytes"] <= _SYN_BYTES * packets)
        # TCP sends data only after an answer, and a reply follows only a request.
        data = suspect & tcp & ~bare & (packets > 1)
        replies = suspect & (packets == 0) & (batch["dst_packets"] > 0)
        self._two_way.add_conversations(batch["dst_ip"][data], packets[data])
        self._two_way.add_conversations(batch["src_ip"][replies], batch["dst_packets"][replies])
        self._two_way.add(batch["src_ip"][data], ends[data])
        self._two_way.add(batch["dst_ip"][replies], ends[replies])
        if not self._two_way.proven:
            return np.zeros_like(suspect)
        # A scan's or SYN flood's flows look the same from either kind of sensor.
        probes = bare & (packets == 1) & ~from_server(batch)
        withheld: _Mask = suspect & ~probes
        return withheld

    def _set(self, fault: str, active: bool) -> None:
        if active:
            self.summary.faults[fault] = FAULTS[fault]
        else:
            self.summary.faults.pop(fault, None)


class Feed:
    """Reads files for detection or learning: flows that a sensor's fault distorts are withheld.

    Args:
        options: As for `read_flows`.

    Attributes:
        summary: What the files held. Its `faults` are all that were found.
    """

    def __init__(self, on_problem: OnProblem = log_problem, **options: Any) -> None:
        self._options = {"names": NameTable(), **options}
        self.summary = FeedSummary()
        self._on_problem = on_problem

    def read(self, source: Source | Captures, *, most_flows: float = np.inf) -> Iterator[Batch]:
        """As `read_flows`. Each fault is reported once, however many files have it.

        Args:
            most_flows: Stop after the batch that reaches this many.
        """
        name, own = source_name(source), FeedSummary()
        health, faulty = FeedHealth(own), False
        try:
            for batch in read_flows(
                source, FLOWS, on_problem=self._on_problem, summary=own, **self._options
            ):
                batch = health.check(batch)
                faulty = faulty or bool(own.faults)
                for fault, message in own.faults.items():
                    if fault not in self.summary.faults:
                        self.summary.faults[fault] = message
                        self._on_problem(Problem(name, message))
                if len(batch["ts"]):
                    yield batch
                if own.flows >= most_flows:
                    break
        finally:
            self.summary.include(own)
        if own.withheld and not faulty:
            message = f"left out {counted(own.withheld, 'flow')} with bytes but no packets"
            self._on_problem(Problem(name, message, own.withheld))

    def read_all(self, sources: Iterable[Source]) -> Iterator[Batch]:
        """One file after another.

        Raises:
            InputError: A file cannot be read, or none holds a flow.
        """
        names = []
        for source in as_streams(sources):
            names.append(source_name(source))
            yield from self.read(source)
        if not self.summary.flows:
            raise InputError(f"{', '.join(names[:3])}: holds no flows")
