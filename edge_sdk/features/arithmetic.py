"""One formula, run on arrays for many rows and on plain floats for a lone one.

A call to numpy costs as much as thirty sums of floats, however few its rows. Operators work on
both, so only the steps below need two spellings.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Column = Any
"""A number for each row: an array, or the lone row's float."""


class Arithmetic(NamedTuple):
    """`at_least` and `at_most` take the bound first, and give the bound for NaN."""

    columns: Callable[[NDArray[Any]], Sequence[Column]]  # of a (rows, width) array, widened
    column: Callable[[Iterator[float]], Column]
    take: Callable[[NDArray[np.float64], Column], Column]
    table: Callable[[Sequence[Column]], NDArray[Any]]  # (rows, width); a constant fills its column
    at_least: Callable[[float, Column], Column]
    at_most: Callable[[float, Column], Column]


def _table(columns: Sequence[Column]) -> NDArray[np.float64]:
    table = np.empty((len(columns), len(columns[-1])))
    for index, column in enumerate(columns):
        table[index] = column
    return table.T


_ON_ARRAYS = Arithmetic(
    columns=lambda table: list(np.ascontiguousarray(table.T, np.float64)),
    column=lambda values: np.fromiter(values, np.int64),
    take=np.ndarray.__getitem__,  # `take` refuses 64-bit indexes on a 32-bit processor
    table=_table,
    at_least=np.fmax,
    at_most=np.fmin,
)
_ON_FLOATS = Arithmetic(
    columns=lambda table: table.tolist()[0],
    column=next,
    take=np.ndarray.item,
    table=lambda columns: np.fromiter(columns, np.float64, len(columns))[None],
    at_least=lambda bound, value: value if value > bound else bound,
    at_most=lambda bound, value: value if value < bound else bound,
)


def arithmetic_for(rows: slice) -> Arithmetic:
    return _ON_ARRAYS if rows.stop - rows.start > 1 else _ON_FLOATS
