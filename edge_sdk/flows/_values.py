"""Parses one cell's text. A ValueError's message is worded to follow the quoted cell."""

import math
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache

import msgspec

from edge_sdk.flows.limits import MAX_NAME_CHARS

MISSING = frozenset({"", "-", "?", "(empty)", "na", "n/a", "#n/a", "nan", "null"})

# As in Zeek, `icmp` covers both versions of IP.
PROTOCOLS = {
    1: "icmp", 2: "igmp", 4: "ipip", 6: "tcp", 17: "udp", 41: "ipv6", 47: "gre", 50: "esp",
    51: "ah", 58: "icmp", 89: "ospf", 103: "pim", 112: "vrrp", 132: "sctp",
}  # fmt: skip
_PROTOCOL_NAMES = {str(number): name for number, name in PROTOCOLS.items()} | {
    "ipv6-icmp": "icmp",
    "icmp6": "icmp",
    "icmpv6": "icmp",
    # Argus names what it finds inside UDP.
    "rtp": "udp",
    "rtcp": "udp",
    "udt": "udp",
}

_WHOLE = re.compile(r"(-?\d+)[.,]0+")
# Few files need these, so they are compiled on first use.
_GROUPED = r"[-+]?[1-9]\d{0,2}([,.' \xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?"
_DATE = (
    r"(?i)(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})[ T]+(\d\d?):(\d\d)(?::(\d\d)([.,]\d+)?)?"
    r" ?([AP]M)? ?(Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?"
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAMED_MONTH = (
    rf"(?ai)^(?:(?P<day>\d\d?)[ -])?(?P<month>{'|'.join(_MONTHS)})[a-z]*[ -]"
    r"(?(day)|(?P<day2>\d\d?),? )(?P<year>\d{4}),?"
)


@lru_cache(4096)
def key(name: str) -> str:
    """A column's name without its case and spacing, for matching."""
    return re.sub(r"[\s_.\-\ufeff]+", "", name.casefold())


def text(cell: str) -> str:
    cell = cell.strip()
    if cell.lower() in MISSING:
        return ""
    # A code that has been through a float column, such as protocol 6.0.
    whole = _WHOLE.fullmatch(cell)
    return whole[1] if whole else cell


def name(cell: str) -> str:
    if len(cell) > MAX_NAME_CHARS:
        raise ValueError(f"is longer than {MAX_NAME_CHARS} characters")
    if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
        raise ValueError("holds a lone surrogate, which is not text")
    return "" if cell.strip().lower() in MISSING else cell.strip()


def one_of(*words: str) -> Callable[[str], str]:
    def parse(cell: str) -> str:
        word = name(cell).lower()
        if word and word not in words:
            raise ValueError(f"is not one of {', '.join(words)}")
        return word

    return parse


def mac(cell: str) -> str:
    """Lower case with colons. All zeros is how sensors write that they saw none."""
    digits = re.sub(r"[-:.]", "", name(cell).lower())
    if not digits.strip("0"):
        return ""
    if not re.fullmatch(r"[0-9a-f]{12}", digits):
        raise ValueError("is not a MAC address")
    return bytes.fromhex(digits).hex(":")


def number(cell: str, separator: str = ",") -> float:
    """A number as programs and spreadsheets write it; the file's separator decides `1,234`."""
    with suppress(ValueError):
        return float(cell)
    cell = cell.strip().replace("\u2212", "-")  # the typographer's minus
    if cell.lower() in MISSING:
        return math.nan
    if grouped := re.fullmatch(_GROUPED, cell):
        either = re.fullmatch(r"[-+]?\d+,\d+", cell)
        if either and separator not in ",;":
            raise ValueError("could hold a decimal comma or a thousands mark: save it without")
        if not (either and separator == ";"):
            cell = cell.replace(grouped[1], "")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise ValueError("is not a number") from None


def port(cell: str, separator: str = ",") -> float:
    """A number, hexadecimal too, or a service's name. A name unknown here is a missing port."""
    cell = cell.strip().lower()
    if re.fullmatch(r"0x[0-9a-f]{1,8}", cell):
        return int(cell, 16)
    if re.fullmatch(r"[a-z][a-z0-9_.+-]*", cell):
        try:
            return socket.getservbyname(cell)
        except OSError:
            return math.nan
    return number(cell, separator)


def protocol(cell: str) -> str:
    cell = name(cell).lower()
    if cell[:1].isdigit():
        with suppress(ValueError):
            cell = f"{number(cell):g}"
    if not re.fullmatch(r"[a-z0-9]+([-_/.+ ][a-z0-9]+)*", cell):
        raise ValueError("is not a protocol")
    return _PROTOCOL_NAMES.get(cell, cell)


def address(cell: str) -> str:
    """The canonical spelling of an IP address, so that a host has one name in every format."""
    family = socket.AF_INET6 if ":" in cell else socket.AF_INET
    cell = cell.strip()
    try:
        packed = socket.inet_pton(family, cell)
    except (OSError, ValueError):
        raise ValueError("is not an IP address") from None
    return cell if len(packed) == 4 else socket.inet_ntop(family, packed)


def time(cell: str, separator: str = ",", *, day_first: bool = False) -> float:
    """Seconds since 1970, from a number or a date. A date with no zone is in local time."""
    cell = cell.strip()
    # Zeek's own reference logs mask their times, and nfdump writes an unset one as zeros.
    if cell == "XXXXXXXXXX.XXXXXX" or cell.startswith("0000-00-00"):
        return 0.0
    date = re.fullmatch(_DATE, re.sub(_NAMED_MONTH, _numbered_month, cell))
    try:
        if not date:
            return number(cell, separator)
        if len(date[1]) == 4:
            return _seconds(date, year=date[1], day=date[3])
        if (day_first or cell[len(date[1])] == ".") and len(date[3]) == 4:
            return _seconds(date, year=date[3], day=date[1])
    except (ValueError, OverflowError, msgspec.ValidationError):
        raise ValueError("is not a time such as 2024-01-31 23:59:59") from None
    raise ValueError("could have the day or the month first: write it as 2024-01-31 23:59:59")


def _numbered_month(date: re.Match[str]) -> str:
    return (
        f"{date['year']}-{_MONTHS.index(date['month'].lower()) + 1}-{date['day'] or date['day2']}"
    )


def spreadsheet_time(days: float) -> float:
    """Seconds since 1970, from a spreadsheet's number for a local date and time."""
    return (datetime(1899, 12, 30) + timedelta(milliseconds=round(days * 86_400_000))).timestamp()


def _seconds(date: re.Match[str], *, year: str, day: str) -> float:
    hour, minute, second, fraction, half, zone = date.groups("")[3:]
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    zone = "Z" if zone.isalpha() else zone and zone.ljust(5, "0")  # databases write +01
    spelled = (
        f"{year}-{date[2]:0>2}-{day:0>2}T{hours:02}:{minute}:{second:0>2}"
        f"{fraction.replace(',', '.')}{zone}"
    )
    return msgspec.convert(spelled, datetime).timestamp()
