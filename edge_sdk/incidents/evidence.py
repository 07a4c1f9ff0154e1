"""Weighs an open incident's flows: its strongest examples, and whether it is an intrusion."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace

from edge_sdk.detect.costs import ALERT
from edge_sdk.detect.ensemble import EnsembleScores
from edge_sdk.devices.behaviours import is_unusual
from edge_sdk.features.grid import Cells
from edge_sdk.flows.flow import Flow
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.events import Example, Incident
from edge_sdk.incidents.flagged import Rows
from edge_sdk.incidents.flow_group import FlowGroup

_EVIDENCE_ROWS = 32
_GATE_TRIES = 4
_MAX_REMARKS = 3


@dataclass(slots=True)
class Evidence:
    """What triage has decided about a group, and what has been reported of it.

    Attributes:
        factor: On the cost of a miss, for its most critical device.
        unusual: A suspected flow is new for its device, even as roaming, or outside its envelope.
        new_access: It has a first session with a login or file sharing service.
        least_severity: An index into `SEVERITIES`, from the rules that it breaks.
        remarks: Sentences on the rules that it breaks and the answers that it has outgrown.
        background: Returns a sentence on what else the device has done.
    """

    cells: Cells
    most_examples: int
    p: float = 0.0
    factor: float = 0.0
    novel: bool = False
    unusual: bool = False
    least_severity: int = 0
    new_access: bool = False
    is_intrusion: bool = False
    is_referred: bool = False
    examples: list[Example] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    background: Callable[[], str] | None = None
    explained_at: int = 0  # flows
    tries: int = 0  # at the faithfulness gate
    tried_at: int = 0  # flows
    reported: Incident | None = None
    reported_at: float = 0.0
    reported_outline: object = None
    reported_subjects: int = 0

    def add(self, group: FlowGroup, flows: Batch, rows: Rows, scores: EnsembleScores) -> None:
        """Weigh the rows that have just joined the group."""
        self.factor = max(self.factor, float(flows["factor"][rows].max()))
        self.novel |= bool(flows["novel"][rows].any())
        if group.suspected.flows:
            rows = rows[flows["suspected"][rows]]
            if not len(rows):
                return
            if group.suspected.flows == len(rows):  # what was only new is no evidence of an attack
                self.cells, self.examples = self.cells[:0], []
        room, cells = _EVIDENCE_ROWS - len(self.cells), scores.cells
        if room and self.cells.shape[1:] == cells.shape[1:]:
            places = flows["row"][rows[:: -(-len(rows) // room)]]
            self.cells = np.concatenate([self.cells, cells[places]])
        if not group.suspected.flows:
            if group.kind != "outage":
                self.p = max(self.p, float(flows["p"][rows].max()))
            self.examples = self.examples or [_example(flows, rows.item(0))]
            return

        best = int(rows[flows["p"][rows].argmax()])
        self.p = max(self.p, flows["p"].item(best))
        self.unusual |= bool(is_unusual(flows["standing"][rows]).any())
        self.new_access |= bool(flows["new_access"][rows].any())
        remarks = dict.fromkeys([*self.remarks, *flows["remark"][rows].tolist()])
        self.remarks = list(filter(None, remarks))[:_MAX_REMARKS]
        self.least_severity = max(self.least_severity, int(flows["least_severity"][rows].max()))
        self.is_intrusion |= bool(flows["confirmed"][rows].any())
        alerts, count = rows[flows["action"][rows] == ALERT], group.suspected.flows
        # The faithfulness gate: an alert needs an explanation that is faithful to the detector.
        # Each try waits for more flows, so that an attack's first flows cannot use them all.
        may_try = self.tries < _GATE_TRIES and count >= 4 * self.tried_at
        if len(alerts) and may_try and not self.is_intrusion:
            self.tries, self.tried_at = self.tries + 1, count
            strongest = int(alerts[flows["p"][alerts].argmax()])
            self.is_intrusion = self._explain(count, flows, strongest, scores)
        if len(self.examples) < self.most_examples and count >= 10 * self.explained_at:
            self._explain(count, flows, best, scores)
        if self.is_intrusion:
            scores.baseline.convict(flows["slot"][rows])

    def _explain(self, count: int, flows: Batch, row: int, scores: EnsembleScores) -> bool:
        """Add an example. Returns whether its explanation is faithful."""
        self.explained_at, example, faithful = count, _example(flows, row), False
        if example.p:  # or else there is no detector
            explanation, faithful = scores.explain(flows["row"].item(row))
            example = replace(example, top=explanation.top, faithfulness=explanation.faithfulness)
        strongest = sorted([example, *self.examples], key=lambda each: -each.p)
        self.examples = strongest[: self.most_examples]
        return faithful


def _example(flows: Batch, row: int) -> Example:
    parts: dict[str, Any] = {n: flows[n].item(row) for n in Flow.__struct_fields__ if n in flows}
    return Example(Flow(**parts), round(flows["p"].item(row), 6), [], 0)
