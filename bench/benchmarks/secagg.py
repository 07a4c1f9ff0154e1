"""CPU and bytes of one masked round, beside Flower's SecAgg+.

Both send a model down and sum the same updates, in one process with no network, encoding
and parsing every message. Flower has the 2 log2(n) neighbours that make it quickest.
"""

from statistics import median
from typing import Any

import click
import numpy as np

from bench.benchmarks._command import Results, benchmark
from bench.harness.round_cost import UPDATE_SPREAD, RoundCost, fedward_round
from bench.harness.stopwatch import has_peer


@benchmark("secagg", __doc__)
@click.option("--gateways", type=click.IntRange(3), default=20)
@click.option("--parameters", type=click.IntRange(1), default=250_000)
@click.option("--heats", type=click.IntRange(1), default=3, help="Rounds to take the median of.")
def command(gateways: int, parameters: int, heats: int) -> Results:
    updates = (
        np.random.default_rng(0).standard_normal((gateways, parameters), np.float32) * UPDATE_SPREAD
    )
    entrants = {"fedward": fedward_round}
    if has_peer("flwr"):
        from bench.peers.flower import flower_round

        entrants["flower"] = flower_round
    costs: dict[str, list[RoundCost]] = {name: [] for name in entrants}
    for _ in range(heats):
        for name, run in entrants.items():
            costs[name].append(run(updates))
    typical = {
        name: RoundCost(*map(median, zip(*each, strict=True))) for name, each in costs.items()
    }
    results: dict[str, Any] = {"gateways": gateways, "parameters": parameters}
    results |= {name: cost._asdict() for name, cost in typical.items()}
    if theirs := typical.get("flower"):
        ours = typical["fedward"]
        results["times_less_cpu_than_flower"] = {
            "gateway": theirs.gateway_cpu_ms / ours.gateway_cpu_ms,
            "coordinator": theirs.coordinator_cpu_ms / ours.coordinator_cpu_ms,
        }
    return results
