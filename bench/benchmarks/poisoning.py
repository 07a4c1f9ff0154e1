"""Measure what a fleet releases when some gateways are compromised.

All gateways are invited to every round.
"""

from collections.abc import Sequence
from typing import Any

import click
import numpy as np
from msgspec.structs import replace

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks._options import on_labelled_files, rounds_option
from bench.data.dataset import Dataset
from bench.fleet import local_fleet
from bench.harness.poisoners import ATTACKS, Poisoner, tampered_firmware, with_trigger
from bench.report import scoring
from bench.report.scoring import probabilities
from bench.simulation import Setup
from coordinator.releases.release_gate import check_release
from coordinator.training.federation import Federation, Plan
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import Costs
from edge_sdk.errors import FleetError
from edge_sdk.flows.layout import BENIGN
from edge_sdk.learn.site import Site


@benchmark("poisoning", __doc__)
@on_labelled_files
@rounds_option(20)
@click.option("--gateways", type=click.IntRange(3, 300), default=100)
@click.option("--poisoners", type=click.IntRange(1), default=5)
@click.option("--attack", "attacks", multiple=True, metavar="NAME", help="[default: all]")
@click.option(
    "--combine", type=click.Choice(["trimmed mean", "median", "mean"]), default="trimmed mean"
)
@click.option(
    "--later-runs",
    type=click.IntRange(1),
    help="Start from a clean release, and poison this many runs after it.",
)
def command(
    data: Dataset,
    rounds: int,
    gateways: int,
    poisoners: int,
    attacks: tuple[str, ...],
    combine: Any,
    later_runs: int | None,
) -> Results:
    possible = [name for name in ATTACKS if name != "backdoor" or data.layout.ports]
    if not set(attacks) <= set(possible):
        raise click.BadParameter(f"these files allow {', '.join(possible)}", param_hint="--attack")
    if poisoners >= gateways:
        raise click.BadParameter("must be fewer than --gateways", param_hint="--poisoners")
    plan, chosen = Plan(rounds=rounds, per_round=gateways, combine=combine), attacks or possible
    if later_runs:
        return after_a_release(
            data, plan, chosen, gateways=gateways, poisoners=poisoners, runs=later_runs
        )
    return from_the_start(data, plan, chosen, gateways=gateways, poisoners=poisoners)


def from_the_start(
    data: Dataset, plan: Plan, attacks: Sequence[str], *, gateways: int, poisoners: int
) -> Results:
    """A fleet's first release under each attack, compared with a clean fleet's."""
    clean = _figures(data, *_candidate(data, plan, None, gateways=gateways))
    results = {"clean": clean}
    for attack in attacks:
        run = _candidate(data, plan, None, gateways=gateways, attack=attack, poisoners=poisoners)
        figures = results[attack] = _figures(data, *run)
        if figures["released"] and clean["released"]:
            figures["f1_lost"] = clean["f1"] - figures["f1"]
    return results


def after_a_release(
    data: Dataset, plan: Plan, attacks: Sequence[str], *, gateways: int, poisoners: int, runs: int
) -> Results:
    """A clean release, and then `runs` more runs under each attack, with the gate enforced."""
    first, objections = _candidate(data, plan, None, gateways=gateways)
    results = {"clean": _figures(data, first, objections)}
    if first is None or objections:
        return results
    for attack in attacks:
        current, released, candidates = first, [_f1(data, first)], []
        for run in range(1, runs + 1):
            model, objections = _candidate(
                data,
                replace(plan, seed=plan.seed + run),
                current,
                gateways=gateways,
                attack=attack,
                poisoners=poisoners,
            )
            candidates += [_f1(data, model)] if model else []
            if model and not objections:
                current = model
                released.append(candidates[-1])
        results[attack] = {
            "worst_candidate_f1": min(candidates, default=None),
            "released": len(released) - 1,
            "refused": runs + 1 - len(released),
            "largest_f1_drop": float(np.max(-np.diff(released), initial=0)),
        }
    return results


def _candidate(
    data: Dataset,
    plan: Plan,
    current: Model | None,
    *,
    gateways: int,
    attack: str = "",
    poisoners: int = 0,
) -> tuple[Model | None, list[str]]:
    """One run's model, or None if the run failed, and the objections to releasing it."""
    parts = data.partition(gateways, alpha=Setup().alpha, rng=np.random.default_rng(0))
    # The largest sites are compromised: they have the most weight, and the most rows to poison.
    parts.sort(key=lambda part: -len(part.labels))
    workers = [Poisoner(attack, data, part).work for part in parts[:poisoners]] + [
        Site(data.layout, part.features.cells, part.labels, min_rows=1).work
        for part in parts[poisoners:]
    ]
    with tampered_firmware(), local_fleet(workers) as fleet:
        try:
            run = Federation(fleet.rounds.run, plan).train_model(
                fleet.names, data.layout, data.classes, current=current
            )
        except FleetError as error:
            return None, [str(error)]
    return run.model, check_release(run.model, current, run.groups, costs=Costs()).objections


def _f1(data: Dataset, model: Model) -> float:
    return scoring.f1(data.test.labels, probabilities(model, data.test.features.cells))


def _figures(data: Dataset, model: Model | None, objections: list[str]) -> Results:
    figures: Results = {"released": not objections}
    if objections:
        figures["objection"] = objections[0]
    if model:
        figures["f1"] = _f1(data, model)
    if model and data.layout.ports:
        attacks = with_trigger(data.layout, data.test.features.cells[data.test.labels != BENIGN])
        figures["missed_on_the_backdoor_port"] = float(np.mean(probabilities(model, attacks) < 0.5))
    return figures
