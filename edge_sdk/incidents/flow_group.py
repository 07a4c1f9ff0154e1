"""One open incident's flows and changes, and the tests of which further flows belong to it."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.behaviours import Standing
from edge_sdk.devices.measures import DAY, HOUR, MINUTE
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.changes import Change, Key
from edge_sdk.incidents.devices import among
from edge_sdk.incidents.events import LISTED, IncidentKind
from edge_sdk.incidents.flagged import Rows
from edge_sdk.incidents.tally import ValueCounts

QUIET_S = 600.0
"""An attack's incident closes after this long without a flow, unless its rhythm is slower."""

_QUIET_CALLS, _LONGEST_QUIET_S = 3, 4 * DAY
_EARLY_FLOWS = 4  # too few to tell the class by
_OF_ONE_PEER = ("beacon", "exfiltration")  # two of these are two attacks, even on one port

Mask = NDArray[np.bool_]


@dataclass(eq=False, slots=True)
class FlowGroup:
    """The flows and changes that have one cause.

    Attributes:
        until: When it closes, unless more joins it.
        unsuspected: The flows that are only new, or that retry a server which is down.
        takes_class: It takes all the flows of its class that no other incident of its device has.
    """

    kind: IncidentKind
    unknown_source: bool
    clock: float
    until: float = 0.0
    suspected: ValueCounts = field(default_factory=ValueCounts)
    unsuspected: ValueCounts = field(default_factory=ValueCounts)
    changes: dict[Key, Change] = field(default_factory=dict)
    events: list[str] = field(default_factory=list)
    subjects: dict[str, None] = field(default_factory=dict)
    keys: list[Key] = field(default_factory=list)
    takes_class: bool = False
    only_strays: bool = True

    @property
    def flows(self) -> int:
        return self.suspected.flows + self.unsuspected.flows

    @property
    def main(self) -> ValueCounts:
        """The flows that it is chiefly about."""
        return self.suspected if self.suspected.flows else self.unsuspected

    @property
    def class_(self) -> str:
        return self.suspected.main("class") if self.suspected.flows else ""

    @property
    def has_many_sources(self) -> bool:
        return self.kind == "noise" or (self.unknown_source and len(self.main["host"]) > LISTED)

    def add(self, flows: Batch, rows: Rows) -> None:
        suspected = flows["suspected"][rows]
        for tally, part in (self.suspected, rows[suspected]), (self.unsuspected, rows[~suspected]):
            if len(part):
                tally.add(flows, part)
        self.only_strays &= bool(flows["stray"][rows].all())
        self.clock = max(self.clock, float(flows["clock"][rows].max()))
        if self.kind == "noise":
            self.until = self.clock + DAY
        elif self.suspected.flows:
            # The detector may flag only some of a pattern's calls.
            rows = rows[suspected | among(flows["other"][rows], self.suspected["other"])]
            if len(rows):
                quiet = max(_QUIET_CALLS * float(flows["rhythm"][rows].max()), QUIET_S)
                quiet = max(quiet, HOUR * flows["hourly"][rows].any())
                quiet = max(quiet, DAY * flows["recurs"][rows].any())
                self.until = max(self.until, self.clock + min(quiet, _LONGEST_QUIET_S))

    def attack_rows(self, flows: Batch, rows: Rows) -> Mask:
        """Which of one device's suspected rows belong here."""
        others, classes = flows["other"][rows], flows["class"][rows]
        matches, subject = self.scan_rows(flows, rows), flows["subject"].item(rows[0])
        if not self.suspected.flows:
            if self.kind == "new device" and self.is_only_about(subject):
                matches[:] = True
            matches |= among(others, self.unsuspected["other"])
            # The first one raises it, and decides which peer it is about.
            matches[matches.argmax() + 1 :] = False
            return matches
        tally, same_class = self.suspected, classes == self.class_
        if subject not in tally["subject"]:  # it only shares a change with the flagged device
            matches[:] = same_class & among(others, tally["other"]) & (self.class_ != "scan")
            return matches
        if self.only_strays:  # a slow scan's first probes get another class
            matches |= classes == "scan"
        if self.takes_class:
            matches |= same_class
            return matches
        if tally.is_mostly_one("other"):
            matches |= others == tally.main("other")
        matches |= same_class & among(others, tally["other"])
        if self.class_ == "scan":
            matches |= same_class
        elif self.class_ not in _OF_ONE_PEER:
            matches |= same_class & (flows["dst_port"][rows] == tally.main("dst_port"))
        return matches

    def scan_rows(self, flows: Batch, rows: Rows) -> Mask:
        """A scan's first flows, and a few later ones, get another class or none."""
        is_early = 0 < self.flows < _EARLY_FLOWS and self.only_strays
        if not (is_early or self.class_ == "scan"):
            return np.zeros(len(rows), bool)
        is_scan = flows["suspected"][rows] & (flows["class"][rows] == "scan")
        soon = flows["clock"][rows] <= self.clock + MINUTE
        matches: Mask = soon & (flows["stray"][rows] | is_scan)
        return matches

    def later_rows(self, flows: Batch, rows: Rows) -> Mask:
        """Which of one device's unsuspected rows repeat what it has reported."""
        others = flows["other"][rows]
        matches = among(others, self.unsuspected["other"]) | among(others, self.suspected["other"])
        if self.kind == "finding":
            matches |= flows["standing"][rows] == Standing.FINDING
        return matches

    @property
    def is_shared_change(self) -> bool:
        return self.kind == "change" and len(self.subjects) > 1

    def is_only_about(self, device: str) -> bool:
        return next(iter(self.changes.values())).devices.keys() == {device}
