"""The one training loop: Adam on a flat weight vector, held near the fleet's by FedProx."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from edge_sdk.features.schema import Encoder
from edge_sdk.learn.compact import Floats
from edge_sdk.learn.networks import Network
from edge_sdk.learn.rows import Rows

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


class LocalTraining(Struct, frozen=True):
    """What a gateway does with its rows in one round."""

    steps: Annotated[int, Meta(ge=1, le=10_000)] = 40
    batch_size: Annotated[int, Meta(ge=1, le=4096)] = 128
    rate: Annotated[float, Meta(gt=0, le=1)] = 3e-3
    mu: Annotated[float, Meta(ge=0)] = (
        0.01  # the loss gains (mu / 2) * |w - w_fleet|^2; 0 is FedAvg
    )


class ProximalAdam:
    """Adam (Kingma and Ba, 2015), working in place, as its passes cost as much as a gradient."""

    def __init__(self, start: Floats, settings: LocalTraining) -> None:
        self.weights = start.copy()
        self._start, self._settings = start, settings
        self._mean, self._square, self._scratch = np.zeros((3, len(start)), np.float32)
        self._steps = 0

    def step(self, gradient: Floats) -> None:
        """Move the weights. The gradient is overwritten."""
        scratch = np.subtract(self.weights, self._start, out=self._scratch)
        scratch *= self._settings.mu
        gradient += scratch
        # The moments are kept without their factors of 1 - beta, which go into the scalars.
        self._mean *= _BETA1
        self._mean += gradient
        self._square *= _BETA2
        self._square += np.square(gradient, out=gradient)
        self._steps += 1
        mean_factor = (1 - _BETA1) / (1 - _BETA1**self._steps)
        root_factor = math.sqrt((1 - _BETA2) / (1 - _BETA2**self._steps))
        np.sqrt(self._square, out=scratch)
        scratch += _EPSILON / root_factor
        np.divide(self._mean, scratch, out=scratch)
        scratch *= self._settings.rate * mean_factor / root_factor
        self.weights -= scratch


def train_locally(
    network: Network,
    start: Floats,
    encoder: Encoder,
    rows: Rows,
    *,
    class_weights: Floats,
    settings: LocalTraining,
    rng: np.random.Generator,
) -> Floats:
    """The weights after one round's steps on these rows."""
    cells, labels = rows
    optimiser = ProximalAdam(start, settings)
    batch_size = min(settings.batch_size, len(labels))
    row_weights = class_weights / np.float32(batch_size)
    for batch in np.resize(rng.permutation(len(labels)), (settings.steps, batch_size)):
        inputs, targets = encoder.encode(cells.take(batch, 0)), labels[batch]
        optimiser.step(network.gradient(optimiser.weights, inputs, targets, row_weights[targets]))
    return optimiser.weights
