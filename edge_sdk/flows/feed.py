"""Tells a sensor's fault from what devices did, so that the fault raises no incidents."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.flows._direction import from_server
from edge_sdk.flows.batches import select
from edge_sdk.flows.layout import FLOWS, Batch
from edge_sdk.flows.names import NameTable
from edge_sdk.flows.problems import OnProblem, Problem, log_problem
from edge_sdk.flows.reader import Source, read_flows, source_name
from edge_sdk.flows.summary import FeedSummary, two_way
from edge_sdk.text import counted

FAULTS = {
    "one direction": (
        "the sensor sees one direction only, so only failed TCP connections are scored: "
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

_MIN_PATHS = 3
_MIN_SPAN_S = 30
_SILENCE_S = 300
"""How long a feed that has had two-way flows must go without any."""
_BARE_PACKET_BYTES = 80
"""An IPv6 SYN with the usual options."""
_MIN_BLANKS = 2


class FeedHealth:
    """Judges one feed. `summary.faults` holds what is wrong with it now.

    Traffic cannot remove a record's time or counts, or the two-way flows of other devices. Every
    verdict rests on one of those, so an attacker cannot bring it about by adding flows.
    """

    def __init__(self, summary: FeedSummary) -> None:
        self.summary = summary
        self._last_two_way = -np.inf
        # Since then: one-way flows that must have had an answer.
        self._witnesses: set[object] = set()
        self._first_witness, self._last_witness = np.inf, -np.inf
        self._blanks = {"no times": 0, "no packet counts": 0}

    def check(self, batch: Batch) -> Batch:
        """Count the flows, and return those that can be scored."""
        self.summary.add(batch)
        # The start of 1970, in any time zone.
        timeless = abs(batch["ts"]) <= 14 * 3600
        if timeless.any():
            timeless &= batch["ts"] % 900 == 0
        countless = (batch["src_packets"] == 0) & (batch["dst_packets"] == 0)
        self._judge_blanks("no times", timeless)
        self._judge_blanks("no packet counts", countless)
        wrong = countless | self._one_direction(batch)
        if "no times" in self.summary.faults:
            wrong |= timeless
        if not wrong.any():
            return batch
        self.summary.withheld += int(wrong.sum())
        return select(batch, ~wrong)

    def _judge_blanks(self, fault: str, blank: _Mask) -> None:
        """The fault is raised while nearly all recent flows are blank, and ends once few are."""
        if not (blank.any() or self._blanks[fault]):
            return
        blanks = int(blank.sum())
        lead = self._blanks[fault] + blanks - (len(blank) - blanks)
        self._blanks[fault] = lead = min(max(lead, 0), 1000)
        if lead >= _MIN_BLANKS or not lead:
            self._set(fault, lead > 0)

    def _one_direction(self, batch: Batch) -> _Mask:
        """The flows that lack a direction because the sensor does."""
        ends, both = batch["ts"] + batch["duration"], two_way(batch)
        suspect = np.ones(len(ends), bool)
        if both.any():
            last = len(both) - 1 - int(both[::-1].argmax())
            suspect[: last + 1] = False
            self._last_two_way = ends[both].max()
            self._witnesses.clear()
            self._first_witness, self._last_witness = np.inf, -np.inf
            self._set("one direction", False)
        if not suspect.any():
            return suspect
        tcp, packets = batch["proto"] == "tcp", batch["src_packets"]
        bare = tcp & (packets > 0) & (batch["src_bytes"] <= _BARE_PACKET_BYTES * packets)
        if "one direction" not in self.summary.faults:
            # TCP sends data only after an answer, and a reply follows only a request.
            replies = suspect & (packets == 0) & (batch["dst_packets"] > 0)
            data = suspect & tcp & ~bare & (packets > 1)
            if not self._is_proven(batch, data, replies, ends):
                return np.zeros(len(ends), bool)
            self._set("one direction", True)
        # A scan's or SYN flood's flows look the same from either kind of sensor.
        attempts = bare & (packets <= 3) & ~from_server(batch)
        withheld: _Mask = suspect & ~attempts
        return withheld

    def _is_proven(
        self, batch: Batch, data: _Mask, replies: _Mask, ends: NDArray[np.float64]
    ) -> bool:
        if not (witness := data | replies).any():
            return False
        if len(self._witnesses) < _MIN_PATHS:  # the hosts that sent what was seen
            self._witnesses.update(batch["src_ip"][data], batch["dst_ip"][replies])
        self._first_witness = min(self._first_witness, ends[witness].min())
        self._last_witness = max(self._last_witness, ends[witness].max())
        return bool(
            len(self._witnesses) >= _MIN_PATHS
            and self._last_witness - self._first_witness >= _MIN_SPAN_S
            and self._last_witness - self._last_two_way >= _SILENCE_S
        )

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

    def read(self, source: Source, *, most_flows: float = np.inf) -> Iterator[Batch]:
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
            message = f"left out {counted(own.withheld, 'flow')} of no packets"
            self._on_problem(Problem(name, message, own.withheld))

    def read_all(self, sources: Iterable[Source]) -> Iterator[Batch]:
        """One file after another.

        Raises:
            InputError: A file cannot be read, or none holds a flow.
        """
        names = []
        for source in sources:
            names.append(source_name(source))
            yield from self.read(source)
        if not self.summary.flows:
            raise InputError(f"{', '.join(names[:3])}: holds no flows")
