"""Decides when an open incident is reported: as it opens, changes enough, and closes."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from edge_sdk.detect.ensemble import EnsembleScores
from edge_sdk.devices.measures import DAY
from edge_sdk.features.grid import Cells
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.changes import ChangeMaker
from edge_sdk.incidents.devices import Directory
from edge_sdk.incidents.events import LISTED_DEVICES, Incident, Notice
from edge_sdk.incidents.evidence import Evidence
from edge_sdk.incidents.flagged import Rows
from edge_sdk.incidents.flow_group import FlowGroup
from edge_sdk.incidents.grouping import FlowGroups
from edge_sdk.incidents.reports import State, make_incident, outline, severity_of

_UPDATE_S, _SOONEST_UPDATE_S = 3600, 10
_MORE_DEVICES_S = 300  # a vendor's update would otherwise be reported again for each device


class TriageCounts(Struct):
    """Since the start. `suppressed` counts flagged flows by why no incident has them."""

    flows: int = 0
    flagged: int = 0
    incidents: int = 0
    referrals_over_budget: int = 0
    suppressed: dict[str, int] = {}


class IncidentWithRows(NamedTuple):
    """An incident, and some of its rows, to train on once an analyst has answered."""

    incident: Incident
    cells: Cells


class Reporter:
    """Holds the evidence of each open group. The caller keeps the site's settings current."""

    directory: Directory
    miss_cost: float
    referrals_a_day: int

    def __init__(
        self, counts: TriageCounts, *, explanations: int, most_open: int, referrals_today: int
    ) -> None:
        self.groups = FlowGroups()
        self._counts, self._explanations, self._most_open = counts, explanations, most_open
        self._referrals_today = referrals_today
        self._day_began: float | None = None
        self._evidence: dict[FlowGroup, Evidence] = {}
        self._reports: list[IncidentWithRows] = []
        self._waiting_updates: dict[FlowGroup, float] = {}  # with the wait since the last report

    @property
    def open(self) -> int:
        return len(self._evidence)

    def take_reports(self) -> list[IncidentWithRows]:
        reports, self._reports = self._reports, []
        return reports

    def close(self, ids: Container[str]) -> None:
        for group, evidence in list(self._evidence.items()):
            if evidence.reported and evidence.reported.id in ids:
                self.groups.remove(group)
                self._report(group, "closed")

    def advance(self, now: float) -> None:
        """Close the incidents that have gone quiet, and report the updates that are due."""
        for group in self.groups.end_quiet(now):
            if group in self._evidence:  # a batch that failed may have left one without
                self._report(group, "closed")
        for group, wait_s in list(self._waiting_updates.items()):
            if now - self._evidence[group].reported_at >= wait_s:
                self._report(group, "updated")

    def shed(self) -> list[Notice]:
        """Close the least important incidents early. They stay in the review queue."""
        if (excess := len(self.groups.spare) - self._most_open) <= 0:
            return []
        reported = {
            g: self._evidence[g].reported for g in self.groups.spare & self._evidence.keys()
        }
        ranked = sorted((it.importance, it.id, group) for group, it in reported.items() if it)
        for *_, group in ranked[:excess]:
            self.groups.remove(group)
            self._report(group, "closed")
        message = f"over {self._most_open:,} incidents are open, so the least important close early"
        return [Notice("incident limit", message, count=excess)]

    def update(
        self,
        group: FlowGroup,
        flows: Batch,
        rows: Rows,
        scores: EnsembleScores,
        changes: ChangeMaker,
    ) -> None:
        if group not in self._evidence:
            self._evidence[group] = Evidence(scores.cells[:0].copy(), self._explanations)
            self._counts.incidents += 1
        evidence = self._evidence[group]
        if len(rows):
            evidence.add(group, flows, rows, scores)
            evidence.background = evidence.background or changes.history_at(flows["slot"][rows[0]])
        if group.events or not len(rows):
            devices = [each for change in group.changes.values() for each in change.devices.items()]
            evidence.factor = max(evidence.factor, _factor_of(devices, self.directory))
        self._count_referral(group, evidence)

        reported = evidence.reported
        if reported is None:
            self._report(group, "opened")
        elif (
            evidence.is_intrusion != (reported.action == "intrusion")
            or severity_of(group, evidence) != reported.severity
            or bool(group.suspected.flows) != bool(reported.classes)
            or group.flows >= 10 * max(reported.flows, 1)
            or (group.suspected.flows and group.clock - evidence.reported_at >= _UPDATE_S)
        ):
            self._report(group, "updated")
        elif outline(group, evidence) != evidence.reported_outline:
            self._waiting_updates[group] = _SOONEST_UPDATE_S
        elif evidence.reported_subjects < min(len(group.subjects), LISTED_DEVICES):
            self._waiting_updates.setdefault(group, _MORE_DEVICES_S)

    def _count_referral(self, group: FlowGroup, evidence: Evidence) -> None:
        if self._day_began is None:
            self._day_began = group.clock
        if group.clock - self._day_began >= DAY:
            self._day_began, self._referrals_today = group.clock, 0
        if evidence.is_referred != evidence.is_intrusion:
            return
        evidence.is_referred = not evidence.is_intrusion
        if evidence.is_referred:
            self._referrals_today += 1
            is_over = self._referrals_today > self.referrals_a_day
            self._counts.referrals_over_budget += is_over
        else:
            self._referrals_today = max(self._referrals_today - 1, 0)

    def _report(self, group: FlowGroup, state: State) -> None:
        evidence = self._evidence.pop(group) if state == "closed" else self._evidence[group]
        self._waiting_updates.pop(group, None)
        evidence.reported = make_incident(group, evidence, state, self.miss_cost)
        evidence.reported_at, evidence.reported_outline = group.clock, outline(group, evidence)
        evidence.reported_subjects = len(group.subjects)
        self._reports.append(IncidentWithRows(evidence.reported, evidence.cells))


def _factor_of(devices: list[tuple[str, str]], directory: Directory) -> float:
    local = np.array([each for each in devices if each[1]], object).reshape(-1, 2)
    factors = np.nan_to_num(directory.miss_factors(*local.T), nan=1)
    return float(factors.max()) if len(factors) else 1.0
