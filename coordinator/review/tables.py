"""The tables behind `Cases`, and how an incident is filed in them."""

import sqlite3
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

from msgspec import json

from coordinator.review.similarity import NEAR, SimilarityKey, similarity_key
from coordinator.store.ledger import FORMAT_VERSION
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.triage import DAY_S
from edge_sdk.text import printable

KEPT_INCIDENTS, KEPT_FOR_A_GATEWAY, KEPT_DAYS = 200_000, 10_000, 90
OPEN_S = 7 * DAY_S
"""An unanswered case takes in like incidents until it has had none for so long."""

# The triggers keep a case's totals, so that no query has to add up its incidents.
SCHEMA = (
    "CREATE TABLE cases_format (version INTEGER NOT NULL)",
    f"INSERT INTO cases_format VALUES ({FORMAT_VERSION})",
    """CREATE TABLE cases (id INTEGER PRIMARY KEY AUTOINCREMENT, class TEXT, summary TEXT,
        kind TEXT, sent REAL, received REAL, day INTEGER, open_until REAL, first REAL, last REAL,
        gateways DEFAULT 0, incidents DEFAULT 0, intrusions DEFAULT 0, flows DEFAULT 0,
        cost REAL DEFAULT 0, answered DEFAULT 0, answer BLOB)""",
    "CREATE INDEX cases_by_kind ON cases (kind, open_until)",
    "CREATE INDEX cases_by_cost ON cases (answered, cost, id, incidents)",
    "CREATE INDEX referrals ON cases (day, cost, id, answered, intrusions) WHERE intrusions = 0",
    """CREATE TABLE shared (serial INTEGER PRIMARY KEY AUTOINCREMENT, gateway TEXT, id TEXT,
        case_id INTEGER, time REAL, progress INTEGER, intrusion INTEGER, flows INTEGER, cost REAL,
        handle BLOB, incident BLOB, UNIQUE (gateway, id))""",
    "CREATE INDEX shared_by_cost ON shared (case_id, cost)",
    "CREATE INDEX shared_by_case ON shared (case_id, gateway)",
    "CREATE INDEX shared_by_time ON shared (time)",
    "CREATE INDEX shared_by_gateway ON shared (gateway)",
    """CREATE TABLE verdicts (gateway TEXT, id TEXT, token BLOB, handle BLOB, answer BLOB,
        undone INTEGER, PRIMARY KEY (gateway, id))""",
    "CREATE TABLE forwarded (sink TEXT PRIMARY KEY, serial INTEGER)",
    """CREATE TRIGGER filed BEFORE INSERT ON shared BEGIN
        UPDATE cases SET incidents = incidents + 1, intrusions = intrusions + new.intrusion,
            flows = flows + new.flows, cost = round(cost + new.cost, 4),
            gateways = gateways + NOT EXISTS
                (SELECT 1 FROM shared WHERE case_id = new.case_id AND gateway = new.gateway)
        WHERE id = new.case_id;
    END""",
    """CREATE TRIGGER dropped AFTER DELETE ON shared BEGIN
        UPDATE cases SET incidents = incidents - 1, intrusions = intrusions - old.intrusion,
            flows = flows - old.flows, cost = round(cost - old.cost, 4),
            gateways = gateways - NOT EXISTS
                (SELECT 1 FROM shared WHERE case_id = old.case_id AND gateway = old.gateway)
        WHERE id = old.case_id;
    END""",
)


class Filed(NamedTuple):
    """An incident as a gateway shared it.

    Attributes:
        handle: Goes back with an answer, and means something only to that gateway.
        destination: Its peers, in words that are the same at every gateway.
    """

    gateway: str
    incident: Incident
    handle: bytes = b""
    destination: str = ""


def file(database: sqlite3.Connection, filed: Filed, now: float) -> bool:
    """Returns whether its gateway has a new verdict to fetch. A repeat changes nothing."""
    gateway, incident, execute = filed.gateway, filed.incident, database.execute
    likeness = similarity_key(incident, filed.destination)
    progress = 2 * incident.flows + (incident.state == "closed")
    known = execute(
        "SELECT serial, progress, case_id, kind, answer FROM shared JOIN cases"
        " ON cases.id = case_id WHERE gateway = ? AND shared.id = ?",
        (gateway, incident.id),
    ).fetchone()
    serial, earlier, was_in, kind, had = known or (None, -1, None, None, None)
    if progress <= earlier:
        return False
    # An excuse must not stretch to whatever an incident turns into. A conviction may.
    if kind == likeness.kind or (had and json.decode(had, type=Answer).verdict == "attack"):
        case, answer = was_in, had
    else:
        case, answer = _case_for(database, incident, likeness, now)
    if known:
        execute("DELETE FROM shared WHERE serial = ?", (serial,))
    totals = progress, incident.action == "intrusion", incident.flows, incident.cost
    row = gateway, incident.id, case, now, *totals, filed.handle, json.encode(incident)
    serial = execute("INSERT INTO shared VALUES (NULL,?,?,?,?,?,?,?,?,?,?)", row).lastrowid
    execute(
        "UPDATE cases SET first = min(first, ?), last = max(last, ?),"
        " open_until = CASE WHEN answered THEN open_until ELSE ? END WHERE id = ?",
        (incident.first, incident.last, now + OPEN_S, case),
    )
    if known and case != was_in:
        execute("DELETE FROM cases WHERE id = ? AND incidents = 0", (was_in,))
    if answer == had or not (told := answer or had):
        return False
    post_verdicts(database, "serial", serial, told, undone=not answer)
    return True


def post_verdicts(
    database: sqlite3.Connection, column: str, value: object, answer: bytes, *, undone: bool
) -> None:
    """Each takes the place of any that its gateway has yet to fetch for the same incident."""
    database.execute(
        "REPLACE INTO verdicts SELECT gateway, id, randomblob(16), handle, ?, ? FROM shared"
        f" WHERE {column} = ?",
        (answer, undone, value),
    )


def end_of(day: date) -> float:
    return datetime.combine(min(day, date(9000, 1, 1)) + timedelta(1), time()).timestamp()


def prune(database: sqlite3.Connection, gateways: Iterable[str], now: float) -> None:
    """A gateway that floods the queue loses its own oldest incidents, and nobody else's."""
    execute, rows = database.execute, "SELECT serial, case_id, gateway, id FROM shared"
    _drop(database, execute(f"{rows} WHERE time < ?", (now - KEPT_DAYS * DAY_S,)).fetchall())
    for gateway in gateways:
        query = f"{rows} WHERE gateway = ? ORDER BY serial DESC LIMIT -1 OFFSET ?"
        _drop(database, execute(query, (gateway, KEPT_FOR_A_GATEWAY)).fetchall())
    (count,) = execute("SELECT count(*) FROM shared").fetchone()
    excess = max(count - KEPT_INCIDENTS, 0)
    _drop(database, execute(f"{rows} ORDER BY serial LIMIT ?", (excess,)).fetchall())


def _drop(database: sqlite3.Connection, rows: list[tuple[int, int, str, str]]) -> None:
    for serial, case, *incident in rows:
        database.execute("DELETE FROM shared WHERE serial = ?", (serial,))
        database.execute("DELETE FROM cases WHERE id = ? AND incidents = 0", (case,))
        database.execute("DELETE FROM verdicts WHERE gateway = ? AND id = ?", incident)


def _case_for(
    database: sqlite3.Connection, incident: Incident, likeness: SimilarityKey, now: float
) -> tuple[int, bytes | None]:
    kind, sent, received, summary = likeness
    nearest = database.execute(
        "SELECT id, answer, max(abs(sent - ?), abs(received - ?)) AS distance FROM cases"
        " WHERE kind = ? AND open_until > ? AND distance <= ? ORDER BY distance LIMIT 1",
        (sent, received, kind, now, NEAR),
    ).fetchone()
    if nearest:
        return nearest[0], nearest[1]
    row = incident.class_, printable(summary), kind, sent, received, now // DAY_S
    opened = database.execute(
        "INSERT INTO cases (class, summary, kind, sent, received, day, first, last)"
        " VALUES (?,?,?,?,?,?,?,?)",
        (*row, incident.first, incident.last),
    )
    assert opened.lastrowid
    return opened.lastrowid, None
