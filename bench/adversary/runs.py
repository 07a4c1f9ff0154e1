"""One run of a fleet, to a calibrated int8 model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.data.dataset import Dataset
from bench.harness.unmasked_fleet import Unmasked
from bench.simulation import Setup, dealt_sites
from coordinator.fleet.results import RoundResult
from coordinator.training.federation import Federation, Plan, Training
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.grid import Cells
from edge_sdk.learn.queries import Counts


class TrainedFleet(NamedTuple):
    training: Training
    model: Model
    groups: list[Counts]  # for the gate


def train(
    run: Callable[..., RoundResult],
    names: Sequence[str],
    data: Dataset,
    plan: Plan,
    *,
    rival: Model | None = None,
) -> TrainedFleet:
    federation = Federation(run, plan)
    training = federation.survey(names, data.layout, data.classes)
    for _ in range(plan.rounds):
        federation.train(names, training)
    return TrainedFleet(
        training, *federation.finish(names, federation.export(names, training), rival)
    )


def train_unmasked(data: Dataset, plan: Plan, setup: Setup) -> TrainedFleet:
    with dealt_sites(data, setup, plan.seed) as sites:
        fleet = Unmasked([site.work for site in sites])
        return train(fleet.run, fleet.names, data, plan)


def probabilities(model: Model, cells: Cells) -> NDArray[np.float64]:
    scorer = Scorer(model)
    return scorer.probabilities[scorer.outputs(cells)[:, 0]]
