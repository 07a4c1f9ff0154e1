"""What differential privacy costs in accuracy, for a row or for a whole site."""

import sqlite3
from contextlib import ExitStack, closing
from typing import Any

import click
import numpy as np

from bench.benchmarks._command import benchmark
from bench.benchmarks._options import epsilon_key, epsilon_option, on_labelled_files
from bench.data.dataset import Dataset
from bench.harness.unmasked_fleet import UnmaskedFleet
from bench.report import scoring
from bench.report.scoring import probabilities
from bench.simulation import Setup, federate
from coordinator.training.federation import Federation, Plan
from edge_sdk.detect.detector import Detector
from edge_sdk.flows.layout import BENIGN
from edge_sdk.learn.site import Site
from edge_sdk.privacy.budget import SiteBudget


@benchmark("privacy", __doc__)
@on_labelled_files
@epsilon_option(0, 1)
@click.option("--level", type=click.Choice(["record", "site"]), default="record", show_default=True)
@click.option(
    "--gateways",
    "fleets",
    type=click.IntRange(3),
    multiple=True,
    default=(20, 200, 1000),
    show_default=True,
    help="For the site level. Repeat for several.",
)
@click.option("--rounds", type=click.IntRange(1), help="[default: 80, or 5 at the site level]")
def command(
    data: Dataset,
    epsilons: tuple[float, ...],
    level: str,
    fleets: tuple[int, ...],
    rounds: int | None,
) -> dict[str, Any]:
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


def record_level(data: Dataset, plan: Plan, epsilon: float | None) -> dict[str, Any]:
    """A real fleet's release, with the share of each class's test rows that it calls attacks."""
    outcome = federate(data, plan, Setup(epsilon=epsilon))
    verdicts, labels = (
        Detector.from_bytes(outcome.bundle).judge(data.test.features),
        data.test.labels,
    )
    names, sizes = np.unique(labels, return_counts=True)
    return {
        "epsilon": outcome.epsilon,
        "released": not outcome.ruling.objections,
        "f1": scoring.f1(labels, verdicts.p),
        "class_accuracy": float(np.mean(verdicts.classes == labels)),
        "called_an_attack": {
            f"{name} ({size} rows)": float(np.mean(verdicts.classes[labels == name] != BENIGN))
            for name, size in zip(names, sizes, strict=True)
        },
    }


def site_level(data: Dataset, plan: Plan, gateways: int) -> dict[str, Any]:
    """The same rows dealt to so many sites, and summed in the ring with no masks or broker."""
    with ExitStack() as stack:

        def budget() -> SiteBudget | None:
            if plan.site_epsilon is None:
                return None
            database = stack.enter_context(closing(sqlite3.connect(":memory:")))
            return SiteBudget(database, plan.site_epsilon)

        sites = [
            Site(data.layout, part.features.cells, part.labels, min_rows=1, site_budget=budget())
            for part in data.deal(gateways, alpha=Setup().alpha, rng=np.random.default_rng(0))
        ]
        fleet = UnmaskedFleet([site.work for site in sites])
        model = (
            Federation(fleet.run, plan).train_model(fleet.names, data.layout, data.classes).model
        )
        budgets = [site.site_budget for site in sites if site.site_budget]
        epsilon = max((each.accountant.epsilon(each.spent) for each in budgets), default=None)
    p, attack = probabilities(model, data.test.features.cells), data.test.labels != BENIGN
    return {
        "epsilon": epsilon,
        "f1": scoring.f1(data.test.labels, p),
        "fpr": float(np.mean(p[~attack] >= 0.5)),
    }
