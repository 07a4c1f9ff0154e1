"""Measure the accuracy that differential privacy costs, per row or per site."""

import click
import numpy as np

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks._options import epsilon_key, epsilon_option, on_labelled_files
from bench.data.dataset import Dataset
from bench.report import scoring
from bench.report.scoring import probabilities
from bench.simulation import Setup, federate, train_unmasked
from coordinator.training.plan import Plan
from edge_sdk.detect.detector import Detector
from edge_sdk.flows.layout import BENIGN


@benchmark("privacy", __doc__)
@on_labelled_files
@epsilon_option(0, 1)
@click.option("--level", type=click.Choice(["record", "site"]), default="record")
@click.option(
    "--gateways",
    "fleets",
    type=click.IntRange(3),
    multiple=True,
    default=(20, 200, 1000),
    help="For the site level. Repeat for several.",
)
@click.option("--rounds", type=click.IntRange(1), help="[default: 80, or 5 at the site level]")
def command(
    data: Dataset,
    epsilons: tuple[float, ...],
    level: str,
    fleets: tuple[int, ...],
    rounds: int | None,
) -> Results:
    if level == "record":
        plan = Plan(rounds=rounds) if rounds else Plan()
        return {epsilon_key(each): record_level(data, plan, each or None) for each in epsilons}
    return {
        f"{count}_gateways": {
            epsilon_key(each): site_level(
                data, Plan(rounds=rounds or 5, per_round=count, site_epsilon=each or None), count
            )
            for each in epsilons
        }
        for count in fleets
    }


def record_level(data: Dataset, plan: Plan, epsilon: float | None) -> Results:
    """A release's accuracy, and the share of each class's test rows that it classes as attacks."""
    outcome = federate(data, plan, Setup(epsilon=epsilon))
    labels = data.test.labels
    verdicts = Detector.from_bytes(outcome.bundle).judge(data.test.features)
    names, sizes = np.unique(labels, return_counts=True)
    return {
        "epsilon": outcome.epsilon,
        "released": not outcome.gate_result.objections,
        "f1": scoring.f1(labels, verdicts.p),
        "class_accuracy": float(np.mean(verdicts.classes == labels)),
        "called_an_attack": {
            f"{name} ({size} rows)": float(np.mean(verdicts.classes[labels == name] != BENIGN))
            for name, size in zip(names, sizes, strict=True)
        },
    }


def site_level(data: Dataset, plan: Plan, gateways: int) -> Results:
    """The same rows partitioned among `gateways` sites, and summed without masks or a broker."""
    model, epsilon = train_unmasked(data, plan, Setup(gateways, site_epsilon=plan.site_epsilon))
    p, attack = probabilities(model, data.test.features.cells), data.test.labels != BENIGN
    return {
        "epsilon": epsilon,
        "f1": scoring.f1(data.test.labels, p),
        "fpr": float(np.mean(p[~attack] >= 0.5)),
    }
