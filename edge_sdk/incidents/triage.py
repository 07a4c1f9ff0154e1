"""Decides what to do with scored flows, and reports the flagged ones as explained incidents."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_sdk.detect.costs import PASS, REFER, Costs
from edge_sdk.detect.ensemble import Ensemble, EnsembleScores
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import Standing
from edge_sdk.flows.batches import select, text_column
from edge_sdk.flows.flow import stack_flows
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.changes import Change, ChangeMaker
from edge_sdk.incidents.devices import MISS_FACTORS, Directory
from edge_sdk.incidents.events import Notice
from edge_sdk.incidents.flagged import Rows, name_ends, standing_columns
from edge_sdk.incidents.flow_group import QUIET_S
from edge_sdk.incidents.overrides import Overrides
from edge_sdk.incidents.patterns import Pattern, find_patterns
from edge_sdk.incidents.reporter import IncidentWithRows, Reporter, TriageCounts
from edge_sdk.incidents.rule_check import RuleCheck, RuleResults
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.rulings import Ruling
from edge_sdk.incidents.site import LoadedSite
from edge_sdk.incidents.site_rules import SiteRules

DAY_S = 86_400
REPEATS = "repeats of a change that was already reported"

_STEP_S = QUIET_S / 2  # a batch may span days, and is grouped this much at a time
_CONFIDENCE_BINS = 200  # of the absolute log-odds, in tenths


class SitePolicy(SiteRules, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The site's settings that affect triage.

    Attributes:
        referrals_a_day: A day's costliest referrals, up to this many, come first in review.
        coverage: The share of flows decided without an analyst. The others are referred.
    """

    costs: Costs = Costs()
    referrals_a_day: Annotated[int, Meta(ge=0)] = 20
    coverage: Annotated[float, Meta(ge=0.5, le=1)] = 1.0


class TriageContext(NamedTuple):
    """A snapshot of everything that triage depends on and other threads may change.

    Attributes:
        allowed: Rules in addition to the policy's allow-list.
        rulings: Analysts' answers. Give the same sequence for as long as they are the same.
        leases: Address to MAC, from DHCP.
        site: The policy's rules with their files read. By default, they are read on `use`.
    """

    policy: SitePolicy
    allowed: Sequence[Rule] = ()
    rulings: Sequence[Ruling] = ()
    leases: Mapping[str, str] = {}
    site: LoadedSite | None = None


class Triage:
    """Decides, groups and explains one stream. Use it from one thread.

    Args:
        site: As in `TriageContext`.
        explanations: The most explained flows that an incident shows. The faithfulness gate may
            try a few more, so that a small budget cannot keep an attack a referral.
        most_open: The limit on open incidents, besides each known device's first few.
        referrals_today: How many of the day's referrals were made before a restart.
        live: The caller reports the passing of time through `elapse`. In a file, only the
            flows' own times pass.

    Attributes:
        actions: For each flow of the last batch, its index into `ACTIONS`.
        notices: What the caller has yet to report. It empties the list.
    """

    def __init__(
        self,
        policy: SitePolicy,
        *,
        site: LoadedSite | None = None,
        explanations: int = 3,
        most_open: int = 512,
        referrals_today: int = 0,
        live: bool = False,
    ) -> None:
        self.counts = TriageCounts()
        self.site = site or LoadedSite(policy)
        self._check: RuleCheck | None = None
        self.actions = np.zeros(0, np.uint8)
        self.notices: list[Notice] = []
        self._reporter = Reporter(
            self.counts,
            explanations=explanations,
            most_open=most_open,
            referrals_today=referrals_today,
        )
        self._live, self._overrides = live, Overrides(self.counts.suppressed)
        self._rulings = self._overrides.rulings
        self._confidence = np.zeros(_CONFIDENCE_BINS, np.int64)
        self._now, self._offset = 0.0, 0.0
        self._context = TriageContext(policy)
        self._set_policy(policy)

    def use(self, context: TriageContext) -> None:
        """Judge later batches in this context. Open incidents stay open, unless answered."""
        is_new = context.policy is not self._context.policy
        site = context.site or (LoadedSite(context.policy) if is_new else self.site)
        if is_new or site is not self.site:
            self.site = site
            self._set_policy(context.policy)
        self._context = context
        if context.rulings is not self._rulings.all:
            self._rulings.replace(context.rulings)
            # What the answer does not cover must not join an incident that nobody reads again.
            settled = {each.id for each in context.rulings if each.answer.verdict != "attack"}
            self._reporter.close(settled)

    def prepare(self, baseline: Baseline) -> int:
        """Give the baseline what the site states. Call it after `use`, and before scoring.

        Returns:
            How many behaviours it took back, because their answers were withdrawn.
        """
        self.site.configure(baseline, self._context.leases)
        return self._rulings.retract_undone(baseline, self._directory)

    @property
    def _directory(self) -> Directory:
        return self.site.directory

    def _rule_check(self, baseline: Baseline) -> RuleCheck:
        if not (self._check and self._check.site is self.site and self._check.baseline is baseline):
            self._check = RuleCheck(self.site, baseline)
        return self._check

    def _set_policy(self, policy: SitePolicy) -> None:
        costs, reporter = policy.costs, self._reporter
        reporter.directory, reporter.miss_cost = self._directory, costs.miss
        reporter.referrals_a_day = policy.referrals_a_day
        self._costs = {f: replace(costs, miss=costs.miss * f) for f in MISS_FACTORS.values()}
        miss = costs.miss * max([1, *self._directory.factors.values()])
        self._least_p = min(costs.referral / miss, costs.false_alarm / (costs.false_alarm + miss))

    @property
    def open(self) -> int:
        return self._reporter.open

    def take(self, batch: Batch, scores: EnsembleScores) -> list[IncidentWithRows]:
        """The incidents that this batch opens, changes enough to report, or closes."""
        clock = self._times(batch)
        uncertain = self._uncertain(scores.p)
        noticed = scores.novel | uncertain | (scores.p >= self._least_p)
        if ruled := self._rule_check(scores.baseline).check(batch, scores.assessment):
            noticed |= ruled.broken >= 0
        for pattern in (patterns := find_patterns(batch, scores.assessment)):
            noticed[pattern.rows] = True
        self.actions, flows = np.full(len(clock), PASS, np.uint8), {"clock": clock[:0]}
        if noticed.any():
            more = {"clock": clock, "uncertain": np.broadcast_to(uncertain, len(clock))}
            flows = self._decide(batch | more, noticed.nonzero()[0], scores, ruled, patterns)
        if len(flows["clock"]) or scores.assessment.events:
            self._group(flows, scores, clock.item(0))
        self.counts.flows += len(clock)
        return self.elapse(0)

    def take_announcements(self, ensemble: Ensemble) -> list[IncidentWithRows]:
        """The incidents from announcements that no flow has followed, such as a takeover."""
        baseline = ensemble.baseline
        if baseline.observer.is_behind:
            baseline.observer.catch_up(baseline.clock)
            scores = ensemble.score(stack_flows([]))
            if events := scores.assessment.events:
                self._now = self._now or min(each.ts for each in events)  # if no flow has set it
                self._group({"clock": np.zeros(0)}, scores, self._now)
        return self.elapse(0)

    def elapse(self, seconds: float) -> list[IncidentWithRows]:
        """Let time pass, and close the incidents that have gone quiet."""
        self._now += seconds
        self._reporter.advance(self._now)
        return self._reporter.take_reports()

    def close_all(self) -> list[IncidentWithRows]:
        self._reporter.advance(np.inf)
        return self._reporter.take_reports()

    def _times(self, batch: Batch) -> NDArray[np.float64]:
        """A clock for each row that never runs backwards, as start times in a log do."""
        starts = batch["ts"]
        following = np.append(starts[1:], starts[-1])
        starts = np.where(starts - following > DAY_S, following, starts)  # one wrong time
        if not self._live and (starts + batch["duration"]).max() + self._offset < self._now - 3600:
            self._offset = self._now + QUIET_S + 1 - starts.min()  # an earlier file, or a bad time
        clock: NDArray[np.float64] = np.maximum.accumulate(starts + self._offset)
        np.maximum(clock, self._now, out=clock)
        self._now = float(clock[-1])
        return clock

    def _uncertain(self, p: NDArray[np.float64]) -> NDArray[np.bool_] | bool:
        """The entropy gate. Entropy falls as the log-odds leave zero, so they rank alike."""
        if self._context.policy.coverage == 1:
            return False
        p = p.clip(1e-12, 1 - 1e-12)
        bins = (10 * abs(np.log(p / (1 - p)))).astype(np.intp).clip(max=_CONFIDENCE_BINS - 1)
        self._confidence += np.bincount(bins, minlength=_CONFIDENCE_BINS)
        shares = self._confidence.cumsum() / self._confidence.sum()
        uncertain: NDArray[np.bool_] = shares[bins] <= 1 - self._context.policy.coverage
        return uncertain

    def _decide(
        self,
        batch: Batch,
        rows: Rows,
        scores: EnsembleScores,
        ruled: RuleResults | None,
        patterns: list[Pattern],
    ) -> Batch:
        """The flagged flows, with each one's `action` under the costs, rules and answers."""
        flows, directory = select(batch, rows), self._directory
        flows |= {"row": rows, "p": scores.p[rows], "class": scores.attacks(rows)}
        flows["slot"] = scores.assessment.slots[rows]
        flows |= name_ends(flows, scores.baseline, directory)
        flows |= standing_columns(scores.assessment, rows, flows["conversed"])
        factors = np.ones(len(rows))
        if directory.factors:
            ends = (("host", "src_ip"), ("peer", "dst_ip"))
            source, target = (directory.miss_factors(flows[a], flows[b]) for a, b in ends)
            factors = np.nan_to_num(np.fmax(source, target), nan=1)
        actions = np.empty(len(rows), np.intp)
        for factor in set(factors.tolist()):
            chosen = factors == factor
            actions[chosen] = self._costs[factor].decide(flows["p"][chosen])
        novel = scores.novel[rows]
        is_new = np.isin(flows["standing"], (Standing.NEW, Standing.FINDING))
        actions[flows["uncertain"] & ((actions == PASS) | ~novel)] = REFER
        # A bundle of version 0.1 calls a flow novel by its shape, and refers it.
        flows["suspected"] = (actions != PASS) | (novel & ~is_new)
        actions[novel & (actions == PASS)] = REFER
        # The detector sees its source's fan-out, and so calls such a flow a scan too.
        apart = flows["beside_scan"] & (flows["class"] == "scan")
        flows["class"][apart] = np.where(flows["period"][apart] > 0, "beacon", "other").tolist()
        # One such session shows the detector too little, and is how an intruder spreads.
        flows["class"][flows["new_access"] & ~flows["suspected"]] = "remote access"
        flows["suspected"] |= flows["new_access"]
        flows |= {"action": actions, "factor": factors, "novel": novel}

        flows |= {"remark": text_column("", len(rows)), "least_severity": np.zeros(len(rows), int)}
        self._overrides.apply_patterns(flows, patterns)
        if ruled:
            self._overrides.apply_site_rules(flows, self.site, ruled, scores.baseline)
        allowed = (*self._context.policy.allow, *self._context.allowed)
        self._overrides.apply(flows, allowed, directory, scores.baseline)
        flagged = actions != PASS
        self.counts.flagged += int(np.count_nonzero(flagged))
        self.actions[rows] = actions
        return flows if flagged.all() else select(flows, flagged)

    def _group(self, flows: Batch, scores: EnsembleScores, began: float) -> None:
        groups, changes = self._reporter.groups, ChangeMaker(scores.baseline, self._directory)
        events = self._changes_of(scores, changes)
        times = np.clip([change.ts + self._offset for change in events], began, self._now)
        clock, row, event = flows["clock"], 0, 0
        while row < len(clock) or event < len(events):
            start = min(*clock[row : row + 1], *times[event : event + 1], np.inf)
            self._reporter.advance(start)
            groups.joined.clear()
            while event < len(events) and times[event] <= start + _STEP_S:
                groups.add_event(events[event], times.item(event))
                event += 1
            rows = np.arange(row, row := int(clock.searchsorted(start + _STEP_S, "right")))
            if len(rows):
                groups.sort(flows, rows, changes)
            left = len(rows)
            for group, parts in groups.joined.items():
                rows = np.sort(np.concatenate([rows[:0], *parts]))
                left -= len(rows)
                self._reporter.update(group, flows, rows, scores, changes)
            self._overrides.count(REPEATS, left)
            self.notices += self._reporter.shed()

    def _changes_of(self, scores: EnsembleScores, changes: ChangeMaker) -> list[Change]:
        found, check = [], self._rule_check(scores.baseline)
        for event in sorted(scores.assessment.events, key=lambda event: event.ts):
            if event.kind == "network":
                message = f"{event.detail} is on this link, so it now counts as a home network"
                self.notices.append(Notice("home network", message, "info"))
                continue
            if event.kind in ("silent", "outage") and check.is_in_maintenance(event):
                scores.baseline.postpone(event)
                continue
            change = changes.of_event(event)
            if change.event and (ruling := self._rulings.for_event(change.event, date.today())):
                self._overrides.count(ruling.reason, 1)
            else:
                found.append(change)
        return found
