"""Studies `cost` and `cost-steps`: the expected cost of the detector's decisions."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from bench import recipes
from bench.evaluation.estimates import Estimate
from bench.evaluation.experiments import ExperimentResult, Predictions
from bench.evaluation.studies.explanations import faithfulness_of, sample_rows
from bench.evaluation.study import Plot, Study, StudyResult, Subject, Table, need_torch
from bench.report.scoring import entropy
from edge_sdk.detect.costs import ALERT, PASS, REFER, Costs
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.grid import Cells

Actions = NDArray[np.intp]

# "Explainable AI Analytics for Intrusion Detection in Healthcare IoT"
_PAPER_COSTS, _PAPER_COVERAGE, _PAPER_ROUNDS, _PAPER_MU = Costs(referral=1), 0.9, 120, 0.01


def cost(subject: Subject) -> Study:
    seeds = (yield {"detector": subject.experiment})["detector"].predictions()
    attack, base = subject.evaluator.attack, Costs()

    def mean(figure: Callable[[Predictions], Any]) -> Estimate:
        return Estimate.of(map(figure, seeds))

    def policies(costs: Costs) -> dict[str, Estimate]:
        return {
            "alarm_at_0.5": mean(lambda s: _cost_of(_above(s.p, 0.5), attack, costs).mean()),
            "cost_threshold": mean(lambda s: _cost_of(_cheaper(s.p, costs), attack, costs).mean()),
            "with_referrals": mean(lambda s: _cost_of(costs.decide(s.p), attack, costs).mean()),
            "referred": mean(lambda s: (costs.decide(s.p) == REFER).mean()),
        }

    def at_threshold(threshold: float) -> float:
        return mean(lambda s: _cost_of(_above(s.p, threshold), attack, base).mean()).mean

    def risk(coverage: float) -> float:
        kept = (_most_certain(s.p, coverage) for s in seeds)
        wrong = (((s.p >= 0.5) != attack)[rows] for s, rows in zip(seeds, kept, strict=True))
        return Estimate.of(rows.mean() for rows in wrong).mean

    rows = {f"ρ = {rho}": policies(Costs(miss=rho)) for rho in range(1, 11)}  # noqa: RUF001
    usual = policies(base)
    referring = usual["with_referrals"].mean
    result = StudyResult(
        "Cost of decisions",
        f"Where a miss costs 5, a false alarm 1 and a referral 0.25, a row costs {referring:.4f} "
        f"and {usual['referred'].mean:.2%} of rows are referred. Alarming at 0.5 costs "
        f"{usual['alarm_at_0.5'].mean:.4f}. The analyst is assumed to be right.",
    )
    result.tables["sweep"] = Table("Cost per row", "ρ is the cost of a miss.", rows)  # noqa: RUF001
    result.plots["threshold"] = Plot(
        "Cost against threshold",
        "A calibrated detector is cheapest near one sixth.",
        "Alarm at this probability",
        "Cost per row",
        {
            "one threshold": [(t / 50, at_threshold(t / 50)) for t in range(1, 50)],
            "with referrals": [(0.02, referring), (0.98, referring)],
        },
    )
    result.plots["coverage"] = Plot(
        "Risk against coverage",
        "Referring the least certain rows first should leave few mistakes in the rest.",
        "Share of rows decided without an analyst",
        "Share of those that are wrong",
        {"risk": [(c / 200, risk(c / 200)) for c in range(100, 201)]},
    )
    return result


def cost_steps(subject: Subject) -> Study:
    need_torch()
    plan = replace(recipes.load("bilstm").plan, rounds=subject.rounds or _PAPER_ROUNDS)
    results = yield {
        "detector": subject.experiment,
        "FedAvg": subject.with_recipe(plan=replace(plan, local=replace(plan.local, mu=0.0))),
        "FedProx": subject.with_recipe(plan=replace(plan, local=replace(plan.local, mu=_PAPER_MU))),
    }
    attack, costs = subject.evaluator.attack, _PAPER_COSTS
    cells = subject.experiment.source.read(plan.architecture).test.features.cells

    def outcomes(name: str, policy: Callable[[Any], Actions], costs: Costs = costs) -> list[Any]:
        actions = [policy(seed.p) for seed in results[name].predictions()]
        return [(_cost_of(each, attack, costs).mean(), (each == REFER).mean()) for each in actions]

    steps = {
        "FedAvg, alarm at 0.5": outcomes("FedAvg", lambda p: _above(p, 0.5)),
        "+ cost threshold": outcomes("FedAvg", lambda p: _cheaper(p, costs)),
        "+ FedProx": outcomes("FedProx", lambda p: _cheaper(p, costs)),
        "+ entropy gate": outcomes("FedProx", lambda p: _gated(p, _PAPER_COVERAGE)),
        "+ faithfulness gate": [_doubly_gated(seed, cells, attack) for seed in results["FedProx"]],
    }
    name = subject.name
    triage = {
        "bilstm, FedProx": outcomes("FedProx", Costs().decide, Costs()),
        name: outcomes("detector", Costs().decide, Costs()),
    }
    first = Estimate.of(paid for paid, _ in steps["FedAvg, alarm at 0.5"]).mean

    def row(seeds: Iterable[tuple[float, float]]) -> dict[str, Any]:
        paid, referred = map(Estimate.of, zip(*seeds, strict=True))
        saving = 1 - paid.mean / first if first else 0.0
        return {"expected_cost": paid, "referred": referred, "saving": saving}

    table = {label: row(seeds) for label, seeds in steps.items()}
    savings = [each["saving"] for each in table.values()]
    for each, share in zip(table.values(), np.diff(savings, prepend=0).tolist(), strict=True):
        each["this_step"] = share
    ours = {label: row(seeds) for label, seeds in triage.items()}
    result = StudyResult(
        "Cost, step by step",
        f"Against bilstm with FedAvg that alarms at 0.5, the published steps change the cost by "
        f"{-savings[-1]:+.0%}, and {name} with fedward's triage by {-ours[name]['saving']:+.0%}.",
    )
    result.tables["published"] = Table(
        "The published steps, on bilstm",
        "A miss costs 5; a false alarm and a referral cost 1. A gate refers a tenth of "
        "the rows, and two gates share that tenth. Savings are shares of the first cost.",
        table,
    )
    note = "The cheapest action; a referral costs 0.25."
    result.tables["triage"] = Table("fedward's triage", note, ours)
    compared = subject.compared(results, "f1", "fpr", "ece", "uce")
    note = f"bilstm trained for {plan.rounds} rounds."
    result.tables["detectors"] = Table("The detectors compared", note, compared)
    return result


def _above(p: NDArray[np.float64], threshold: float) -> Actions:
    return np.where(p >= threshold, ALERT, PASS)


def _cheaper(p: NDArray[np.float64], costs: Costs) -> Actions:
    """The cheaper of alert and pass, with no referrals."""
    return _above(p, costs.false_alarm / (costs.false_alarm + costs.miss))


def _cost_of(actions: Actions, attack: NDArray[np.bool_], costs: Costs) -> NDArray[np.float64]:
    return np.choose(actions, [attack * costs.miss, ~attack * costs.false_alarm, costs.referral])


def _most_certain(p: NDArray[np.float64], coverage: float) -> NDArray[np.intp]:
    """Ties are broken at random, since a file's order may follow its labels."""
    shuffled = np.random.default_rng(0).permutation(len(p))
    return shuffled[np.argsort(entropy(p[shuffled]), kind="stable")[: round(coverage * len(p))]]


def _gated(p: NDArray[np.float64], coverage: float) -> Actions:
    actions, kept = np.full(len(p), REFER), _most_certain(p, coverage)
    actions[kept] = _cheaper(p[kept], _PAPER_COSTS)
    return actions


def _doubly_gated(
    result: ExperimentResult, cells: Cells, attack: NDArray[np.bool_]
) -> tuple[float, float]:
    """Cost and share referred, where entropy and faithfulness each refer half of the tenth.

    The cost needs explanations only for a sample, which sets the threshold, and the mistakes.
    """
    assert result.model
    scorer, referred = Scorer(result.model), 1 - _PAPER_COVERAGE
    actions = _gated(result.predictions[0].p, 1 - referred / 2)
    decided, paid = actions != REFER, _cost_of(actions, attack, _PAPER_COSTS)
    sampled = faithfulness_of(scorer, sample_rows(cells[decided]))
    threshold = np.quantile(sampled, referred / (2 - referred))
    mistakes = decided & (paid > 0)
    kept = faithfulness_of(scorer, cells[mistakes]) >= threshold
    return paid[mistakes][kept].sum() / len(paid) + referred * _PAPER_COSTS.referral, referred
