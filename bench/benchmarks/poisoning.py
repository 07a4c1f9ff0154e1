"""Measure what a fleet releases when some gateways are compromised.

The fleet has the protocol's batches and arithmetic, but no masks, which change no sum.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import click
import numpy as np
from msgspec.structs import replace

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks._options import on_labelled_files, rounds_option
from bench.data.dataset import Dataset
from bench.harness.poisoners import ATTACKS, Poisoner, tampered_firmware, with_trigger
from bench.harness.unmasked_fleet import UnmaskedFleet
from bench.report import scoring
from bench.report.scoring import probabilities
from bench.simulation import Setup
from coordinator.releases.release_gate import check_release
from coordinator.training.aggregation import Aggregation
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from coordinator.training.round_result import RoundResult
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import Costs
from edge_sdk.errors import FleetError
from edge_sdk.flows.layout import BENIGN
from edge_sdk.learn.site import Site

_ATTEMPTS = 20
_MERGED_SHARE = 0.6  # of the fleet; after dropouts, a larger group could seldom be made


class PoisonedFleet(NamedTuple):
    gateways: int
    poisoners: int
    loss: float = 0.0


@benchmark("poisoning", __doc__)
@on_labelled_files
@rounds_option(Plan().rounds)
@click.option("--gateways", type=click.IntRange(3, 300), default=15)
@click.option("--poisoners", type=click.IntRange(1), default=1)
@click.option(
    "--loss", type=click.FloatRange(0, 0.5), default=0.1, help="Share lost in each round."
)
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--attack", "attacks", multiple=True, metavar="NAME", help="[default: all]")
@click.option("--combine", type=click.Choice(get_args(Aggregation)), default=Plan().combine)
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
    loss: float,
    seed: int,
    attacks: tuple[str, ...],
    combine: Any,
    later_runs: int | None,
) -> Results:
    possible = [name for name in ATTACKS if name != "backdoor" or data.layout.ports]
    if not set(attacks) <= set(possible):
        raise click.BadParameter(f"these files allow {', '.join(possible)}", param_hint="--attack")
    if poisoners >= gateways:
        raise click.BadParameter("must be fewer than --gateways", param_hint="--poisoners")
    plan, chosen = Plan(rounds=rounds, combine=combine, seed=seed), attacks or possible
    fleet = PoisonedFleet(gateways, poisoners, loss)
    if later_runs:
        return after_a_release(data, plan, chosen, fleet, runs=later_runs)
    return from_the_start(data, plan, chosen, fleet)


def from_the_start(
    data: Dataset, plan: Plan, attacks: Sequence[str], fleet: PoisonedFleet
) -> Results:
    """A fleet's first release under each attack, compared with a clean fleet's."""
    clean = _figures(data, *_candidate(data, plan, None, fleet))
    results = {"clean": clean}
    for attack in attacks:
        run = _candidate(data, plan, None, fleet, attack)
        figures = results[attack] = _figures(data, *run)
        if figures["released"] and clean["released"]:
            figures["f1_lost"] = clean["f1"] - figures["f1"]
    return results


def after_a_release(
    data: Dataset, plan: Plan, attacks: Sequence[str], fleet: PoisonedFleet, *, runs: int
) -> Results:
    """A clean release, and then `runs` more runs under each attack, with the gate enforced."""
    first, objections = _candidate(data, plan, None, fleet)
    results = {"clean": _figures(data, first, objections)}
    if first is None or objections:
        return results
    for attack in attacks:
        current, released, candidates = first, [_f1(data, first)], []
        for run in range(1, runs + 1):
            reseeded = replace(plan, seed=plan.seed + run)
            model, objections = _candidate(data, reseeded, current, fleet, attack)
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
    data: Dataset, plan: Plan, current: Model | None, fleet: PoisonedFleet, attack: str = ""
) -> tuple[Model | None, list[str]]:
    """One run's model, or None if the run failed, and the objections to releasing it."""
    poisoners = fleet.poisoners if attack else 0
    parts = data.partition(fleet.gateways, alpha=Setup().alpha, rng=np.random.default_rng(0))
    # The largest sites are compromised: they have the most weight, and the most rows to poison.
    parts.sort(key=lambda part: -len(part.labels))
    workers = [Poisoner(attack, data, part).work for part in parts[:poisoners]] + [
        Site(data.layout, part.features.cells, part.labels, min_rows=1).work
        for part in parts[poisoners:]
    ]
    unmasked = UnmaskedFleet(workers, loss=fleet.loss, seed=plan.seed)
    if attack == "large min_cohort":
        claimed = round(_MERGED_SHARE * fleet.gateways)
        unmasked.min_cohorts = dict.fromkeys(unmasked.names[:poisoners], claimed)

    def run_round(*arguments: Any, **options: Any) -> RoundResult:
        """Repeat a round that gives no sum, as the coordinator's scheduler does."""
        results = (unmasked.run(*arguments, **options) for _ in range(_ATTEMPTS))
        return next((it for it in results if it.groups), RoundResult(0, [], 0, {}, {}))

    with tampered_firmware():
        try:
            run = Federation(run_round, plan).train_model(
                unmasked.names, data.layout, data.classes, current=current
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
