"""Runs a model on cells, for outputs, attributions and their faithfulness."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import LOGIT_STEP, LOGITS, Model
from edge_sdk.detect.explain import design_for
from edge_sdk.detect.first_layer import TabledGraph, split_first_layer
from edge_sdk.detect.runtime import Runtime
from edge_sdk.errors import BundleError
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import Cells
from edge_sdk.flows.layout import FLOWS_1

TOP = 5
# Rows that stay in the processor's cache, as the graph's inputs and as the first layer's sums.
_ENCODED_BLOCK, _TABLED_BLOCK = 512, 4096

_ValueFunction = Callable[[NDArray[np.bool_]], NDArray[np.int8]]
"""From (coalitions, features), true where a feature is shown, to each coalition's output."""


class Attribution(NamedTuple):
    contributions: NDArray[np.float64]  # for each feature, to the calibrated log-odds
    order: NDArray[np.intp]  # the features, by falling absolute contribution
    faithfulness: float


class Scorer:
    """Holds no state between calls.

    Attributes:
        features: The features that a person can read, each with its first encoding.
        word_features: For each word of inputs, its feature. A feature spans a whole window.
        probabilities: Calibrated `p` for each value of the first output, indexed by its byte.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.encoder = encoder_for(model.schema)
        self.runtime = Runtime(model.graph)
        if (self.runtime.inputs, self.runtime.outputs) != (self.encoder.width, len(model.classes)):
            raise BundleError("the bundle's graph was made for another schema")
        self.probabilities = model.calibration.probability(LOGITS)
        self._log_odds_step = LOGIT_STEP * model.calibration.slope
        self.features = model.schema.features()
        names = [column.name for column in columns_of(model.schema.layout)]
        index = {name: n for n, name in enumerate(self.features)}
        self.word_features = np.array([index[names[c]] for c in self.encoder.word_columns])
        # A recurrent detector's first layer is a small part of its work, and a gateway's bundle
        # from version 0.1 must score exactly as it did.
        is_tabled = model.schema.architecture.name == "compact" and model.schema.layout != FLOWS_1
        self._layer = split_first_layer(self.runtime) if is_tabled else None
        self._block = _TABLED_BLOCK if self._layer else _ENCODED_BLOCK
        owners = [index[names[encoding.column]] for encoding in model.schema.encodings]
        self._owned = np.equal.outer(range(len(index)), owners).astype(np.float32)

    def outputs(self, cells: Cells) -> NDArray[np.int8]:
        """(rows, classes), as `Model.classes` describes."""
        if 0 < len(cells) <= self._block:
            if self._tabled:
                return self._tabled.outputs(cells)
            return self.runtime.run(self.encoder.encode(cells))
        outputs = np.empty((len(cells), self.runtime.outputs), np.int8)
        for start in range(0, len(cells), self._block):
            block = slice(start, start + self._block)
            outputs[block] = self.outputs(cells[block])
        return outputs

    def classify(self, outputs: NDArray[np.int8]) -> NDArray[np.intp]:
        """Each row's class: the likeliest attack if `p` is at least .5, else benign."""
        return np.where(self.probabilities[outputs[:, 0]] >= 0.5, likeliest_attack(outputs), 0)

    def attribute(self, row: Cells) -> Attribution:
        """KernelSHAP for one row against the baseline."""
        differs, value_of = self._value_function(row)
        members, solver = design_for(int(np.count_nonzero(differs)))
        contributions = np.zeros(len(differs))
        contributions[differs] = solver.dot(value_of(members)) * self._log_odds_step
        # Rounded, so that noise in the last bits does not order features that tie.
        order = np.lexsort((~differs, -np.rint(abs(contributions) * 1e9)))
        curve = self._curve(differs, value_of, order)
        return Attribution(contributions, order, float(curve.sum()) / len(curve))

    def insertion(self, row: Cells, order: NDArray[np.intp]) -> NDArray[np.float64]:
        """The probability of the row's verdict, from the baseline on, as each feature is inserted.

        Its mean is the insertion AUC, which measures how faithful the order is.
        """
        return self._curve(*self._value_function(row), order)

    @cached_property
    def _tabled(self) -> TabledGraph | None:
        # Built on demand: it takes two megabytes, and some detectors are only checked or kept.
        return self._layer and TabledGraph(self.model.schema, self._layer)

    def _value_function(self, row: Cells) -> tuple[NDArray[np.bool_], _ValueFunction]:
        """The features that differ from the baseline, and their value function."""
        if self._tabled:
            shares = self._owned.dot(self._tabled.shares(row))
            differs = _at_least_one(shares.any(1))
            return differs, partial(self._tabled.first_outputs, shares.compress(differs, 0))
        words = self.encoder.encode(row[None]).ravel().view(np.uint64)
        differs = _at_least_one(np.bincount(self.word_features, words != 0) > 0)
        # A word whose feature does not differ is zero, whichever feature shows it.
        owners, run = (differs.cumsum() - 1).take(self.word_features), self.runtime.run
        return differs, lambda shown: run((shown.take(owners, 1) * words).view(np.int8))[:, 0]

    def _curve(
        self, differs: NDArray[np.bool_], value_of: _ValueFunction, order: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        ranks, steps = order.argsort()[differs], np.arange(len(order) + 1)
        # The curve is flat once the last feature that differs has been inserted.
        outputs = value_of(ranks < steps[: max(ranks.tolist()) + 2, None])
        p = self.probabilities.take(outputs).take(steps, mode="clip")
        return p if p[-1] >= 0.5 else 1 - p


def _at_least_one(differs: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The design needs a feature."""
    differs[0] |= not np.count_nonzero(differs)
    return differs


def likeliest_attack(outputs: NDArray[np.int8]) -> NDArray[np.intp]:
    classes: NDArray[np.intp] = outputs[:, 1:].argmax(1) + 1
    return classes
