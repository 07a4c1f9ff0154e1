"""Keeps `gateway.db` within its limits of age and size, deleting the least important rows first."""

import sqlite3
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

from edge_sdk.devices.measures import DAY
from edge_sdk.errors import StoreError
from edge_sdk.gateway.schema import Table, decoded, typed
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident
from edge_sdk.service.gateway_settings import MB, Limits
from edge_sdk.service.health import Health
from edge_sdk.text import counted

DATABASE_SHARE, FILE_SINKS_SHARE = 0.7, 0.2
"""Of `store_mb`. The rest is for bundles, keys and the database's journal."""

MAX_ANSWERS = 2000

_EXPIRY_S = 3600
# How the tables share a full database. A table may use the room that the others leave.
_SHARES: dict[Table, float] = {"record": 0.35, "incidents": 0.3, "sample": 0.2, "answers": 0.15}
_PAYLOADS = {
    "record": "length(entry) + length(peaks_before)",
    "incidents": "length(incident) + length(cells)",
    "sample": "length(run)",
    "answers": "length(incident) + length(cells)",
}
_NOUNS = {"record": "audit log entry", "sample": "sampled run", "answers": "lapsed answer"}
# The run time alone proves a row's age. The clock can only delay expiry, and not if it has since
# been set back before the row's time.
_EXPIRED = "(ran_s < :ran_s - :keep_s AND time NOT BETWEEN :now - :keep_s AND :now) IS 1"


class RankedIncident(NamedTuple):
    """The defaults are those of a damaged row."""

    key: str
    importance: float = -1
    flows: int = 0
    cost: float = 0
    is_open: bool = False


@dataclass
class Pruned:
    """What one transaction deleted to stay within `store_mb`. It is reported once committed."""

    unanswered: list[RankedIncident] = field(default_factory=list)
    others: Counter[Table] = field(default_factory=Counter)
    fits: bool = True
    damaged_rows: int | None = None


def least_important(stored: Iterable[tuple[str, bytes]]) -> list[RankedIncident]:
    """Stored incidents, least important first. Equal ones keep their order."""
    ranked = [
        RankedIncident(key, it.importance, it.flows, it.cost, it.state != "closed")
        if (it := decoded(encoded, Incident))
        else RankedIncident(key)
        for key, encoded in stored
    ]
    return sorted(ranked, key=lambda each: each.importance)


class Retention:
    """Its queries run inside the caller's transaction."""

    def __init__(self, limits: Limits, health: Health) -> None:
        self._limits, self._health = limits, health
        self._room = limits.store_mb * MB * DATABASE_SHARE
        self._keep_s = DAY * limits.keep_days
        self._expire_at_s = 0.0

    def check_room_for_answers(self, db: sqlite3.Connection, ran_s: float) -> None:
        """Answers in force are never deleted, so too many of them raise `StoreError`."""
        totals = f"SELECT count(*), total({_PAYLOADS['answers']}) FROM answers"
        count, size = db.execute(totals).fetchone()
        if count <= MAX_ANSWERS and size <= self._room / 2:
            return  # without decoding each one
        lapsed = set(_lapsed_answers(db, ran_s))
        in_force = [size for key, size in _sizes(db, "answers").items() if key not in lapsed]
        if len(in_force) > MAX_ANSWERS or sum(in_force) > self._room / 2:
            more = "" if len(in_force) > MAX_ANSWERS else ", or raise limits.store_mb"
            raise StoreError(
                f"the store has no room for {counted(len(in_force), 'answer')} in force: replace"
                f" some with [[allow]] entries and undo them{more}"
            )

    def prune(self, db: sqlite3.Connection, ran_s: float) -> Pruned:
        pruned = Pruned()
        if ran_s >= self._expire_at_s:
            self._expire(db, ran_s)
            pruned.damaged_rows = _count_damaged(db)
            self._expire_at_s = ran_s + min(_EXPIRY_S, self._keep_s / 10)
        totals = "SELECT key, SUM(flows) OVER (ORDER BY key DESC) AS total FROM sample"
        first_out = f"SELECT MAX(key) FROM ({totals}) WHERE total > ?"
        db.execute(f"DELETE FROM sample WHERE key <= ({first_out})", (self._limits.sample_flows,))
        if _used_bytes(db) > self._room:
            self._shed(db, ran_s, pruned)
        return pruned

    def report(self, pruned: Pruned) -> None:
        health, cause = self._health, f"the store has reached {self._limits.store_mb:g} MB"
        self.report_shed(pruned.unanswered, "store full", cause)
        if deleted := [f"{_NOUNS[table]}: {count:,}" for table, count in pruned.others.items()]:
            health.notify("pruned", f"{cause}, so the oldest were deleted ({', '.join(deleted)})")
        if pruned.fits:
            health.clear_alarm("store full")
        else:
            message = f"{cause}, with nothing left to delete: raise store_mb"
            health.raise_alarm("store full", message)
        if damaged := pruned.damaged_rows:
            message = f"damaged incidents or answers are skipped: {counted(damaged, 'row')}"
            health.raise_alarm("damaged state", message, of="rows")
        elif damaged == 0:
            health.clear_alarm("damaged state", of="rows")

    def report_shed(self, shed: list[RankedIncident], kind: str, cause: str) -> None:
        """An open incident is stored again as it closes, so its flows are not lost yet."""
        if not shed:
            return
        flows = sum(each.flows for each in shed)
        lost = sum(each.flows for each in shed if not each.is_open)
        message = (
            f"{cause}, so the least important unanswered incidents were deleted:"
            f" {counted(len(shed), 'incident')} with {counted(flows, 'flow')}, none with a"
            f" cost over {max(each.cost for each in shed):.3g}"
        )
        if still_open := sum(each.is_open for each in shed):
            message += f"; {still_open:,} still open will be stored again on closing"
        self._health.report_loss(kind, message, lost)

    def _expire(self, db: sqlite3.Connection, ran_s: float) -> None:
        ages = {"ran_s": ran_s, "keep_s": self._keep_s, "now": time.time()}
        for table in "incidents", "sample":
            db.execute(f"DELETE FROM {table} WHERE {_EXPIRED}", ages)
        # Only the start of the log is deleted, so that the rest still verifies.
        first_kept = f"SELECT key FROM record WHERE NOT {_EXPIRED} ORDER BY key LIMIT 1"
        db.execute(f"DELETE FROM record WHERE key < ifnull(({first_kept}), key + 1)", ages)
        lapsed = [ages | {"key": key} for key in _lapsed_answers(db, ran_s)]
        db.executemany(f"DELETE FROM answers WHERE key = :key AND {_EXPIRED}", lapsed)

    def _shed(self, db: sqlite3.Connection, ran_s: float, pruned: Pruned) -> None:
        """Delete from whichever table is furthest over its share, until a twentieth is free."""
        sizes = {table: _sizes(db, table) for table in _SHARES}
        ranked = {each.key: each for each in least_important(_incidents(db))}
        orders: dict[Table, list[Any]] = {
            "record": list(sizes["record"]),
            "sample": list(sizes["sample"]),
            # An answer holds a copy of its incident, so an answered incident is no loss.
            "incidents": sorted(ranked, key=lambda key: key not in sizes["answers"]),
            "answers": _lapsed_answers(db, ran_s),
        }
        # The last row of each table stays.
        orders = {table: order[-2::-1] for table, order in orders.items()}
        held = {table: sum(sizes[table].get(key, 0) for key in orders[table]) for table in orders}
        # Other state must not squeeze out every incident and event. The margin keeps the notice of
        # one deletion from causing the next.
        fewest_bytes = self._room / 5
        if sum(held.values()) < 1.25 * fewest_bytes:
            held = {}
        while _used_bytes(db) > 0.95 * self._room and sum(held.values()) > fewest_bytes:
            tables = [each for each in orders if orders[each]]
            table = max(tables, key=lambda each: held[each] / _SHARES[each])
            key = orders[table].pop()
            db.execute(f"DELETE FROM {table} WHERE key = ?", (key,))
            held[table] -= sizes[table].get(key, 0)
            if table != "incidents":
                pruned.others[table] += 1
            elif key not in sizes["answers"]:
                pruned.unanswered.append(ranked[key])
        pruned.fits = _used_bytes(db) <= self._room


def _used_bytes(db: sqlite3.Connection) -> int:
    query = "SELECT (page_count - freelist_count) * page_size"
    tables = "pragma_page_count, pragma_freelist_count, pragma_page_size"
    return int(db.execute(f"{query} FROM {tables}").fetchone()[0])


def _sizes(db: sqlite3.Connection, table: Table) -> dict[Any, int]:
    """Oldest first."""
    return dict(
        db.execute(f"SELECT key, ifnull({_PAYLOADS[table]}, 0) FROM {table} ORDER BY rowid")
    )


def _incidents(db: sqlite3.Connection) -> Iterable[tuple[str, bytes]]:
    return db.execute(f"SELECT key, {typed('incidents', 'incident')} FROM incidents ORDER BY rowid")


def _lapsed_answers(db: sqlite3.Connection, ran_s: float) -> list[str]:
    """Oldest first: those whose last day has passed, by the clock and by the run time."""
    columns = f"key, {typed('answers', 'time')}, CAST(ran_s AS REAL), {typed('answers', 'answer')}"
    lapsed, today = [], date.today()
    for key, given, given_at_s, encoded in db.execute(
        f"SELECT {columns} FROM answers ORDER BY rowid"
    ):
        answer = decoded(encoded, Answer)
        until = answer.until if answer and answer.until else date.min
        lasts_s = (until - date(1970, 1, 1)).days * DAY - given
        if until < today and ran_s - (given_at_s or 0) > lasts_s:
            lapsed.append(key)
    return lapsed


def _count_damaged(db: sqlite3.Connection) -> int:
    columns = f"{typed('answers', 'answer')}, {typed('answers', 'incident')}"
    answers = db.execute(f"SELECT {columns} FROM answers")
    return sum(not decoded(incident, Incident) for _, incident in _incidents(db)) + sum(
        not (decoded(answer, Answer) and decoded(incident, Incident))
        for answer, incident in answers
    )
