"""Converts a block of parsed records to arrays, one column at a time."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows import _values
from edge_sdk.flows._packed_cells import PackedCells
from edge_sdk.flows.batches import select
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_DOMAIN_CHARS
from edge_sdk.flows.problems import Tally
from edge_sdk.text import quoted

Floats = NDArray[np.float64]
Column = list[Any] | PackedCells

Wanted = Mapping[str, bool]
"""The file's columns to parse, and whether each should hold numbers."""

_MAX_REMEMBERED = 8192
_NOT_WHOLE = "is not a whole number"
_UNSET = {"-": math.nan, "": math.nan, None: math.nan}
_THOUSANDS = re.compile(r" *-?[1-9]\d{0,2}(\.\d{3})+ *")
_GROUPED = re.compile(r" *[1-9]\d{0,2}([.,])\d{3}(\1\d{3})* *")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(Z|[-+]\d\d:?\d\d)", re.ASCII)


class Remembered(dict[Any, Any]):
    """A parser that keeps its results, for a column whose values recur from block to block."""

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def __call__(self, cell: str) -> Any:
        return self[cell]

    def __missing__(self, cell: object) -> Any:
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        value = self._parse(text := "" if cell is None else str(cell))
        if len(text) <= MAX_DOMAIN_CHARS:
            self[cell] = value
        return value


known_address = Remembered(_values.address)
"""All logs share it, so that one address is one object, which tables find without comparing."""


class Records:
    """Conversions return a value for every record, and clear `good` for the invalid ones.

    A cell is text or, from JSON, a number or None.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        *,
        rows: NDArray[np.int64],
        lines: NDArray[np.int64],
        tally: Tally,
        separator: str = ",",
        decimal_comma: bool = False,
        is_json: bool = False,
    ) -> None:
        self.columns = dict(columns)
        self.good = np.ones(len(rows), bool)
        self._rows = rows
        self._lines = lines
        self._tally = tally
        self.summary = tally.summary
        self._separator = separator
        self._decimal_comma = decimal_comma
        self._is_json = is_json

    def cells(self, column: str) -> list[Any]:
        if isinstance(cells := self.columns[column], PackedCells):
            cells = self.columns[column] = cells.texts()
        return cells

    def is_blank(self, column: str) -> bool:
        cells = self.columns[column]
        return cells.is_blank() if isinstance(cells, PackedCells) else not any(cells)

    def without_repeats(self, column: str) -> tuple[list[Any], NDArray[np.intp] | slice]:
        """Some cells, and each record's place among them."""
        cells = self.columns[column]
        return cells.without_repeats() if isinstance(cells, PackedCells) else (cells, slice(None))

    def skip(self, unwanted: NDArray[np.bool_], cause: str) -> None:
        """Leave out records that are valid, but are not flows."""
        self.summary.pass_over(cause, int(np.count_nonzero(unwanted & self.good)))
        self.good &= ~unwanted

    def skip_kinds(self, unwanted: NDArray[np.bool_], kinds: NDArray[Any], noun: str) -> None:
        """As `skip`, counting each of the records' kinds apart."""
        for kind, count in Counter(kinds[unwanted & self.good].tolist()).items():
            self.summary.pass_over(f"{quoted(kind)} {noun}", count)
        self.good &= ~unwanted

    def reject(self, damaged: NDArray[np.bool_], column: str, cause: str) -> None:
        found = np.flatnonzero(damaged & self.good)
        if len(found):
            cell = self.cells(column)[found[0]]
            what = "is missing" if cell is None else f"{quoted(cell)} {cause}"
            self._tally.damaged(int(self._lines[found[0]]), f"{quoted(column)}: {what}", len(found))
            self.good[found] = False

    def convert(
        self, column: str, parse: Callable[[str], Any] = _values.text, dtype: type = object
    ) -> NDArray[Any]:
        """Apply `parse` once to each distinct cell."""
        cells, places = self.without_repeats(column)
        with suppress(ValueError):
            known = parse if isinstance(parse, Remembered) else Remembered(parse)
            return np.fromiter(map(known.__getitem__, cells), dtype, len(cells))[places]
        cells, values, errors = self.cells(column), {}, {}
        for cell in set(cells):
            try:
                values[cell] = parse("" if cell is None else str(cell))
            except ValueError as error:
                values[cell] = "" if dtype is object else math.nan
                errors[cell] = str(error)
        if errors:
            damaged = np.fromiter(map(errors.__contains__, cells), bool, len(cells))
            cause = errors.get(cells[np.argmax(damaged & self.good)], "")
            self.reject(damaged, column, cause)
        return np.fromiter(map(values.__getitem__, cells), dtype, len(cells))

    def numbers(
        self,
        column: str,
        parse: Callable[[str, str], float] = _values.number,
        *,
        whole: bool = False,
    ) -> Floats:
        if (plain := self._plain_numbers(column, points=self._separator != ";")) is not None:
            return plain
        cells = self.cells(column)
        if self._is_json:
            with suppress(ValueError, TypeError, OverflowError):
                return np.fromiter(cells, np.float64, len(cells))
        # Spreadsheets that write semicolons and decimal commas group thousands with points.
        if (self._decimal_comma or (whole and self._separator == ";")) and "." in "".join(cells):
            cells[:] = [c.replace(".", "") if _THOUSANDS.fullmatch(c) else c for c in cells]
        with suppress(msgspec.ValidationError):  # msgspec is four times as fast as float()
            values = msgspec.convert(list(map(_UNSET.get, cells, cells)), list[float], strict=False)
            return np.fromiter(values, np.float64, len(cells))
        return self.convert(column, lambda cell: parse(cell, self._separator), float)

    def whole_numbers(
        self,
        column: str,
        parse: Callable[[str, str], float] = _values.number,
        *,
        exempt: NDArray[np.bool_] | None = None,
    ) -> Floats:
        """Counts or ports, in which a point or comma can only mark thousands or precede zeros."""
        if (plain := self._plain_numbers(column, points=False)) is not None:
            return plain
        cells = self.cells(column)
        joined = "" if self._is_json else "".join(cells)
        if ("." in joined or "," in joined) and _marks_are_thousands(cells):
            cells[:] = [re.sub("[.,]", "", c) if _GROUPED.fullmatch(c) else c for c in cells]
        values = self.numbers(column, parse, whole=True)
        fractions = abs(values - np.rint(values)) > 1e-6
        self.reject(fractions if exempt is None else fractions & ~exempt, column, _NOT_WHOLE)
        return values

    def times(self, column: str, *, day_first: bool = False) -> Floats:
        if (plain := self._plain_numbers(column, points=self._separator != ";")) is not None:
            return plain
        with suppress(ValueError, TypeError):
            return _iso_times(self.cells(column))
        return self.numbers(column, partial(_values.time, day_first=day_first))

    def _plain_numbers(self, column: str, *, points: bool) -> Floats | None:
        cells = self.columns[column]
        return cells.plain_numbers(points=points) if isinstance(cells, PackedCells) else None

    def batch(self, columns: Batch) -> Batch:
        """The converted columns and `row`, for the records that are left."""
        columns = {**columns, "row": self._rows}
        return columns if self.good.all() else select(columns, self.good)


def _marks_are_thousands(cells: list[str]) -> bool:
    """`2.000` is 2 only where every number of its column has decimals, and all are zeros."""
    return any(
        cell.strip().isdigit() or (_GROUPED.fullmatch(cell) and cell.strip()[-3:] != "000")
        for cell in cells
    )


def _iso_times(cells: list[Any]) -> Floats:
    """The usual case at numpy's speed: ISO 8601 times of one shape, in one stated zone."""
    filled = list(filter(None, cells))
    joined = "\n".join(filled) + "\n"
    first = _ISO_TIME.match(joined)
    if not first:
        raise ValueError
    table = np.frombuffer(joined.encode(), np.uint8).reshape(len(filled), first.end() + 1)
    # Each must equal the first, except in the digits before the zone.
    zone = first.start(1)
    may_differ = (table[0] - np.uint8(ord("0")) < 10) & (np.arange(table.shape[1]) < zone)
    if (
        table - np.where(may_differ, np.uint8(ord("0")), table[0]) > may_differ * np.uint8(9)
    ).any():
        raise ValueError
    # Through a list, since `astype` ends the process on an impossible date in a long array.
    local = np.array(table[:, :zone].copy().view(f"S{zone}").ravel().tolist(), "datetime64[us]")
    seconds: Floats = np.full(len(cells), np.nan)
    seconds[np.fromiter(map(bool, cells), bool, len(cells))] = local.astype(np.int64) / 1e6
    return seconds + _values.time(f"1970-01-01 00:00{first[1]}")
