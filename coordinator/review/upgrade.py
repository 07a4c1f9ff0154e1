"""Completes the cases that format 1 stored, which had no history, extents or words to search."""

import sqlite3
from datetime import datetime

from msgspec import json

from coordinator.review.coverage import extent_of
from coordinator.review.filing import search_words
from coordinator.review.history import record
from coordinator.store.ledger import CaseEntry, PolicyEntry, as_current, kind_filter
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident


def complete_cases(database: sqlite3.Connection) -> None:
    execute = database.execute
    query = "SELECT id, answer FROM cases"
    answers = {id_: it and json.decode(it, type=Answer) for id_, it in execute(query)}
    for serial, case in execute("SELECT serial, case_id FROM shared").fetchall():
        query = "SELECT gateway, incident FROM shared WHERE serial = ?"
        gateway, stored = execute(query, (serial,)).fetchone()
        it = json.decode(stored, type=Incident)
        extent, waits = json.encode(extent_of(it)), not answers[case]
        values = extent, None if waits else extent, waits, search_words(gateway, it)
        execute(
            "UPDATE shared SET (extent, covered, waits, words, began, ended) = (?,?,?,?,?,?)"
            " WHERE serial = ?",
            (*values, it.first, it.last, serial),
        )
    for case, opened in execute("SELECT case_id, min(time) FROM shared GROUP BY 1").fetchall():
        record(database, case, opened, "opened it")
    wanted, kinds = kind_filter(["policy"])
    notes = {}
    for (stored,) in execute(f"SELECT entry FROM ledger WHERE {wanted} ORDER BY position", kinds):
        entry = as_current(json.decode(stored, type=PolicyEntry))
        if isinstance(entry, CaseEntry) and entry.case in answers:
            time = datetime.fromisoformat(entry.time).timestamp()
            record(database, entry.case, time, entry.change, by=entry.by)
            notes[entry.case] = answer.note if (answer := answers[entry.case]) else ""
    database.executemany(
        "UPDATE case_history SET note = ?2"
        " WHERE case_id = ?1 AND revision = (SELECT decided FROM cases WHERE id = ?1)",
        notes.items(),
    )
