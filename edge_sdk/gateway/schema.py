"""The tables of `gateway.db`, and how the file is opened and migrated."""

import sqlite3
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import DecodeError, json

from edge_sdk.storage import open_sqlite

FORMAT_VERSION = 2

Table = Literal["state", "record", "incidents", "answers", "sample"]
Row = tuple[Any, ...]
T = TypeVar("T")

_COLUMNS: dict[Table, dict[str, str]] = {
    "state": {"key": "TEXT", "value": ""},
    "record": {"key": "INTEGER", "time": "REAL", "entry": "BLOB", "peaks_before": "BLOB"},
    "incidents": {"key": "TEXT", "time": "REAL", "incident": "BLOB", "cells": "BLOB"},
    "answers": {
        "key": "TEXT",
        "time": "REAL",
        "answer": "BLOB",
        "incident": "BLOB",
        "cells": "BLOB",
    },
    "sample": {"key": "INTEGER", "time": "REAL", "flows": "INTEGER", "run": "BLOB"},
}
# Every table also has these, which are not part of a `Row`: how long the gateway had run when the
# row was written, and the index of the audit log's next entry at that moment.
_STAMPS = {"ran_s": "REAL DEFAULT 0", "log_index": "INTEGER DEFAULT 0"}

_SCHEMA = ";".join(
    f"CREATE TABLE {table} ("
    + "".join(f"{name} {kind}, " for name, kind in (columns | _STAMPS).items())
    + "PRIMARY KEY (key))"
    for table, columns in _COLUMNS.items()
)
_FROM_FORMAT_1 = ";".join(
    f"ALTER TABLE {table} ADD COLUMN {name} {kind}"
    for table in _COLUMNS
    for name, kind in _STAMPS.items()
)


def connect(path: Path, *, create: bool = False) -> sqlite3.Connection:
    """With `create`, a new file gets its tables, and an existing one is checked and migrated."""
    # Not a write-ahead log: on a full disk, that cannot even be opened for reading.
    database = open_sqlite(
        path,
        journal="TRUNCATE",
        schema=_SCHEMA if create else "",
        version=FORMAT_VERSION,
        migrations={1: _FROM_FORMAT_1},
        pragmas="PRAGMA cache_size = -512; PRAGMA temp_store = MEMORY",
        shrinks=True,
        timeout_s=30,
    )
    database.text_factory = lambda text: text.decode(errors="replace")
    return database


def lacks_columns(database: sqlite3.Connection) -> bool:
    """False if that cannot be read, since a failing disk must not be taken for damage."""
    with suppress(sqlite3.Error):
        for table, columns in _COLUMNS.items():
            found = {row[1] for row in database.execute(f"PRAGMA table_info({table})")}
            if not found >= (columns | _STAMPS).keys():
                return True
    return False


def decoded(stored: bytes, shape: type[T]) -> T | None:
    """A column's JSON, or None if it is damaged."""
    try:
        return json.decode(stored, type=shape)
    except (DecodeError, UnicodeDecodeError):
        return None


def typed(table: Table, column: str) -> str:
    """SQL for a column's value in its declared type, whatever a damaged row holds."""
    kind = _COLUMNS[table][column]
    return f"CAST(ifnull({column}, '') AS {kind})" if kind else column


@cache
def select_rows(table: Table, where: str) -> str:
    """SQL for up to `:most` rows, in the order of their keys."""
    columns = ", ".join(typed(table, column) for column in _COLUMNS[table])
    has_key = f"typeof(key) = '{_COLUMNS[table]['key'].lower()}'"
    return f"SELECT {columns} FROM {table} WHERE {has_key} AND {where} ORDER BY key LIMIT :most"


@cache
def replace_row(table: Table) -> str:
    """SQL that takes a `Row`, followed by its two stamps."""
    return f"REPLACE INTO {table} VALUES ({', '.join('?' * len(_COLUMNS[table] | _STAMPS))})"
