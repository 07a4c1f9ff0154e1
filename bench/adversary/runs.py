"""One run of a fleet, to a calibrated int8 model."""

import numpy as np
from numpy.typing import NDArray

from bench.data.dataset import Dataset
from bench.harness.unmasked_fleet import Unmasked
from bench.simulation import Setup, dealt_sites
from coordinator.training.federation import Federation, Plan, TrainedModel
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.grid import Cells


def train_unmasked(data: Dataset, plan: Plan, setup: Setup) -> TrainedModel:
    with dealt_sites(data, setup, plan.seed) as sites:
        fleet = Unmasked([site.work for site in sites])
        return Federation(fleet.run, plan).train_model(fleet.names, data.layout, data.classes)


def probabilities(model: Model, cells: Cells) -> NDArray[np.float64]:
    scorer = Scorer(model)
    return scorer.probabilities[scorer.outputs(cells)[:, 0]]
