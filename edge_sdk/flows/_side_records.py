"""Finds the records that are not flows in a log's lines: Zeek's, EVE's, and fedward's own."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field

from edge_sdk.errors import InputError
from edge_sdk.flows._delimited import Delimited
from edge_sdk.flows._jsonlines import JsonLines, find_keys
from edge_sdk.flows._records import Records
from edge_sdk.flows._side_columns import COLUMNS, read_columns
from edge_sdk.flows.announcements import Announcement
from edge_sdk.flows.names import DNS_PORT
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import Tally
from edge_sdk.flows.submitted import LookUp, parse_record

EVE_EVENTS = ("dns", "tls", "http", "dhcp")

_OTHER = "other"
_NOT_JSON = (msgspec.DecodeError, RecursionError)
_ZEEK_MARKS = {
    "dns": {"query", "trans_id"},
    "ssl": {"server_name", "established"},
    "http": {"host", "trans_depth"},
    "dhcp": {"mac", "lease_time"},
}
"""Columns that tell Zeek's logs apart."""

_CONN_MARKS = ("orig_pkts", "orig_bytes", "conn_state", "src_packets")
_ZEEK_KEYS = {"id.orig_h", "uids", "_path"}
_NESTED_ID = re.compile(r'"id" ?: ?\{([^{}]*)\}')
_UNUSUAL_ID = re.compile(r'"(?:id_)?((?:orig|resp)_[hp]")')
_PASSED_OVER = "records of Zeek's other logs"
# A search stops at each match of a pattern's first character, and JSON is full of quotes.
_EVE_EVENT = re.compile(rf'_type"(?<="event_type") ?: ?"({"|".join(EVE_EVENTS)})"')
_OWN_RECORD = re.compile(r'"type": ?"(?:announcement|lookup)"')

_Cell = str | float | None
_Port = int | str | None


class _Zeek(Struct, gc=False):
    """A record of any of Zeek's logs."""

    ts: _Cell = None
    uid: str | None = None
    src_ip: str | None = field(default=None, name="id.orig_h")
    src_port: _Port = field(default=None, name="id.orig_p")
    dst_ip: str | None = field(default=None, name="id.resp_h")
    dst_port: _Port = field(default=None, name="id.resp_p")
    query: str | None = None
    answers: tuple[str, ...] | str | None = None
    server_name: str | None = None
    host: Any = None  # Log shippers put an object of their own here.
    trans_depth: _Cell = None
    mac: str | None = None
    assigned_addr: str | None = None
    assigned_ip: str | None = None
    client_addr: str | None = None
    host_name: str | None = None
    client_software: str | None = None
    subnet_mask: str | None = None


class _Named(Struct):
    rrname: str | None = None
    rdata: Any = None


class _EveDns(Struct):
    rrname: str | None = None
    queries: tuple[_Named, ...] = ()  # in place of `rrname`, from Suricata 8
    answers: tuple[_Named, ...] = ()
    grouped: dict[str, list[Any]] = {}


class _EveWeb(Struct):
    sni: str | None = None
    hostname: str | None = None


class _EveDhcp(Struct):
    client_mac: str | None = None
    assigned_ip: str | None = None
    client_ip: str | None = None
    dhcp_type: str | None = None
    hostname: str | None = None
    vendor_class_identifier: str | None = None
    subnet_mask: str | None = None


class _Eve(Struct):
    event_type: str = ""
    timestamp: _Cell = None
    flow_id: _Port = None
    src_ip: str | None = None
    src_port: _Port = None
    dest_ip: str | None = None
    dest_port: _Port = None
    dns: _EveDns | None = None
    tls: _EveWeb | None = None
    http: _EveWeb | None = None
    dhcp: _EveDhcp | None = None


_ZEEK, _EVE = msgspec.json.Decoder(_Zeek), msgspec.json.Decoder(_Eve)
_ZEEK_COLUMNS = dict(zip(_Zeek.__struct_fields__, _Zeek.__struct_encode_fields__, strict=True))


class SideRecords:
    """Reads them from one file. Without `payloads`, it only keeps them apart from the flows.

    Attributes:
        reached: About the time of the latest ones that it has read.
        kinds: The logs that they came from.
    """

    def __init__(self, payloads: PayloadReader | None, tally: Tally) -> None:
        self.reached = -math.inf
        self.kinds: set[str] = set()
        self._payloads, self._tally = payloads, tally
        self._section: tuple[str, Delimited] | None = None
        self._json: JsonLines | None = None
        self._is_zeek = self._in_table = False

    @property
    def why_no_flows(self) -> str:
        """Empty unless the file had such records."""
        kinds = ", ".join(sorted(self.kinds))
        return kinds and (
            f"is not a sensor's flow log: it has only {kinds} records, and no connections. "
            "Give Zeek's conn.log or its folder, or turn on EVE's flow events"
        )

    def take(self, text: str, line: int) -> tuple[int, str]:
        """Read those in whole lines, numbered from `line`, with at most one header, at the top.

        Returns how many lines were taken from the top, and the rest. In that, they are blank
        lines, unless the flows' own parser passes over them, and JSON has lost any wrapping.
        """
        if text.startswith("#fields\t"):
            self._in_table = True
            names = text[: text.index("\n")].split("\t")[1:]
            kind = _kind_of_log(names)
            # A table of someone's own can have such a header too, but has no `#path` above it.
            kind = "" if kind == _OTHER and not self._is_zeek else kind
            self._section = (kind, Delimited(names, "\t", quotes=False)) if kind else None
        self._is_zeek = self._is_zeek or ("#" in text and "#path\t" in text)
        if self._section:
            lines = range(line, line + count_lines(text))
            self._read_section(*self._section, text, lines)
            return len(lines), ""
        if not (self._json or self._in_table):
            self._json = find_keys(text)
        if not self._json or self._in_table:
            return 0, text
        text = self._json.unwrap(text)
        if not self._is_zeek and '"event_type"' in text:
            self._read_eve(text, line)
            return 0, text
        self._is_zeek = self._is_zeek or not _ZEEK_KEYS.isdisjoint(self._json.names)
        if self._is_zeek and text.count('"orig_pkts"') < count_lines(text):
            return self._take_zeek(text.split("\n")[:-1], line)
        if not self._is_zeek and _OWN_RECORD.search(text):
            return self._take_own(text.split("\n")[:-1], line)
        return 0, text

    def _read_section(self, kind: str, parser: Delimited, text: str, lines: range) -> None:
        self.kinds.add(kind)
        if kind == _OTHER:
            self._tally.summary.pass_over(_PASSED_OVER, count_rows(text))
        if kind == _OTHER or not self._payloads:
            return
        present = {name: _ZEEK_COLUMNS[name] for name in COLUMNS[kind]}
        wanted = {column: False for column in present.values() if column in parser.names}
        records = parser.parse(text, wanted, self._tally, lines=lines, row=0)[0]
        cells, unset = records.columns, [None] * len(records.good)
        records.columns = {name: cells.get(column, unset) for name, column in present.items()}
        self._read(kind, records)

    def _take_zeek(self, lines: list[str], line: int) -> tuple[int, str]:
        places = [at for at, each in enumerate(lines) if '"orig_pkts"' not in each]
        found: dict[str, list[tuple[int, _Zeek]]] = {}
        for at in places:
            # What cannot be read is left to the flows' parser, which reports it.
            with suppress(*_NOT_JSON):
                record = _ZEEK.decode(_with_usual_id(lines[at]))
                kind = _kind_of_record(record)
                if kind != _OTHER or not any(f'"{mark}"' in lines[at] for mark in _CONN_MARKS):
                    found.setdefault(kind, []).append((line + at, record))
                    lines[at] = ""
        for kind, numbered in found.items():
            self.kinds.add(kind)
            if kind == _OTHER:
                self._tally.summary.pass_over(_PASSED_OVER, len(numbered))
            else:
                numbers, records = zip(*numbered, strict=True)
                self._read_rows(kind, numbers, map(attrgetter(*COLUMNS[kind]), records))
        return _without_blank_top(lines)

    def _read_eve(self, text: str, line: int) -> None:
        found: dict[str, list[tuple[int, tuple[Any, ...]]]] = {}
        end = 0
        for match in _EVE_EVENT.finditer(text):
            self.kinds.add(match[1])
            start = text.rfind("\n", 0, match.start()) + 1
            if start < end or not self._payloads:
                continue
            line += text.count("\n", end, start)
            end = text.index("\n", match.end())
            with suppress(*_NOT_JSON):
                if row := _eve_row(_EVE.decode(text[start:end])):
                    found.setdefault(row[0], []).append((line, row[1]))
        for kind, numbered in found.items():
            self._read_rows(kind, *zip(*numbered, strict=True))

    def _take_own(self, lines: list[str], line: int) -> tuple[int, str]:
        for at, each in enumerate(lines):
            if not _OWN_RECORD.search(each):
                continue
            try:
                record = parse_record(each)
            except InputError as error:
                self._tally.damaged(line + at, str(error))
                lines[at] = ""
                continue
            if isinstance(record, LookUp | Announcement):
                self.kinds.add("lookup" if isinstance(record, LookUp) else "announcement")
                lines[at] = ""
                if self._payloads:
                    self._payloads.take(record)
        return _without_blank_top(lines)

    def _read_rows(self, kind: str, lines: Sequence[int], rows: Iterable[Sequence[Any]]) -> None:
        if self._payloads:
            columns = dict(zip(COLUMNS[kind], map(list, zip(*rows, strict=True)), strict=True))
            numbers = np.array(lines, np.int64)
            self._read(kind, Records(columns, rows=numbers, lines=numbers, tally=self._tally))

    def _read(self, kind: str, records: Records) -> None:
        if self._payloads and len(records.good):
            times = read_columns(kind, records, self._payloads)
            if len(times):
                self.reached = float(np.median(times))


def split_at_headers(text: str) -> list[str]:
    if "#" not in text:  # One character is found many times faster than a word.
        return [text]
    parts = text.split("\n#fields\t")
    parts[:-1] = (f"{part}\n" for part in parts[:-1])
    parts[1:] = (f"#fields\t{part}" for part in parts[1:])
    return parts


def count_lines(text: str) -> int:
    """Several times as fast as `str.count`, which compares one character at a time."""
    return int(
        np.count_nonzero(np.frombuffer(text.encode(errors="replace"), np.uint8) == ord("\n"))
    )


def count_rows(text: str) -> int:
    """Lines that are neither blank nor comments."""
    return len(re.findall(r"(?m)^[^#\n]", text))


def _with_usual_id(line: str) -> str:
    if '"id.orig_h"' in line:
        return line
    return _UNUSUAL_ID.sub(r'"id.\1', _NESTED_ID.sub(r"\1", line))


def _kind_of_log(names: list[str]) -> str:
    """Which of Zeek's logs has these columns, or "" if it may be one of flows."""
    if "ts" not in names or any(mark in names for mark in _CONN_MARKS):
        return ""
    marks = Counter({kind: len(marks.intersection(names)) for kind, marks in _ZEEK_MARKS.items()})
    kind, count = marks.most_common(1)[0]
    if count == 2 or {"query", "answers"}.issubset(names):
        return kind
    # A conn.log without its counts is left to the flows' parser, which says what it lacks.
    return "" if {"proto", "duration"}.issubset(names) or "label" in names else _OTHER


def _kind_of_record(record: _Zeek) -> str:
    if record.query is not None:
        return "dns"
    if record.server_name is not None:
        return "ssl"
    if record.trans_depth is not None and isinstance(record.host, str):
        return "http"
    return "dhcp" if record.mac is not None else _OTHER


def _eve_row(event: _Eve) -> tuple[str, tuple[Any, ...]] | None:
    """The Zeek log that holds such records, and the event in the order of its `COLUMNS`."""
    ts, ends = event.timestamp, (event.src_ip, event.src_port, event.dest_ip, event.dest_port)
    if event.event_type == "dns" and (dns := event.dns):
        # Suricata 8 logs a response as sent by the server, and earlier versions as by the client.
        from_server = event.src_port == DNS_PORT and event.dest_port != DNS_PORT
        client, port = (ends[2], ends[1]) if from_server else (ends[0], ends[3])
        answers = [each.rdata for each in dns.answers]
        answers = answers or [*dns.grouped.get("A", ()), *dns.grouped.get("AAAA", ())]
        query = dns.queries[0].rrname if dns.queries else dns.rrname
        texts = tuple(answer for answer in answers if isinstance(answer, str))
        return "dns", (ts, event.flow_id, client, port, query, texts)
    if event.event_type == "tls" and event.tls:
        return "ssl", (ts, *ends, event.tls.sni)
    if event.event_type == "http" and event.http:
        return "http", (ts, *ends, event.http.hostname)
    if event.event_type == "dhcp" and (dhcp := event.dhcp):
        leased = dhcp.assigned_ip if dhcp.dhcp_type == "ack" else None
        texts_ = dhcp.hostname, dhcp.vendor_class_identifier
        return "dhcp", (
            ts,
            dhcp.client_mac,
            leased,
            None,
            dhcp.client_ip,
            *texts_,
            dhcp.subnet_mask,
        )
    return None


def _without_blank_top(lines: list[str]) -> tuple[int, str]:
    first = next((at for at, each in enumerate(lines) if each), len(lines))
    return first, "\n".join([*lines[first:], ""])
