"""The coordinator's one SQLite file: its tables, its format version, and how it is opened."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from coordinator.store.ledger import Ledger
from edge_sdk.errors import InputError, check_format
from edge_sdk.storage import open_sqlite

FORMAT_VERSION = 2

ENTRY_DAY = """substr(entry, instr(entry, CAST('"time":"' AS BLOB)) + 8, 10)"""

_SCHEMA = f"""
-- The ledger is also the only record of enrolments, revocations and the gateways' terms.
CREATE TABLE IF NOT EXISTS ledger (position INTEGER PRIMARY KEY, entry BLOB NOT NULL,
    checkpoint TEXT NOT NULL);
CREATE INDEX ledger_by_kind ON ledger (substr(entry, 10, 4));
CREATE INDEX ledger_by_day ON ledger ({ENTRY_DAY});
CREATE TABLE accounts (name TEXT PRIMARY KEY COLLATE NOCASE, role TEXT NOT NULL,
    token_hash BLOB UNIQUE, added REAL NOT NULL, revoked REAL);
CREATE TABLE IF NOT EXISTS fleet_rounds (epoch INTEGER PRIMARY KEY, last INTEGER NOT NULL);
-- The content of the ledger's last `settings` entry.
CREATE TABLE IF NOT EXISTS fleet_settings (content BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS run_hours (hour INTEGER PRIMARY KEY, time REAL, serial INTEGER);

-- The records of `CoordinatorDatabase`, in MessagePack.
CREATE TABLE IF NOT EXISTS singles (kind TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS rounds (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS parts (id INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS releases (id INTEGER PRIMARY KEY, record BLOB NOT NULL,
    state TEXT NOT NULL, model_of INTEGER NOT NULL);
CREATE INDEX IF NOT EXISTS releases_by_state ON releases (state);
CREATE TABLE IF NOT EXISTS models (id INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS baselines (id INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS observations (id INTEGER PRIMARY KEY, record BLOB NOT NULL);

-- Shared inventories. `findings` counts a device's findings, and a search reads `words`.
CREATE TABLE inventories (gateway TEXT PRIMARY KEY, version BLOB NOT NULL, time REAL NOT NULL);
CREATE TABLE devices (gateway TEXT, key BLOB, findings INTEGER, label TEXT, words TEXT,
    entry BLOB, changes BLOB, PRIMARY KEY (gateway, key));
CREATE INDEX devices_in_order ON devices (findings DESC, label, gateway, key, words);

-- The review queue. Triggers keep each case's totals, so no query adds up its incidents.
CREATE TABLE IF NOT EXISTS cases (id INTEGER PRIMARY KEY AUTOINCREMENT, class TEXT, summary TEXT,
    kind TEXT, sent REAL, received REAL, day INTEGER, open_until REAL, first REAL, last REAL,
    gateways DEFAULT 0, incidents DEFAULT 0, intrusions DEFAULT 0, flows DEFAULT 0,
    cost REAL DEFAULT 0, answered DEFAULT 0, answer BLOB);
CREATE INDEX IF NOT EXISTS cases_by_kind ON cases (kind, open_until);
CREATE INDEX IF NOT EXISTS cases_by_cost ON cases (answered, cost, id, incidents);
CREATE INDEX IF NOT EXISTS referrals ON cases (day, cost, id, answered, intrusions)
    WHERE intrusions = 0;
CREATE TABLE IF NOT EXISTS shared (serial INTEGER PRIMARY KEY AUTOINCREMENT, gateway TEXT, id TEXT,
    case_id INTEGER, time REAL, progress INTEGER, intrusion INTEGER, flows INTEGER, cost REAL,
    handle BLOB, incident BLOB, UNIQUE (gateway, id));
-- Columns that format 1 lacked. `review.upgrade` fills them in for its rows.
ALTER TABLE cases ADD revision INTEGER DEFAULT 0;
ALTER TABLE cases ADD decided INTEGER DEFAULT 0;
ALTER TABLE shared ADD began REAL;
ALTER TABLE shared ADD ended REAL;
ALTER TABLE shared ADD words TEXT;
ALTER TABLE shared ADD extent BLOB;
ALTER TABLE shared ADD covered BLOB;
ALTER TABLE shared ADD waits INTEGER;
ALTER TABLE shared ADD changed INTEGER DEFAULT 0;
ALTER TABLE shared ADD site TEXT DEFAULT '';
CREATE TABLE case_history (case_id INTEGER, revision INTEGER, time REAL, by TEXT, what TEXT,
    note TEXT, other INTEGER, PRIMARY KEY (case_id, revision)) WITHOUT ROWID;
DROP INDEX IF EXISTS shared_by_cost;
CREATE INDEX shared_by_cost ON shared (case_id, waits, cost);
CREATE INDEX intrusions ON cases (answered, intrusions) WHERE intrusions > 0;
CREATE INDEX shared_words ON shared (case_id, words);
CREATE INDEX IF NOT EXISTS shared_by_case ON shared (case_id, gateway);
CREATE INDEX IF NOT EXISTS shared_by_time ON shared (time);
CREATE INDEX IF NOT EXISTS shared_by_gateway ON shared (gateway);
CREATE TABLE IF NOT EXISTS verdicts (gateway TEXT, id TEXT, token BLOB, handle BLOB, answer BLOB,
    undone INTEGER, PRIMARY KEY (gateway, id));
CREATE TABLE IF NOT EXISTS forwarded (sink TEXT PRIMARY KEY, serial INTEGER);
CREATE TRIGGER IF NOT EXISTS filed BEFORE INSERT ON shared BEGIN
    UPDATE cases SET incidents = incidents + 1, intrusions = intrusions + new.intrusion,
        flows = flows + new.flows, cost = round(cost + new.cost, 4),
        gateways = gateways + NOT EXISTS
            (SELECT 1 FROM shared WHERE case_id = new.case_id AND gateway = new.gateway)
    WHERE id = new.case_id;
END;
CREATE TRIGGER IF NOT EXISTS dropped AFTER DELETE ON shared BEGIN
    UPDATE cases SET incidents = incidents - 1, intrusions = intrusions - old.intrusion,
        flows = flows - old.flows, cost = round(cost - old.cost, 4),
        gateways = gateways - NOT EXISTS
            (SELECT 1 FROM shared WHERE case_id = old.case_id AND gateway = old.gateway)
    WHERE id = old.case_id;
END;
"""

# Format 1 had two more version numbers, and copies of what the ledger and `releases` hold. It
# created its tables in several steps, so a file may lack some.
_FROM_FORMAT_1 = _SCHEMA + "".join(
    f"DROP TABLE IF EXISTS {table};"
    for table in (
        *("ledger_format", "cases_format", "fleet_gateways", "fleet_revocations"),
        *("fleet_terms", "fleet_releases", "fleet_targets"),
    )
)


def open_database(path: Path) -> sqlite3.Connection:
    """The connection for writing. An older format is migrated, in one transaction.

    Raises:
        InputError: The file is damaged, cannot be written, or is from a newer fedward.
    """
    try:
        return open_sqlite(
            path,
            journal="WAL",
            schema=_SCHEMA,
            version=FORMAT_VERSION,
            migrations={1: _FROM_FORMAT_1},
        )
    except (sqlite3.OperationalError, OSError) as error:
        raise InputError(f"{path}: {error}") from None
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"{path}: {error}: restore a backup with `fedward coordinator restore`, or move it away"
            " and run `fedward fleet epoch`"
        ) from None


def ledger_size(database: sqlite3.Connection, what: str) -> int:
    """Of a file in this or an older format. For a newer one, `InputError` names it as `what`."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    check_format(what, max(version, FORMAT_VERSION), FORMAT_VERSION)
    return int(database.execute("SELECT count(*) FROM ledger").fetchone()[0])


def open_in_memory() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.executescript(_SCHEMA)
    return database


class Store:
    """Part of the database, for any thread. It writes through the ledger, in the file at `path`.

    It reads through a connection of its own, so its queries never wait for a commit.
    """

    def __init__(self, ledger: Ledger, path: Path) -> None:
        self._ledger = ledger
        self._reader, self._lock = open_sqlite(path, journal=None), threading.RLock()

    def close(self) -> None:
        with self._lock:
            self._reader.close()

    @contextmanager
    def _snapshot(self) -> Iterator[None]:
        """All queries in the block see the same state."""
        with self._lock, self._reader:
            self._reader.execute("BEGIN")
            yield

    def _rows(self, query: str, *arguments: object) -> list[Any]:
        with self._lock:
            return self._reader.execute(query, arguments).fetchall()

    def _number(self, query: str, *arguments: object) -> int:
        return int(self._rows(query, *arguments)[0][0])
