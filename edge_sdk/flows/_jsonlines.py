"""Parses JSON lines, decoding only the wanted keys."""

import re
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from edge_sdk.flows._records import Records, Wanted
from edge_sdk.flows.limits import MAX_PREAMBLE_LINES
from edge_sdk.flows.problems import Tally

_NOT_JSON = (msgspec.DecodeError, RecursionError)
_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_SYSLOG_PREFIX = re.compile(r"(?m)^(?:<\d+>[^{\n]*|[^{,\t\n]*: ?)(?=\{)")
# Where Filebeat, journald, Docker, Logstash, Splunk and Elasticsearch put a record, as text.
_TEXT_ENVELOPES = (
    *("message", "MESSAGE", "log", "event/original", "_raw", "result/_raw"),
    *("_source/message", "_source/event/original"),
)
_OBJECT_ENVELOPES = "_source", "conn"  # Elasticsearch, and Zeek's Kafka writer with `tag_json`
_ZEEK_ID = re.compile(r"id[_/]((?:orig|resp)_[hp])")


class JsonLines:
    """The parser of one file's records. In a wanted name, `a/b` is the key `b` inside `a`.

    Args:
        prefixed: Whether lines begin with a syslog header.
        envelope: The path to the record, where a log shipper has wrapped each one.
    """

    def __init__(self, names: list[str], *, prefixed: bool = False, envelope: str = "") -> None:
        # Zeek's `id.orig_h` can be `id_orig_h`, or nested.
        self._spellings = {
            f"id.{found[1]}": name for name in names if (found := _ZEEK_ID.fullmatch(name))
        }
        self._spellings = {usual: n for usual, n in self._spellings.items() if usual not in names}
        self.names = [*names, *self._spellings]
        self._prefixed, self._envelope = prefixed, envelope
        self._wanted: Wanted = {}
        self._decoder: msgspec.json.Decoder[Any] | None = None

    def parse(
        self, text: str, wanted: Wanted, tally: Tally, *, lines: range, row: int
    ) -> tuple[Records, int]:
        """Parse the whole lines numbered `lines`; also count their rows, numbered from `row`."""
        if self._decoder is None or wanted != self._wanted:
            struct = _struct({self._spellings.get(name, name): wanted[name] for name in wanted})
            self._decoder, self._wanted = msgspec.json.Decoder(struct), wanted
        text = self.unwrap(text)
        count, decoded = len(lines), []
        with suppress(*_NOT_JSON):
            decoded = self._decoder.decode_lines(text)
        rows = offsets = np.arange(count, dtype=np.int64)
        if len(decoded) != count:
            count, decoded, places = 0, [], []
            for offset, record in enumerate(text.split("\n")):
                record = record.strip("\ufeff \t")
                if not record or record[0] == "#":
                    continue
                try:
                    decoded.append(self._decoder.decode(record))
                    places.append((count, offset))
                except _NOT_JSON as error:
                    tally.damaged(lines[offset], str(error))
                count += 1
            rows, offsets = np.array(places, np.int64).reshape(-1, 2).T
        found = _columns(decoded)
        columns = {name: found.get(self._spellings.get(name, name), []) for name in wanted}
        records = Records(
            columns, rows=row + rows, lines=lines.start + offsets, tally=tally, is_json=True
        )
        return records, count

    def unwrap(self, text: str) -> str:
        """The records alone, each on the line where it was."""
        if self._prefixed:
            text = _SYSLOG_PREFIX.sub("", text)
        if self._envelope:
            lines = text.split("\n")
            text = "\n".join(_content(_object(line), self._envelope) or line for line in lines)
        return text


def find_keys(text: str) -> JsonLines | None:
    """The parser for a file that starts with `text`, if it holds one JSON object per line."""
    if "{" not in text:
        return None
    lines = [line for line in text.split("\n", MAX_PREAMBLE_LINES)[:-1] if line.strip()]
    prefixed = any(map(_SYSLOG_PREFIX.match, lines))
    bare = [_SYSLOG_PREFIX.sub("", line) for line in lines] if prefixed else lines
    objects = [record for record in map(_object, bare) if record is not None]
    # A table may have a stray line of JSON, and a JSON file may have a title.
    if not objects or len(objects) < len(lines) / 4:
        return None
    envelope = ""
    for key in *_TEXT_ENVELOPES, *_OBJECT_ENVELOPES:
        inner = [found for record in objects if (found := _object(_content(record, key)))]
        if len(inner) > len(objects) / 2:
            envelope, objects = key, inner
            break
    names = dict.fromkeys(name for record in objects for name in record)
    for record in objects:
        names |= dict.fromkeys(f"id/{name}" for name in _object(record.get("id", "")) or ())
    return JsonLines(list(names), prefixed=prefixed, envelope=envelope)


def _object(text: str | msgspec.Raw) -> dict[str, msgspec.Raw] | None:
    with suppress(*_NOT_JSON):
        return _OBJECT.decode(text)
    return None


def _content(record: dict[str, msgspec.Raw] | None, envelope: str) -> str:
    """The record in an envelope, on one line, or "" if there is none."""
    *outer, key = envelope.split("/")
    for name in outer:
        record = _object(record.get(name, "")) if record else None
    if not record or key not in record:
        return ""
    if envelope in _OBJECT_ENVELOPES:
        return bytes(record[key]).decode()
    with suppress(*_NOT_JSON):
        text = msgspec.json.decode(record[key], type=str).replace("\n", " ")
        return _SYSLOG_PREFIX.sub("", text)
    return ""


def _struct(wanted: Wanted) -> Any:
    """A struct with the wanted keys, all optional."""
    fields = []
    for place, outer in enumerate(dict.fromkeys(name.partition("/")[0] for name in wanted)):
        kind: Any = float | str | None if wanted.get(outer) else int | float | str | None
        default, prefix = None, f"{outer}/"
        if outer not in wanted:
            inner = (name for name in wanted if name.startswith(prefix))
            kind = _struct({name.removeprefix(prefix): wanted[name] for name in inner})
            default = kind()
        fields.append((f"f{place}", kind, msgspec.field(default=default, name=outer)))
    return msgspec.defstruct("Record", fields, frozen=True, gc=False)


def _columns(records: list[Any]) -> dict[str, list[Any]]:
    """The values of each key of these structs, and of the structs inside them."""
    keys = records[0].__struct_encode_fields__ if records else ()
    values = list(chain.from_iterable(map(msgspec.structs.astuple, records)))
    columns: dict[str, list[Any]] = {}
    for place, key in enumerate(keys):
        column = values[place :: len(keys)]
        if isinstance(column[0], msgspec.Struct):
            columns |= {f"{key}/{name}": inner for name, inner in _columns(column).items()}
        else:
            columns[key] = column
    return columns
