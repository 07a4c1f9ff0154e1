"""The policy page: previews and applies a cost ratio and a referral budget."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from coordinator.releases.policy import gateway_costs_at
from coordinator.releases.quality import held_out_result
from coordinator.render import charts
from coordinator.service import Service
from coordinator.store.records import HeldOutEvaluation
from edge_sdk.detect.costs import Costs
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
    seen: str = ""


class PolicyForm(Struct):
    rho: _Rho
    budget: _Budget


class _PolicyEffect(NamedTuple):
    """Per 1,000 held-out flows."""

    cost: float
    referrals: float
    misses: float
    false_alarms: float


def show_choice(service: Service, view: PolicyQuery) -> dict[str, Any]:
    costs = service.policy.controls.costs
    now = PolicyForm(costs.miss / costs.false_alarm, service.policy.budget)
    chosen = PolicyForm(view.rho or now.rho, now.budget if view.budget is None else view.budget)
    return {"now": now, "chosen": chosen}


def show(service: Service, view: PolicyQuery) -> dict[str, Any]:
    choice, live = show_choice(service, view), service.database.release("live")
    now, chosen, at_gateways = choice["now"], choice["chosen"], service.policy.gateway_costs
    figures, outcomes, loads = {}, None, None
    if live:
        rho = gateway_costs_at(chosen.rho).miss
        sweep = sorted({*np.linspace(1, max(10, 1.5 * rho), 46).tolist(), rho})
        at = {each: _effect(live.evaluation, gateway_costs_at(each)) for each in sweep}
        outcomes = _effect(live.evaluation, at_gateways), at[rho]
        figures["cost"] = charts.choice({k: it.cost for k, it in at.items()}, rho, x=_RHO)
        figures["referrals"] = charts.choice({k: it.referrals for k, it in at.items()}, rho, x=_RHO)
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
    return choice | {
        "gateway_rho": at_gateways.miss,
        "most_budget": _MAX_BUDGET,
        "live": live,
        "outcomes": outcomes,
        "loads": loads,
        "days": _DAYS,
        "figures": figures,
    }


def apply(service: Service, form: PolicyForm, user: str) -> str:
    costs = service.policy.controls.costs
    costs = replace(costs, miss=form.rho * costs.false_alarm)
    if costs.miss > 1e6:
        raise InputError(f"at {_RHO} = {form.rho:g}, a miss would cost more than 1,000,000")
    service.policy.set_costs_and_budget(costs, form.budget, by=user)
    return f"In force: {_RHO} = {form.rho:g}, and a budget of {form.budget:,} per day."


def _effect(evaluation: HeldOutEvaluation, costs: Costs) -> _PolicyEffect:
    it = held_out_result(evaluation, costs)
    counts = it.referrals, it.attacks - it.attacks_flagged, it.benign_alerts
    return _PolicyEffect(1000 * it.cost, *map(it.per_thousand, counts))
