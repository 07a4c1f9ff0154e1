"""The policy page: previews and applies a cost ratio and a referral budget."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from coordinator.render import charts
from coordinator.service import Service
from coordinator.store.records import HeldOutEvaluation
from edge_sdk.detect.bundle import LOGITS
from edge_sdk.detect.costs import ALERT, PASS, REFER, Costs
from edge_sdk.errors import InputError

_MAX_BUDGET = 10_000
_DAYS = 7
_RHO = "\N{GREEK SMALL LETTER RHO}"

_Rho = Annotated[float, Meta(ge=0.01, le=1000)]
_Budget = Annotated[int, Meta(ge=0, le=_MAX_BUDGET)]


class PolicyQuery(Struct):
    """A value that is left out defaults to the current one."""

    rho: _Rho | None = None
    budget: _Budget | None = None


class PolicyForm(Struct):
    rho: _Rho
    budget: _Budget


class _PolicyEffect(NamedTuple):
    """Per 1,000 held-out rows."""

    cost: float
    referrals: float
    misses: float
    false_alarms: float


def show(service: Service, view: PolicyQuery) -> dict[str, Any]:
    costs, live = service.policy.controls.costs, service.database.release("live")
    now = PolicyForm(costs.miss / costs.false_alarm, service.policy.budget)
    chosen = PolicyForm(view.rho or now.rho, now.budget if view.budget is None else view.budget)
    figures, outcomes, loads = {}, None, None
    if live:
        sweep = {*np.linspace(1, max(10, 1.5 * chosen.rho), 46).tolist(), now.rho, chosen.rho}
        at = {rho: _effect(live.evaluation, _with_rho(costs, rho)) for rho in sorted(sweep)}
        outcomes, x = (at[now.rho], at[chosen.rho]), _RHO
        figures["cost"] = charts.choice({k: each.cost for k, each in at.items()}, chosen.rho, x=x)
        referrals = {k: each.referrals for k, each in at.items()}
        figures["referrals"] = charts.choice(referrals, chosen.rho, x=x)
    largest = max(20, 2 * now.budget, 2 * chosen.budget)
    if days := service.cases.referral_days(_DAYS, largest):
        budgets = {*range(0, largest + 1, largest // 20), now.budget, chosen.budget}
        # Cases inside the budget, and the cost of those outside it, averaged over days.
        load = {
            n: np.mean([(len(top[:n]), max(cost - sum(top[:n]), 0)) for cost, top in days], axis=0)
            for n in sorted(budgets)
        }
        loads, x = (load[now.budget], load[chosen.budget]), "Budget, in cases per day"
        figures["inside"] = charts.choice(
            {n: each[0] for n, each in load.items()}, chosen.budget, x=x
        )
        figures["outside"] = charts.choice(
            {n: each[1] for n, each in load.items()}, chosen.budget, x=x
        )
    return {
        "now": now,
        "chosen": chosen,
        "most_budget": _MAX_BUDGET,
        "live": live,
        "outcomes": outcomes,
        "loads": loads,
        "days": _DAYS,
        "figures": figures,
    }


def apply(service: Service, form: PolicyForm, user: str) -> str:
    costs = _with_rho(service.policy.controls.costs, form.rho)
    if costs.miss > 1e6:
        raise InputError(f"at {_RHO} = {form.rho:g}, a miss would cost more than 1,000,000")
    service.policy.set_costs_and_budget(costs, form.budget, by=user)
    return f"In force: {_RHO} = {form.rho:g}, and a budget of {form.budget:,} per day."


def _with_rho(costs: Costs, rho: float) -> Costs:
    return replace(costs, miss=rho * costs.false_alarm)


def _effect(evaluation: HeldOutEvaluation, costs: Costs) -> _PolicyEffect:
    p = evaluation.calibration.probability(LOGITS)
    benign, attack = outputs = np.array(evaluation.outputs)
    actions, thousands = costs.decide(p), max(outputs.sum(), 1) / 1000
    return _PolicyEffect(
        1000 * costs.mean(p, benign, attack),
        outputs[:, actions == REFER].sum() / thousands,
        attack[actions == PASS].sum() / thousands,
        benign[actions == ALERT].sum() / thousands,
    )
