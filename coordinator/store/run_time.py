"""Counts the hours that the coordinator has run, so that a wrong clock expires nothing."""

import time
from typing import NamedTuple

from coordinator.store.ledger import Ledger

_HOUR_S = 3600
_KEPT_HOURS = 366 * 24


class HourMark(NamedTuple):
    """The clock, and the serial of the latest shared incident, at the end of an hour of running."""

    time: float
    serial: int


class RunTime:
    """Use it from one thread. A restart forgets the part of an hour, which only delays expiry."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._unmarked_s = ledger, 0.0

    def advance(self, seconds: float) -> bool:
        """Returns whether an hour has ended."""
        hours, self._unmarked_s = divmod(self._unmarked_s + seconds, _HOUR_S)
        if hours:
            with self._ledger.transaction() as database:
                hour = database.execute(
                    "INSERT INTO run_hours SELECT ifnull(max(hour), 0) + ?, ?,"
                    " (SELECT ifnull(max(serial), 0) FROM shared) FROM run_hours",
                    (int(hours), time.time()),
                ).lastrowid
                database.execute("DELETE FROM run_hours WHERE hour < ? - ?", (hour, _KEPT_HOURS))
        return bool(hours)

    def ago(self, days: int) -> HourMark:
        """The latest mark since which it has run this long, or else one that precedes all."""
        query = (
            "SELECT time, serial FROM run_hours WHERE hour <= (SELECT max(hour) FROM run_hours) - ?"
            " ORDER BY hour DESC LIMIT 1"
        )
        with self._ledger.transaction() as database:
            return HourMark(*database.execute(query, (24 * days,)).fetchone() or (0, 0))
