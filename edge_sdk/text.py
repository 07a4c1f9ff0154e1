"""Text for people: escaping, plurals, numbers and times."""

import csv
import io
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone

MAX_TEXT = 300

_FORMULA_STARTS = ("=", "+", "-", "@")
_BYTE_UNITS = {1e9: "GB", 1e6: "MB", 1e3: "kB", 1: "bytes"}
_TIME_UNITS = {86_400: "days", 3600: "h", 60: "min", 1: "s", 1e-3: "ms", 1e-6: "µs"}


def printable(text: str) -> str:
    """Text from the network, made safe for one line of a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(value: object) -> str:
    """Untrusted text, made short and safe for one line of a terminal."""
    text = str(value)
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


def listed(values: list[str], most: int = 8) -> str:
    more = f" and {len(values) - most} more" if len(values) > most else ""
    return ", ".join(map(quoted, values[:most])) + more


def in_prose(items: Sequence[str], most: int = 8) -> str:
    """As in "a, b and c", or "a, b and 7 more"."""
    shown = [*items[:most], f"{len(items) - most:,} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def one_line(text: str) -> str:
    """Text that is safe in a log and short enough for a message."""
    return "".join(c if c.isprintable() else " " for c in text[:MAX_TEXT])


def format_number(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def format_bytes(count: float) -> str:
    return _in_largest_unit(count, _BYTE_UNITS)


def format_seconds(seconds: float) -> str:
    return _in_largest_unit(seconds, _TIME_UNITS)


def format_utc(seconds: float, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    """A time in seconds since 1970, as a date and time in UTC."""
    return datetime.fromtimestamp(seconds, timezone.utc).strftime(pattern)


def spreadsheet(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """CSV in which no text runs as a formula. A float is a time, and a list is one cell."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> str:
    if isinstance(value, float):
        return format_utc(value, "%Y-%m-%dT%H:%M:%SZ")
    parts = value if isinstance(value, list) else [value]
    # A spreadsheet that splits at semicolons would make a cell of each part.
    pieces = "; ".join(printable(str(each)) for each in parts).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(_FORMULA_STARTS) else p for p in pieces)


def _in_largest_unit(number: float, units: dict[float, str]) -> str:
    if not number:
        return f"0 {units[1]}"
    scale = next((scale for scale in units if abs(number) >= scale), min(units))
    return f"{format_number(number / scale)} {units[scale]}"
