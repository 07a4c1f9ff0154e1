"""Measure the CPU time and bytes of one masked round, against Flower's SecAgg+.

Both send a model down and sum the same updates, in one process with no network, encoding
and parsing every message. Flower uses 2 log2(n) neighbours, its fastest setting.
"""

from statistics import median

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
    rng = np.random.default_rng(0)
    updates = rng.standard_normal((gateways, parameters), np.float32) * UPDATE_SPREAD
    calls = {"fedward": fedward_round}
    if has_peer("flwr"):
        from bench.peers.flower import flower_round

        calls["flower"] = flower_round
    costs: dict[str, list[RoundCost]] = {name: [] for name in calls}
    for _ in range(heats):
        for name, run in calls.items():
            costs[name].append(run(updates))
    typical = {
        name: RoundCost(*map(median, zip(*each, strict=True))) for name, each in costs.items()
    }
    results: Results = {"gateways": gateways, "parameters": parameters}
    results |= {name: cost._asdict() for name, cost in typical.items()}
    if theirs := typical.get("flower"):
        ours = typical["fedward"]
        results["times_less_cpu_than_flower"] = {
            "gateway": theirs.gateway_cpu_ms / ours.gateway_cpu_ms,
            "coordinator": theirs.coordinator_cpu_ms / ours.coordinator_cpu_ms,
        }
    return results
