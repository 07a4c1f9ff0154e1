"""A case's history and state, and the answers that wait for its gateways.

A case's `revision` grows with each change, and `decided` is that of its latest history entry.
"""

import sqlite3
from enum import IntEnum

from msgspec import Struct

from coordinator.store.accounts import COORDINATOR


class State(IntEnum):
    """Stored as `cases.answered`. A closed case has no answer, and no incident that needs one."""

    WAITING = 0
    ANSWERED = 1
    CLOSED = 2


class HistoryEntry(Struct, frozen=True):
    """It outlasts the case's incidents, so `what` names no device. `other` is a related case."""

    revision: int
    time: float
    by: str
    what: str
    note: str
    other: int | None


def revise(database: sqlite3.Connection, case: int) -> int:
    """Returns the case's new revision."""
    database.execute("UPDATE cases SET revision = revision + 1 WHERE id = ?", (case,))
    return int(database.execute("SELECT revision FROM cases WHERE id = ?", (case,)).fetchone()[0])


def record(
    database: sqlite3.Connection,
    case: int,
    time: float,
    what: str,
    *,
    by: str = COORDINATOR,
    note: str = "",
    other: int | None = None,
) -> None:
    row = case, revise(database, case), time, by, what, note, other
    database.execute("INSERT INTO case_history VALUES (?,?,?,?,?,?,?)", row)
    database.execute("UPDATE cases SET decided = revision WHERE id = ?", (case,))


def settle(database: sqlite3.Connection, case: int) -> State | None:
    """A case waits for as long as one of its incidents does. Returns its state if that changed."""
    before, has_answer, waits = database.execute(
        "SELECT answered, answer NOT NULL,"
        " EXISTS (SELECT 1 FROM shared WHERE case_id = ?1 AND waits = 1) FROM cases WHERE id = ?1",
        (case,),
    ).fetchone()
    state = State.WAITING if waits else State.ANSWERED if has_answer else State.CLOSED
    if state == before:
        return None
    database.execute("UPDATE cases SET answered = ? WHERE id = ?", (state, case))
    return state


def queue_answers(
    database: sqlite3.Connection, where: str, value: object, answer: bytes, *, undone: bool
) -> None:
    """Each replaces any answer to the same incident that its gateway has not yet fetched."""
    database.execute(
        "REPLACE INTO verdicts SELECT gateway, id, randomblob(16), handle, ?, ? FROM shared"
        f" WHERE {where}",
        (answer, undone, value),
    )
