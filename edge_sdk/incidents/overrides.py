"""Overrides the detector's actions by evident patterns, rules, the allow-list and answers."""

from collections.abc import Iterable
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.costs import ALERT, PASS, REFER
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import Standing
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.devices import Directory
from edge_sdk.incidents.events import SEVERITIES
from edge_sdk.incidents.patterns import Pattern
from edge_sdk.incidents.reports import VIOLATION
from edge_sdk.incidents.rule_check import RuleResults
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.rulings import Rulings
from edge_sdk.incidents.site import LoadedSite

RETRIES = "retries to a known server that does not answer"


class Overrides:
    """Changes the columns of flagged flows in place.

    Args:
        counts: Where it counts the flows that it suppresses, by reason.
    """

    def __init__(self, counts: dict[str, int]) -> None:
        self.rulings, self._counts = Rulings(), counts

    def apply_patterns(self, flows: Batch, patterns: Iterable[Pattern]) -> None:
        """Refer those of their flows that the detector has passed."""
        passed = ~flows["suspected"]
        for pattern in patterns:
            rows = passed & np.isin(flows["row"], pattern.rows)
            flows["class"][rows], flows["remark"][rows] = pattern.class_, pattern.remark
            flows["action"][rows], flows["suspected"][rows] = REFER, True
            flows["least_severity"][rows] = SEVERITIES.index("medium")

    def apply_site_rules(
        self, flows: Batch, site: LoadedSite, ruled: RuleResults, baseline: Baseline
    ) -> None:
        broken, windows = ruled.broken[flows["row"]], ruled.maintenance[flows["row"]]
        for number in set(broken.tolist()) - {-1}:
            violation, rows = site.violations[number], broken == number
            flows["remark"][rows] = f"This breaks {violation.rule}."
            least = SEVERITIES.index(violation.severity)
            flows["least_severity"][rows] = flows["least_severity"][rows].clip(min=least)
            # Answers and allow rules go by class, so a fleet's rule must not change a suspect's.
            keeps_class = flows["action"] == ALERT if violation.is_own else flows["suspected"]
            renamed = rows & ~keeps_class
            flows["class"][renamed], flows["action"][renamed] = VIOLATION, REFER
            flows["suspected"][rows], flows["retry"][rows] = True, False
        # The last element stands for -1, which is no violation.
        breaks_own = np.array([*(each.is_own for each in site.violations), False])[broken]
        for rule in site.fleet_allow:
            covered = rule.covers(flows, site.directory, date.today())
            self._suppress(flows, covered & ~breaks_own, rule.reason)
        for reason in set(windows.tolist()) - {""}:
            self._suppress(flows, windows == reason, reason)
        # A change that began in maintenance is reported with its first flow afterwards.
        unreported = flows["slot"][(windows != "") & flows["changed"]]
        (later,) = (np.isin(flows["slot"], unreported) & (windows == "")).nonzero()
        slots, firsts = np.unique(flows["slot"][later], return_index=True)
        flows["changed"][later[firsts]] = True
        baseline.report_again(np.setdiff1d(unreported, slots))
        flows["changed"][windows != ""] = False

    def apply(
        self, flows: Batch, allowed: Iterable[Rule], directory: Directory, baseline: Baseline
    ) -> None:
        today, count = date.today(), len(flows["row"])
        flows["confirmed"] = np.zeros(count, bool)
        for rule in allowed:
            self._suppress(flows, rule.covers(flows, directory, today), rule.reason)
        matches = list(self.rulings.matches(flows, today))
        for ruling, rows in matches:
            flows["confirmed"][rows] |= ruling.answer.verdict == "attack"
            if class_ := ruling.answer.attack_class:
                flows["class"][rows] = class_
        outgrown = np.zeros(count, bool)
        for ruling, rows in matches:
            rows = rows[~flows["confirmed"][rows] & (flows["action"][rows] != PASS)]
            if len(rows):
                within = self.rulings.within_volume(ruling, flows, rows)
                self._suppress(flows, rows[within], ruling.reason)
                outgrown[rows[~within]] = True
                flows["remark"][rows[~within]] = f"It has grown tenfold since {ruling.reason}."
                if ruling.answer.verdict == "benign" and within.all():
                    baseline.accept(np.unique(flows["slot"][rows]))
        flows["suspected"] |= flows["confirmed"] | outgrown
        # So that an allowed change is reported if it outlasts the rule or answer.
        baseline.report_again(flows["slot"][flows["changed"] & (flows["action"] == PASS)])
        retries = flows["retry"] & (flows["standing"] == Standing.OUTSIDE) & ~flows["confirmed"]
        self._suppress(flows, retries, RETRIES)

    def _suppress(self, flows: Batch, rows: NDArray[Any], reason: str) -> None:
        self.count(reason, int(np.count_nonzero(flows["action"][rows] != PASS)))
        flows["action"][rows] = PASS

    def count(self, reason: str, count: int) -> None:
        if count:
            self._counts[reason] = self._counts.get(reason, 0) + count
