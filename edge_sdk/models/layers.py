"""The recurrent detectors' architectures, as stacks of layers.

A layer here is only a shape. `recurrent` runs it in torch and `export` writes it as int8. Each
takes and returns (rows, steps, channels), oldest step first. Its weights lie in the flat vector in
the order of `shapes`; a matrix is (outputs, inputs).
"""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.schema import Schema
from edge_sdk.models.compact import Floats

Shapes = list[tuple[int, ...]]


class Layer:
    def children(self) -> Stack:
        return ()

    def shapes(self) -> Shapes:
        return shapes_of(self.children())


Stack = tuple[Layer, ...]


@dataclass(frozen=True)
class Dense(Layer):
    """At each step, an affine map and then `relu6`, `tanh` or, for `logits`, nothing."""

    inputs: int
    units: int
    activation: str = "relu6"

    def shapes(self) -> Shapes:
        return [(self.units, self.inputs), (self.units,)]


@dataclass(frozen=True)
class Window(Layer):
    """Cuts the flat inputs into a step for each row of the window."""

    steps: int


@dataclass(frozen=True)
class Fields(Layer):
    """Cuts the flat inputs into a step for each feature, through a layer of that feature's own."""

    parts: tuple[Dense, ...]

    def children(self) -> Stack:
        return self.parts


@dataclass(frozen=True)
class Convolution(Layer):
    """`dense` over each step and `reach` more on either side, with zeros past the ends."""

    reach: int
    dense: Dense

    def children(self) -> Stack:
        return (self.dense,)


@dataclass(frozen=True)
class Pool(Layer):
    """The maximum of each `size` steps. The last group may be short."""

    size: int


@dataclass(frozen=True)
class LSTM(Layer):
    """Gates in torch's order: input, forget, candidate, output."""

    inputs: int
    units: int
    reverse: bool = False

    def shapes(self) -> Shapes:
        return [(4 * self.units, self.inputs), (4 * self.units, self.units), (4 * self.units,)]


@dataclass(frozen=True)
class FirstStep(Layer):
    """An LSTM that takes one step: with no state to recall or forget, it has three gates."""

    inputs: int
    units: int

    def shapes(self) -> Shapes:
        return [(3 * self.units, self.inputs), (3 * self.units,)]


@dataclass(frozen=True)
class Parallel(Layer):
    """Stacks that read the same steps, with their channels joined."""

    branches: tuple[Stack, ...]

    def children(self) -> Stack:
        return sum(self.branches, ())


@dataclass(frozen=True)
class Newest(Layer):
    """Keeps the last step alone."""


@dataclass(frozen=True)
class Normalise(Layer):
    """Layer normalisation. Its gain and bias are left to the dense layer that follows."""

    channels: int


@dataclass(frozen=True)
class Dropout(Layer):
    share: float


def shapes_of(stack: Stack) -> Shapes:
    return [shape for layer in stack for shape in layer.shapes()]


class Layered:
    """A stack of layers over `inputs` flat inputs, and the place of each one's weights."""

    def __init__(self, inputs: int, stack: Stack) -> None:
        self.inputs, self.stack = inputs, stack
        self.size = sum(map(prod, shapes_of(stack)))

    def arrays(self, weights: Floats) -> Iterator[Floats]:
        """Views of the flat weights, one for each of the layers' shapes."""
        start = 0
        for shape in shapes_of(self.stack):
            yield weights[start : start + prod(shape)].reshape(shape)
            start += prod(shape)

    def initial(self, rng: np.random.Generator) -> Floats:
        weights = np.zeros(self.size, np.float32)
        for array in self.arrays(weights):
            if array.ndim == 2:
                # He initialisation: with torch's default, the signal vanishes in these stacks.
                array[:] = rng.uniform(-1, 1, array.shape) * np.sqrt(6 / array.shape[1])
        return weights


def stack_for(schema: Schema, classes: int) -> Stack:
    architecture, encoder = schema.architecture, encoder_for(schema)
    steps, pool = encoder.steps, architecture.pool
    dropout = Dropout(architecture.dropout)
    # The papers scale each number to one input. Here that scaling is learned from its bins.
    rows = (Window(steps), Dense(encoder.width // steps, 32, "tanh"))

    if architecture.name == "bilstm":
        backward = LSTM(32, 64, reverse=True) if steps > 1 else FirstStep(32, 64)
        return (
            *rows,
            Parallel(((_lstm(32, 64, steps),), (backward,))),
            # The output is for the newest row, where the backward pass begins.
            Parallel(((_lstm(128, 128, steps), Newest()), (Newest(), FirstStep(128, 128)))),
            Normalise(256),
            dropout,
            Dense(256, 64),
            Dense(64, classes, "logits"),
        )
    if architecture.name == "cnn-lstm":
        steps = len(encoder.widths)
        return (
            Fields(tuple(Dense(width, 16, "tanh") for width in encoder.widths)),
            _convolution(16, 64, 3, steps),
            _convolution(64, 128, 3, steps),
            Pool(pool),
            _lstm(128, 128, steps / pool),
            dropout,
            _lstm(128, 128, steps / pool),
            Newest(),
            dropout,
            Dense(128, 64),
            Dense(64, classes, "logits"),
        )
    return (
        *rows,
        Parallel(tuple((_convolution(32, 32, kernel, steps),) for kernel in (3, 5, 7))),
        Pool(pool),
        _lstm(96, 64, steps / pool),
        dropout,
        _lstm(64, 64, steps / pool),
        Newest(),
        Dense(64, classes, "logits"),
    )


def _lstm(inputs: int, units: int, steps: float) -> Layer:
    return LSTM(inputs, units) if steps > 1 else FirstStep(inputs, units)


def _convolution(inputs: int, filters: int, kernel: int, steps: int) -> Layer:
    reach = min(kernel // 2, steps - 1)  # further taps would meet only padding
    return Convolution(reach, Dense((2 * reach + 1) * inputs, filters))
