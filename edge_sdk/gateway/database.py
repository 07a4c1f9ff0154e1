"""The gateway's one SQLite file. Nothing that detection calls here waits for the disk."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from edge_sdk.gateway.settings import MB, Limits
from edge_sdk.gateway.state_folder import DATABASE
from edge_sdk.service.health import Health
from edge_sdk.storage import open_sqlite

FORMAT_VERSION = 1

Table = Literal["state", "record", "incidents", "answers", "sample"]
Row = tuple[Any, ...]

_COLUMNS: dict[Table, str] = {
    "state": "key TEXT PRIMARY KEY, value",
    "record": "key INTEGER PRIMARY KEY, time REAL, entry BLOB, peaks_before BLOB",
    "incidents": "key TEXT PRIMARY KEY, time REAL, incident BLOB, cells BLOB",
    "answers": "key TEXT PRIMARY KEY, time REAL, answer BLOB, incident BLOB, cells BLOB",
    "sample": "key INTEGER PRIMARY KEY, time REAL, flows INTEGER, run BLOB",
}
_SCHEMA = ";".join(f"CREATE TABLE {table} ({columns})" for table, columns in _COLUMNS.items())
_PRAGMAS = "PRAGMA secure_delete = FAST; PRAGMA cache_size = -512; PRAGMA temp_store = MEMORY"
_MAX_UNSAVED = 4096
_MAX_ANSWERS = 2000
_PAGE_BYTES = 4096
_SCAN_ROWS = 128
_CLOCK_UNSET = 1.6e9  # a device that stamps earlier times does not know the date


def connect(path: Path, schema: str = "") -> sqlite3.Connection:
    # Not a write-ahead log: on a full disk, that cannot even be opened for reading.
    return open_sqlite(
        path,
        journal="TRUNCATE",
        schema=schema,
        version=FORMAT_VERSION,
        pragmas=_PRAGMAS,
        timeout_s=30,
    )


class GatewayDatabase:
    """Rows are put in memory and saved together by `commit`. Reads include unsaved rows, so a full
    disk loses nothing until the rows outgrow memory or the process ends.

    Attributes:
        atomic: Puts made while this lock is held are saved all or none.

    Raises:
        InputError: The file is from a newer fedward.
    """

    def __init__(self, folder: Path, limits: Limits, health: Health) -> None:
        self.atomic = threading.RLock()
        self._path, self._limits, self._health = folder / DATABASE, limits, health
        self._unsaved: dict[tuple[Table, Any], Row | None] = {}
        self._disk = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._written, self._day_began = 0, time.monotonic()
        self._bytes_since_pruning = limits.store_mb * MB
        self._unreadable = False
        self.rows("state", most=1)
        # A file that cannot be read now must not be overwritten later.
        self._unreadable = not self._db and self._path.is_file() and self._path.stat().st_size > 0

    def has_flash_for(self, size: int) -> bool:
        """Whether an optional write fits the day's budget, a third of which is reserved."""
        if time.monotonic() - self._day_began > 86_400:
            self._written, self._day_began = 0, time.monotonic()
        return self._written + size <= self._limits.flash_mb_a_day * MB * 2 / 3

    def put(self, table: Table, key: Any, *values: Any) -> None:
        """With no values, delete the row."""
        with self.atomic:
            self._unsaved[table, key] = (key, *values) if values else None
            if len(self._unsaved) > _MAX_UNSAVED:
                del self._unsaved[next(each for each in self._unsaved if each[0] != "state")]
                self._health.lost["unsaved"] += 1

    def get(self, table: Table, key: Any) -> Row | None:
        rows = self.rows(table, start=key, most=1)
        return rows[0] if rows and rows[0][0] == key else None

    def value(self, key: str, default: Any = None) -> Any:
        row = self.get("state", key)
        return row[1] if row else default

    def rows(self, table: Table, *, start: Any = -1, most: int = 1 << 30) -> list[Row]:
        """In the order of their keys, from `start` on."""
        with self._disk:
            with self.atomic:
                unsaved = {key: row for (name, key), row in self._unsaved.items() if name == table}
            where = "" if start == -1 else "WHERE key >= :start"
            query = f"SELECT * FROM {table} {where} ORDER BY key LIMIT :most"
            deleted = sum(row is None for row in unsaved.values())
            saved = []
            try:
                bounds = {"start": start, "most": most + deleted}
                saved = self._connect().execute(query, bounds).fetchall()
            except (sqlite3.Error, OSError) as error:
                self._failed(error)
        merged = {row[0]: row for row in saved} | unsaved
        keys = sorted(key for key in merged if start == -1 or key >= start)
        return [row for key in keys if (row := merged[key])][:most]

    def scan(self, table: Table) -> Iterator[Row]:
        """Every row in the order of the keys, read a page at a time to bound memory."""
        start = -1
        while rows := self.rows(table, start=start, most=_SCAN_ROWS):
            yield from rows
            start = rows[-1][0] + (" " if isinstance(rows[-1][0], str) else 1)

    def commit(self) -> bool:
        """Save what has been put, and prune the file to its limits. False if the write failed."""
        with self._disk:
            with self.atomic:
                saving = dict(self._unsaved)
            try:
                with self._connect() as db:
                    for (table, key), row in saving.items():
                        if row is None:
                            db.execute(f"DELETE FROM {table} WHERE key = ?", (key,))
                        else:
                            marks = ",".join("?" * len(row))
                            db.execute(f"REPLACE INTO {table} VALUES ({marks})", row)
                    self._prune(db)
            except (sqlite3.Error, OSError) as error:
                self._failed(error)
                return False
            with self.atomic:
                for place, row in saving.items():
                    if self._unsaved.get(place, ()) is row:
                        del self._unsaved[place]
        blobs = (cell for row in saving.values() for cell in row or () if isinstance(cell, bytes))
        pages = 2 * len({table for table, _ in saving})
        # A page that changes is written twice, to the journal and to the file; a new one once.
        size = sum(map(len, blobs))
        self._written += size + 2 * pages * _PAGE_BYTES
        self._bytes_since_pruning += size
        self._health.clear_alarm("disk")
        return True

    def close(self) -> None:
        with self._disk, suppress(sqlite3.Error):
            if self._db:
                self._db.close()
            self._db = None

    def _connect(self) -> sqlite3.Connection:
        if self._db:
            return self._db
        if self._unreadable:
            raise OSError("it could not be read at the start")
        self._db = connect(self._path, _SCHEMA)
        return self._db

    def _lacks_columns(self) -> bool:
        """False if that cannot be read, since a failing disk must not be taken for damage."""
        with suppress(sqlite3.Error):
            for table, columns in _COLUMNS.items() if self._db else ():
                found = {row[1] for row in self._connect().execute(f"PRAGMA table_info({table})")}
                if any(column.split()[0] not in found for column in columns.split(",")):
                    return True
        return False

    def _failed(self, error: Exception) -> None:
        # SQLite reports corruption with the base class, and a failing disk with a subclass.
        if type(error) is not sqlite3.DatabaseError and not self._lacks_columns():
            message = f"{self._path} cannot be written, so a restart would lose the latest events"
            self._health.raise_alarm("disk", f"{message}: {error}")
            return
        self.close()
        with suppress(OSError):
            self._path.with_name(f"{DATABASE}-journal").unlink(missing_ok=True)
            self._path.replace(self._path.with_name(f"{DATABASE}.damaged"))
        self._health.raise_alarm(
            "damaged state",
            f"{self._path} was damaged ({error}): it is kept as {DATABASE}.damaged, and a new"
            " audit log and sample begin",
        )

    def _prune(self, db: sqlite3.Connection) -> None:
        oldest = time.time() - 86_400 * self._limits.keep_days
        for table in "record", "incidents", "answers", "sample":
            # Rows go in by time, so only the first few are checked.
            early = f"SELECT rowid FROM {table} ORDER BY rowid LIMIT 256"
            db.execute(
                f"DELETE FROM {table} WHERE rowid IN ({early}) AND time BETWEEN ? AND ?",
                (_CLOCK_UNSET, oldest),
            )
        _keep_newest(db, "sample", "flows", self._limits.sample_flows)
        _keep_newest(db, "answers", "1", _MAX_ANSWERS)
        room = self._limits.store_mb * MB
        if self._bytes_since_pruning > room / 50:
            self._bytes_since_pruning = 0
            _keep_newest(db, "record", "length(entry) + length(peaks_before)", room * 2 / 3)
            _keep_newest(db, "incidents", "length(incident) + length(cells)", room / 3)


def _keep_newest(db: sqlite3.Connection, table: Table, size: str, room: float) -> None:
    totals = f"SELECT rowid AS id, SUM({size}) OVER (ORDER BY rowid DESC) AS total FROM {table}"
    first_out = f"SELECT MAX(id) FROM ({totals}) WHERE total > ?"
    db.execute(f"DELETE FROM {table} WHERE rowid <= ({first_out})", (room,))
