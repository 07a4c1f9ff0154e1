"""Quantises every value onto a fixed grid that is the same at every site.

A value's **cell** is all that a detector sees of it. Because the grid needs no agreement,
histograms over cells add up across a fleet, and stored rows work with any schema.
"""

from functools import lru_cache
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.repeats import map_texts

Cells = NDArray[np.uint16]

CELLS = 2048
MISSING = 0

ABSENT = CELLS
"""Fills the places in a window for which there is no row. It lies just off the grid."""


def _octaves(first: int, last: int, *, steps: int) -> NDArray[np.float64]:
    return np.outer(2.0 ** np.arange(first, last), 1 + np.arange(steps) / steps).ravel()


# Logarithmic, as in DDSketch, and finest (1.6% or better) where sizes and counts lie.
_POSITIVE = np.concatenate(
    [
        _octaves(-20, -4, steps=16),
        _octaves(-4, 0, steps=32),
        _octaves(0, 16, steps=64),
        _octaves(16, 36, steps=16),
    ]
)
_NEGATIVE = _octaves(-8, 31, steps=8)
_ZERO = 1 + len(_NEGATIVE)

VALUES = np.concatenate([[np.nan], -_NEGATIVE[::-1], [0.0], _POSITIVE])
"""For each cell of a number, its value nearest to zero."""

# A float64's sign, exponent and first six bits of mantissa settle its cell, so one shift and
# one look-up replace a logarithm, and they deal with NaN and infinity too.
_DROPPED_BITS = np.array(46, np.int64)


def _cells_by_leading_bits() -> Cells:
    cells, lengths = [], []
    for starts, step in (_POSITIVE, 1), (_NEGATIVE, -1):
        edges = starts.view(np.int64) >> _DROPPED_BITS
        # NaN begins just past infinity.
        lengths.append(np.diff(edges, prepend=0, append=[(0x7FF << 6) + 1, 1 << 17]))
        cells.append(np.append(_ZERO + step * np.arange(len(edges) + 1), MISSING))
    return np.concatenate(cells).astype(np.uint16).repeat(np.concatenate(lengths).astype(np.intp))


_NUMBER_CELLS = _cells_by_leading_bits()
_AT_ONCE = 1 << 18  # numbers. A copy of more takes fresh pages from the system for each batch.

_FIRST_PORT, _LAST_PORT = np.array(0.0), np.array(65535.0)
# Well-known ports get a cell each. The rest wrap around a prime, which keeps neighbours apart.
PORT_CELLS = np.tile(np.arange(1024, 1024 + 1021, dtype=np.uint16), 65)[: 1 << 16]
PORT_CELLS[:1024] = np.arange(1024)


def number_cells(numbers: NDArray[np.float64], out: Cells | None = None) -> Cells:
    """Cells that keep the order of the numbers."""
    if numbers.size > _AT_ONCE and numbers.ndim > 1:
        out = np.empty(numbers.shape, np.uint16) if out is None else out
        for column, cells in zip(numbers, out, strict=True):
            number_cells(column, cells)
        return out
    leading_bits: NDArray[np.int64] = numbers.view(np.int64) >> _DROPPED_BITS
    # In its default mode, `take` would write to a copy of `out` first.
    return _NUMBER_CELLS.take(leading_bits.astype(np.intp, copy=False), 0, out, "wrap")


def port_cells(ports: NDArray[np.float64]) -> Cells:
    """Cells that tell one service from the next."""
    possible: NDArray[np.float64] = np.fmin(np.fmax(ports, _FIRST_PORT), _LAST_PORT)
    return PORT_CELLS.take(possible.astype(np.intp))


def text_cells(texts: NDArray[Any]) -> Cells:
    """Hash buckets, ignoring letter case."""
    return map_texts(text_cell, texts, np.uint16)


@lru_cache(maxsize=4096)
def text_cell(text: object) -> int:
    folded = str(text).strip().casefold()
    return 1 + crc32(folded.encode(errors="replace")) % (CELLS - 1) if folded else MISSING
