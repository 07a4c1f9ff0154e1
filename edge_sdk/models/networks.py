"""What the training loop and the exporter need from a detector, and the choice among them."""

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
        """Of the weighted sum of the rows' losses.

        With `clip`, each row's weighted gradient is first cut down to that length.
        """

    def input_gradient(self, weights: Floats, inputs: NDArray[np.int8]) -> Floats:
        """Of each row's log-odds, for each step of its int8 inputs."""


def network_for(schema: Schema, classes: int) -> Network:
    """Raises FedwardError if the detector needs torch, and that is not installed."""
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
