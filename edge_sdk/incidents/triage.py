"""From a stream of flows to a few explained incidents."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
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
from edge_sdk.flows import FLOWS, read_flows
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
_MAX_RESIDENTS = 8192
_SURENESS_BINS = 200  # of the absolute log-odds, in tenths


class SitePolicy(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A site's own part in the decision.

    Attributes:
        referrals_a_day: Past this, a doubtful incident gets the cheaper of the other actions.
        coverage: The share of flows to decide alone. The least certain of the rest are referred.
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
    """The verdict on a group, and how much of it has been told."""

    cells: Cells
    p: float = 0.0
    factor: float = 0.0
    novel: bool = False
    action: int = PASS
    asked: bool = False  # for a place among today's referrals
    referred: bool = False
    examples: list[Example] = field(default_factory=list)
    explained_at: int = 0  # flows
    tries: int = 0  # at the faithfulness gate
    tried_at: int = 0  # flows
    told: Incident | None = None
    told_at: float = 0.0


class Triage:
    """Decides, merges and explains one stream. Use it from one thread.

    Args:
        explanations: The most explained flows that an incident shows. The faithfulness gate may
            try a few more, so that a small budget cannot keep an attack a referral.
        live: The caller reports the passing of time through `elapse`. In a file, only the
            flows' own times pass.

    Attributes:
        allowed: More rules beside the policy's allow-list. Any thread may replace them.
        confirmed: Rules for known attacks, which are not referred again. Likewise.
        actions: For each flow of the last batch, its index into `ACTIONS`.
    """

    def __init__(
        self, policy: SitePolicy, *, explanations: int = 3, most_open: int = 512, live: bool = False
    ) -> None:
        self.counts = TriageCounts()
        self.directory = Directory(policy.device)
        self.allowed: Sequence[Rule] = ()
        self.confirmed: Sequence[Rule] = ()
        self.actions = np.zeros(0, np.uint8)
        self.referrals_today = 0
        self._explanations, self._live = explanations, live
        self._groups = FlowGroups(most_open)
        self._cases: dict[FlowGroup, _OpenIncident] = {}
        self._residents: set[str] = set()
        self._sureness = np.zeros(_SURENESS_BINS, np.int64)
        self._now, self._offset = 0.0, 0.0
        self._day_began: float | None = None
        self.decide_by(policy)

    def decide_by(self, policy: SitePolicy) -> None:
        """Judge later flows by this policy, which has the same devices. Incidents stay open."""
        self._policy, costs = policy, policy.costs
        self._costs = {f: replace(costs, miss=costs.miss * f) for f in MISS_FACTORS.values()}
        miss = costs.miss * max([1, *self.directory.factors.values()])
        self._least_p = min(costs.referral / miss, costs.false_alarm / (costs.false_alarm + miss))

    @property
    def open(self) -> int:
        return sum(case.told is not None for case in list(self._cases.values()))

    def take(self, batch: Batch, opinions: EnsembleScores) -> list[IncidentWithRows]:
        """The incidents that this batch opens, changes enough to tell, or outlasts."""
        clock = self._times(batch)
        self.counts.flows += len(clock)
        self.directory.observe(batch)
        doubtful = opinions.novel | self._uncertain(opinions.p)
        noticed = doubtful | (opinions.p >= self._least_p)
        self._meet(batch, ~noticed)
        self.actions, findings = np.full(len(clock), PASS, np.uint8), []
        if noticed.any():
            flows = self._decide(batch | {"clock": clock, "doubtful": doubtful}, noticed, opinions)
            self.actions[flows["row"]] = flows["action"]
            if len(flows["row"]):
                for group, rows in self._groups.sort(FlaggedFlows(flows)):
                    findings += self._judge(group, flows, rows, opinions)
        return findings + self.elapse(0)

    def elapse(self, seconds: float) -> list[IncidentWithRows]:
        """Let time pass, and close the incidents that have gone quiet."""
        self._now += seconds
        return self._close(self._now)

    def close_all(self) -> list[IncidentWithRows]:
        return self._close(np.inf)

    def _close(self, now: float) -> list[IncidentWithRows]:
        ended = [(group, self._cases.pop(group)) for group in self._groups.end_quiet(now)]
        return [self._tell(group, case, "closed") for group, case in ended if case.told]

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
        if self._policy.coverage == 1:
            return False
        p = p.clip(1e-12, 1 - 1e-12)
        bins = (10 * abs(np.log(p / (1 - p)))).astype(np.intp).clip(max=_SURENESS_BINS - 1)
        self._sureness += np.bincount(bins, minlength=_SURENESS_BINS)
        shares = self._sureness.cumsum() / self._sureness.sum()
        uncertain: NDArray[np.bool_] = shares[bins] <= 1 - self._policy.coverage
        return uncertain

    def _meet(self, batch: Batch, benign: NDArray[np.bool_]) -> None:
        """A source that has held a harmless conversation is real, and no longer a stranger."""
        if len(self._residents) > _MAX_RESIDENTS:
            self._residents.clear()
        conversed = benign & (batch["src_packets"] > 2) & (batch["dst_packets"] > 1)
        self._residents.update(batch["src_ip"][conversed].tolist())

    def _decide(self, batch: Batch, noticed: NDArray[np.bool_], opinions: EnsembleScores) -> Batch:
        """The flagged flows, with each one's `action` under the costs and the rules."""
        (rows,), directory = noticed.nonzero(), self.directory
        flows = select(batch, rows)
        flows |= {"row": rows, "p": opinions.p[rows], "class": opinions.attacks(rows)}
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
        actions[flows["doubtful"] & ((actions == PASS) | ~opinions.novel[rows])] = REFER

        today, suppressed = date.today(), self.counts.suppressed
        flows["confirmed"] = np.zeros(len(rows), bool)
        for rule in self.confirmed:
            flows["confirmed"] |= rule.covers(flows, directory, today)
        for rule in (*self._policy.allow, *self.allowed):
            covered = rule.covers(flows, directory, today) & (actions != PASS)
            if count := int(np.count_nonzero(covered)):
                actions[covered] = PASS
                suppressed[rule.reason] = suppressed.get(rule.reason, 0) + count

        known = among(flows["src_ip"], self._residents)
        if directory.factors:
            known |= among(flows["host"], directory.factors)
        flows |= {"action": actions, "factor": factors, "unknown_source": ~known}
        flagged = actions != PASS
        self.counts.flagged += int(np.count_nonzero(flagged))
        return flows if flagged.all() else select(flows, flagged)

    def _judge(
        self, group: FlowGroup, flows: Batch, rows: Rows, opinions: EnsembleScores
    ) -> list[IncidentWithRows]:
        places, cells = flows["row"][rows], opinions.cells
        case = self._cases.get(group) or self._cases.setdefault(
            group, _OpenIncident(cells[:0].copy())
        )
        room = _EVIDENCE_ROWS - len(case.cells)
        if room and case.cells.shape[1:] == cells.shape[1:]:
            case.cells = np.concatenate([case.cells, cells[places[:: -(-len(rows) // room)]]])
        best = int(rows[flows["p"][rows].argmax()])
        case.p = max(case.p, flows["p"].item(best))
        case.factor = max(case.factor, float(flows["factor"][rows].max()))
        case.novel |= bool(opinions.novel[places].any())

        convicted = case.action == ALERT or bool(flows["confirmed"][rows].any())
        if not convicted:
            # The faithfulness gate: an alert needs an explanation that the detector bears out.
            alerts = rows[flows["action"][rows] == ALERT]
            # Each try waits for more flows, so that an attack's start cannot spend them all.
            if len(alerts) and case.tries < _GATE_TRIES and group.flows >= 4 * case.tried_at:
                case.tries, case.tried_at = case.tries + 1, group.flows
                strongest = int(alerts[flows["p"][alerts].argmax()])
                convicted = self._explain(group, case, flows, strongest, opinions)
        self._settle(group, case, convicted)
        if case.action == PASS:
            return []
        if len(case.examples) < self._explanations and group.flows >= 10 * case.explained_at:
            self._explain(group, case, flows, best, opinions)
        if case.told is None:
            self.counts.incidents += 1
            return [self._tell(group, case, "opened")]
        waited = group.clock - case.told_at
        due = (
            (case.action == ALERT) != (case.told.action == "intrusion")
            or group.flows >= 10 * case.told.flows
            or waited >= (_UPDATE_S if group.classes.keys() == case.told.classes.keys() else 10)
        )
        return [self._tell(group, case, "updated")] if due else []

    def _settle(self, group: FlowGroup, case: _OpenIncident, convicted: bool) -> None:
        if self._day_began is None:
            self._day_began = group.clock
        if group.clock - self._day_began >= DAY_S:
            self._day_began, self.referrals_today = group.clock, 0
        if convicted:
            # It no longer needs an analyst, so its place goes to another.
            self.referrals_today = max(self.referrals_today - case.referred, 0)
            case.action, case.referred = ALERT, False
        elif not case.referred:
            costs = self._costs[case.factor]
            if self.referrals_today < self._policy.referrals_a_day:
                self.referrals_today += 1
                case.action, case.referred = REFER, True
            else:
                self.counts.referrals_over_budget += not case.asked
                if case.p * costs.miss > (1 - case.p) * costs.false_alarm:
                    case.action = ALERT
            case.asked = True

    def _explain(
        self,
        group: FlowGroup,
        case: _OpenIncident,
        flows: Batch,
        row: int,
        opinions: EnsembleScores,
    ) -> bool:
        """Add an example. Returns whether its explanation is faithful."""
        case.explained_at = group.flows
        explanation, faithful = opinions.explain(flows["row"].item(row))
        parts: dict[str, Any] = {
            n: flows[n].item(row) for n in Flow.__struct_fields__ if n in flows
        }
        p = round(flows["p"].item(row), 6)
        example = Example(Flow(**parts), p, explanation.top, explanation.faithfulness)
        strongest = sorted([example, *case.examples], key=lambda each: -each.p)
        case.examples = strongest[: self._explanations]
        return faithful

    def _tell(
        self, group: FlowGroup, case: _OpenIncident, state: Literal["opened", "updated", "closed"]
    ) -> IncidentWithRows:
        key = f"{group.host} {group.peer} {group.port} {group.class_} {group.first}"
        told, case.told_at = case.told, group.clock
        same_reason = told and (told.examples[0], told.novel) == (case.examples[0], case.novel)
        case.told = Incident(
            id=told.id if told else hashlib.sha256(key.encode()).hexdigest()[:12],
            state=state,
            action="intrusion" if case.action == ALERT else "refer",
            class_=group.class_,
            classes=dict(group.classes),
            severity=_severity(case),
            host="" if group.has_many_sources else group.host,
            sources=list(group.sources),
            peers=list(group.peers),
            ports=list(group.ports),
            first=group.first,
            last=group.last,
            flows=group.flows,
            p=round(case.p, 6),
            cost=round(case.p * self._costs[case.factor].miss, 4),
            novel=case.novel,
            reason=told.reason
            if told and same_reason
            else sentence(case.examples[0].top, case.novel),
            examples=case.examples,
        )
        return IncidentWithRows(case.told, case.cells)


def _severity(case: _OpenIncident) -> Severity:
    if case.action != ALERT:
        return "medium" if case.factor > 1 else "low"
    return "critical" if case.factor > 1 else "high" if case.factor == 1 else "medium"


def incidents_in(files: Iterable[Source], detector: Detector, triage: Triage) -> Iterator[Incident]:
    """Each incident once, as it closes. The files are one stream, in the order given."""
    ensemble = Ensemble({"model": detector})
    for file in files:
        for batch in read_flows(file, FLOWS):
            yield from _closed(triage.take(batch, ensemble.score(batch)))
    yield from _closed(triage.close_all())


def _closed(findings: list[IncidentWithRows]) -> list[Incident]:
    closed = (incident for incident, _ in findings if incident.state == "closed")
    return sorted(closed, key=lambda incident: incident.last)
