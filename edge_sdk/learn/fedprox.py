"""The training loop: Adam on a flat weight vector, with FedProx's proximal term."""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

import math
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from edge_sdk.features.encoder import Encoder
from edge_sdk.learn.adversarial import Perturber
from edge_sdk.learn.rows import Rows
from edge_sdk.learn.shaping import Shaper
from edge_sdk.models.compact import Floats, Labels
from edge_sdk.models.networks import Network
from edge_sdk.trust.secure_random import gaussian, uniform

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_ADVERSARIAL_EVERY = 16  # rows, for each of the two kinds


class LocalTraining(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of one round's training at a gateway."""

    steps: Annotated[int, Meta(ge=1, le=10_000)] = 20
    batch_size: Annotated[int, Meta(ge=1, le=4096)] = 128
    rate: Annotated[float, Meta(gt=0, le=1)] = 5e-3
    # The loss gains (mu / 2) * |w - w_fleet|^2; 0 is FedAvg.
    mu: Annotated[float, Meta(ge=0, le=1e3)] = 0.015
    # The largest norm of one row's gradient, so that no outlier is memorised. `compact` always
    # clips. The recurrent detectors, for which clipping is slow, clip only with `epsilon`.
    clip: Annotated[float, Meta(ge=1e-3, le=1e3)] = 2.0


class PrivateSteps(NamedTuple):
    """DP-SGD (Abadi et al., 2016): Poisson samples, clipped rows, and noise on each step's sum."""

    sampling_rate: float
    multiplier: float


class ProximalAdam:
    """Adam (Kingma and Ba, 2015), in place: its passes cost as much as a gradient."""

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
    private: PrivateSteps | None = None,
    perturber: Perturber | None = None,
    shaper: Shaper | None = None,
    clipped: bool = False,
) -> Floats:
    """The weights after one round's steps on these rows.

    With a `perturber` or a `shaper`, and no privacy, some rows of each batch are adversarial.
    With `clipped`, rows' gradients are clipped even without privacy.
    """
    cells, labels = rows
    if not len(labels) and not private:
        return start
    optimiser = ProximalAdam(start, settings)
    batches: Iterable[NDArray[np.intp]]
    if private:
        size, rate = settings.batch_size, private.sampling_rate
        batches = (np.flatnonzero(uniform(len(labels)) <= rate) for _ in range(settings.steps))
    else:
        size = min(settings.batch_size, len(labels))
        batches = np.resize(rng.permutation(len(labels)), (settings.steps, size))
        if perturber:
            # All at once, against the weights at the start: step by step would double the work.
            chosen = batches[:, ::_ADVERSARIAL_EVERY]
            originals = rows.take(chosen.ravel())
            attacked = perturber.perturb(start, originals.cells, originals.labels > 0)
            chosen[:] = len(labels) + np.arange(chosen.size).reshape(chosen.shape)
            cells, labels = np.vstack([cells, attacked]), np.append(labels, originals.labels)
        chosen = batches[:, 1::_ADVERSARIAL_EVERY]
        if shaper and shaper.applies and (is_attack := labels[chosen] > 0).any():
            originals = rows.take(chosen[is_attack])
            attacked = shaper.disguised(network, start, encoder, originals.cells, rng)
            chosen[is_attack] = len(labels) + np.arange(len(attacked))
            cells, labels = np.vstack([cells, attacked]), np.append(labels, originals.labels)
    row_weights = class_weights / np.float32(size)
    clip = settings.clip / size
    for batch in batches:
        targets = labels[batch]
        examples = encoder.encode(cells.take(batch, 0)), targets, row_weights[targets]
        if private:
            gradient = _clipped(network, optimiser.weights, *examples, clip)
            gradient += gaussian(len(gradient)) * (private.multiplier * clip)
        else:
            gradient = network.gradient(optimiser.weights, *examples, clip if clipped else None)
        optimiser.step(gradient)
    return optimiser.weights


def _clipped(
    network: Network,
    weights: Floats,
    inputs: NDArray[np.int8],
    labels: Labels,
    row_weights: Floats,
    clip: float,
) -> Floats:
    """The sum of clipped gradients, less any that overflow.

    Crafted weights could overflow on one row alone, and NaN would show through any noise.
    """
    with np.errstate(all="ignore"):
        gradient = network.gradient(weights, inputs, labels, row_weights, clip)
    if np.isfinite(gradient).all():
        return gradient
    total = np.zeros_like(gradient)
    for row in np.arange(len(labels))[:, None] if len(labels) > 1 else ():
        total += _clipped(network, weights, inputs[row], labels[row], row_weights[row], clip)
    return total


def train_centrally(
    network: Network,
    encoder: Encoder,
    rows: Rows,
    classes: int,
    schedule: Iterable[tuple[int, float]],
    *,
    seed: int,
) -> Floats:
    """Train on pooled rows from random weights, through each (steps, rate) of the schedule."""
    rng = np.random.default_rng(seed)
    weights = network.initial(rng)
    for steps, rate in schedule:
        weights = train_locally(
            network,
            weights,
            encoder,
            rows,
            class_weights=np.ones(classes, np.float32),
            settings=LocalTraining(steps=steps, rate=rate, mu=0),
            rng=rng,
        )
    return weights
