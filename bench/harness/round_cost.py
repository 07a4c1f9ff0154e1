"""The CPU time, bytes and error of one secure-aggregation round."""

from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.harness.simulated_fleet import SimulatedFleet
from edge_sdk.protocol.tasks import Contribution, Task, TaskHandler
from edge_sdk.trust.identity import COORDINATOR

# The updates' standard deviation. fedward clips at 4 times this, and Flower at its default of 8.0.
UPDATE_SPREAD = 0.05


class RoundCost(NamedTuple):
    """One round. A gateway's figures are medians over the gateways."""

    gateway_cpu_ms: float
    coordinator_cpu_ms: float
    upload_bytes_per_parameter: float
    download_bytes_per_parameter: float
    rms_error_of_mean: float


def fedward_round(updates: NDArray[np.float32]) -> RoundCost:
    """A new fleet's first round, so every certificate is checked afresh."""

    def worker(update: NDArray[np.float32]) -> TaskHandler:
        return lambda _: Contribution(np.ones(1, np.int64), update)

    size = updates.shape[1]
    fleet = SimulatedFleet({f"gateway-{n}": worker(update) for n, update in enumerate(updates)})
    fleet.cpu_seconds.clear()
    model = updates[0].astype(np.float16).tobytes()
    result = fleet.run(Task("train", b"", model, size, 4 * UPDATE_SPREAD, 1))
    mean = np.sum([group.update for group in result.groups], axis=0) / len(updates)
    return RoundCost(
        1e3 * median(fleet.cpu_seconds[name] for name in fleet.members),
        1e3 * fleet.cpu_seconds[COORDINATOR],
        median(cost.bytes_up for cost in result.gateways.values()) / size,
        median(cost.bytes_down for cost in result.gateways.values()) / size,
        rms_error(mean, updates),
    )


def rms_error(mean: NDArray[Any], updates: NDArray[np.float32]) -> float:
    return float(((mean - updates.mean(axis=0)) ** 2).mean() ** 0.5)
