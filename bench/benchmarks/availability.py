"""Measure how often rounds give a sum, and runs a release, when gateways are lost or silent.

It uses real masks on a simulated network. A lost gateway stops at a random stage of one round.
A silent one never answers, and is still invited to every round.
"""

from contextlib import suppress
from functools import partial
from random import Random

import click
import numpy as np

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks._options import on_labelled_files, rounds_option
from bench.data.dataset import Dataset
from bench.harness.simulated_fleet import SimulatedFleet
from bench.report import scoring
from bench.simulation import Setup
from coordinator.releases.release_gate import check_release
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from edge_sdk.detect.costs import Costs
from edge_sdk.errors import FleetError
from edge_sdk.learn.site import Site
from edge_sdk.protocol.envelope import Kind
from edge_sdk.protocol.messages import MIN_BATCH
from edge_sdk.protocol.tasks import Contribution, Task

_COUNT = Task("count", b"", counts_size=1)


@benchmark("availability", __doc__)
@on_labelled_files
@rounds_option(Plan().rounds)
@click.option("--gateways", type=click.IntRange(3, 300), default=20)
@click.option("--loss", type=click.FloatRange(0, 1), default=0.1, help="Share lost in each round.")
@click.option(
    "--silent", type=click.FloatRange(0, 1), default=0.3, help="Share that never answers."
)
@click.option("--trials", type=click.IntRange(1), default=300, help="Rounds to run with losses.")
def command(
    data: Dataset, rounds: int, gateways: int, loss: float, silent: float, trials: int
) -> Results:
    run = partial(run_with_silent, data, Plan(rounds=rounds), gateways, round(silent * gateways))
    return {
        "lost_in_each_round": rounds_with_losses(gateways, loss, trials),
        "silent_before_batches_are_made": run(from_the_start=True),
        "silent_afterwards": run(from_the_start=False),
    }


def rounds_with_losses(gateways: int, loss: float, trials: int) -> Results:
    one, chance, summed = Contribution(np.ones(1, np.int64)), Random(0), []
    fleet = SimulatedFleet({f"gateway-{n}": lambda _: one for n in range(gateways)})
    for _ in range(trials):
        fleet.lose(loss, chance)
        groups = fleet.run(_COUNT, group_size=MIN_BATCH, deadline_s=1).groups
        summed.append(sum(int(group.counts[0]) for group in groups))
    return {
        "share_of_rounds_with_a_sum": np.count_nonzero(summed) / trials,
        "share_of_gateways_summed": sum(summed) / trials / gateways,
    }


def run_with_silent(
    data: Dataset, plan: Plan, gateways: int, silent: int, *, from_the_start: bool
) -> Results:
    """Once batches are made, the silent are chosen to break the most sets of partners."""
    parts = data.partition(gateways, alpha=Setup().alpha, rng=np.random.default_rng(0))
    sites = (Site(data.layout, part.features.cells, part.labels, min_rows=1) for part in parts)
    fleet = SimulatedFleet({f"gateway-{n}": site.work for n, site in enumerate(sites)})
    names, run = list(fleet.members), partial(fleet.run, deadline_s=1)
    order = names
    if not from_the_start:
        Federation(run, plan).begin(names, data.layout, data.classes)
        order = sorted(names, key=lambda name: fleet.registry.partners[name].names.index(name))
    fleet.silence(dict.fromkeys(order[:silent], Kind.ADVERTISE_KEYS))
    with suppress(FleetError):
        summed: list[int] = []
        _, model, groups = Federation(run, plan).train_model(
            names, data.layout, data.classes, on_round=lambda it: summed.append(it.answer.gateways)
        )
        p = scoring.probabilities(model, data.test.features.cells)
        return {
            "released": not check_release(model, None, groups, costs=Costs()).objections,
            "gateways_in_a_round": min(summed),
            "f1": scoring.f1(data.test.labels, p),
        }
    return {"released": False}
