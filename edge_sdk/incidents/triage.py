"""Decides what to do with scored flows, and reports the flagged ones as explained incidents."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_sdk.detect.costs import PASS, REFER, Costs
from edge_sdk.detect.detector import Detector
from edge_sdk.detect.ensemble import Ensemble, EnsembleScores
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import Standing
from edge_sdk.features.grid import Cells
from edge_sdk.flows import Feed
from edge_sdk.flows.batches import even_chunks, select, text_column
from edge_sdk.flows.flow import stack_flows
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.reader import Source
from edge_sdk.incidents.changes import Change, ChangeMaker
from edge_sdk.incidents.devices import MISS_FACTORS, Directory
from edge_sdk.incidents.events import Incident, Notice
from edge_sdk.incidents.evidence import Evidence
from edge_sdk.incidents.flagged import Rows, name_ends, standing_columns
from edge_sdk.incidents.grouping import QUIET_S, FlowGroup, FlowGroups
from edge_sdk.incidents.overrides import Overrides
from edge_sdk.incidents.reports import State, make_incident, outline, severity_of
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.rulings import Ruling
from edge_sdk.incidents.site import LoadedSite, RuleCheck, RuleResults
from edge_sdk.incidents.site_rules import SiteRules

DAY_S = 86_400
REPEATS = "repeats of a change that was already reported"

_STEP_S = QUIET_S / 2  # a batch may span days, and is grouped this much at a time
_UPDATE_S, _SOONEST_UPDATE_S = 3600, 10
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
        self._referrals_today = referrals_today
        self._explanations, self._most_open, self._live = explanations, most_open, live
        self._groups, self._overrides = FlowGroups(), Overrides(self.counts.suppressed)
        self._rulings = self._overrides.rulings
        self._evidence: dict[FlowGroup, Evidence] = {}
        self._reports: list[IncidentWithRows] = []
        self._waiting_updates: dict[FlowGroup, None] = {}
        self._confidence = np.zeros(_CONFIDENCE_BINS, np.int64)
        self._now, self._offset = 0.0, 0.0
        self._baseline: Baseline | None = None
        self._day_began: float | None = None
        self._context = TriageContext(policy)
        self._set_costs(policy.costs)

    def use(self, context: TriageContext) -> None:
        """Judge later batches in this context. Open incidents stay open, unless answered."""
        is_new = context.policy is not self._context.policy
        site = context.site or (LoadedSite(context.policy) if is_new else self.site)
        if is_new or site is not self.site:
            self.site = site
            self._set_costs(context.policy.costs)
        self._context = context
        if context.rulings is not self._rulings.all:
            self._rulings.replace(context.rulings)
            if self._baseline:
                self._rulings.retract_undone(self._baseline, self._directory)
            # What the answer does not cover must not join an incident that nobody reads again.
            settled = {each.id for each in context.rulings if each.answer.verdict != "attack"}
            for group, evidence in list(self._evidence.items()):
                if evidence.reported and evidence.reported.id in settled:
                    self._groups.remove(group)
                    self._report(group, "closed")

    def prepare(self, baseline: Baseline) -> None:
        """Give the baseline what the site states. Call it after `use`, and before scoring."""
        self.site.configure(baseline, self._context.leases)

    @property
    def _directory(self) -> Directory:
        return self.site.directory

    def _rule_check(self, baseline: Baseline) -> RuleCheck:
        if not (self._check and self._check.site is self.site and self._check.baseline is baseline):
            self._check = RuleCheck(self.site, baseline)
        return self._check

    def _set_costs(self, costs: Costs) -> None:
        self._costs = {f: replace(costs, miss=costs.miss * f) for f in MISS_FACTORS.values()}
        miss = costs.miss * max([1, *self._directory.factors.values()])
        self._least_p = min(costs.referral / miss, costs.false_alarm / (costs.false_alarm + miss))

    @property
    def open(self) -> int:
        return len(self._evidence)

    def take(self, batch: Batch, scores: EnsembleScores) -> list[IncidentWithRows]:
        """The incidents that this batch opens, changes enough to report, or closes."""
        clock = self._times(batch)
        self._baseline = scores.baseline
        self._rulings.retract_undone(scores.baseline, self._directory)
        uncertain = self._uncertain(scores.p)
        noticed = scores.novel | uncertain | (scores.p >= self._least_p)
        if ruled := self._rule_check(scores.baseline).check(batch, scores.assessment):
            noticed |= ruled.broken >= 0
        self.actions, flows = np.full(len(clock), PASS, np.uint8), {"clock": clock[:0]}
        if noticed.any():
            more = {"clock": clock, "uncertain": np.broadcast_to(uncertain, len(clock))}
            flows = self._decide(batch | more, noticed.nonzero()[0], scores, ruled)
        if len(flows["clock"]) or scores.assessment.events:
            self._group(flows, scores, clock.item(0))
        self.counts.flows += len(clock)
        return self.elapse(0)

    def take_announcements(self, ensemble: Ensemble) -> list[IncidentWithRows]:
        """The incidents from announcements that no flow has followed, such as a takeover."""
        baseline = ensemble.baseline
        if baseline.observer.is_behind:
            baseline.observer.catch_up(baseline.clock)
            scores, self._baseline = ensemble.score(stack_flows([])), baseline
            if events := scores.assessment.events:
                self._now = self._now or min(each.ts for each in events)  # if no flow has set it
                self._group({"clock": np.zeros(0)}, scores, self._now)
        return self.elapse(0)

    def elapse(self, seconds: float) -> list[IncidentWithRows]:
        """Let time pass, and close the incidents that have gone quiet."""
        self._now += seconds
        return self._close(self._now)

    def close_all(self) -> list[IncidentWithRows]:
        return self._close(np.inf)

    def _close(self, now: float) -> list[IncidentWithRows]:
        for group in self._groups.end_quiet(now):
            if group in self._evidence:  # a batch that failed may have left one without
                self._report(group, "closed")
        for group in list(self._waiting_updates):
            if now - self._evidence[group].reported_at >= _SOONEST_UPDATE_S:
                self._report(group, "updated")
        reports, self._reports = self._reports, []
        return reports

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
        self, batch: Batch, rows: Rows, scores: EnsembleScores, ruled: RuleResults | None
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
        if ruled:
            self._overrides.apply_site_rules(flows, self.site, ruled, scores.baseline)
        allowed = (*self._context.policy.allow, *self._context.allowed)
        self._overrides.apply(flows, allowed, directory, scores.baseline)
        flagged = actions != PASS
        self.counts.flagged += int(np.count_nonzero(flagged))
        self.actions[rows] = actions
        return flows if flagged.all() else select(flows, flagged)

    def _group(self, flows: Batch, scores: EnsembleScores, began: float) -> None:
        groups, changes = self._groups, ChangeMaker(scores.baseline, self._directory)
        events = self._changes_of(scores, changes)
        times = np.clip([change.ts + self._offset for change in events], began, self._now)
        clock, row, event = flows["clock"], 0, 0
        while row < len(clock) or event < len(events):
            start = min(*clock[row : row + 1], *times[event : event + 1], np.inf)
            self._reports = self._close(start)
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
                self._update(group, flows, rows, scores, changes)
            self._overrides.count(REPEATS, left)
            self._shed()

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

    def _shed(self) -> None:
        """Close the least important incidents early. They stay in the review queue."""
        if (excess := len(self._groups.spare) - self._most_open) <= 0:
            return
        reported = {
            g: self._evidence[g].reported for g in self._groups.spare & self._evidence.keys()
        }
        ranked = sorted((it.importance, it.id, group) for group, it in reported.items() if it)
        for *_, group in ranked[:excess]:
            self._groups.remove(group)
            self._report(group, "closed")
        message = f"over {self._most_open:,} incidents are open, so the least important close early"
        self.notices.append(Notice("incident limit", message, count=excess))

    def _update(
        self,
        group: FlowGroup,
        flows: Batch,
        rows: Rows,
        scores: EnsembleScores,
        changes: ChangeMaker,
    ) -> None:
        if group not in self._evidence:
            self._evidence[group] = Evidence(scores.cells[:0].copy(), self._explanations)
            self.counts.incidents += 1
        evidence = self._evidence[group]
        if len(rows):
            evidence.add(group, flows, rows, scores)
            evidence.background = evidence.background or changes.history_at(flows["slot"][rows[0]])
        if group.events or not len(rows):
            devices = [each for change in group.changes.values() for each in change.devices.items()]
            evidence.factor = max(evidence.factor, self._factor_of(devices))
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
            self._waiting_updates[group] = None

    def _factor_of(self, devices: list[tuple[str, str]]) -> float:
        local = np.array([each for each in devices if each[1]], object).reshape(-1, 2)
        factors = np.nan_to_num(self._directory.miss_factors(*local.T), nan=1)
        return float(factors.max()) if len(factors) else 1.0

    def _count_referral(self, group: FlowGroup, evidence: Evidence) -> None:
        if self._day_began is None:
            self._day_began = group.clock
        if group.clock - self._day_began >= DAY_S:
            self._day_began, self._referrals_today = group.clock, 0
        if evidence.is_referred != evidence.is_intrusion:
            return
        evidence.is_referred = not evidence.is_intrusion
        if evidence.is_referred:
            self._referrals_today += 1
            is_over = self._referrals_today > self._context.policy.referrals_a_day
            self.counts.referrals_over_budget += is_over
        else:
            self._referrals_today = max(self._referrals_today - 1, 0)

    def _report(self, group: FlowGroup, state: State) -> None:
        evidence = self._evidence.pop(group) if state == "closed" else self._evidence[group]
        self._waiting_updates.pop(group, None)
        evidence.reported = make_incident(group, evidence, state, self._context.policy.costs.miss)
        evidence.reported_at, evidence.reported_outline = group.clock, outline(group, evidence)
        self._reports.append(IncidentWithRows(evidence.reported, evidence.cells))


def incidents_in(
    files: Sequence[Source],
    detector: Detector,
    triage: Triage,
    baseline: Baseline | None = None,
    *,
    feed: Feed | None = None,
) -> Iterator[Incident]:
    """Each incident once, as it closes. The files are one stream, in the order given.

    A `feed` that is given must pass its announcements to `baseline`.
    """
    ensemble = Ensemble({"model": detector}, baseline)
    triage.prepare(ensemble.baseline)
    feed = feed or Feed(on_announcement=ensemble.baseline.observe)
    # Grouping depends a little on where batches end. A pipe's flows cannot wait for a full one.
    is_pipe = any(file == "-" or Path(file).is_fifo() for file in files)
    batches = feed.read_all(files)
    for batch in batches if is_pipe else even_chunks(batches):
        yield from _closed(triage.take(batch, ensemble.score(batch)))
    yield from _closed(triage.take_announcements(ensemble))
    yield from _closed(triage.close_all())


def _closed(reports: list[IncidentWithRows]) -> list[Incident]:
    closed = (incident for incident, _ in reports if incident.state == "closed")
    return sorted(closed, key=lambda incident: incident.last)
