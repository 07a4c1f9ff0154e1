"""Comparing what today's daemons report with what the released ones did."""

import json
import sqlite3
from contextlib import closing


def as_far_as(now, then):
    """`now` without the keys that `then` lacks, at any depth: a later version may report more."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_far_as(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_far_as, now, then))
    return now


def events_in(path):
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(map(json.loads, whole_lines))


def stored_rows(folder, gateway, query):
    with closing(sqlite3.connect(folder / "state" / gateway / "gateway.db")) as database:
        return database.execute(query).fetchall()


def stored_value(folder, gateway, key):
    return dict(stored_rows(folder, gateway, "SELECT key, value FROM state"))[key]
