"""What analysts do to a case: answer it, undo the answer, or split it. Each is one transaction."""

import sqlite3
import time
from collections.abc import Sequence
from datetime import date, datetime, timedelta

from msgspec import json

from coordinator.review.filing import OPEN_S
from coordinator.review.history import queue_answers, record, settle
from coordinator.store.accounts import COORDINATOR
from edge_sdk.errors import InputError
from edge_sdk.incidents.answers import Answer
from edge_sdk.text import counted

_NOT_ANSWERED_AT_SITE = "site IN ('', 'refused')"


def answer(database: sqlite3.Connection, case: int, given: Answer, revision: int) -> None:
    """Incidents that joined or gained something after `revision` go to a new case, unanswered."""
    query = "SELECT serial FROM shared WHERE case_id = ? AND changed > ?"
    if unseen := [serial for (serial,) in database.execute(query, (case, revision))]:
        if len(unseen) == _size(database, case):
            raise InputError("since you opened the page, its incidents have changed")
        _move_out(database, case, unseen, COORDINATOR, " that the answer's author had not seen")
    assert given.until
    stored, last_day = json.encode(given), min(given.until, date(9000, 1, 1))
    end = datetime.combine(last_day + timedelta(1), datetime.min.time()).timestamp()
    query = "UPDATE cases SET answer = ?, open_until = ? WHERE id = ?"
    database.execute(query, (stored, end, case))
    database.execute(
        "UPDATE shared SET covered = extent, waits = 0, site = replace(site, 'refused', '')"
        " WHERE case_id = ?",
        (case,),
    )
    queue_answers(database, "case_id = ?", case, stored, undone=False)
    record(database, case, time.time(), f"answered {given}", by=given.by, note=given.note)
    settle(database, case)


def undo(database: sqlite3.Connection, case: int, by: str) -> None:
    _withdraw(database, case, by)
    query = "UPDATE cases SET answer = NULL, open_until = ? WHERE id = ?"
    database.execute(query, (time.time() + OPEN_S, case))
    record(database, case, time.time(), "undid the answer", by=by)
    settle(database, case)


def split(
    database: sqlite3.Connection, case: int, incidents: Sequence[tuple[str, str]], by: str
) -> int:
    """Move incidents, each given by its gateway and id, to a new case. Returns its number."""
    query = "SELECT serial FROM shared WHERE case_id = ? AND gateway = ? AND id = ?"
    rows = [database.execute(query, (case, *each)).fetchone() for each in set(incidents)]
    if None in rows:
        raise InputError(f"case {case} does not hold all of those incidents")
    if not 0 < len(rows) < _size(database, case):
        raise InputError("to split a case, choose some of its incidents, but not all")
    return _move_out(database, case, [serial for (serial,) in rows], by, "")


def _size(database: sqlite3.Connection, case: int) -> int:
    return int(database.execute("SELECT incidents FROM cases WHERE id = ?", (case,)).fetchone()[0])


def _move_out(
    database: sqlite3.Connection, case: int, serials: list[int], by: str, which: str
) -> int:
    """A case that an analyst has set apart takes no other incidents until it is answered."""
    now, copied = time.time(), "class, summary, kind, sent, received, day"
    new = database.execute(
        f"INSERT INTO cases ({copied}, open_until) SELECT {copied}, ? FROM cases WHERE id = ?",
        (now + OPEN_S if by == COORDINATOR else 0, case),
    ).lastrowid
    assert new
    moves = ((new, serial) for serial in serials)
    database.executemany("UPDATE shared SET case_id = ?, changed = 0 WHERE serial = ?", moves)
    _withdraw(database, new, by)
    moved = counted(len(serials), "incident") + which
    record(database, case, now, f"moved {moved} to a new case", by=by, other=new)
    record(database, new, now, f"opened it for {moved}", by=by, other=case)
    for each in case, new:
        database.execute(
            "UPDATE cases SET (gateways, incidents, intrusions, flows, cost, first, last) = (SELECT"
            " count(DISTINCT gateway), count(*), sum(intrusion), sum(flows), round(sum(cost), 4),"
            " min(began), max(ended) FROM shared WHERE case_id = ?1) WHERE id = ?1",
            (each,),
        )
        settle(database, each)
    return new


def _withdraw(database: sqlite3.Connection, case: int, by: str) -> None:
    undoing = json.encode(Answer("benign", by[:256]))  # a gateway reads only the name
    queue_answers(database, "case_id = ? AND covered NOT NULL", case, undoing, undone=True)
    query = f"UPDATE shared SET covered = NULL, waits = {_NOT_ANSWERED_AT_SITE} WHERE case_id = ?"
    database.execute(query, (case,))
