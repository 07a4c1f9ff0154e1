"""What a coordinator may ask of its gateways, and the shape of the counts that they answer with.

The bounds on each field are a gateway's limits: it declines a task that exceeds them.
"""

from math import prod
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from edge_sdk.detect.scorer import TOP
from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import CELLS
from edge_sdk.features.schema import Schema
from edge_sdk.flows.layout import Layout
from edge_sdk.learn.fedprox import LocalTraining

MAX_CLASSES = 256
FAITHFULNESS_BINS = 100
FIXED_POINT = 1024
"""Sums are of integers, so a weight or a loss travels as a multiple of 1 / FIXED_POINT."""

Counts = dict[str, NDArray[np.int64]]
Shapes = dict[str, tuple[int, ...]]


class Question(Struct, frozen=True, kw_only=True):
    """A task's settings. Its counts cover a fresh sample of at most `max_rows` rows."""

    layout: Layout
    classes: Annotated[tuple[str, ...], Meta(min_length=2, max_length=MAX_CLASSES)]
    max_rows: Annotated[int, Meta(ge=1, le=1_000_000)]
    seed: Annotated[int, Meta(ge=0)]

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def shapes(self) -> Shapes:
        raise NotImplementedError

    def ceilings(self) -> dict[str, int]:
        """The most that each part of one gateway's answer can total."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        return sum(prod(shape) for shape in self.shapes().values())

    def pack(self, counts: dict[str, Any]) -> NDArray[np.int64]:
        return np.concatenate([np.ravel(counts[name]) for name in self.shapes()]).astype(np.int64)

    def unpack(self, vector: NDArray[np.int64]) -> Counts:
        shapes = self.shapes()
        parts = np.split(vector, np.cumsum([prod(shape) for shape in shapes.values()])[:-1])
        return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def is_possible(self, counts: Counts, gateways: int) -> bool:
        """Whether so many honest gateways could have summed to this."""
        return all(
            counts[name].min(initial=0) >= 0 and counts[name].sum() <= gateways * ceiling
            for name, ceiling in self.ceilings().items()
        )


class Survey(Question, frozen=True, kw_only=True, tag="survey"):
    """Histograms of the training rows: of each column, benign and attack apart, and of classes."""

    def shapes(self) -> Shapes:
        return {"cells": (2, len(columns_of(self.layout)), CELLS), "classes": (len(self.classes),)}

    def ceilings(self) -> dict[str, int]:
        return {"cells": self.max_rows * len(columns_of(self.layout)), "classes": self.max_rows}


class Train(Question, frozen=True, kw_only=True, tag="train"):
    """An update to the task's float16 weights, and how those did on held-out rows.

    The update is multiplied by min(rows / `reference_rows`, 1), which is answered as `weight`.
    """

    schema: Schema
    local: LocalTraining
    class_weights: tuple[float, ...]
    reference_rows: Annotated[float, Meta(ge=1)]

    MAX_LOSS = 16

    def shapes(self) -> Shapes:
        return {"weight": (), "loss": (), "confusion": (2, 2)}

    def ceilings(self) -> dict[str, int]:
        loss = self.max_rows * self.MAX_LOSS * FIXED_POINT
        return {"weight": FIXED_POINT, "loss": loss, "confusion": self.max_rows}


class Evaluate(Question, frozen=True, kw_only=True, tag="evaluate"):
    """How the task's int8 model does on held-out rows, of which some alerts are explained."""

    players: Annotated[int, Meta(ge=1, le=4096)]
    max_explained: Annotated[int, Meta(ge=0, le=1024)]

    def shapes(self) -> Shapes:
        return {
            "outputs": (2, 256),  # benign and attack rows, by the first output's byte
            "confusion": (len(self.classes), len(self.classes)),
            "faithfulness": (FAITHFULNESS_BINS,),
            "ranks": (self.players, TOP),
        }

    def ceilings(self) -> dict[str, int]:
        rows, explained = self.max_rows, self.max_explained
        return {
            "outputs": rows,
            "confusion": rows,
            "faithfulness": explained,
            "ranks": explained * TOP,
        }


AnyQuestion = Survey | Train | Evaluate
