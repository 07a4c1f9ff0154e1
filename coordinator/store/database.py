"""Reads and writes the daemon's records: rounds, releases, observations and its own state."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from io import BytesIO
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct, json, msgpack

from coordinator.store.ledger import Entry, kind_filter
from coordinator.store.records import (
    Controls,
    Observation,
    Participation,
    ReleaseRecord,
    Roll,
    RoundRecord,
    ScheduleState,
    TrackRecord,
    TrainingRun,
)
from coordinator.store.schema import ENTRY_DAY, Store

Row = RoundRecord | ReleaseRecord | Observation
R = TypeVar("R", RoundRecord, ReleaseRecord, Observation)
S = TypeVar("S", bound=Struct)
T = TypeVar("T")

_TABLES: dict[type, str] = {
    RoundRecord: "rounds",
    ReleaseRecord: "releases",
    Observation: "observations",
}
# The keys of the `singles` table. They are stored, so they must not follow a class's name.
_SINGLES: dict[type, str] = {
    ScheduleState: "Agenda",
    Controls: "Controls",
    TrainingRun: "Run",
    Roll: "Roll",
    TrackRecord: "TrackRecord",
}
KEPT_ROUNDS, KEPT_PARTS = 5000, 100
KEPT_RELEASES, KEPT_MODELS = 200, 20
KEPT_OBSERVATIONS = 1000

_IN_USE = "state IN ('live', 'canary', 'waiting')"
_PRUNE_RELEASES = (
    f"DELETE FROM releases WHERE NOT {_IN_USE}"
    f" AND id <= (SELECT max(id) FROM releases) - {KEPT_RELEASES}",
    f"DELETE FROM models WHERE id NOT IN (SELECT model_of FROM releases WHERE {_IN_USE})"
    " AND id NOT IN (SELECT model_of FROM releases WHERE state = 'retired'"
    f" ORDER BY id DESC LIMIT {KEPT_MODELS})",
    "DELETE FROM baselines WHERE id NOT IN (SELECT id FROM models)",
)


class Changes:
    """Writes that are committed together. Each table drops its oldest rows as it fills."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def set(self, value: Struct) -> None:
        """Store the one value of its type."""
        self._execute("REPLACE INTO singles VALUES (?, ?)", (_SINGLES[type(value)], _pack(value)))

    def unset(self, kind: type[Struct]) -> None:
        self._execute("DELETE FROM singles WHERE kind = ?", (_SINGLES[kind],))

    def round(self, record: RoundRecord, parts: dict[str, Participation] | None = None) -> None:
        self._put("rounds", record.id, record, KEPT_ROUNDS)
        if parts is not None:
            self._put("parts", record.id, parts, KEPT_PARTS)

    def release(self, record: ReleaseRecord, model: bytes | None = None) -> None:
        row = record.number, _pack(record), record.state, record.model_of
        self._execute("REPLACE INTO releases VALUES (?, ?, ?, ?)", row)
        if model:
            self._execute("REPLACE INTO models VALUES (?, ?)", (record.model_of, model))

    def prune_releases(self) -> None:
        for statement in _PRUNE_RELEASES:
            self._execute(statement)

    def observation(self, record: Observation) -> None:
        self._put("observations", record.id, record, KEPT_OBSERVATIONS)

    def baseline(self, release: ReleaseRecord, counts: dict[str, Any]) -> None:
        arrays = {name: np.asarray(part) for name, part in counts.items()}
        self._execute("REPLACE INTO baselines VALUES (?, ?)", (release.model_of, _pack(arrays)))

    def _put(self, table: str, key: int, value: object, kept: int) -> None:
        self._execute(f"REPLACE INTO {table} VALUES (?, ?)", (key, _pack(value)))
        self._execute(f"DELETE FROM {table} WHERE id <= ?", (key - kept,))


class CoordinatorDatabase(Store):
    """Nothing is cached, so reads are right after a failed write."""

    @contextmanager
    def change(self, *entries: Entry) -> Iterator[Changes]:
        """All of the block's changes and these ledger entries are committed, or none."""
        with self._ledger.transaction(*entries) as database:
            yield Changes(database)

    def save(self, *values: Struct) -> None:
        """Commit the one value of each of these types."""
        with self.change() as changes:
            for value in values:
                changes.set(value)

    def get(self, kind: type[S]) -> S | None:
        return self._one("SELECT value FROM singles WHERE kind = ?", _SINGLES[kind], kind)

    def latest(self, kind: type[R], count: int = 1, *, before: int = 1 << 62) -> list[R]:
        """Newest first, of those whose id or number is under `before`."""
        query = f"SELECT record FROM {_TABLES[kind]} WHERE id < ? ORDER BY id DESC LIMIT ?"
        return [_unpack(record, kind) for (record,) in self._rows(query, before, count)]

    def find(self, kind: type[R], key: int) -> R | None:
        return self._one(f"SELECT record FROM {_TABLES[kind]} WHERE id = ?", key, kind)

    def next_id(self, kind: type[Row]) -> int:
        return self._number(f"SELECT coalesce(max(id), 0) + 1 FROM {_TABLES[kind]}")

    def releases(self, state: str) -> list[ReleaseRecord]:
        """The releases in this state, newest first."""
        query = "SELECT record FROM releases WHERE state = ? ORDER BY id DESC"
        return [_unpack(record, ReleaseRecord) for (record,) in self._rows(query, state)]

    def release(self, state: str) -> ReleaseRecord | None:
        """At most one is `live`, one `canary` and one `waiting`."""
        return next(iter(self.releases(state)), None)

    def model(self, release: ReleaseRecord) -> bytes | None:
        """Kept for the releases in use, and for the last `KEPT_MODELS` that were live."""
        rows = self._rows("SELECT value FROM models WHERE id = ?", release.model_of)
        return rows[0][0] if rows else None

    def baseline(self, release: ReleaseRecord) -> dict[str, Any] | None:
        query = "SELECT value FROM baselines WHERE id = ?"
        return self._one(query, release.model_of, dict[str, np.ndarray])

    def parts(self, round_id: int) -> dict[str, Participation] | None:
        """Kept for the last `KEPT_PARTS` rounds."""
        return self._one("SELECT value FROM parts WHERE id = ?", round_id, dict[str, Participation])

    def ledger(
        self,
        count: int,
        *,
        before: int = 1 << 62,
        kinds: Sequence[str] = (),
        by: str = "",
        days: tuple[date, date] | None = None,
    ) -> list[tuple[int, Entry]]:
        """Entries with their positions, newest first.

        Args:
            kinds: Only those with these tags.
            by: Only those by someone whose name begins with this, in any case of ASCII letters.
            days: Only those from the first of these UTC days to the last.
        """
        wanted, tags = kind_filter(kinds)
        arguments: list[object] = [*tags]
        if by:
            wanted += " AND instr(lower(CAST(entry AS TEXT)), lower(?))"
            arguments.append(f'"by":{json.encode(by).decode()[:-1]}')
        if days:
            wanted += f" AND {ENTRY_DAY} BETWEEN ? AND ?"
            arguments += [day.isoformat().encode() for day in days]
        index = "ledger_by_kind" if kinds else "ledger_by_day" if days else ""
        chosen = f"ledger {index and f'INDEXED BY {index}'} WHERE position < ? AND {wanted}"
        query = (
            "SELECT position, entry FROM ledger WHERE position IN"
            f" (SELECT position FROM {chosen} ORDER BY 1 DESC LIMIT ?) ORDER BY 1 DESC"
        )
        rows = self._rows(query, before, *arguments, count)
        return [(position, json.decode(entry, type=Entry)) for position, entry in rows]

    def _one(self, query: str, key: object, shape: type[T]) -> T | None:
        rows = self._rows(query, key)
        return _unpack(rows[0][0], shape) if rows else None


def _pack(value: object) -> bytes:
    def npy(array: Any) -> Any:
        if isinstance(array, np.generic):
            return array.item()
        np.save(file := BytesIO(), array, allow_pickle=False)
        return file.getvalue()

    return msgpack.encode(value, enc_hook=npy)


def _unpack(stored: bytes, shape: type[T]) -> T:
    return msgpack.decode(
        stored, type=shape, dec_hook=lambda _, npy: np.load(BytesIO(npy), allow_pickle=False)
    )
