"""The coarse histogram bins that a gateway with `epsilon` uses.

Noise is the same on every count, so wider bins have a better signal-to-noise ratio. Each table here
maps a fine bin to the one that represents it and its neighbours.
"""

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_sdk.detect.bundle import LOGITS
from edge_sdk.features import grid
from edge_sdk.features.extract import columns_of
from edge_sdk.features.schema import Schema
from edge_sdk.flows.layout import Layout

_CELLS = np.arange(grid.CELLS)

# Each bin spans a factor of four. Missing, negative, 0 and 1 have bins of their own.
_STARTS = [
    np.nan,
    -np.inf,
    0,
    2.0**-20,
    *4.0 ** np.arange(-6, 0),
    0.5,
    1,
    *2 * 4.0 ** np.arange(14),
]
_FIRST_CELLS = grid.number_cells(np.array(_STARTS)).astype(np.intp)
_BINS = _FIRST_CELLS.searchsorted(_CELLS, "right") - 1
_NUMBERS, _NEXT_NUMBERS = _FIRST_CELLS[_BINS], np.append(_FIRST_CELLS[1:], _CELLS[-1])[_BINS]
_PORT_RANGES = grid.number_cells(np.array([0.0, 1024, 4096, 8192, 16384, 32768, 49152])).tolist()

_LOGIT_EDGES = np.array([0, 1.5, 3, 6, 12, 18])
_MIDDLES = ((_LOGIT_EDGES[:-1] + _LOGIT_EDGES[1:]) / 2)[
    _LOGIT_EDGES[1:-1].searchsorted(abs(LOGITS), "right")
]
OUTPUTS = abs(LOGITS - np.copysign(_MIDDLES, LOGITS)[:, None]).argmin(1)
"""The table for the byte of the graph's first output. No bin spans log-odds of 0."""


def survey_cells(layout: Layout) -> NDArray[np.intp]:
    """The (columns, CELLS) table. Ports and texts keep every cell, since they have no order."""
    return np.array([_NUMBERS if amount else _CELLS for amount in amounts(layout)])


def amounts(layout: Layout) -> list[bool]:
    """For each column, whether it holds a quantity, and not a name such as a port."""
    return [kind == "number" and name not in layout.ports for name, kind in columns_of(layout)]


def widen(
    counts: NDArray[np.int64], table: NDArray[np.intp] | None
) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """The counts, flat, with each moved along its last axis to where the table says.

    Also returns the places that can now hold anything, whatever the rows.
    """
    if table is None:
        return counts.astype(np.int64).ravel(), np.arange(counts.size)
    starts = np.arange(0, counts.size, counts.shape[-1]).reshape(*counts.shape[:-1], 1)
    places = (starts + table).ravel()
    wide = np.bincount(places, counts.ravel(), counts.size).astype(np.int64)
    return wide, np.flatnonzero(places == np.arange(counts.size))


def with_wide_edges(schema: Schema) -> Schema:
    """Complete a schema that was agreed from wide bins, whose counts lie at the bins' starts.

    Each such bin gets a ramp to its end. Ports too rare to be seen get the usual ranges.
    """
    columns, is_amount, encodings = columns_of(schema.layout), amounts(schema.layout), []
    for encoding in schema.encodings:
        edges = set(encoding.edges)
        if is_amount[encoding.column]:
            edges |= {int(_NEXT_NUMBERS[edge]) for edge in edges if grid.VALUES[edge] not in (0, 1)}
        elif columns[encoding.column].kind == "number":
            edges.update(_PORT_RANGES)
        encodings.append(replace(encoding, edges=tuple(sorted(edges))))
    return replace(schema, encodings=tuple(encodings))
