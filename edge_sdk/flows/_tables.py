"""Chooses which of a table's columns are features, and converts them."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.flows import _values
from edge_sdk.flows._labels import BENIGN_WORDS, normalise_label
from edge_sdk.flows._records import Records
from edge_sdk.flows._values import key
from edge_sdk.flows.layout import BENIGN, Batch, Layout
from edge_sdk.text import listed

# Names are matched as lower-case words with one space between them.
_SOURCE, _DESTINATION = "(s|src|source|orig|client)", "(d|ds|dst|dest|destination|resp|server)"
_IDENTIFYING_NAME = re.compile(
    rf"unnamed \d+|index|idx|row|file|no|num|(.* )?(id|uid|uuid|guid)|flowid"
    rf"|(row|packet|record|frame|seq|serial) (num|number|no)"
    rf"|(.* )?(ip|addr|address|mac|hostname)|({_SOURCE}|{_DESTINATION}) ?(ip|addr|mac|host)"
    rf"|(l4 |id )?{_SOURCE} ?(port|p)|(tcp|udp) srcport|[sd]tcpb"
    rf"|ts|time|when|[sl]time|(.* )?(timestamp|time stamp|datetime|date|epoch)( .*)?"
    rf"|(start|end|first|last) ?(time|seen)|.* (first|last) seen( ms)?"
)
_LABEL_NAME = re.compile(
    r"(.* )?(\w*labels?|attack|malicious|anomaly|intrusion|verdict)( .*)?|class|target|ground truth"
)
_PORT_NAME = re.compile(rf"port|(l4 |id )?{_DESTINATION} ?(port|p)|(tcp|udp) dstport")
_PROTOCOL_NAME = re.compile(r"(ip )?proto(col)?")
_IDENTIFYING_VALUE = re.compile(
    r"(\d{1,3}\.){3}\d{1,3}(\D.*)?"  # IPv4, alone or in a flow id
    r"|[0-9a-f]{0,4}([:-][0-9a-f]{0,4}){5,7}|[0-9a-f:]*::[0-9a-f:]*"  # MAC, IPv6
    r"|(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T].*)?|.*\b\d\d?:\d\d:\d\d\b.*",
    re.IGNORECASE,
)
_KIND_SHARE = 0.8
"""The share of a column's filled cells that decides its kind; the rest count as damage."""
_ROWS_ABOVE_TOTALS = 5
_ENOUGH_ROWS = 50
"""With fewer, a column can look like an id or leak the label by chance."""


class KnownTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What is known of a public data set. Its remaining numeric columns are features.

    Attributes:
        marks: Columns that, together, only this set has.
        header: All columns in order, for copies without a header.
        headerless: The widths that such copies have.
        labels: The column that says benign or not, then any that names the class.
        label_in_name: For a set with one file per class, a pattern whose group is the label. It
            reads a file's name in lower case, and a label column that holds such names.
        aliases: As for a sensor.
        leave_out: Columns that identify a row or give its label away.
        categories, ports, ordered, host, context: As in `Layout`.
    """

    marks: tuple[str, ...] = ()
    header: tuple[str, ...] = ()
    headerless: tuple[int, ...] = ()
    labels: tuple[str, ...] = ()
    label_in_name: str | None = None
    aliases: dict[str, str] = {}
    leave_out: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
    ordered: bool = False
    host: str | None = None
    context: tuple[str, ...] = ()


@cache
def known_tables() -> dict[str, KnownTable]:
    path = Path(__file__).with_name("tables.toml")
    return msgspec.toml.decode(path.read_bytes(), type=dict[str, KnownTable])


def known_table(names: Iterable[str]) -> tuple[str, KnownTable]:
    keys = set(map(key, names))
    for name, table in known_tables().items():
        if keys.issuperset(map(key, table.marks)):
            return name, table
    return "table", KnownTable()


def infer_layout(
    source: str,
    sample: Batch,
    label_columns: list[str],
    labels: NDArray[Any] | None,
    warn: Callable[[str], object],
) -> Layout:
    """Choose a table's features from a sample of its rows, as text, and their labels."""
    name, table = known_table(sample)
    declared = dict.fromkeys(map(key, table.categories), "category")
    declared |= dict.fromkeys(map(key, table.ports), "port")
    declared |= dict.fromkeys(map(key, (*table.leave_out, *table.labels, *label_columns)), "")
    kinds: dict[str, list[str]] = {}
    for column, cells in sample.items():
        kind = declared.get(key(column))
        if kind is None:
            kind = _kind(column, cells, labels, known=name in known_tables())
        kinds.setdefault(kind, []).append(column)
    if not kinds.keys() & {"number", "category", "port"}:
        raise InputError(f"{source}: has no column to learn from, besides labels and identifiers")
    if "identifier" in kinds:
        warn(
            f"left out columns that identify a host, row or time: {listed(kinds['identifier'], 20)}"
        )
    if "leak" in kinds:
        warn(f"left out columns that give the label away: {listed(kinds['leak'], 20)}")

    numbers = {key(column): column for column in kinds.get("number", ())}
    return Layout(
        name=name,
        numbers=tuple(numbers.values()),
        categories=tuple(kinds.get("category", ())),
        ports=tuple(kinds.get("port", ())),
        ordered=table.ordered,
        host=table.host,
        context=tuple(numbers[key(column)] for column in table.context if key(column) in numbers),
    )


def _kind(column: str, cells: NDArray[Any], labels: NDArray[Any] | None, *, known: bool) -> str:
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower()))
    if _IDENTIFYING_NAME.fullmatch(words):
        return "identifier"
    if _LABEL_NAME.fullmatch(words):
        return "leak"
    filled = cells[cells != ""].tolist()
    distinct = set(filled)
    numbers = {cell: value for cell in distinct if (value := _number(cell)) is not None}
    numeric = sum(map(numbers.__contains__, filled)) >= _KIND_SHARE * len(filled)
    if known:
        return "number" if numeric else ""
    if _PORT_NAME.fullmatch(words):
        return "port"
    if _PROTOCOL_NAME.fullmatch(words):
        return "category"
    if numeric:
        values = np.array([numbers[cell] for cell in filled if cell in numbers])
        if len(values) >= _ENOUGH_ROWS and _is_counter_or_clock(values, words):
            return "identifier"
    else:
        shaped = sum(bool(_IDENTIFYING_VALUE.fullmatch(cell[:100])) for cell in distinct)
        if shaped >= _KIND_SHARE * len(distinct) or len(distinct) == len(cells) >= _ENOUGH_ROWS:
            return "identifier"
    if labels is not None and _leaks_label(cells, labels, numeric=numeric):
        return "leak"
    return "number" if numeric and filled else "category"


def _number(cell: str) -> float | None:
    try:
        return _values.number(cell)
    except ValueError:
        return None


def _is_counter_or_clock(values: NDArray[np.float64], words: str) -> bool:
    # Epoch seconds or milliseconds of this century, all within a tenth of each other.
    low, high = values.min(), values.max()
    if any(1e9 * unit < low and high < min(4e9 * unit, 1.1 * low) for unit in (1, 1e3)):
        return True
    if not np.isfinite(values).all() or re.search("byte|packet|pkt|len|size|dur", words):
        return False
    return bool((np.diff(values) > 0).all() and (values % 1 == 0).all())


def _leaks_label(cells: NDArray[Any], labels: NDArray[Any], *, numeric: bool) -> bool:
    """Whether benign rows share one value that no attack has, as in a second label column."""
    benign, attacks = set(cells[labels == BENIGN]), set(cells[(labels != BENIGN) & (labels != "")])
    if len(benign) != 1 or not attacks or benign & attacks:
        return False
    if len(cells) < _ENOUGH_ROWS:
        return normalise_label(*benign) in BENIGN_WORDS
    # A real quantity may separate the classes too, so only small integers count as codes.
    return not numeric or all(re.fullmatch(r"-?\d\d?|", cell) for cell in benign | attacks)


class TableColumns:
    """Converts a file's records to the columns of a layout."""

    def __init__(self, source: str, names: list[str], layout: Layout) -> None:
        self.layout = layout
        by_key = {key(name): name for name in names}
        self._texts = (*layout.categories, *([layout.host] if layout.host else []))
        needed = (*layout.numbers, *layout.ports, *self._texts)
        if missing := [name for name in needed if key(name) not in by_key]:
            if len(missing) > len(needed) / 2:
                raise InputError(
                    f"{source}: is another kind of file than the detector's ({layout.name}): "
                    f"it lacks {listed(missing, 3)}"
                )
            raise InputError(f"{source}: lacks columns that the detector needs: {listed(missing)}")
        self._sums, self._rows = np.zeros(len(layout.numbers)), 0
        self._columns = {name: by_key[key(name)] for name in needed}
        self.wanted = {column: name not in self._texts for name, column in self._columns.items()}

    def __call__(self, records: Records) -> Batch:
        batch = {name: records.convert(self._columns[name]) for name in self._texts}
        for name in self.layout.numbers:
            batch[name] = records.numbers(self._columns[name])
        for name in self.layout.ports:
            batch[name] = records.whole_numbers(self._columns[name], _values.port)
        blank = np.ones(len(records.good), bool)
        for name in self._texts:
            if blank.any():
                blank &= batch[name] == ""
        has_number = np.zeros_like(blank)
        for name in (*self.layout.numbers, *self.layout.ports):
            # CICFlowMeter's rate is infinite for a flow of zero duration.
            batch[name][np.isinf(batch[name])] = np.nan
            has_number |= ~np.isnan(batch[name])
        records.skip(blank & ~has_number, "rows with no values")
        if self.layout.numbers:
            numbers = np.array([batch[name][records.good] for name in self.layout.numbers])
            self._skip_totals(records, numbers, blank)
        return batch

    def _skip_totals(
        self, records: Records, numbers: NDArray[np.float64], blank: NDArray[np.bool_]
    ) -> None:
        """Leave out a last row that holds only the sums of the rows above it."""
        if not numbers.size:
            return
        last, final = np.flatnonzero(records.good)[-1], numbers[:, -1]
        above = self._sums + np.nansum(numbers[:, :-1], axis=1)
        self._sums, self._rows = above + np.nan_to_num(final), self._rows + numbers.shape[1]
        filled = ~np.isnan(final) & (final != 0)
        is_sum = filled.sum() > 1 and np.allclose(final[filled], above[filled], rtol=1e-4)
        if is_sum and blank[last] and self._rows > _ROWS_ABOVE_TOTALS:
            records.skip(np.arange(len(blank)) == last, "rows of totals")
