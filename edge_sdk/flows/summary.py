"""Counts what a feed of flows holds, and what was done to its records."""

import msgspec
import numpy as np

from edge_sdk.flows.layout import Batch
from edge_sdk.text import counted

_MAX_CAUSES = 32


class FeedSummary(msgspec.Struct):
    """What one or more inputs held. `str()` gives it in one line.

    Attributes:
        flows: How many were read, not counting duplicates.
        answered: Those with packets in both directions.
        named: Those whose destination has a name.
        withheld: Those that were not scored, because of a fault of the sensor.
        packets: A capture's frames. There, `duplicates` counts packets too.
        not_ip: The frames of protocols that carry no IP, such as ARP and spanning tree.
        passed_over: Valid records that are not flows, by cause.
        repaired: Flows that were corrected, by cause.
        faults: What is wrong with the sensor, by kind.
    """

    flows: int = 0
    answered: int = 0
    named: int = 0
    duplicates: int = 0
    withheld: int = 0
    packets: int = 0
    not_ip: int = 0
    passed_over: dict[str, int] = {}
    repaired: dict[str, int] = {}
    faults: dict[str, str] = {}

    def add(self, batch: Batch) -> None:
        self.flows += len(batch["ts"])
        self.answered += int(np.count_nonzero(two_way(batch)))
        if "dst_name" in batch:
            self.named += int(np.count_nonzero(batch["dst_name"]))

    def snapshot(self) -> "FeedSummary":
        """A copy, which another thread may take while this one is being counted into."""
        return msgspec.structs.replace(
            self,
            passed_over=self.passed_over.copy(),
            repaired=self.repaired.copy(),
            faults=self.faults.copy(),
        )

    def include(self, other: "FeedSummary") -> None:
        """Add the counts of another input."""
        for name in "flows", "answered", "named", "duplicates", "withheld", "packets", "not_ip":
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for cause, count in other.passed_over.items():
            self.pass_over(cause, count)
        for cause, count in other.repaired.items():
            self.repair(cause, count)

    def pass_over(self, cause: str, count: int) -> None:
        _count(self.passed_over, cause, count)

    def repair(self, cause: str, count: int) -> None:
        _count(self.repaired, cause, count)

    def notes(self) -> dict[str, str]:
        """A message for each kind of thing that the reader did, by kind."""
        notes = {}
        if self.passed_over:
            notes["passed over"] = f"passed over {_by_cause(self.passed_over, 'record')}"
        if self.duplicates:
            notes["duplicates"] = f"left out {counted(self.duplicates, 'duplicate record')}"
        if self.repaired:
            notes["repaired"] = f"repaired {_by_cause(self.repaired, 'flow')}"
        return notes

    def lines(self) -> list[str]:
        """The summary, and then whatever else happened, except the faults."""
        notes = [note for kind, note in self.notes().items() if kind != "duplicates"]
        withheld = [f"did not score {counted(self.withheld, 'flow')}"] if self.withheld else []
        return [str(self), *notes, *withheld]

    def __str__(self) -> str:
        flows = max(self.flows, 1)
        return (
            f"{counted(self.flows, 'flow')}, {self.answered / flows:.0%} answered, "
            f"{self.named / flows:.0%} named, {counted(self.duplicates, 'duplicate')}"
        )


def two_way(batch: Batch) -> np.typing.NDArray[np.bool_]:
    both: np.typing.NDArray[np.bool_] = (batch["src_packets"] > 0) & (batch["dst_packets"] > 0)
    return both


def _count(counts: dict[str, int], cause: str, count: int) -> None:
    # A cause can quote the input, so the number of causes needs a limit.
    if cause not in counts and len(counts) >= _MAX_CAUSES:
        cause = "other causes"
    if count:
        counts[cause] = counts.get(cause, 0) + int(count)


def _by_cause(counts: dict[str, int], noun: str) -> str:
    causes = sorted(counts, key=lambda cause: (-counts[cause], cause))
    each = ", ".join(f"{cause} ({counts[cause]:,})" for cause in causes)
    return f"{counted(sum(counts.values()), noun)}: {each}"
