"""The queries that a coordinator may send, and the layout of the counts that answer them.

The bounds on each field are a gateway's limits: it declines a task that exceeds them.
"""

from collections.abc import Sequence
from functools import partial
from math import ceil, prod, sqrt
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from edge_sdk.detect import novelty
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import ACTIONS
from edge_sdk.detect.scorer import TOP, Scorer
from edge_sdk.errors import ProtocolError
from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import CELLS
from edge_sdk.features.schema import Schema
from edge_sdk.flows.layout import Layout
from edge_sdk.learn import private_bins
from edge_sdk.learn.adversarial import Sketch
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.learn.isolation import check_schema
from edge_sdk.protocol.tasks import Task
from edge_sdk.trust.secure_random import discrete_gaussian

MAX_CLASSES = 256
FAITHFULNESS_BINS = 100
DRIFT_BINS = 33
MAX_WEIGHT = 3  # of one gateway's update, where the mean gateway's is 1
MAX_CLASS_RATIO = 32  # between class weights, or all but one class's holders could be silenced
MAX_LOSS = 16
FIXED_POINT = 1024
"""Sums are of integers, so a weight or a loss travels as a multiple of 1 / FIXED_POINT."""

_MAX_VARIANCE = 10**8  # a group of 20 then still fits the ring

Counts = dict[str, NDArray[np.int64]]


class CountsSpec(NamedTuple):
    """One array of counts in an answer. Each of at most `rows` rows adds at most `each` to it.

    A gateway with `epsilon` fills only the `private` arrays, merging counts by `bins` (a table from
    `private_bins`) if given. Noise would swamp the others, and they would raise the sensitivity.
    """

    shape: tuple[int, ...]
    rows: int
    each: int = 1
    private: bool = False
    bins: NDArray[np.intp] | None = None


_output_counts = partial(CountsSpec, private=True, bins=private_bins.OUTPUTS)


class Query(Struct, frozen=True, kw_only=True):
    """A task's settings.

    Attributes:
        max_rows: Counts cover a fresh sample of at most this many rows.
        privacy_share: How much of its rows' allowance a gateway with `epsilon` should spend.
            A larger share exhausts its rows sooner, but cannot raise their total ε.
    """

    layout: Layout
    classes: Annotated[tuple[str, ...], Meta(min_length=2, max_length=MAX_CLASSES)]
    max_rows: Annotated[int, Meta(ge=1, le=1_000_000)]
    seed: Annotated[int, Meta(ge=0)]
    privacy_share: Annotated[float, Meta(ge=1e-5, le=1)] = 0.1

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def parts(self) -> dict[str, CountsSpec]:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return 1 + sum(prod(part.shape) for part in self.parts().values())

    def pack(self, counts: dict[str, Any]) -> NDArray[np.int64]:
        """One gateway's vector: the variance of its noise, then each part."""
        parts = [np.ravel(counts[name]) for name in self.parts()]
        return np.concatenate([[counts.get("variance", 0)], *parts]).astype(np.int64)

    def sigma(self, multiplier: float) -> float:
        """The noise on each private count. Raises ProtocolError if it would overflow the ring."""
        parts = [part for part in self.parts().values() if part.private]
        # Twice, because a row that joins a full sample pushes another out.
        sigma = multiplier * sqrt(2 * sum(part.each for part in parts if part.rows))
        if sigma**2 > _MAX_VARIANCE:
            raise ProtocolError("the task's share of privacy is too small to answer with")
        return sigma

    def pack_privately(self, counts: dict[str, Any], multiplier: float) -> NDArray[np.int64]:
        """As `pack`, with discrete Gaussian noise of `multiplier` times the sensitivity."""
        sigma, parts = self.sigma(multiplier), self.parts()
        noisy = {name: np.zeros(part.shape, np.int64) for name, part in parts.items()}
        for name, part in parts.items():
            if part.private and part.rows:
                noisy[name], places = private_bins.widen(np.asarray(counts[name]), part.bins)
                noisy[name][places] += discrete_gaussian(sigma, len(places))
        if "sources" in parts:  # these depend on a gateway's settings, and on no row
            noisy["sources"] = counts["sources"]
        # Never 0, since this is how a coordinator knows that there is noise.
        return self.pack(noisy | {"variance": ceil(sigma**2)})

    def unpack(self, vector: NDArray[np.int64]) -> Counts:
        """Split a sum of vectors into its parts and its `variance`."""
        shapes = {"variance": (), **{name: part.shape for name, part in self.parts().items()}}
        pieces = np.split(vector, np.cumsum([prod(shape) for shape in shapes.values()])[:-1])
        return dict(zip(shapes, map(np.reshape, pieces, shapes.values()), strict=True))

    def is_possible(self, counts: Counts, gateways: int) -> bool:
        """Whether this many honest gateways could have produced these sums."""
        if not 0 <= counts["variance"] <= gateways * _MAX_VARIANCE:
            return False
        slack = 8 * sqrt(counts["variance"])
        return all(
            counts[name].min() >= -slack
            and counts[name].sum() <= gateways * rows * each + slack * sqrt(prod(shape))
            for name, (shape, rows, each, *_) in self.parts().items()
        )


class Census(Query, frozen=True, kw_only=True, tag="census"):
    """The training rows of each class. It begins a run on canonical flows, whose bins are fixed."""

    def parts(self) -> dict[str, CountsSpec]:
        shape = (len(self.classes),)
        return {
            "classes": CountsSpec(shape, self.max_rows, private=True),
            # Gateways that have rows of the class which a baseline would otherwise mute.
            "taught": CountsSpec(shape, len(self.classes)),
            "sources": CountsSpec((2,), 1),
        }


class Survey(Query, frozen=True, kw_only=True, tag="survey"):
    """Histograms of a table's rows: of each column, benign and attack apart, and of classes.

    A gateway declines it for canonical flows, since it would show a site's outlying values.
    """

    def parts(self) -> dict[str, CountsSpec]:
        columns, bins = len(columns_of(self.layout)), private_bins.survey_cells(self.layout)
        return {
            "cells": CountsSpec(
                (2, columns, CELLS), self.max_rows, columns, private=True, bins=bins
            ),
            "classes": CountsSpec((len(self.classes),), self.max_rows, private=True),
        }


class Train(Query, frozen=True, kw_only=True, tag="train"):
    """An update to the task's float16 weights, and how those did on held-out rows.

    The update is multiplied by its `weight`: the rows, each counted by its class's weight, over
    `reference_rows`, and at most `MAX_WEIGHT`.
    With no `ranks`, as for canonical flows, a gateway takes those of its own rows.
    A gateway with `epsilon` answers a weight of 1 and nothing of its held-out rows.
    """

    schema: Schema
    local: LocalTraining
    class_weights: tuple[Annotated[float, Meta(ge=1e-6, le=1e6)], ...]
    reference_rows: Annotated[float, Meta(ge=1, le=1e9)]
    adversarial: Annotated[float, Meta(ge=0, le=0.5)] = 0.0  # a radius, in `ranks`
    ranks: Annotated[tuple[Sketch, ...], Meta(max_length=200_000)] = ()

    def __post_init__(self) -> None:
        weights = self.class_weights
        if len(weights) != len(self.classes) or max(weights) > MAX_CLASS_RATIO * min(weights):
            raise ValueError("its class weights do not fit its classes, or are too uneven")

    def parts(self) -> dict[str, CountsSpec]:
        return {
            "weight": CountsSpec((), 1, MAX_WEIGHT * FIXED_POINT),
            "loss": CountsSpec((), self.max_rows, MAX_LOSS * FIXED_POINT),
            "confusion": CountsSpec((2, 2), self.max_rows),
        }


class Moments(Query, frozen=True, kw_only=True, tag="moments"):
    """Sums and products of the benign training rows, from which novelty is fitted.

    A gateway with `epsilon` declines, since noise would swamp so many sums.
    """

    schema: Schema

    def parts(self) -> dict[str, CountsSpec]:
        size = novelty.moments_size(self.schema)
        return {"moments": CountsSpec((size,), self.max_rows, size * novelty.ROW_BOUND)}


class _Scoring(Query, frozen=True, kw_only=True):
    """A query whose model is int8. Some of the rows that it classifies as attacks are explained."""

    players: Annotated[int, Meta(ge=1, le=4096)]
    max_explained: Annotated[int, Meta(ge=0, le=1024)]

    def scorer(self, model: bytes) -> Scorer:
        """Load the model. A mismatch raises `ProtocolError` before any row is read."""
        decoded = Model.decode(model)
        check_schema(decoded.schema, self.layout)
        return Scorer(decoded)

    def candidate(self, model: bytes) -> Scorer:
        """As `scorer`, for the model whose classes and features the counts are laid out by."""
        scorer = self.scorer(model)
        if (scorer.model.classes, len(scorer.features)) != (self.classes, self.players):
            raise ProtocolError("the task's model has other classes or features than its query")
        return scorer

    def parts(self) -> dict[str, CountsSpec]:
        return {
            "faithfulness": CountsSpec((FAITHFULNESS_BINS,), self.max_explained),
            "ranks": CountsSpec((self.players, TOP), self.max_explained, TOP),
        }


class Evaluate(_Scoring, frozen=True, kw_only=True, tag="evaluate"):
    """How a candidate, and a `baseline` model if there is one, do on the same held-out rows.

    A gateway with `epsilon` counts its training rows instead. DP-SGD cannot have memorised them,
    and noise would swamp a held-out tenth.
    """

    baseline: bytes | None = msgspec.field(default=None, name="rival")  # its name on the wire

    def parts(self) -> dict[str, CountsSpec]:
        return super().parts() | {
            # Benign and attack rows, by the byte of the first output.
            "outputs": _output_counts((2, 256), self.max_rows),
            "baseline_outputs": _output_counts((2, 256), self.max_rows if self.baseline else 0),
            "confusion": CountsSpec((len(self.classes), len(self.classes)), self.max_rows),
            # Gateways whose attack rows are real, and those whose are generated.
            "sources": CountsSpec((2,), 1),
        }


class Observe(_Scoring, frozen=True, kw_only=True, tag="observe"):
    """A release's outputs on unlabelled traffic that no earlier task has observed."""

    def parts(self) -> dict[str, CountsSpec]:
        return super().parts() | {
            "features": CountsSpec(
                (self.players, DRIFT_BINS), self.max_rows, self.players, private=True
            ),
            "outputs": _output_counts((256,), self.max_rows),
            "actions": CountsSpec((len(ACTIONS),), self.max_rows, private=True),
        }


AnyQuery = Census | Survey | Train | Moments | Evaluate | Observe


def read_query(task: Task) -> AnyQuery:
    """Raises ProtocolError if the task is malformed, or past a gateway's limits."""
    try:
        query: AnyQuery = msgspec.msgpack.decode(task.settings, type=AnyQuery)
    except msgspec.DecodeError as error:
        raise ProtocolError(f"cannot take the task: {error}") from None
    return query


def attacks_are_generated(groups: Sequence[Counts]) -> bool:
    """Whether half or more of the gateways used generated attacks."""
    real, generated = np.sum([group["sources"] for group in groups], axis=0)
    return bool(generated >= max(real, 1))


def mean_faithfulness(counts: Counts) -> float | None:
    """The mean faithfulness of the alerts that were explained, or None if there were none."""
    midpoints = (np.arange(FAITHFULNESS_BINS) + 0.5) / FAITHFULNESS_BINS
    explained = counts["faithfulness"]
    return float(np.average(midpoints, weights=explained)) if explained.any() else None
