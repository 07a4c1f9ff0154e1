"""Studies of what the verdicts cost, and of the reasons given for them."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from bench import recipes
from bench.evaluation.estimates import Estimate
from bench.evaluation.experiments import ExperimentResult, Predictions
from bench.evaluation.study import Plot, Row, Study, StudyResult, Subject, Table, need_torch, nth
from bench.report.scoring import entropy
from edge_sdk.detect.costs import ALERT, PASS, REFER, Costs
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.grid import Cells

Actions = NDArray[np.intp]

# "Explainable AI Analytics for Intrusion Detection in Healthcare IoT"
_PAPER_COSTS, _PAPER_COVERAGE, _PAPER_ROUNDS, _PAPER_MU = Costs(referral=1), 0.9, 120, 0.01
_EXPLAINED = 500


def cost(subject: Subject) -> Study:
    seeds = nth((yield {"detector": subject.run})["detector"])
    attack, base = subject.judge.attack, Costs()

    def mean(figure: Callable[[Predictions], Any]) -> Estimate:
        return Estimate.of(map(figure, seeds))

    def policies(costs: Costs) -> dict[str, Estimate]:
        return {
            "alarm_at_0.5": mean(lambda s: _paid(_above(s.p, 0.5), attack, costs).mean()),
            "cost_threshold": mean(lambda s: _paid(_cheaper(s.p, costs), attack, costs).mean()),
            "with_referrals": mean(lambda s: _paid(costs.decide(s.p), attack, costs).mean()),
            "referred": mean(lambda s: (costs.decide(s.p) == REFER).mean()),
        }

    def at_threshold(threshold: float) -> float:
        return mean(lambda s: _paid(_above(s.p, threshold), attack, base).mean()).mean

    def risk(coverage: float) -> float:
        kept = (_most_certain(s.p, coverage) for s in seeds)
        wrong = (((s.p >= 0.5) != attack)[rows] for s, rows in zip(seeds, kept, strict=True))
        return Estimate.of(rows.mean() for rows in wrong).mean

    rows = {f"ρ = {rho}": policies(Costs(miss=rho)) for rho in range(1, 11)}  # noqa: RUF001
    usual = policies(base)
    referring = usual["with_referrals"].mean
    return StudyResult(
        "What its decisions cost",
        f"Where a miss costs 5, a false alarm 1 and a referral 0.25, a row costs {referring:.4f} "
        f"and {usual['referred'].mean:.2%} of rows are referred. Alarming at 0.5 costs "
        f"{usual['alarm_at_0.5'].mean:.4f}. The analyst is taken to be right.",
        {"sweep": Table("Cost a row, as a miss grows dearer", "ρ is a miss's cost.", rows)},  # noqa: RUF001
        {
            "threshold": Plot(
                "Cost against threshold",
                "A calibrated detector is cheapest near one sixth.",
                "Alarm at this probability",
                "Cost a row",
                {
                    "one threshold": [(t / 50, at_threshold(t / 50)) for t in range(1, 50)],
                    "with referrals": [(0.02, referring), (0.98, referring)],
                },
            ),
            "coverage": Plot(
                "Risk against coverage",
                "Referring the least certain rows first should leave few mistakes in the rest.",
                "Share of rows decided without an analyst",
                "Share of those that are wrong",
                {"risk": [(c / 200, risk(c / 200)) for c in range(100, 201)]},
            ),
        },
    )


def cost_steps(subject: Subject) -> Study:
    need_torch()
    plan = replace(recipes.load("bilstm").plan, rounds=subject.rounds or _PAPER_ROUNDS)
    results = yield {
        "detector": subject.run,
        "FedAvg": subject.with_recipe(plan=replace(plan, local=replace(plan.local, mu=0.0))),
        "FedProx": subject.with_recipe(plan=replace(plan, local=replace(plan.local, mu=_PAPER_MU))),
    }
    attack, costs = subject.judge.attack, _PAPER_COSTS
    cells = subject.run.source.read(plan.architecture).test.features.cells

    def outcomes(name: str, policy: Callable[[Any], Actions], costs: Costs = costs) -> list[Any]:
        actions = [policy(seed.p) for seed in nth(results[name])]
        return [(_paid(each, attack, costs).mean(), (each == REFER).mean()) for each in actions]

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

    table = {words: row(seeds) for words, seeds in steps.items()}
    savings = [each["saving"] for each in table.values()]
    for each, share in zip(table.values(), np.diff(savings, prepend=0).tolist(), strict=True):
        each["this_step"] = share
    ours = {words: row(seeds) for words, seeds in triage.items()}
    return StudyResult(
        "Cost, step by step",
        f"Against bilstm with FedAvg that alarms at 0.5, the published steps change the cost by "
        f"{-savings[-1]:+.0%}, and {name} with fedward's triage by {-ours[name]['saving']:+.0%}.",
        {
            "published": Table(
                "The published steps, on bilstm",
                "A miss costs 5; a false alarm and a referral cost 1. A gate refers a tenth of "
                "the rows, and two gates share that tenth. Savings are shares of the first cost.",
                table,
            ),
            "triage": Table(
                "fedward's triage", "The cheapest action; a referral costs 0.25.", ours
            ),
            "detectors": Table(
                "The detectors compared",
                f"bilstm trained for {plan.rounds} rounds.",
                subject.compared(results, "f1", "fpr", "ece", "uce"),
            ),
        },
    )


def explanations(subject: Subject) -> Study:
    results = (yield {"methods": subject.varied(learner="explanations")})["methods"]
    facts, model = [result.facts for result in results], results[0].model
    assert model
    rows: dict[str, dict[str, Estimate]] = {}
    for method in facts[0]["insertion_auc"]:
        rows[method] = {"insertion_auc": Estimate.of(f["insertion_auc"][method] for f in facts)}
        if (key := f"{method}_us") in facts[0]["one_explanation"]:
            rows[method]["milliseconds"] = Estimate.of(
                f["one_explanation"][key] / 1e3 for f in facts
            )

    scorer = Scorer(model)
    cells = _sample(subject.data.test.features.cells)
    p = scorer.probabilities[scorer.outputs(cells)[:, 0]]
    confidence, faithfulness = np.maximum(p, 1 - p), _faithfulness(scorer, cells)
    r = None
    if np.ptp(confidence) and np.ptp(faithfulness):
        r = float(np.corrcoef(confidence, faithfulness)[0, 1])
    correlation: dict[str, Row] = {"fedward": {"rows": len(cells), "correlation": r}}
    return StudyResult(
        "Its reasons",
        f"On flagged rows, fedward's explanations have an insertion AUC of "
        f"{rows['fedward']['insertion_auc'].mean:.3f}, and a random ranking has "
        f"{rows['random']['insertion_auc'].mean:.3f}.",
        {
            "methods": Table("Each method", "Times are rough: other runs share the machine.", rows),
            "confidence": Table("Faithfulness and confidence", "Pearson's r.", correlation),
        },
        {
            "insertion": Plot(
                "Insertion curves",
                "Features return to a usual benign row, the most important first.",
                "Features put back",
                "Probability of the verdict",
                {
                    name: list(enumerate(curve))
                    for name, curve in facts[0]["insertion_curve"].items()
                },
            ),
            "latency": Plot(
                "Faithfulness against latency",
                "The top left corner is best.",
                "Milliseconds an explanation",
                "Insertion AUC",
                {
                    name: [(row["milliseconds"].mean, row["insertion_auc"].mean)]
                    for name, row in rows.items()
                    if "milliseconds" in row
                },
                dots=True,
                log_x=True,
            ),
            "confidence": Plot(
                "Faithfulness against confidence",
                "A dot for each of a sample of test rows, flagged or not.",
                "Probability of the verdict",
                "Insertion AUC",
                {"rows": list(zip(confidence.tolist(), faithfulness.tolist(), strict=True))},
                dots=True,
            ),
        },
    )


def _above(p: NDArray[np.float64], threshold: float) -> Actions:
    return np.where(p >= threshold, ALERT, PASS)


def _cheaper(p: NDArray[np.float64], costs: Costs) -> Actions:
    """With no analyst to refer to."""
    return _above(p, costs.false_alarm / (costs.false_alarm + costs.miss))


def _paid(actions: Actions, attack: NDArray[np.bool_], costs: Costs) -> NDArray[np.float64]:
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

    Only a sample, which sets the floor, and the mistakes need to be explained to know the cost.
    """
    assert result.model
    scorer, referred = Scorer(result.model), 1 - _PAPER_COVERAGE
    actions = _gated(result.predictions[0].p, 1 - referred / 2)
    decided, paid = actions != REFER, _paid(actions, attack, _PAPER_COSTS)
    floor = np.quantile(_faithfulness(scorer, _sample(cells[decided])), referred / (2 - referred))
    mistakes = decided & (paid > 0)
    stand = _faithfulness(scorer, cells[mistakes]) >= floor
    return paid[mistakes][stand].sum() / len(paid) + referred * _PAPER_COSTS.referral, referred


def _sample(cells: Cells) -> Cells:
    return cells[np.random.default_rng(0).permutation(len(cells))[:_EXPLAINED]]


def _faithfulness(scorer: Scorer, cells: Cells) -> NDArray[np.float64]:
    return np.array([scorer.attribute(row).faithfulness for row in cells])
