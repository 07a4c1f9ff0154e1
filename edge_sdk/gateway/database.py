"""The gateway's one SQLite file. Nothing that detection calls here waits for the disk."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from edge_sdk.devices.measures import DAY, HOUR
from edge_sdk.errors import StoreError
from edge_sdk.gateway.retention import Retention, least_important
from edge_sdk.gateway.schema import Row, Table, connect, lacks_columns, replace_row, select_rows
from edge_sdk.gateway.state_folder import DATABASE
from edge_sdk.service.gateway_settings import MB, Limits
from edge_sdk.service.health import Health

MAX_UNSAVED = 2048
"""Events that may wait in memory for the disk, and as many incidents."""

_MAX_UNSAVED_RUNS = 24
_BUSY_MS = 5000
_PAGE_BYTES = 4096
_SCAN_ROWS = 128
_SAVE_RUN_TIME_S = 6 * HOUR


def rewrite_bytes(size: int) -> int:
    """What replacing a stored value writes: the old pages to the journal, and the new ones."""
    return 2 * (size + _PAGE_BYTES)


class _Change(NamedTuple):
    row: Row | None  # None deletes
    ran_s: float
    log_index: int


_Changes = dict[Table, dict[Any, _Change]]


class GatewayDatabase:
    """Rows are put in memory and saved together by `commit`. Reads include unsaved rows.

    Attributes:
        atomic: Puts made while this lock is held are saved all or none. Do not read under it.

    Raises:
        InputError: The file is from a newer fedward.
    """

    def __init__(self, folder: Path, limits: Limits, health: Health) -> None:
        self.atomic = threading.RLock()
        self._path, self._limits, self._health = folder / DATABASE, limits, health
        self._retention = Retention(limits, health)
        self._unsaved: _Changes = {}
        self._disk = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._written, self._day_began = 0, time.monotonic()
        self._unreadable, self._log_index = False, 0
        self._opened_at = time.monotonic()
        self._ran_before_s = self._saved_ran_s = float(self.value("ran", 0.0))
        # A file that cannot be read now must not be overwritten later.
        self._unreadable = not self._db and self._path.is_file() and self._path.stat().st_size > 0

    @property
    def ran_s(self) -> float:
        """For how long the gateway has run, over all its restarts. No clock step changes it."""
        return self._ran_before_s + time.monotonic() - self._opened_at

    @property
    def unsaved_events(self) -> int:
        return len(self._unsaved.get("record", ()))

    @property
    def is_behind(self) -> bool:
        """Whether inputs that can wait should. The remaining room is for those that cannot."""
        return self.unsaved_events >= MAX_UNSAVED // 4

    def has_flash_for(self, size: int) -> bool:
        """Whether an optional write fits the day's budget, a third of which is reserved."""
        if time.monotonic() - self._day_began > DAY:
            self._written, self._day_began = 0, time.monotonic()
        return self._written + size <= self._limits.flash_mb_a_day * MB * 2 / 3

    def put(self, table: Table, key: Any, *values: Any) -> None:
        """With no values, delete the row."""
        with self.atomic:
            changes = self._unsaved.setdefault(table, {})
            changes[key] = self._change((key, *values))
            if table == "record":
                self._log_index = key + 1
            elif table == "sample" and len(changes) > _MAX_UNSAVED_RUNS:
                del changes[next(iter(changes))]
            elif table == "incidents" and len(changes) > MAX_UNSAVED:
                stored = [(id_, each.row[2]) for id_, each in changes.items() if each.row]
                shed = least_important(stored)[: MAX_UNSAVED // 8]
                for each in shed:
                    del changes[each.key]
                self._retention.report_shed(shed, "unsaved", "the disk cannot be written")

    def save(self, rows: dict[Table, Row]) -> None:
        """Write a row of each table to the disk now, all or none. One with only a key is deleted.

        Raises:
            StoreError: They cannot be written, or there is no room for more answers.
        """
        with self._disk:
            self._commit({table: {row[0]: self._change(row)} for table, row in rows.items()})

    def commit(self) -> bool:
        """Save what has been put, and prune the file to its limits. False if the write failed."""
        try:
            with self._disk:
                self._commit({})
        except StoreError:
            return False
        return True

    def get(self, table: Table, key: Any) -> Row | None:
        rows = self.rows(table, start=key, most=1)
        return rows[0] if rows and rows[0][0] == key else None

    def value(self, key: str, default: Any = None) -> Any:
        """A stored value of another type than `default` is reported, and `default` is used."""
        if not (row := self.get("state", key)):
            return default
        kind = (int, float) if isinstance(default, int | float) else type(default)
        if default is None or isinstance(row[1], kind):
            return row[1]
        message = f"the stored value {key!r} was damaged, and starts again"
        self._health.raise_alarm("damaged state", message, of=key)
        return default

    def rows(self, table: Table, *, start: Any = -1, most: int = 1 << 30) -> list[Row]:
        """In the order of their keys, from `start` on.

        Raises:
            StoreError: The open file cannot be read now, so the answer would be incomplete.
        """
        with self._disk:
            with self.atomic:
                unsaved = {key: each.row for key, each in self._unsaved.get(table, {}).items()}
            bounds = {"start": start, "most": most + sum(not row for row in unsaved.values())}
            saved = self._select(table, "1" if start == -1 else "key >= :start", bounds)
        merged = {row[0]: row for row in saved} | unsaved
        keys = sorted(key for key in merged if start == -1 or key >= start)
        return [row for key in keys if (row := merged[key])][:most]

    def scan(self, table: Table) -> Iterator[Row]:
        """Every row in the order of the keys, read a page at a time to bound memory."""
        start = -1
        while rows := self.rows(table, start=start, most=_SCAN_ROWS):
            yield from rows
            start = rows[-1][0] + (" " if isinstance(rows[-1][0], str) else 1)

    def incidents_logged(self, start: int, end: int) -> Iterator[Row]:
        """The saved incidents whose latest event is among these entries of the audit log."""
        where = "key > :after AND log_index >= :start AND log_index < :end"
        bounds = {"after": "", "start": start, "end": end, "most": _SCAN_ROWS}
        while rows := self._select("incidents", where, bounds):
            yield from rows
            bounds["after"] = rows[-1][0]

    def close(self) -> None:
        with self._disk, suppress(sqlite3.Error):
            if self._db:
                self._db.close()
            self._db = None

    def _change(self, row: Row) -> _Change:
        return _Change(row if len(row) > 1 else None, self.ran_s, self._log_index)

    def _select(self, table: Table, where: str, bounds: dict[str, Any]) -> list[Row]:
        with self._disk:
            try:
                with self._connection("read") as db:
                    return db.execute(select_rows(table, where), bounds).fetchall()
            except StoreError:
                if self._db:
                    raise
                return []

    def _commit(self, required: _Changes) -> None:
        """The `required` changes are forgotten if this fails. Those that were put stay."""
        with self.atomic:
            ran_s = self.ran_s
            if required or self.unsaved_events or ran_s - self._saved_ran_s > _SAVE_RUN_TIME_S:
                self._saved_ran_s = ran_s
                self.put("state", "ran", ran_s)
            saving = {table: dict(changes) for table, changes in self._unsaved.items()}
        with self._connection("written") as db, db:
            size = self._write(db, saving) + self._write(db, required)
            if any(each.row for each in required.get("answers", {}).values()):
                self._retention.check_room_for_answers(db, ran_s)
            pruned = self._retention.prune(db, ran_s)
        with self.atomic:
            for table, changes in saving.items():
                for key, change in changes.items():
                    if self._unsaved[table].get(key) is change:
                        del self._unsaved[table][key]
        pages = 2 * sum(map(bool, (saving | required).values()))
        # A page that changes is written twice, to the journal and to the file; a new one once.
        self._written += size + 2 * pages * _PAGE_BYTES
        if size or pages:
            self._health.clear_alarm("disk")
        self._retention.report(pruned)

    def _write(self, db: sqlite3.Connection, changes: _Changes) -> int:
        """Returns the bytes written."""
        size = 0
        for table in changes:
            for key, (row, ran_s, log_index) in changes[table].items():
                try:
                    if row:
                        db.execute(replace_row(table), (*row, ran_s, log_index))
                        length = sum(len(cell) for cell in row if isinstance(cell, bytes))
                        size += 2 * length if table == "state" else length  # it replaces one
                    else:
                        db.execute(f"DELETE FROM {table} WHERE key = ?", (key,))
                except (ValueError, OverflowError) as error:
                    self._health.count_loss("fault", f"a row cannot be stored: {error}", 1)
        return size

    @contextmanager
    def _connection(self, done: str) -> Iterator[sqlite3.Connection]:
        """A failure in the block is reported, and raised as `StoreError`."""
        try:
            if self._unreadable:
                raise OSError("it could not be opened at the start, so restart the gateway")
            if not self._db:
                self._db = connect(self._path, create=True)
                self._db.execute(f"PRAGMA busy_timeout = {_BUSY_MS}")
            yield self._db
        except (sqlite3.Error, OSError) as error:
            # SQLite reports corruption with the base class, and a failing disk with a subclass.
            if type(error) is sqlite3.DatabaseError or (self._db and lacks_columns(self._db)):
                self._set_aside(error)
            else:
                message = f"{self._path} cannot be written, so a restart would lose the latest"
                self._health.raise_alarm("disk", f"{message} events: {error}")
            raise StoreError(f"{self._path} cannot be {done}: {error}") from None

    def _set_aside(self, error: Exception) -> None:
        self.close()
        with suppress(OSError):
            self._path.with_name(f"{DATABASE}-journal").unlink(missing_ok=True)
            self._path.replace(self._path.with_name(f"{DATABASE}.damaged"))
        self._health.raise_alarm(
            "damaged state",
            f"{self._path} was damaged ({error}): it is kept as {DATABASE}.damaged, and a new"
            " audit log and sample begin",
        )
