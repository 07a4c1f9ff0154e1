"""A block of parsed records, whose columns are converted a column at a time."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows import _cells
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.problems import Tally, quoted

Floats = NDArray[np.float64]
Cells = list[Any] | Floats
"""A column as parsed: floats if the parser could read them all, else text, floats and None."""

Wanted = Mapping[str, bool]
"""The file's columns to parse, and whether each should hold numbers."""

_UNSET = {"-": "nan", "": "nan"}


class Records:
    """Conversions return a value for every record, and strike out those that have none."""

    def __init__(
        self,
        columns: dict[str, Cells],
        *,
        rows: NDArray[np.int64],
        lines: NDArray[np.int64],
        tally: Tally,
        separator: str = ",",
    ) -> None:
        self.columns = columns
        self.good = np.ones(len(rows), bool)
        self._rows = rows
        self._lines = lines
        self._tally = tally
        self._separator = separator

    def skip(self, unwanted: NDArray[np.bool_]) -> None:
        """Leave out records that are sound, but not flows."""
        self.good &= ~unwanted

    def reject(self, damaged: NDArray[np.bool_], column: str, cause: str) -> None:
        found = np.flatnonzero(damaged & self.good)
        if len(found):
            cell = self.columns[column][found[0]]
            what = "is missing" if cell is None else f"{quoted(cell)} {cause}"
            self._tally.damaged(int(self._lines[found[0]]), f"{quoted(column)}: {what}", len(found))
            self.good[found] = False

    def convert(
        self, column: str, parse: Callable[[str], Any] = _cells.text, dtype: type = object
    ) -> NDArray[Any]:
        """Apply `parse` once to each distinct cell."""
        cells = self.columns[column]
        values, faults = {}, {}
        for cell in set(cells):
            try:
                values[cell] = parse("" if cell is None else str(cell))
            except ValueError as error:
                values[cell] = "" if dtype is object else math.nan
                faults[cell] = str(error)
        if faults:
            damaged = np.fromiter(map(faults.__contains__, cells), bool, len(cells))
            cause = faults.get(cells[np.argmax(damaged & self.good)], "")
            self.reject(damaged, column, cause)
        return np.fromiter(map(values.__getitem__, cells), dtype, len(cells))

    def numbers(self, column: str, parse: Callable[[str, str], float] = _cells.number) -> Floats:
        cells = self.columns[column]
        with suppress(ValueError):
            return np.array(cells, np.float64)
        with suppress(ValueError):
            return np.array(list(map(_UNSET.get, cells, cells)), np.float64)
        return self.convert(column, lambda cell: parse(cell, self._separator), float)

    def times(self, column: str, *, day_first: bool = False) -> Floats:
        with suppress(ValueError, OverflowError):
            dates = msgspec.convert(self.columns[column], list[datetime | None])
            return np.array([date and date.timestamp() for date in dates], np.float64)
        return self.numbers(column, partial(_cells.time, day_first=day_first))

    def batch(self, columns: Batch) -> Batch:
        """The converted columns and `row`, for the records that are left."""
        columns = {**columns, "row": self._rows}
        return columns if self.good.all() else take(columns, self.good)


def take(batch: Batch, rows: NDArray[Any] | slice) -> Batch:
    return {name: column[rows] for name, column in batch.items()}


def join(batches: list[Batch]) -> Batch:
    """One batch from several. Only text columns are optional, so a gap is filled with ""."""
    names = dict.fromkeys(name for batch in batches for name in batch)
    return {
        name: np.concatenate(
            [b[name] if name in b else np.full(len(b["row"]), "", object) for b in batches]
        )
        for name in names
    }
