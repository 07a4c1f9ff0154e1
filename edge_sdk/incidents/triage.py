"""Decides what to do with scored flows, and reports the flagged ones as explained incidents."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_sdk.detect.costs import ALERT, PASS, REFER, Costs
from edge_sdk.detect.detector import Detector
from edge_sdk.detect.ensemble import Ensemble, EnsembleScores
from edge_sdk.features.grid import Cells
from edge_sdk.flows import Feed
from edge_sdk.flows.batches import select
from edge_sdk.flows.flow import Flow
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.reader import Source
from edge_sdk.incidents.devices import MISS_FACTORS, Device, Directory, among
from edge_sdk.incidents.events import Example, Incident, Severity
from edge_sdk.incidents.grouping import QUIET_S, FlaggedFlows, FlowGroup, FlowGroups, Rows
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.wording import sentence

DAY_S = 86_400
_UPDATE_S = 3600
_EVIDENCE_ROWS = 32
_GATE_TRIES = 4
_MAX_KNOWN_SOURCES = 8192
_CONFIDENCE_BINS = 200  # of the absolute log-odds, in tenths


class SitePolicy(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The site's settings that affect triage.

    Attributes:
        referrals_a_day: Past this, an uncertain incident gets the cheaper other action.
        coverage: The share of flows decided without an analyst. The others are referred.
    """

    costs: Costs = Costs()
    referrals_a_day: Annotated[int, Meta(ge=0)] = 20
    coverage: Annotated[float, Meta(ge=0.5, le=1)] = 1.0
    device: tuple[Device, ...] = ()
    allow: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        for name, count in Counter(device.name for device in self.device).items():
            if count > 1:
                raise ValueError(f"{count} devices are called {name!r}")


class TriageContext(NamedTuple):
    """A snapshot of everything that triage depends on and other threads may change.

    Attributes:
        allowed: Rules in addition to the policy's allow-list.
        confirmed: Rules for known attacks, which are not referred again.
        leases: Address to MAC, from DHCP.
    """

    policy: SitePolicy
    allowed: Sequence[Rule] = ()
    confirmed: Sequence[Rule] = ()
    leases: Mapping[str, str] = {}


class TriageCounts(Struct):
    """Since the start. `suppressed` counts flagged flows by the reason that they are allowed."""

    flows: int = 0
    flagged: int = 0
    incidents: int = 0
    referrals_over_budget: int = 0
    suppressed: dict[str, int] = {}


class IncidentWithRows(NamedTuple):
    """An incident, and some of its rows, to train on once an analyst has answered."""

    incident: Incident
    cells: Cells


@dataclass
class _OpenIncident:
    """The decision on a group of flows, and what has been reported of it."""

    cells: Cells
    p: float = 0.0
    factor: float = 0.0
    novel: bool = False
    action: int = PASS
    asked: bool = False  # a referral was wanted, whether or not the budget allowed it
    referred: bool = False
    examples: list[Example] = field(default_factory=list)
    explained_at: int = 0  # flows
    tries: int = 0  # at the faithfulness gate
    tried_at: int = 0  # flows
    reported: Incident | None = None
    reported_at: float = 0.0


class Triage:
    """Decides, groups and explains one stream. Use it from one thread.

    Args:
        explanations: The most explained flows that an incident shows. The faithfulness gate may
            try a few more, so that a small budget cannot keep an attack a referral.
        referrals_today: How many of the day's referrals were made before a restart.
        live: The caller reports the passing of time through `elapse`. In a file, only the
            flows' own times pass.

    Attributes:
        actions: For each flow of the last batch, its index into `ACTIONS`.
    """

    def __init__(
        self,
        policy: SitePolicy,
        *,
        explanations: int = 3,
        most_open: int = 512,
        referrals_today: int = 0,
        live: bool = False,
    ) -> None:
        self.counts = TriageCounts()
        self._directory = Directory(policy.device)
        self.actions = np.zeros(0, np.uint8)
        self._referrals_today = referrals_today
        self._explanations, self._live = explanations, live
        self._groups = FlowGroups(most_open)
        self._entries: dict[FlowGroup, _OpenIncident] = {}
        self._known_sources: set[str] = set()
        self._confidence = np.zeros(_CONFIDENCE_BINS, np.int64)
        self._now, self._offset = 0.0, 0.0
        self._day_began: float | None = None
        self._context = TriageContext(policy)
        self._set_costs(policy.costs)

    def use(self, context: TriageContext) -> None:
        """Judge later batches in this context. Open incidents stay open."""
        if context.policy is not self._context.policy:
            if context.policy.device != self._context.policy.device:
                self._directory = Directory(context.policy.device)
            self._set_costs(context.policy.costs)
        self._context, self._directory.leases = context, context.leases

    def _set_costs(self, costs: Costs) -> None:
        self._costs = {f: replace(costs, miss=costs.miss * f) for f in MISS_FACTORS.values()}
        miss = costs.miss * max([1, *self._directory.factors.values()])
        self._least_p = min(costs.referral / miss, costs.false_alarm / (costs.false_alarm + miss))

    @property
    def open(self) -> int:
        return sum(entry.reported is not None for entry in list(self._entries.values()))

    def take(self, batch: Batch, scores: EnsembleScores) -> list[IncidentWithRows]:
        """The incidents that this batch opens, changes enough to report, or closes."""
        clock = self._times(batch)
        self.counts.flows += len(clock)
        self._directory.observe(batch)
        doubtful = scores.novel | self._uncertain(scores.p)
        noticed = doubtful | (scores.p >= self._least_p)
        self._note_known_sources(batch, ~noticed)
        self.actions, reports = np.full(len(clock), PASS, np.uint8), []
        if noticed.any():
            flows = self._decide(batch | {"clock": clock, "doubtful": doubtful}, noticed, scores)
            self.actions[flows["row"]] = flows["action"]
            if len(flows["row"]):
                for group, rows in self._groups.sort(FlaggedFlows(flows)):
                    reports += self._update_incident(group, flows, rows, scores)
        return reports + self.elapse(0)

    def elapse(self, seconds: float) -> list[IncidentWithRows]:
        """Let time pass, and close the incidents that have gone quiet."""
        self._now += seconds
        return self._close(self._now)

    def close_all(self) -> list[IncidentWithRows]:
        return self._close(np.inf)

    def _close(self, now: float) -> list[IncidentWithRows]:
        ended = [(group, self._entries.pop(group)) for group in self._groups.end_quiet(now)]
        return [self._report(group, entry, "closed") for group, entry in ended if entry.reported]

    def _times(self, batch: Batch) -> NDArray[np.float64]:
        """A clock for each row that never runs backwards, as start times in a log do."""
        starts = batch["ts"]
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

    def _note_known_sources(self, batch: Batch, benign: NDArray[np.bool_]) -> None:
        """A source that has completed a benign two-way exchange is known not to be spoofed."""
        if len(self._known_sources) > _MAX_KNOWN_SOURCES:
            self._known_sources.clear()
        exchanged = benign & (batch["src_packets"] > 2) & (batch["dst_packets"] > 1)
        self._known_sources.update(batch["src_ip"][exchanged].tolist())

    def _decide(self, batch: Batch, noticed: NDArray[np.bool_], scores: EnsembleScores) -> Batch:
        """The flagged flows, with each one's `action` under the costs and the rules."""
        (rows,), directory = noticed.nonzero(), self._directory
        flows = select(batch, rows)
        flows |= {"row": rows, "p": scores.p[rows], "class": scores.attacks(rows)}
        flows |= {"host": directory.sources(flows), "peer": directory.targets(flows)}
        factors = np.ones(len(rows))
        if directory.factors:
            ends = (("host", "src_ip"), ("peer", "dst_ip"))
            source, target = (directory.miss_factors(flows[a], flows[b]) for a, b in ends)
            factors = np.nan_to_num(np.fmax(source, target), nan=1)
        actions = np.empty(len(rows), np.intp)
        for factor in set(factors.tolist()):
            chosen = factors == factor
            actions[chosen] = self._costs[factor].decide(flows["p"][chosen])
        actions[flows["doubtful"] & ((actions == PASS) | ~scores.novel[rows])] = REFER

        today, suppressed = date.today(), self.counts.suppressed
        flows["confirmed"] = np.zeros(len(rows), bool)
        for rule in self._context.confirmed:
            flows["confirmed"] |= rule.covers(flows, directory, today)
        for rule in (*self._context.policy.allow, *self._context.allowed):
            covered = rule.covers(flows, directory, today) & (actions != PASS)
            if count := int(np.count_nonzero(covered)):
                actions[covered] = PASS
                suppressed[rule.reason] = suppressed.get(rule.reason, 0) + count

        known = among(flows["src_ip"], self._known_sources)
        if directory.factors:
            known |= among(flows["host"], directory.factors)
        flows |= {"action": actions, "factor": factors, "unknown_source": ~known}
        flagged = actions != PASS
        self.counts.flagged += int(np.count_nonzero(flagged))
        return flows if flagged.all() else select(flows, flagged)

    def _update_incident(
        self, group: FlowGroup, flows: Batch, rows: Rows, scores: EnsembleScores
    ) -> list[IncidentWithRows]:
        places, cells = flows["row"][rows], scores.cells
        entry = self._entries.get(group) or self._entries.setdefault(
            group, _OpenIncident(cells[:0].copy())
        )
        room = _EVIDENCE_ROWS - len(entry.cells)
        if room and entry.cells.shape[1:] == cells.shape[1:]:
            entry.cells = np.concatenate([entry.cells, cells[places[:: -(-len(rows) // room)]]])
        best = int(rows[flows["p"][rows].argmax()])
        entry.p = max(entry.p, flows["p"].item(best))
        entry.factor = max(entry.factor, float(flows["factor"][rows].max()))
        entry.novel |= bool(scores.novel[places].any())

        is_attack = entry.action == ALERT or bool(flows["confirmed"][rows].any())
        if not is_attack:
            # The faithfulness gate: an alert needs an explanation that is faithful to the detector.
            alerts = rows[flows["action"][rows] == ALERT]
            # Each try waits for more flows, so that an attack's first flows cannot use them all.
            if len(alerts) and entry.tries < _GATE_TRIES and group.flows >= 4 * entry.tried_at:
                entry.tries, entry.tried_at = entry.tries + 1, group.flows
                strongest = int(alerts[flows["p"][alerts].argmax()])
                is_attack = self._explain(group, entry, flows, strongest, scores)
        self._choose_action(group, entry, is_attack)
        if entry.action == PASS:
            return []
        if len(entry.examples) < self._explanations and group.flows >= 10 * entry.explained_at:
            self._explain(group, entry, flows, best, scores)
        if entry.reported is None:
            self.counts.incidents += 1
            return [self._report(group, entry, "opened")]
        waited = group.clock - entry.reported_at
        due = (
            (entry.action == ALERT) != (entry.reported.action == "intrusion")
            or group.flows >= 10 * entry.reported.flows
            or waited
            >= (_UPDATE_S if group.classes.keys() == entry.reported.classes.keys() else 10)
        )
        return [self._report(group, entry, "updated")] if due else []

    def _choose_action(self, group: FlowGroup, entry: _OpenIncident, is_attack: bool) -> None:
        if self._day_began is None:
            self._day_began = group.clock
        if group.clock - self._day_began >= DAY_S:
            self._day_began, self._referrals_today = group.clock, 0
        if is_attack:
            # It no longer needs an analyst, so it no longer counts against the budget.
            self._referrals_today = max(self._referrals_today - entry.referred, 0)
            entry.action, entry.referred = ALERT, False
        elif not entry.referred:
            costs = self._costs[entry.factor]
            if self._referrals_today < self._context.policy.referrals_a_day:
                self._referrals_today += 1
                entry.action, entry.referred = REFER, True
            else:
                self.counts.referrals_over_budget += not entry.asked
                if entry.p * costs.miss > (1 - entry.p) * costs.false_alarm:
                    entry.action = ALERT
            entry.asked = True

    def _explain(
        self, group: FlowGroup, entry: _OpenIncident, flows: Batch, row: int, scores: EnsembleScores
    ) -> bool:
        """Add an example. Returns whether its explanation is faithful."""
        entry.explained_at = group.flows
        explanation, faithful = scores.explain(flows["row"].item(row))
        parts: dict[str, Any] = {
            n: flows[n].item(row) for n in Flow.__struct_fields__ if n in flows
        }
        p = round(flows["p"].item(row), 6)
        example = Example(Flow(**parts), p, explanation.top, explanation.faithfulness)
        strongest = sorted([example, *entry.examples], key=lambda each: -each.p)
        entry.examples = strongest[: self._explanations]
        return faithful

    def _report(
        self, group: FlowGroup, entry: _OpenIncident, state: Literal["opened", "updated", "closed"]
    ) -> IncidentWithRows:
        key = f"{group.host} {group.peer} {group.port} {group.class_} {group.first}"
        previous, entry.reported_at = entry.reported, group.clock
        evidence = entry.examples[0], entry.novel
        same_reason = previous and (previous.examples[0], previous.novel) == evidence
        entry.reported = Incident(
            id=previous.id if previous else hashlib.sha256(key.encode()).hexdigest()[:12],
            state=state,
            action="intrusion" if entry.action == ALERT else "refer",
            class_=group.class_,
            classes=dict(group.classes),
            severity=_severity(entry),
            host="" if group.has_many_sources else group.host,
            sources=list(group.sources),
            peers=list(group.peers),
            ports=list(group.ports),
            first=group.first,
            last=group.last,
            flows=group.flows,
            p=round(entry.p, 6),
            cost=round(entry.p * self._costs[entry.factor].miss, 4),
            novel=entry.novel,
            reason=previous.reason
            if previous and same_reason
            else sentence(entry.examples[0].top, entry.novel),
            examples=entry.examples,
        )
        return IncidentWithRows(entry.reported, entry.cells)


def _severity(entry: _OpenIncident) -> Severity:
    if entry.action != ALERT:
        return "medium" if entry.factor > 1 else "low"
    return "critical" if entry.factor > 1 else "high" if entry.factor == 1 else "medium"


def incidents_in(files: Iterable[Source], detector: Detector, triage: Triage) -> Iterator[Incident]:
    """Each incident once, as it closes. The files are one stream, in the order given."""
    ensemble = Ensemble({"model": detector})
    for batch in Feed().read_all(files):
        yield from _closed(triage.take(batch, ensemble.score(batch)))
    yield from _closed(triage.close_all())


def _closed(reports: list[IncidentWithRows]) -> list[Incident]:
    closed = (incident for incident, _ in reports if incident.state == "closed")
    return sorted(closed, key=lambda incident: incident.last)
