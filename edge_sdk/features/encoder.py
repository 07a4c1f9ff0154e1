"""Encodes cells as the graph's int8 inputs, according to a schema."""

from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import ABSENT, CELLS, Cells
from edge_sdk.features.schema import Encoding, Schema

ONE = 127
"""The int8 value of an input that is fully on."""

_WORD = 8  # inputs move eight at a time, as one uint64


class Encoder:
    """Cells to the graph's int8 inputs, by one look-up in a table of precomputed words.

    Inputs are measured from the baseline, so clearing a feature's words hides it from the
    detector. The inputs of a window's absent rows are zero too.

    Attributes:
        steps: Rows in a window. Their inputs lie side by side, the oldest first.
        width: Inputs per window.
        widths: Inputs for each encoding of one row.
        word_columns: For each word of eight inputs, the layout's column that it encodes.
    """

    def __init__(self, schema: Schema) -> None:
        self._encodings = schema.encodings
        self.widths = [_width(encoding) for encoding in schema.encodings]
        columns = np.repeat(
            [encoding.column for encoding in schema.encodings], [n // _WORD for n in self.widths]
        )
        self.steps = schema.architecture.steps(schema.layout)
        self.word_columns = np.tile(columns, self.steps)
        self.width = _WORD * len(self.word_columns)
        per_row = len(columns_of(schema.layout))
        self._cells = self.steps * per_row
        self._sources = (per_row * np.arange(self.steps)[::-1, None] + columns).ravel()
        self._offsets = np.tile(np.arange(len(columns), dtype=np.intp) * (ABSENT + 1), self.steps)

    def encode(self, cells: Cells) -> NDArray[np.int8]:
        """Earlier rows that the cells lack are absent, and any past the window are ignored."""
        if self.steps > 1 and (lacking := self._cells - cells.shape[1]) > 0:
            cells = np.pad(cells, ((0, 0), (0, lacking)), constant_values=ABSENT)
        words: NDArray[np.uint64] = self._words.take(cells.take(self._sources, 1) + self._offsets)
        return words.view(np.int8)

    @cached_property
    def _words(self) -> NDArray[np.uint64]:
        # Built on demand: it takes a megabyte, and `compact` needs it only to train.
        tables = map(distinct_inputs, self._encodings)
        return np.concatenate([inputs[at].view(np.uint64).T for inputs, at in tables]).ravel()


@lru_cache(maxsize=2)
def encoder_for(schema: Schema) -> Encoder:
    """A shared encoder: a schema arrives anew with every task of every round."""
    return Encoder(schema)


def distinct_inputs(encoding: Encoding) -> tuple[NDArray[np.int8], NDArray[np.intp]]:
    """Rows of inputs, and for each cell up to `ABSENT` its row. Neighbours often share one."""
    edges, cell = np.array(encoding.edges, np.float32), np.arange(CELLS, dtype=np.float32)
    inputs = np.zeros((_width(encoding), ABSENT + 1), np.int8)
    ramps = ((cell - edges[:-1, None]) / np.diff(edges)[:, None]).clip(0, 1)
    inputs[: len(ramps), :CELLS] = np.rint(ONE * ramps)
    flags = np.array(encoding.flags)[:, None]
    inputs[len(ramps) :][: len(flags), :CELLS] = ONE * (cell == flags)
    inputs[:, :CELLS] -= inputs[:, [encoding.baseline]]
    is_first = np.append(True, (inputs[:, 1:] != inputs[:, :-1]).any(0))
    return np.ascontiguousarray(inputs.T[is_first]), is_first.cumsum() - 1


def _width(encoding: Encoding) -> int:
    inputs = len(encoding.edges[1:]) + len(encoding.flags)
    return inputs + -inputs % _WORD
