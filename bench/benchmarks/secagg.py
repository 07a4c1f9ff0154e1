"""`fedward bench secagg`."""

from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from bench.benchmarks._measure import json_option, show
from bench.harness.stopwatch import has_peer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_SPREAD = 0.05  # of the updates; fedward clips at 4 of these, and Flower at its default of 8.0


class Cost(NamedTuple):
    """One round. A gateway's figures are medians over the gateways."""

    gateway_cpu_ms: float
    coordinator_cpu_ms: float
    upload_bytes_per_parameter: float
    download_bytes_per_parameter: float
    rms_error_of_mean: float


@click.command("secagg")
@click.option("--gateways", type=click.IntRange(3), default=20)
@click.option("--parameters", type=click.IntRange(1), default=250_000)
@click.option("--heats", type=click.IntRange(1), default=3, help="Rounds to take the median of.")
@json_option
def command(gateways: int, parameters: int, heats: int, as_json: bool) -> None:
    """CPU and bytes of one masked round, beside Flower's SecAgg+.

    Both send a model down and sum the same updates, in one process with no network, encoding
    and parsing every message. Flower has the 2 log2(n) neighbours that make it quickest.
    """
    import numpy as np

    updates = np.random.default_rng(0).standard_normal((gateways, parameters), np.float32) * _SPREAD
    entrants = {"fedward": fedward_round}
    if has_peer("flwr"):
        from bench.benchmarks._flower import flower_round

        entrants["flower"] = flower_round
    costs: dict[str, list[Cost]] = {name: [] for name in entrants}
    for _ in range(heats):
        for name, run in entrants.items():
            costs[name].append(run(updates))
    typical = {name: Cost(*map(median, zip(*each, strict=True))) for name, each in costs.items()}
    results: dict[str, Any] = {"gateways": gateways, "parameters": parameters}
    results |= {name: cost._asdict() for name, cost in typical.items()}
    if theirs := typical.get("flower"):
        ours = typical["fedward"]
        results["times_less_cpu_than_flower"] = {
            "gateway": theirs.gateway_cpu_ms / ours.gateway_cpu_ms,
            "coordinator": theirs.coordinator_cpu_ms / ours.coordinator_cpu_ms,
        }
    show(results, as_json=as_json)


def fedward_round(updates: "NDArray[np.float32]") -> Cost:
    """A new fleet's first round, so every certificate is checked afresh."""
    import numpy as np

    from bench.harness.simulated_fleet import WiredFleet
    from edge_sdk.protocol.tasks import Contribution, Task, Worker
    from edge_sdk.trust.identity import COORDINATOR

    def worker(update: "NDArray[np.float32]") -> Worker:
        return lambda _: Contribution(np.ones(1, np.int64), update)

    size = updates.shape[1]
    fleet = WiredFleet({f"gateway-{n}": worker(update) for n, update in enumerate(updates)})
    fleet.cpu_seconds.clear()
    model = updates[0].astype(np.float16).tobytes()
    result = fleet.run(Task("train", b"", model, size, 4 * _SPREAD, 1))
    mean = np.sum([group.update for group in result.groups], axis=0) / len(updates)
    return Cost(
        1e3 * median(fleet.cpu_seconds[name] for name in fleet.members),
        1e3 * fleet.cpu_seconds[COORDINATOR],
        median(cost.bytes_up for cost in result.gateways.values()) / size,
        median(cost.bytes_down for cost in result.gateways.values()) / size,
        rms_error(mean, updates),
    )


def rms_error(mean: "NDArray[Any]", updates: "NDArray[np.float32]") -> float:
    return float(((mean - updates.mean(axis=0)) ** 2).mean() ** 0.5)
