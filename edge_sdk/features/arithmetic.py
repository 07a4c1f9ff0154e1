"""Runs one formula on arrays for many rows, or on plain floats for a single row.

A call to numpy costs as much as thirty float additions, however few its rows. Operators work on
both, so only the steps below need two implementations.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edge_sdk.flows.repeats import FEW, without_repeats

Column = Any
"""A number for each row: an array, or a single row's float."""


class Arithmetic(NamedTuple):
    """Windows are (1 + depth, rows, width), as `HistoryColumns` gives them.

    Attributes:
        column: From a whole number for each of the names that `arithmetic_for` returned.
        get, put: Some rows of an array whose last axis is the rows: a column, or several.
        table: What `HistoryColumns` takes as rows. A constant fills its column.
        compare: Of windows: the first column a row earlier, and for each other column how many
            earlier rows match the newest.
        totals: Of windows: each column's sum over the newest rows, for each of some spans.
        at_least, at_most: They take the bound first, and give the bound for NaN.
    """

    column: Callable[[Iterator[int]], Column]
    get: Callable[[NDArray[np.float64], slice], Any]
    put: Callable[[NDArray[np.float64], slice, Sequence[Column]], None]
    table: Callable[[Sequence[Column], DTypeLike], Any]
    compare: Callable[[NDArray[np.float64]], Sequence[Column]]
    totals: Callable[[NDArray[np.float32], Sequence[int]], Sequence[Sequence[Column]]]
    take: Callable[[NDArray[np.float64], Column], Column]
    at_least: Callable[[float, Column], Column]
    at_most: Callable[[float, Column], Column]


def _table(columns: Sequence[Column], dtype: DTypeLike) -> NDArray[Any]:
    table = np.empty((len(columns[-1]), len(columns)), dtype)
    for index, column in enumerate(columns):
        table[:, index] = column
    return table


def _compare_many(windows: NDArray[np.float64]) -> Sequence[Column]:
    matches = np.add.reduce((windows[1:] == windows[0]).view(np.uint8), 0, np.uint8)
    return windows[1, :, 0], *matches.T[1:]


def _compare_one(windows: NDArray[np.float64]) -> Sequence[Column]:
    first, *others = windows.T[:, 0].tolist()
    newest = map(list.pop, others, repeat(0))
    return first[1], *map(list.count, others, newest)


def _totals_many(windows: NDArray[np.float32], spans: Sequence[int]) -> Sequence[Sequence[Column]]:
    return [list(np.add.reduce(windows[:span]).T.astype(np.float64, order="C")) for span in spans]


def _totals_one(windows: NDArray[np.float32], spans: Sequence[int]) -> Sequence[Sequence[Column]]:
    running = np.add.accumulate(windows)
    return [running[span - 1, 0].tolist() for span in spans]


_ON_ARRAYS = Arithmetic(
    column=lambda values: np.fromiter(values, np.int64),
    get=lambda array, rows: array[..., rows],
    put=lambda array, rows, columns: array.__setitem__((..., rows), columns),
    table=_table,
    compare=_compare_many,
    totals=_totals_many,
    take=np.ndarray.__getitem__,  # `take` refuses 64-bit indexes on a 32-bit processor
    at_least=np.fmax,
    at_most=np.fmin,
)
_ON_FLOATS = Arithmetic(
    column=next,
    get=lambda array, rows: array[..., rows.start].tolist(),
    put=lambda array, rows, columns: array.__setitem__((..., rows.start), columns),
    table=lambda columns, _: columns,
    compare=_compare_one,
    totals=_totals_one,
    take=np.ndarray.item,
    at_least=lambda bound, value: value if value > bound else bound,
    at_most=lambda bound, value: value if value < bound else bound,
)


def arithmetic_for(rows: slice, *names: NDArray[Any]) -> tuple[Arithmetic, list[list[Any]]]:
    """The arithmetic for these rows, and their names as lists, without most repeated rows."""
    count = rows.stop - rows.start
    if count <= FEW:
        return _ON_ARRAYS if count > 1 else _ON_FLOATS, [name[rows].tolist() for name in names]
    columns = [name[rows] for name in names]
    kept, places = without_repeats(*columns)
    on = _ON_ARRAYS._replace(column=lambda values: _ON_ARRAYS.column(values).take(places))
    return on, [column.take(kept).tolist() for column in columns]
