"""Adversarial perturbations of rows, for adversarial training.

A step is measured in quantile rank, since a number's own units mean nothing across columns and
its bins have no slope between them. Ports, texts and missing values never move.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from edge_sdk.features.encoder import Encoder
from edge_sdk.features.grid import CELLS, MISSING, Cells
from edge_sdk.flows.layout import Layout
from edge_sdk.learn.private_bins import amounts
from edge_sdk.models.compact import Floats
from edge_sdk.models.networks import Network

_LEVELS = 4096  # at which a rank is turned back into a cell
_SKETCH_LEVELS = 200

Sketch = tuple[
    Annotated[int, Meta(ge=0)], Annotated[int, Meta(ge=0, lt=CELLS)], Annotated[int, Meta(ge=1)]
]
"""A column, a cell, and how many of the column's quantiles fall in it."""


class Ranks:
    """Maps each quantity's cells to their ranks, and back. Tied values share their middle rank.

    Args:
        counts: (columns, CELLS), as from `histograms`.
    """

    def __init__(self, layout: Layout, counts: NDArray[Any]) -> None:
        counts = counts * np.array(amounts(layout))[:, None] * (np.arange(CELLS) != MISSING)
        self.columns = np.flatnonzero(np.count_nonzero(counts, axis=1) > 1)
        shares = counts[self.columns] / counts[self.columns].sum(1, keepdims=True)
        self._ranks = shares.cumsum(1) - shares / 2
        levels = (np.arange(_LEVELS) + 0.5) / _LEVELS
        self._cells = np.empty((len(shares), _LEVELS), np.uint16)
        for cells, own in zip(self._cells, shares, strict=True):
            cells[:] = own.cumsum().searchsorted(levels)

    def sketch(self) -> tuple[Sketch, ...]:
        """Approximate the ranks in few enough bytes to send with every task."""
        chosen = ((np.arange(_SKETCH_LEVELS) + 0.5) * _LEVELS / _SKETCH_LEVELS).astype(np.intp)
        return tuple(
            (int(column), int(cell), int(count))
            for column, cells in zip(self.columns, self._cells, strict=True)
            for cell, count in zip(*np.unique(cells[chosen], return_counts=True), strict=True)
        )

    def shifted(self, cells: Cells, shifts: NDArray[np.floating[Any]] | float) -> Cells:
        """The rows, with each of `columns` moved by `shifts` in rank."""
        own, index = cells[:, self.columns], np.arange(len(self.columns))
        levels = (self._ranks[index, own] + shifts) * _LEVELS
        moved = self._cells[index, levels.astype(np.intp).clip(0, _LEVELS - 1)]
        result = cells.copy()
        onward = (moved.astype(np.int32) - own) * shifts > 0
        result[:, self.columns] = np.where(onward & (own != MISSING), moved, own)
        return result


@lru_cache(maxsize=1)
def ranks_from(layout: Layout, sketch: tuple[Sketch, ...]) -> Ranks:
    counts = np.zeros((len(amounts(layout)), CELLS))
    for column, cell, quantiles in sketch:
        counts[column : column + 1, cell] = quantiles
    return Ranks(layout, counts)


@dataclass(frozen=True)
class Perturber:
    """The fast gradient sign method (FGSM), within `radius` of each number's rank."""

    network: Network
    encoder: Encoder
    ranks: Ranks
    radius: float

    def perturb(self, weights: Floats, cells: Cells, attack: NDArray[np.bool_]) -> Cells:
        """The rows, each moved one step toward the wrong class."""
        slopes = self.slopes(weights, cells, [self.change(cells, 0.0, self.radius)])
        return self.ranks.shifted(cells, self.radius * np.where(attack, -1, 1)[:, None] * slopes)

    def change(self, cells: Cells, shifts: NDArray[Any] | float, span: float) -> NDArray[np.int16]:
        """How the inputs differ between `span` above the shifted ranks and `span` below."""
        above, below = (
            self.encoder.encode(self.ranks.shifted(cells, shifts + way)) for way in (span, -span)
        )
        return np.subtract(above, below, dtype=np.int16)

    def slopes(self, weights: Floats, cells: Cells, changes: list[NDArray[np.int16]]) -> Floats:
        """The sign of the log-odds' slope in each rank, by the first change that is not flat."""
        gradient = self.network.input_gradient(weights, self.encoder.encode(cells))
        owners = self.encoder.word_columns[:, None] == self.ranks.columns
        signs = np.zeros((len(cells), len(self.ranks.columns)), np.float32)
        for change in changes:
            moves = gradient * change
            slopes = moves @ owners.astype(np.float32).repeat(moves.shape[1] // len(owners), 0)
            signs = np.where(signs, signs, np.sign(slopes))
        return signs
