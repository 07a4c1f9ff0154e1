"""Labelled rows, their fingerprints, and the split into training and held-out rows."""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.features.grid import Cells
from edge_sdk.flows.repeats import HASH_MULTIPLIER
from edge_sdk.models.compact import Labels

OTHER = "other"

_BLOCK = 512


class Rows(NamedTuple):
    cells: Cells
    labels: Labels

    def take(self, rows: NDArray[Any]) -> Rows:
        return Rows(self.cells[rows], self.labels[rows])

    def sample(self, at_most: int, rng: np.random.Generator) -> Rows:
        count = len(self.labels)
        return self if count <= at_most else self.take(rng.choice(count, at_most, replace=False))


def in_blocks(cells: Cells) -> list[Cells]:
    """At least one block. A row's inputs take fifty times the memory of its cells."""
    return np.array_split(cells, len(cells) // _BLOCK + 1)


def label_indexes(names: NDArray[Any], classes: Sequence[str]) -> Labels:
    """Each name's index in `classes`. An unknown attack counts as `other`, or else as the last."""
    indexes = {name: index for index, name in enumerate(classes)}
    unknown = indexes.get(OTHER, len(classes) - 1)
    return np.fromiter((indexes.get(name, unknown) for name in names.tolist()), np.intp, len(names))


def fingerprints(cells: Cells) -> NDArray[np.uint64]:
    """Hash each row, equally at every site. Privacy budgets store these, so they are a format."""
    multipliers = np.asarray(np.random.PCG64(0).random_raw(cells.shape[1])) | np.uint64(1)
    sums: NDArray[np.uint64] = np.einsum("rc,c->r", cells, multipliers)
    return (sums ^ sums >> np.uint64(32)) * np.uint64(HASH_MULTIPLIER)


def held_out(rows: Rows, share: float, *, ordered: bool, draw: int = 0) -> NDArray[np.bool_]:
    """Which rows to keep from training.

    Rows in time order share context with their neighbours, so the latest of each class are
    held out. Other rows are chosen by their content, so that equal rows fall on one side.
    To hold out more of what one `draw` left, take another.
    """
    if not ordered:
        return (
            fingerprints(rows.cells) * np.uint64(pow(HASH_MULTIPLIER, draw, 2**64))
            < share * 2.0**64
        )
    chosen = np.zeros(len(rows.labels), bool)
    for label in np.unique(rows.labels):
        (members,) = (rows.labels == label).nonzero()
        chosen[members[len(members) - round(share * len(members)) :]] = True
    return chosen
