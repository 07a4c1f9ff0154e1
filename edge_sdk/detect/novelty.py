"""How far a row lies from benign traffic: a Mahalanobis distance, fitted from sums alone.

Each row becomes a few small integers. Their sums and sums of products add up across a fleet,
and give a mean and a covariance.
"""

import os

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import BundleError, InputError
from edge_sdk.features.grid import CELLS, Cells
from edge_sdk.features.schema import Schema
from edge_sdk.flows.repeats import FEW, without_repeats

_Floats = NDArray[np.float32]

_TOP = 63  # of each of a row's integers
_MAX_PAIRS = 256  # which bounds the sums' size for a table of many columns
# Rows whose ranks stay in the processor's cache. Transposing a power of two would thrash it.
_BLOCK = 700
_SHARING_BLOCK = 4096  # rows among which equal flags are looked for

ROW_BOUND = _TOP**2
"""The most that one row adds to any one of the `moments`."""
MAX_ROWS = 25_000
"""Twenty gateways with this many rows each stay below 2**31 in every count."""

# Added to each variance: a value that never moved is taken to vary by two steps.
_RIDGE = 4.0
# Benign distances have a long tail. A row is novel at this many times their mean, which was
# chosen on the public tables' training rows.
_TAIL = 10


class NoveltyDistance(msgspec.Struct, frozen=True):
    """A fitted distance. A row further out than `threshold` is novel."""

    mean: bytes  # float32
    whitening: bytes  # float16, square
    threshold: float


def moments_size(schema: Schema) -> int:
    width = _Coordinates(schema).width + 1
    return width * (width + 1) // 2


def moments(schema: Schema, benign: Cells) -> NDArray[np.int64]:
    """The number of rows, then the sums of their integers, and of each two's product.

    No count is negative. Give it at most `MAX_ROWS` rows if the result is to be masked.
    """
    coordinates = _Coordinates(schema)
    products = np.zeros((coordinates.width + 1,) * 2)
    for start in range(0, len(benign), 4096):
        rows = coordinates(benign[start : start + 4096]).astype(np.float64)
        rows = np.column_stack([np.ones(len(rows)), rows])
        products += rows.T @ rows
    return products[np.triu_indices(len(products))].astype(np.int64)


def fit_novelty(schema: Schema, summed: NDArray[np.int64]) -> NoveltyDistance:
    """Fit the distance and its threshold from a sum of `moments`, which may carry noise.

    Raises:
        InputError: The sum covers no row.
    """
    if summed[0] < 1:
        raise InputError("there are no benign rows to measure novelty against")
    products = np.zeros((_Coordinates(schema).width + 1,) * 2)
    upper = np.triu_indices(len(products))
    products[upper] = products.T[upper] = summed / summed[0]
    mean = products[0, 1:]
    variances, axes = np.linalg.eigh(products[1:, 1:] - np.outer(mean, mean))
    variances = variances.clip(0)
    whitening = axes / np.sqrt(variances + _RIDGE)
    usual = max(float((variances / (variances + _RIDGE)).sum()), 1)
    return NoveltyDistance(
        mean.astype("<f4").tobytes(), whitening.astype("<f2").tobytes(), _TAIL * usual
    )


class Distance:
    """Each row's squared distance from the benign mean."""

    def __init__(self, schema: Schema, novelty: NoveltyDistance) -> None:
        self._coordinates = coordinates = _Coordinates(schema)
        width = coordinates.width
        if (len(novelty.mean), len(novelty.whitening)) != (4 * width, 2 * width**2):
            raise BundleError("the bundle's novelty score was made for another schema")
        coordinates.measure_from(np.frombuffer(novelty.mean, "<f4"))
        self._whitening = np.frombuffer(novelty.whitening, "<f2").astype(np.float32)
        self._whitening = self._whitening.reshape(width, width)
        self._ones = np.ones(width, np.float32)
        by_ranks = self._whitening[: coordinates.ranks.width]
        self._among_ranks = by_ranks.dot(by_ranks.T)
        self._across = 2 * self._whitening[len(by_ranks) :].dot(by_ranks.T)

    def __call__(self, cells: Cells) -> NDArray[np.float32]:
        if len(cells) <= FEW:
            return self._squared(self._coordinates(cells), self._whitening)
        starts = range(0, len(cells), _SHARING_BLOCK)
        return np.concatenate([self._shared(cells[n : n + _SHARING_BLOCK]) for n in starts])

    def _squared(self, rows: _Floats, whitening: _Floats) -> _Floats:
        white = rows.dot(whitening)
        distances: _Floats = np.square(white, white).dot(self._ones)
        return distances

    def _shared(self, cells: Cells) -> _Floats:
        """As (r + f)² = r(r + 2f) + f², with the flags' part made once for rows that share them."""
        kept, places = without_repeats(self._coordinates.signatures(cells))
        flags = self._coordinates.flags(cells[kept])
        across = flags.dot(self._across)
        distances = self._squared(flags, self._whitening[across.shape[1] :]).take(places)
        for start in range(0, len(cells), _BLOCK):
            block = slice(start, start + _BLOCK)
            ranks = self._coordinates.ranks(cells[block])
            terms = ranks.dot(self._among_ranks)
            terms += across.take(places[block], 0)
            terms *= ranks
            distances[block] += terms.dot(self._ones[: ranks.shape[1]])
        return distances


class _LookUp:
    """For each of some columns, the two coordinates that its table holds for a row's cell."""

    def __init__(self, columns: list[int], tables: _Floats) -> None:
        self.width = 2 * len(columns)
        self._columns = np.array(columns, np.intp)
        self._offsets = np.arange(len(columns), dtype=np.intp)[:, None] * CELLS
        self._words = tables.reshape(-1).view(np.uint64)

    def __call__(self, cells: Cells) -> _Floats:
        places = cells.T[self._columns].astype(np.intp)
        places += self._offsets
        return self._words.take(places).T.copy().view(np.float32)


class _Coordinates(_LookUp):
    """Cells to integers from 0 to `_TOP`, looked up two at a time: `ranks`, then `flags`.

    A number gives its rank in the lower half of its bins and in the upper half, so that too
    little and too much are measured apart. A category gives a flag, and one for all the others.
    """

    def __init__(self, schema: Schema) -> None:
        cell = np.arange(CELLS)
        ranks, flags = [], []
        for encoding in schema.encodings:
            column, edges = encoding.column, encoding.edges
            if len(edges) > 1:
                rank = np.interp(cell, edges, np.linspace(0, 2, len(edges)))
                ranks.append((column, rank.clip(max=1), (rank - 1).clip(0)))
            marks = [cell == flag for flag in encoding.categories]
            if not edges:
                marks.append(~np.isin(cell, encoding.flags))
            marks.append(np.zeros(CELLS, bool))  # to make up a pair
            flags += [(column, *pair) for pair in zip(marks[::2], marks[1::2], strict=False)]
        pairs = (ranks + flags)[:_MAX_PAIRS]
        columns = [column for column, *_ in pairs]
        self._table = np.empty((len(pairs), CELLS, 2), np.float32)
        for table, (_, *pair) in zip(self._table, pairs, strict=True):
            table[:] = np.rint(_TOP * np.column_stack(pair))
        super().__init__(columns, self._table)
        self.ranks = _LookUp(columns[: len(ranks)], self._table[: len(ranks)])
        self.flags = _LookUp(columns[len(ranks) :], self._table[len(ranks) :])

        # Random, so that nobody can craft two sets of flags with one sum.
        self._tokens = []
        for encoding in schema.encodings:
            if flagged := list(encoding.categories):
                tokens = np.zeros(CELLS, np.uint64)
                tokens[flagged] = np.frombuffer(os.urandom(8 * len(flagged)), np.uint64)
                self._tokens.append((encoding.column, tokens))

    def measure_from(self, origin: _Floats) -> None:
        self._table -= origin.reshape(-1, 1, 2)

    def signatures(self, cells: Cells) -> NDArray[np.uint64]:
        """Equal for rows with the same flags, and for two others with a chance of 2**-64."""
        sums = np.zeros(len(cells), np.uint64)
        for column, tokens in self._tokens:
            sums += tokens.take(cells[:, column])
        return sums
