"""Parses JSON lines, decoding only the wanted keys."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from edge_sdk.flows._records import Records, Wanted
from edge_sdk.flows.limits import MAX_PREAMBLE_LINES
from edge_sdk.flows.problems import Tally

_NOT_JSON = (msgspec.DecodeError, RecursionError)


class JsonLines:
    """The parser of one file's records. In a wanted name, `a/b` is the key `b` inside `a`."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._decoder: msgspec.json.Decoder[Any] | None = None
        self._getters: dict[str, attrgetter[Any]] = {}

    def parse(
        self, text: str, wanted: Wanted, tally: Tally, *, lines: range, row: int
    ) -> tuple[Records, int]:
        """Parse the whole lines numbered `lines`; also count their rows, numbered from `row`."""
        if self._decoder is None:
            struct, paths = _struct(wanted)
            self._decoder = msgspec.json.Decoder(struct)
            self._getters = {name: attrgetter(path) for name, path in paths.items()}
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
        columns = {name: list(map(getter, decoded)) for name, getter in self._getters.items()}
        return Records(columns, rows=row + rows, lines=lines.start + offsets, tally=tally), count


def find_keys(text: str) -> JsonLines | None:
    """The parser for a file that starts with `text`, if it holds one JSON object per line."""
    lines = [line for line in text.split("\n", MAX_PREAMBLE_LINES)[:-1] if line.strip()]
    objects = []
    for line in lines:
        with suppress(*_NOT_JSON):
            objects.append(msgspec.json.decode(line, type=dict[str, msgspec.Raw]))
    # A table may have a stray line of JSON, and a JSON file may have a title.
    if not objects or len(objects) < len(lines) / 4:
        return None
    return JsonLines(list(dict.fromkeys(name for record in objects for name in record)))


def _struct(wanted: Wanted) -> tuple[Any, dict[str, str]]:
    """A struct with the wanted keys, all optional, and the attribute path to each."""
    fields: list[tuple[str, Any, Any]] = []
    paths = {}
    for place, outer in enumerate(dict.fromkeys(name.partition("/")[0] for name in wanted)):
        field = f"f{place}"
        kind: Any
        if outer in wanted:
            kind, default = (float | str | None if wanted[outer] else int | str | None), None
            paths[outer] = field
        else:
            prefix = f"{outer}/"
            kind, inner = _struct(
                {
                    name.removeprefix(prefix): wanted[name]
                    for name in wanted
                    if name.startswith(prefix)
                }
            )
            default = kind()
            paths |= {prefix + name: f"{field}.{path}" for name, path in inner.items()}
        fields.append((field, kind, msgspec.field(default=default, name=outer)))
    return msgspec.defstruct("Record", fields, frozen=True, gc=False), paths
