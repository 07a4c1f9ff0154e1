"""The coordinator's one SQLite file: the ledger, the registry, and the daemon's own tables."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct, json, msgpack

from coordinator.store.ledger import Entry, Ledger
from coordinator.store.records import (
    Controls,
    Observation,
    Participation,
    ReleaseRecord,
    RoundRecord,
    ScheduleState,
    TrainingRun,
)
from edge_sdk.errors import InputError, check_format

FORMAT_VERSION = 1

Row = RoundRecord | ReleaseRecord | Observation
R = TypeVar("R", RoundRecord, ReleaseRecord, Observation)
S = TypeVar("S", bound=Struct)

_TABLES: dict[type, str] = {
    RoundRecord: "rounds",
    ReleaseRecord: "releases",
    Observation: "observations",
}
# The keys of the `singles` table. They are stored, so they must not follow a class's name.
_SINGLES: dict[type, str] = {ScheduleState: "Agenda", Controls: "Controls", TrainingRun: "Run"}
KEPT_ROUNDS, KEPT_PARTS = 5000, 100
KEPT_RELEASES, KEPT_MODELS = 200, 20
KEPT_OBSERVATIONS = 1000

_SCHEMA = f"""
BEGIN;
CREATE TABLE singles (kind TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE rounds (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE parts (id INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE releases (id INTEGER PRIMARY KEY, record BLOB NOT NULL, state TEXT NOT NULL,
    model_of INTEGER NOT NULL);
CREATE INDEX releases_by_state ON releases (state);
CREATE TABLE models (id INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE baselines (id INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE observations (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_IN_USE = "state IN ('live', 'canary', 'waiting')"
_PRUNE_RELEASES = (
    f"DELETE FROM releases WHERE NOT {_IN_USE}"
    f" AND id <= (SELECT max(id) FROM releases) - {KEPT_RELEASES}",
    f"DELETE FROM models WHERE id NOT IN (SELECT model_of FROM releases WHERE {_IN_USE})"
    " AND id NOT IN (SELECT model_of FROM releases WHERE state = 'retired'"
    f" ORDER BY id DESC LIMIT {KEPT_MODELS})",
    "DELETE FROM baselines WHERE id NOT IN (SELECT id FROM models)",
)


@contextmanager
def open_database(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection whose commits survive a power cut.

    Raises:
        InputError: The file is damaged, cannot be written, or is from a newer fedward.
    """
    try:
        if not path.exists():
            path.touch(0o600)  # it holds shared incidents, and SQLite would let anyone read it
        database = sqlite3.connect(path, check_same_thread=False)
    except (sqlite3.Error, OSError) as error:
        raise InputError(f"{path}: {error}") from None
    with closing(database):
        try:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            check_format(f"{path}:", version or FORMAT_VERSION, FORMAT_VERSION)
            if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("the file is damaged")
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
            if not version:
                database.executescript(_SCHEMA)
        except sqlite3.OperationalError as error:
            raise InputError(f"{path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{path}: {error}: restore a backup or move it away, then run `fedward fleet epoch`"
            ) from None
        yield database


class Changes:
    """Writes that are committed together. Each table forgets its oldest rows as it fills."""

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


class CoordinatorDatabase:
    """Any thread may use it. Reads have their own connection, so they never wait for a commit.

    Nothing is cached: after a failed write or a crash, what is read is what was stored.
    """

    def __init__(self, ledger: Ledger, path: Path) -> None:
        self._ledger, self._lock = ledger, threading.Lock()
        uri = f"{path.resolve().as_uri()}?mode=ro"
        self._reader = sqlite3.connect(uri, uri=True, check_same_thread=False)

    def close(self) -> None:
        with self._lock:
            self._reader.close()

    @contextmanager
    def change(self, *entries: Entry) -> Iterator[Changes]:
        """All of the block's changes and these ledger entries are committed, or none."""
        with self._ledger.transaction(*entries) as database:
            yield Changes(database)

    def get(self, kind: type[S]) -> S | None:
        found: S | None = self._one("singles WHERE kind = ?", _SINGLES[kind], kind)
        return found

    def latest(self, kind: type[R], count: int = 1, *, before: int = 1 << 62) -> list[R]:
        """Newest first, of those whose id or number is under `before`."""
        query = f"SELECT record FROM {_TABLES[kind]} WHERE id < ? ORDER BY id DESC LIMIT ?"
        return [_unpack(record, kind) for (record,) in self._rows(query, before, count)]

    def find(self, kind: type[R], key: int) -> R | None:
        rows = self._rows(f"SELECT record FROM {_TABLES[kind]} WHERE id = ?", key)
        return _unpack(rows[0][0], kind) if rows else None

    def next_id(self, kind: type[Row]) -> int:
        return int(self._rows(f"SELECT coalesce(max(id), 0) + 1 FROM {_TABLES[kind]}")[0][0])

    def releases(self, state: str) -> list[ReleaseRecord]:
        """Those in this state, newest first."""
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
        shape = dict[str, np.ndarray]
        found: dict[str, Any] | None = self._one("baselines WHERE id = ?", release.model_of, shape)
        return found

    def parts(self, round_id: int) -> dict[str, Participation] | None:
        """Kept for the last `KEPT_PARTS` rounds."""
        found: dict[str, Participation] | None = self._one(
            "parts WHERE id = ?", round_id, dict[str, Participation]
        )
        return found

    def ledger(
        self, count: int, *, before: int = 1 << 62, kinds: Sequence[str] = ()
    ) -> list[tuple[int, Entry]]:
        """Entries with their positions, newest first. With `kinds`, only those so tagged."""
        starts = [f'{{"type":"{kind}"'.encode() for kind in kinds] or [b"{"]
        wanted = " OR ".join(f"substr(entry, 1, {len(start)}) = ?" for start in starts)
        query = f"SELECT position, entry FROM ledger WHERE position < ? AND ({wanted})"
        rows = self._rows(f"{query} ORDER BY 1 DESC LIMIT ?", before, *starts, count)
        return [(position, json.decode(entry, type=Entry)) for position, entry in rows]

    def _one(self, source: str, key: object, shape: Any) -> Any:
        rows = self._rows(f"SELECT value FROM {source}", key)
        return _unpack(rows[0][0], shape) if rows else None

    def _rows(self, query: str, *arguments: object) -> list[Any]:
        with self._lock:
            return self._reader.execute(query, arguments).fetchall()


def _pack(value: object) -> bytes:
    def npy(array: Any) -> Any:
        if isinstance(array, np.generic):
            return array.item()
        np.save(file := BytesIO(), array, allow_pickle=False)
        return file.getvalue()

    return msgpack.encode(value, enc_hook=npy)


def _unpack(stored: bytes, shape: type[S]) -> S:
    return msgpack.decode(
        stored, type=shape, dec_hook=lambda _, npy: np.load(BytesIO(npy), allow_pickle=False)
    )
