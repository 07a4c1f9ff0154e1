"""Parses delimited text: finds the separator and the header, then splits blocks of rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from edge_sdk.errors import InputError
from edge_sdk.flows._packed_cells import PackedCells, split_block
from edge_sdk.flows._records import Column, Records, Wanted
from edge_sdk.flows._values import key
from edge_sdk.flows.limits import MAX_COLUMNS, MAX_PREAMBLE_LINES
from edge_sdk.flows.problems import Tally
from edge_sdk.text import counted

_SEPARATORS = ";\t|,"  # In a tie the commas are decimal commas.
_IOT23_GAP = "   "  # IoT-23 appends its label columns with this in place of the separator.
_MAX_LINES_PER_ROW = 20
_FEW_LINES = 100  # are read faster one by one
_DECIMAL_COMMA = r'(?m)(^|;)[" ]*-?[\d.]+,\d+[" ]*(;|$)'
_DECIMAL_POINT = r'(?m)(^|;)[" ]*-?(0\.\d+|\d+\.(\d\d?|\d{4,}))[" ]*(;|$)'
_TOTAL = re.compile(r"(?i:(?:grand |sub)?totals?|sum|average|mean):?")
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")


class Delimited:
    """The parser of one file's rows. `names` are its columns, made unique."""

    def __init__(self, header: list[str], separator: str, *, quotes: bool = True) -> None:
        self.separator = separator
        self._quotes = quotes
        self._gaps = f"{_IOT23_GAP}label" in header[-1].lower()
        if self._gaps:
            header = header[:-1] + header[-1].split(_IOT23_GAP)
        self._header = [cell.strip() for cell in header]
        self.names = _unique(self._header)
        self._places = {name: place for place, name in enumerate(self.names)}
        # Comments, blank rows and a repeated header can all have a row's width.
        blank, repeated = rf"[ {re.escape(separator)}]*\n", re.escape(separator.join(header[:2]))
        total = rf"[ {re.escape(separator)}]*{_TOTAL.pattern}{re.escape(separator)}"
        self._irregular = rf"\n(?:[#\ufeff]|{blank}|{repeated}|{total})"
        self._trailer_lines = 0
        self._decimal_comma = False

    def parse(
        self, text: str, wanted: Wanted, tally: Tally, *, lines: range, row: int
    ) -> tuple[Records, int]:
        """Parse the whole lines numbered `lines`; also count their rows, numbered from `row`."""
        if self._gaps:
            text = text.replace(_IOT23_GAP, self.separator)
        if not self._quotes:
            text, lines = _without_outer_comments(text, lines)
        count, width = len(lines), len(self.names)
        columns: dict[str, Column]
        if count > _FEW_LINES and (packed := self._regular_columns(text, count)):
            rows = offsets = np.arange(count, dtype=np.int64)
            columns = {name: packed[self._places[name]] for name in wanted}
        else:
            count, cells, places = 0, [], []
            for offset, found in self._rows(text.split("\n")[:-1]):
                if _is_totals_row(found, width):
                    tally.summary.pass_over("rows of totals", 1)
                elif len(found) >= width and not "".join(found[width:]).strip():
                    cells += found[:width]
                    places.append((count, offset))
                else:
                    cause = f"has {counted(len(found), 'field')} where the header has {width}"
                    tally.damaged(lines[offset], cause)
                count += 1
            rows, offsets = np.array(places, np.int64).reshape(-1, 2).T
            columns = {name: cells[self._places[name] :: width] for name in wanted}
        if self.separator == ";" and not self._decimal_comma:
            self._decimal_comma = bool(
                re.search(_DECIMAL_COMMA, text) and not re.search(_DECIMAL_POINT, text)
            )
        records = Records(
            columns,
            rows=row + rows,
            lines=lines.start + offsets,
            tally=tally,
            separator=self.separator,
            decimal_comma=self._decimal_comma,
        )
        return records, count

    def _regular_columns(self, text: str, count: int) -> list[PackedCells] | None:
        """None unless every line is a row."""
        if self._quotes and '"' in text:
            if not _quotes_are_redundant(text, self.separator):
                return None
            text = text.replace('"', "")
        columns = split_block(text, self.separator, count, len(self.names))
        # Most rows start with a digit, and one test then rules out every irregular kind.
        if columns and columns[0].start_with_digits() and not self._header[0][:1].isdigit():
            return columns
        return None if re.search(self._irregular, f"\n{text}") else columns

    def _rows(self, lines: list[str]) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and cells, without comments, blank rows, headers or trailers."""
        end = 0
        for start, line in enumerate(lines):
            if start < end:
                continue
            line = line.lstrip("\ufeff")
            if not self._quotes and line.lstrip().startswith("#"):
                continue
            if line == "Summary":  # nfdump's totals
                self._trailer_lines = 3
            if self._trailer_lines:
                self._trailer_lines -= 1
                continue
            cells = _split(line, self.separator) if self._quotes else line.split(self.separator)
            if self._quotes and line.count('"') % 2:
                cells, end = self._continued(lines, start) or (cells, end)
            # In a table, a full row that starts with "#" is data, such as the id "#12".
            comment = line.startswith("#") and not (self._quotes and len(cells) == len(self.names))
            if comment or line == "No matching flows" or not any(map(str.strip, cells)):
                continue
            if cells[0].strip() != self._header[0] or [*map(str.strip, cells)] != self._header:
                yield start, cells

    def _continued(self, lines: list[str], start: int) -> tuple[list[str], int] | None:
        """The row whose quoted cell holds line breaks, if the next lines make exactly one."""
        for end in range(start + 1, min(start + _MAX_LINES_PER_ROW, len(lines))):
            if lines[end].count('"') % 2:
                cells = _split("\n".join(lines[start : end + 1]), self.separator)
                whole_alone = lines[start].count(self.separator) >= len(self.names) - 1 and (
                    lines[end].count(self.separator) >= len(self.names) - 1
                )
                return (
                    (cells, end + 1) if len(cells) == len(self.names) and not whole_alone else None
                )
        return None


def find_header(text: str, source: str) -> tuple[Delimited, int] | None:
    """The parser for a file that starts with `text`, and how many lines precede its rows.

    Returns None while there are only comments and blank lines.
    """
    lines = text.split("\n", MAX_PREAMBLE_LINES)[:-1]
    for number, line in enumerate(lines):
        if fields := re.match(rf'\s*"?#fields"?([{_SEPARATORS}])', line, re.IGNORECASE):
            header = _checked_header(_split(line.lstrip(), fields[1])[1:], source)
            # Zeek never quotes a cell, but a spreadsheet that saved its log may.
            quoted = any(each.startswith('"') for each in lines[number : number + 3])
            return Delimited(header, fields[1], quotes=fields[1] != "\t" or quoted), number + 1
    filled = [line for line in lines if line.strip(_SEPARATORS + " ") and line.lstrip()[:1] != "#"]
    if not filled and len(lines) < MAX_PREAMBLE_LINES:
        return None
    if any(re.match(r"Date (flow start|first seen)\s", line) for line in filled):
        raise InputError(f"{source}: this is nfdump's text output: print it with nfdump -o csv")

    shapes = {separator: _shape(filled, separator) for separator in _SEPARATORS}
    separator = max(shapes, key=lambda separator: shapes[separator][1])
    width = shapes[separator][0]
    rows = [_split(line.lstrip("#"), separator) for line in lines]
    first_data = next(
        (n for n, cells in enumerate(rows) if len(cells) >= width and _is_data(cells)), len(rows)
    )
    # A title has fewer cells than a header, in which only an index column may lack a name.
    named = [
        sum(bool(cell.strip()) for cell in cells) if line[:1] != "#" or len(cells) == width else 0
        for line, cells in zip(lines[:first_data], rows, strict=False)
    ]
    for number, count in enumerate(named):
        if count >= max(2, max(named) - 1) and count > width // 2:
            return Delimited(_checked_header(rows[number], source), separator), number + 1
    from edge_sdk.flows._tables import known_tables

    for table in known_tables().values():
        if width in table.headerless:
            return Delimited(list(table.header[:width]), separator), first_data
    raise InputError(
        f"{source}: found no header: name the columns in the first row, "
        "with commas, semicolons, tabs or | between them"
    )


def _split(line: str, separator: str) -> list[str]:
    if '"' in line:
        try:
            return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return [line]
    return line.split(separator)


def _quotes_are_redundant(text: str, separator: str) -> bool:
    """Whether quotes only wrap whole cells that need none, as many programs write them."""
    flat = separator + text.replace("\n", separator)
    inside = flat.split('"')[1::2]
    opening, closing = flat.count(f'{separator}"'), flat.count(f'"{separator}')
    return separator not in "".join(inside) and opening == closing == len(inside)


def _shape(lines: list[str], separator: str) -> tuple[int, int]:
    """The usual width under this separator, and how many separators agree with it."""
    widths = [len(_split(line, separator)) for line in lines]
    counts = Counter(width for width in widths if width > 1)
    width = max(counts, key=lambda width: (counts[width], width), default=1)
    return width, (width - 1) * widths.count(width)


def _without_outer_comments(text: str, lines: range) -> tuple[str, range]:
    """Take off Zeek's `#types` and `#close`, so that the rows between split in one step."""
    if text.startswith("#"):
        text, lines = text.partition("\n")[2], lines[1:]
    last = text.rfind("\n", 0, -1) + 1
    return (text[:last], lines[:-1]) if text.startswith("#", last) else (text, lines)


def _is_totals_row(cells: list[str], width: int) -> bool:
    """A row that starts with a word such as Total, and has nothing in some columns."""
    first = cells[0].strip() or next(filter(None, map(str.strip, cells)), "")
    return bool(_TOTAL.fullmatch(first)) and sum(map(bool, map(str.strip, cells))) < width


def _is_data(cells: list[str]) -> bool:
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return numbers > len(cells) / 4


def _checked_header(header: list[str], source: str) -> list[str]:
    while header and not header[-1].strip():
        header.pop()
    if not 2 <= len(header) <= MAX_COLUMNS:
        raise InputError(
            f"{source}: the header has {counted(len(header), 'column')}; "
            f"a table may have 2 to {MAX_COLUMNS:,}"
        )
    return header


def _unique(header: list[str]) -> list[str]:
    """Name empty and repeated columns as pandas does, so a file that went through it matches."""
    seen: Counter[str] = Counter()
    names = []
    for place, cell in enumerate(header):
        name = stem = cell or f"Unnamed: {place}"
        while key(name) in seen:
            seen[key(stem)] += 1
            name = f"{stem}.{seen[key(stem)]}"
        seen[key(name)] = 0
        names.append(name)
    return names
