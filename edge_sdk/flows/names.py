"""Remembers the names that each source looked up or sent, and gives them to its flows."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice, repeat
from operator import itemgetter
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import InputError, decode_versioned
from edge_sdk.flows._source_table import LONGEST_HISTORY, History, SourceTable
from edge_sdk.flows._values import MISSING
from edge_sdk.flows.batches import text_column
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_DOMAIN_CHARS, MAX_NAMED_ADDRESSES, MAX_NAMED_CONNECTIONS
from edge_sdk.flows.repeats import without_repeats

SentAs = Literal["query", "tls", "http"]

FEW_DOMAINS = 16
"""A source that looks up more is used by a person, so its names are never stored."""

DNS_PORT = 53

_VERSION = 1
_STORED_PER_SOURCE = 64

_SLACK_S = 0.002
"""Sensors round times, and a mirror port can reorder packets that are this close."""

_NOT_IN_NAMES = re.compile(r"[^a-z0-9_.*-]")
_ADDRESS_OR_NOTHING = re.compile(r"[0-9.]*|\[.*|.*:.*")
_PORT_SUFFIX = re.compile(r":[0-9]*\Z")
_SECOND_LEVELS = {"ac", "co", "com", "edu", "go", "gov", "ne", "net", "nhs", "or", "org"}

_NO_HISTORY: History = (-math.inf, "")
_BY_DNS = np.array(["", "dns"], object)


def spell_name(text: str) -> str:
    """A name in lower case, with no final dot, and with `?` for what no host name holds."""
    name = _NOT_IN_NAMES.sub("?", text.strip().lower()[:MAX_DOMAIN_CHARS].rstrip("."))
    return "" if name in MISSING or text == "(empty)" else name


def server_name(text: str) -> str:
    """The name in an SNI or a Host header, without its port. An address is no name."""
    text = _PORT_SUFFIX.sub("", text.strip()[: MAX_DOMAIN_CHARS + len(":65535")])
    return "" if _ADDRESS_OR_NOTHING.fullmatch(text) else spell_name(text)


@lru_cache(1024)
def domain_of(name: str) -> str:
    """About the part that someone registered, such as example.com or example.co.uk."""
    labels = name.split(".")
    under_country = len(labels) > 2 and len(labels[-1]) == 2 and labels[-2] in _SECOND_LEVELS
    return ".".join(labels[-3 if under_country else -2 :])


class _StoredNames(msgspec.Struct, frozen=True):
    """`names` has each address and its name, by source. `browsing` lists the other sources.

    `unused` lists the sources whose names no flow has had, as with a flood's.
    """

    version: int
    names: dict[str, dict[str, str]] = {}
    browsing: list[str] = []
    unused: list[str] = []


class NameTable:
    """Shared by the readers of one stream, on one thread. Give it names in canonical spelling.

    A name holds until the source is given the same address for another name. Devices keep using
    an address for days after its TTL, so TTLs are ignored.

    Attributes:
        changes: Rises whenever `encode` may give something new.
    """

    def __init__(self) -> None:
        self.changes = 0
        self._looked_up = SourceTable(MAX_NAMED_ADDRESSES)
        self._sent = SourceTable(MAX_NAMED_CONNECTIONS)
        self._queries: dict[str, str] = {}

    def take_refused(self) -> int:
        """How many new sources' look-ups were dropped for lack of room since the last call."""
        refused, self._looked_up.refused = self._looked_up.refused, 0
        return refused

    def looked_up(self, ts: float, source: str, name: str, addresses: Iterable[str]) -> None:
        """`source` asked for `name`, and got these addresses, through any CNAMEs."""
        table = self._looked_up
        entries = table.entries(source, ts)
        for address in addresses:
            if table.add(entries, address, ts, name) and entries.domains is not None:
                self.changes += 1
        if entries.domains is not None and (domain := hash(domain_of(name))) not in entries.domains:
            few = len(entries.domains) < FEW_DOMAINS
            entries.domains = (*entries.domains, domain) if few else None
            self.changes += 1

    def sent(
        self,
        ts: float,
        source: str,
        src_port: int,
        dst_ip: str,
        dst_port: int,
        name: str,
        sent_as: SentAs,
    ) -> None:
        """`source` sent `name` on one connection: as a DNS query, an SNI or a Host header."""
        # Most connections send the name that was just looked up, which adds nothing.
        if sent_as != "query" and (entries := self._looked_up.sources.get(source)):
            history = entries.get(dst_ip, _NO_HISTORY)
            if history[1] == name and history[0] <= ts:
                return
        key = dst_ip, src_port, dst_port, sent_as == "query"
        self._sent.add(self._sent.entries(source, ts), key, ts, (name, sent_as))

    def asked(self, uids: Sequence[str], queries: Sequence[str]) -> None:
        """The queries of the flows that have these ids from their sensor. The first one counts."""
        first = dict(zip(reversed(uids), reversed(queries), strict=True))
        first.pop("", None)
        if len(self._queries) + len(first) > MAX_NAMED_CONNECTIONS:
            self._queries = dict(islice(self._queries.items(), len(self._queries) // 2, None))
        earlier = {uid: self._queries[uid] for uid in first.keys() & self._queries.keys()}
        self._queries.update(first)
        self._queries.update(earlier)

    def name_flows(self, batch: Batch) -> Batch:
        """The flows with `dst_name`, `named_by` and `query`, where they have none yet."""
        rows = len(batch["ts"])
        if not rows or not (self._looked_up.sources or self._sent.sources or self._queries):
            return batch
        queries = text_column("", rows)
        if self._queries and "uid" in batch:
            asks = (batch["dst_port"] == DNS_PORT) | (batch["src_port"] == DNS_PORT)
            queries[asks] = list(map(self._queries.get, batch["uid"][asks].tolist(), repeat("")))
        names, histories = self._name_by_dns(batch)
        named_by = _BY_DNS.take(names.astype(bool))
        for row, (name, sent_as) in self._sent_names(batch):
            if sent_as == "query":
                queries[row] = name
            elif not names[row]:
                names[row], named_by[row] = name, sent_as
            elif name in histories[row]:
                # Of several names that were looked up for one address, this is the one in use.
                names[row] = name
        if "dst_name" in batch:
            own = batch["dst_name"] != ""
            names[own] = batch["dst_name"][own]
            named_by[own] = batch["named_by"][own] if "named_by" in batch else ""
        if "query" in batch:
            queries = np.where(batch["query"] != "", batch["query"], queries)
        found = {"dst_name": names, "named_by": named_by, "query": queries}
        return batch | {name: column for name, column in found.items() if any(column)}

    def mark_browsing(self, sources: Iterable[str]) -> None:
        """These are workstations, however few domains they have looked up."""
        for source in sources:
            entries = self._looked_up.sources.get(source)
            if entries is not None and entries.domains is not None:
                entries.domains = None
                self.changes += 1

    def encode(self) -> bytes:
        """The latest look-ups of the sources that look up few domains."""
        stored = _StoredNames(_VERSION)
        for source, entries in self._looked_up.sources.items():
            if not entries.used:
                stored.unused.append(source)
            if entries.domains is None:
                stored.browsing.append(source)
            else:
                latest = list(entries)[-_STORED_PER_SOURCE:]
                stored.names[source] = {address: entries[address][1] for address in latest}
        return msgspec.msgpack.encode(stored)

    @classmethod
    def decode(cls, encoded: bytes, now: float) -> "NameTable":
        """Raises InputError if the bytes are damaged or too new."""
        what = "the stored name table"
        try:
            stored = decode_versioned(msgspec.msgpack.decode, encoded, _StoredNames, what, _VERSION)
        except msgspec.DecodeError as error:
            raise InputError(f"{what} is damaged: {error}") from None
        table = cls()
        for source, names in stored.names.items():
            for address, name in names.items():
                table.looked_up(0.0, source, name, [address])
            table._looked_up.entries(source, now).used = True
        for source in stored.browsing:
            entries = table._looked_up.entries(source, now)
            entries.used, entries.domains = True, None
        for source in stored.unused:
            table._looked_up.entries(source, now).used = False
        table.changes = 0
        return table

    def _name_by_dns(self, batch: Batch) -> tuple[NDArray[Any], NDArray[Any]]:
        """The name that held when each flow began, and the history of its address."""
        began = batch["ts"] + _SLACK_S
        kept, places = without_repeats(batch["src_ip"], batch["dst_ip"])
        found = _find(self._looked_up, batch["src_ip"][kept], batch["dst_ip"][kept].tolist())
        histories = np.fromiter(found, object, len(found))[places]
        names = np.fromiter(map(itemgetter(1), found), object, len(found))[places]
        since = np.fromiter(map(itemgetter(0), found), np.float64, len(found))[places]
        for row in np.flatnonzero(since > began).tolist():
            names[row] = _latest(histories[row], began[row])
        used = kept[np.bincount(places[names.astype(bool)]).nonzero()]
        ends = batch["src_ip"][used].tolist(), batch["dst_ip"][used].tolist()
        self._looked_up.touch(*ends, float(np.median(began)))
        return names, histories

    def _sent_names(self, batch: Batch) -> Iterable[tuple[int, tuple[str, SentAs]]]:
        """The first name that each flow sent, or else the one that its connection sent earlier."""
        if not self._sent.sources:
            return ()
        is_query = batch["dst_port"] == DNS_PORT
        can_send = is_query | (batch["proto"] == "tcp")
        if "ended" in batch:
            can_send &= batch["ended"] != "unanswered"
        rows = np.flatnonzero(can_send)
        ends = (batch[name][rows].tolist() for name in ("dst_ip", "src_port", "dst_port"))
        keys = zip(*ends, is_query[rows].tolist(), strict=True)
        histories = _find(self._sent, batch["src_ip"][rows], keys)
        sent = list(map(itemgetter(1), histories))
        starts = batch["ts"][rows] - _SLACK_S
        # Zeek's duration leaves out some packets, so allow a second more.
        stops = starts + batch["duration"][rows] + 1
        times = np.fromiter(map(itemgetter(0), histories), np.float64, len(rows))
        several = np.fromiter(map(len, histories), np.intp, len(rows)) > 2
        for at in np.flatnonzero(several | (times > stops)).tolist():
            sent[at] = _first(histories[at], starts[at], stops[at])
        return filter(itemgetter(1), zip(rows.tolist(), sent, strict=True))


def _find(table: SourceTable, sources: NDArray[Any], keys: Iterable[Any]) -> list[History]:
    nothing: dict[Any, History] = {}
    entries = map(table.sources.get, sources.tolist(), repeat(nothing))
    return list(map(dict.get, entries, keys, repeat(_NO_HISTORY)))


def _latest(history: History, until: float) -> Any:
    for at in range(0, len(history), 2):
        if history[at] <= until:
            return history[at + 1]
    # A full history has lost its oldest values, and the likeliest is the next one.
    return history[-1] if len(history) == LONGEST_HISTORY else ""


def _first(history: History, start: float, stop: float) -> Any:
    for at in range(len(history) - 2, -1, -2):
        if start <= history[at] <= stop:
            return history[at + 1]
    return _latest(history, start)
