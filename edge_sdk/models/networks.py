"""The interface that training and export need from a network, and the choice of network."""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import FedwardError
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.schema import Schema
from edge_sdk.models.compact import Compact, Floats, Labels
from edge_sdk.models.layers import stack_for


class Network(Protocol):
    """A detector's shape. Weights are one flat vector, which the caller owns.

    Its first output is the log-odds of an attack, and the rest score the classes of attack.
    """

    size: int

    def initial(self, rng: np.random.Generator) -> Floats: ...

    def logits(self, weights: Floats, inputs: NDArray[np.int8]) -> Floats: ...

    def gradient(
        self,
        weights: Floats,
        inputs: NDArray[np.int8],
        labels: Labels,
        row_weights: Floats,
        clip: float | None = None,
    ) -> Floats:
        """The gradient of the weighted sum of the rows' losses.

        With `clip`, each row's weighted gradient is first clipped to that norm.
        """

    def input_gradient(self, weights: Floats, inputs: NDArray[np.int8]) -> Floats:
        """The gradient of each row's log-odds, per step of its int8 inputs."""


def network_for(schema: Schema, classes: int) -> Network:
    """Build a schema's network. Raises `FedwardError` if it needs torch and that is missing."""
    inputs, name = encoder_for(schema).width, schema.architecture.name
    if name == "compact":
        return Compact(inputs, classes)
    try:
        from edge_sdk.models.recurrent import Recurrent
    except ModuleNotFoundError as error:
        raise FedwardError(
            f"training {name} needs {error.name}: install fedward with the [torch] extra"
        ) from error
    return Recurrent(inputs, stack_for(schema, classes))
