"""How columns become inputs, and how a table's bins follow from a fleet's summed histograms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.features import grid
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.device_context import VOCABULARIES
from edge_sdk.features.extract import Column, columns_of, readable
from edge_sdk.features.grid import CELLS, MISSING, Cells
from edge_sdk.flows.layout import Layout

BINS = 16
MAX_CATEGORIES = 31
# Inputs that a table's numbers may gain between them, as flags for exact values and then as edges.
_EXTRA_INPUTS, _MOST_EXACT_VALUES = 448, 384
_MOST_EXTRA = 47  # of each kind, for one number
_NEIGHBOURS = 6  # occupied cells on each side, with which an exact value is compared
_LEAST_GAIN = 10.0  # in log-likelihood. Chance gives so much about once in 100,000 tries.

# Sums carry no names, so a usual text can be shown only if it can be guessed.
_WORDS = ("", "tcp", "udp", "icmp", *(word for words in VOCABULARIES.values() for word in words))
_GUESSES = {grid.text_cell(text): text for text in _WORDS}

Shares = NDArray[np.float64]
"""(2, bins): how benign rows and attack rows spread over a feature's bins. Each sums to 1."""
_DUPLICATE_DISTANCE = 0.01


class Encoding(Struct, frozen=True, array_like=True):
    """How one column of cells becomes inputs: a ramp between each two edges, then flags."""

    column: int
    edges: tuple[int, ...]
    flags: tuple[int, ...]  # cells with an input of their own
    baseline: int  # the cell of the benign median, or of the commonest benign category
    usual: float | str | None  # that cell's value, for display

    @property
    def categories(self) -> tuple[int, ...]:
        """The flags, without those for a number's exact values."""
        return tuple(flag for flag in self.flags if flag == MISSING or not self.edges)


class Schema(Struct, frozen=True):
    layout: Layout
    encodings: tuple[Encoding, ...]
    architecture: Architecture

    def features(self) -> dict[str, Encoding]:
        """The features by the names that a person reads, each with its first encoding."""
        columns = columns_of(self.layout)
        features: dict[str, Encoding] = {}
        for encoding in self.encodings:
            features.setdefault(columns[encoding.column].name, encoding)
        return features


def histograms(cells: Cells) -> NDArray[np.int64]:
    """(columns, CELLS): how many rows fall in each cell."""
    return np.array([np.bincount(column, minlength=CELLS) for column in cells.T], np.int64)


def agree_schema(
    layout: Layout,
    benign: NDArray[np.int64],
    attack: NDArray[np.int64],
    architecture: Architecture = Architecture(),
    *,
    separate: bool = True,
) -> Schema:
    """Choose encodings from the fleet's summed `histograms`. Constant columns are left out.

    Args:
        separate: Add inputs where benign and attack rows part. It needs counts without noise.
    """
    columns = columns_of(layout)
    # Benign and attack rows have equal weight, however rare either is.
    sides = np.array([side / side.sum(1, keepdims=True).clip(1) for side in (benign, attack)])
    mass = sides.sum(0)
    usual_ports = {
        name: _commonest_port(benign[columns.index(Column(name, "number"))], benign[index])
        for index, (name, kind) in enumerate(columns)
        if kind == "port"
    }
    numbers = {
        index: np.array([benign[index], attack[index]])
        for index, column in enumerate(columns)
        if column.kind == "number" and separate
    }
    exact = _exact_values(numbers)
    extra = min((_EXTRA_INPUTS - len(exact)) // max(len(numbers), 1), _MOST_EXTRA)
    encodings = []
    for index, ((name, kind), counts, shares) in enumerate(zip(columns, benign, mass, strict=True)):
        if np.count_nonzero(shares) < 2:
            continue
        usual: float | str | None
        flags: tuple[int, ...]
        if name in usual_ports:
            usual = usual_ports[name]
            to_cells = grid.port_cells if kind == "port" else grid.number_cells
            baseline = int(to_cells(np.array([usual], np.float64))[0])
        elif kind == "text":
            baseline = int(counts.argmax())
            usual = _GUESSES.get(baseline)
        else:
            baseline = int(counts.cumsum().searchsorted(counts.sum() / 2))
            usual = readable(float(f"{grid.VALUES[baseline]:.3g}"))

        if kind == "number":
            edges, flags = _bin_edges(shares), (MISSING,) if shares[MISSING] else ()
            if separate:
                edges = _with_steps(edges, numbers[index], extra)
                flags += tuple(cell for column, cell in exact if column == index)
        else:
            commonest = np.argsort(-shares, kind="stable")[:MAX_CATEGORIES]
            edges, flags = (), tuple(commonest[shares[commonest] > 0].tolist())
        encodings.append(Encoding(index, edges, flags, baseline, usual))
    if not encodings:
        raise InputError("no column varies from row to row, so there is nothing to learn from")
    if architecture.features or architecture.name == "cnn-lstm":
        encodings = _most_informative(encodings, columns, sides, architecture.features)
    return Schema(layout, tuple(encodings), architecture)


def _most_informative(
    encodings: list[Encoding], columns: list[Column], sides: NDArray[np.float64], count: int | None
) -> list[Encoding]:
    """The best features' encodings. The very best come last, where an LSTM forgets least."""
    by_name: dict[str, list[Encoding]] = {}
    for encoding in encodings:
        by_name.setdefault(columns[encoding.column].name, []).append(encoding)
    shares = {
        name: max((_binned(e, sides[:, e.column]) for e in own), key=mutual_information)
        for name, own in by_name.items()
    }
    return [encoding for name in _rank(shares)[:count][::-1] for encoding in by_name[name]]


def _binned(encoding: Encoding, sides: NDArray[np.float64]) -> Shares:
    """Over single cells, a feature with many values would seem informative by chance."""
    bins = np.searchsorted(encoding.edges, np.arange(CELLS))
    bins[list(encoding.flags)] = len(encoding.edges) + 1 + np.arange(len(encoding.flags))
    return np.array([np.bincount(bins, side) for side in sides])


def _commonest_port(as_number: NDArray[np.int64], as_port: NDArray[np.int64]) -> int:
    """Each of a port's two cells is shared with other ports, but the pair hardly ever is."""
    number_cells = grid.number_cells(np.arange(len(grid.PORT_CELLS), dtype=np.float64))
    return int(np.minimum(as_number[number_cells], as_port[grid.PORT_CELLS]).argmax())


def _occupied(histogram: NDArray[Any]) -> NDArray[np.intp]:
    return np.flatnonzero(histogram * (np.arange(CELLS) != MISSING))


def _bin_edges(shares: NDArray[np.float64]) -> tuple[int, ...]:
    occupied = _occupied(shares)
    if len(occupied) <= BINS + 1:
        return tuple(occupied.tolist())
    # Many flows share a few values. The square root keeps those from taking most of the bins.
    cumulative = np.sqrt(shares[occupied]).cumsum()
    levels = np.linspace(cumulative[0], cumulative[-1], BINS + 1)
    return tuple(np.unique(occupied[cumulative.searchsorted(levels)]).tolist())


def _exact_values(numbers: Mapping[int, NDArray[np.int64]]) -> list[tuple[int, int]]:
    """The (column, cell) pairs whose share of attacks differs most from the cells around them.

    A tool's flows often have one exact size. A flag learns that with one weight, where ramps need
    two large ones that cancel.

    Args:
        numbers: For each column, (2, CELLS): benign and attack rows.
    """
    found: list[tuple[float, int, int]] = []
    for column, counts in numbers.items():
        occupied = _occupied(counts.sum(0))
        if len(occupied) <= BINS + 1:  # each is an edge already
            continue
        own = counts[:, occupied]
        around = np.array([np.convolve(side, [1] * (2 * _NEIGHBOURS + 1), "same") for side in own])
        gains = _gain(own, around - own)
        best = np.argsort(-gains, kind="stable")[:_MOST_EXTRA]
        found += [
            (-gains[at], column, int(occupied[at])) for at in best[gains[best] >= _LEAST_GAIN]
        ]
    return [(column, cell) for _, column, cell in sorted(found)[:_MOST_EXACT_VALUES]]


def _with_steps(edges: tuple[int, ...], counts: NDArray[np.int64], extra: int) -> tuple[int, ...]:
    """Add up to `extra` edges, on both sides of each place where the share of attacks jumps.

    As in a decision tree, the cut that raises the labels' likelihood most is made first.

    Args:
        counts: (2, CELLS): benign and attack rows.
    """
    occupied = _occupied(counts.sum(0))
    below = np.pad(counts[:, occupied].cumsum(1), ((0, 0), (1, 0)))
    places = np.arange(len(occupied))
    cuts = np.union1d(occupied.searchsorted(edges), [0, len(occupied)])
    chosen = set(edges)
    while edges and len(chosen) + 2 <= len(edges) + extra:
        after = cuts.searchsorted(places, "right")
        left, right = (
            below[:, :-1] - below[:, cuts[after - 1]],
            below[:, cuts[after]] - below[:, :-1],
        )
        gains = _gain(left, right)
        if gains[best := gains.argmax()] < _LEAST_GAIN:
            break
        cuts = np.union1d(cuts, [best])
        chosen.update(occupied[best - 1 : best + 1].tolist())
    return tuple(sorted(chosen))


def _gain(one: NDArray[np.int64], other: NDArray[np.int64]) -> NDArray[np.float64]:
    """In log-likelihood, from giving each of two sets of rows its own share of attacks."""
    return _log_likelihood(one) + _log_likelihood(other) - _log_likelihood(one + other)


def _log_likelihood(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Of each bin's labels, given its own share of attacks."""
    return np.asarray((counts * np.log(counts.clip(1) / counts.sum(0).clip(1))).sum(0))


def mutual_information(shares: Shares) -> float:
    """In bits, from 0 to 1, with benign and attack rows taken as equally common."""
    ratios = np.divide(shares, shares.mean(0), out=np.ones_like(shares), where=shares > 0)
    return float((shares * np.log2(ratios)).sum() / 2)


def _rank(features: Mapping[str, Shares]) -> list[str]:
    """The names, most informative first, with each duplicate of a better feature moved to the end.

    Histograms of single columns hold no correlations. What they do show is two features that
    spread alike over their bins on both sides, as a copy or a rescaling of a column does.
    """
    kept: list[str] = []
    duplicates: list[str] = []
    for name in sorted(features, key=lambda name: -mutual_information(features[name])):
        is_duplicate = any(_alike(features[name], features[better]) for better in kept)
        (duplicates if is_duplicate else kept).append(name)
    return kept + duplicates


def _alike(one: Shares, other: Shares) -> bool:
    return one.shape == other.shape and abs(one - other).sum(1).max() / 2 < _DUPLICATE_DISTANCE
