"""Stores the privacy that each row, or a whole site, has spent, and enforces the limit."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import InputError, ProtocolError
from edge_sdk.privacy.accountant import Accountant

OBSERVED_SHARE = 0.1
"""Any row may also have been observed, once, as traffic. That much is set aside from the start."""

MAX_ROWS = 2_000_000
"""Rows whose spending is remembered. Past that, the oldest that are no longer held go first."""

_VERSION = 1
_NEWEST_FEATURES = 2  # the version of the rows' record is that of the features last charged
_TOO_NEW = "the record of privacy spending is from a newer fedward"
_EXHAUSTED = -1.0  # an arrival so early that the whole allowance has been spent since


class RowBudget:
    """A gateway's privacy spending, in its database.

    A task charges every row alike. So there is one running total, and a row needs only the
    total at its arrival: it is written once, however many rounds follow.

    A row is identified by its cells. Give the same flow the same cells in every round.

    Args:
        database: Opened with `synchronous=FULL`, so that a commit survives a power cut.
        lost: Whether earlier spending may be missing, as when the file is gone or comes from a
            backup. Every row that is recorded, or held at the next task, then counts as spent.
            Tables that do not agree with each other have the same effect.

    Attributes:
        most_spent: The largest share of the allowance that a row has paid through this object.
    """

    def __init__(self, database: sqlite3.Connection, epsilon: float, *, lost: bool = False) -> None:
        self.accountant = Accountant(epsilon)
        self.most_spent = 0.0
        self._database = database
        with _transaction(database):
            existed = database.execute("SELECT 1 FROM sqlite_master WHERE name GLOB 'privacy_*'")
            self._open(epsilon, lost=lost, existed=bool(existed.fetchall()))

    def _open(self, epsilon: float, *, lost: bool, existed: bool) -> None:
        execute = self._database.execute
        execute("CREATE TABLE IF NOT EXISTS privacy_pools (version, epsilon, total, known, lost)")
        execute("CREATE TABLE IF NOT EXISTS privacy_rows (row INTEGER PRIMARY KEY, arrival REAL)")
        known, dated, latest = execute(
            "SELECT count(*), count(arrival), coalesce(max(arrival), 0) FROM privacy_rows"
        ).fetchone()
        match execute("SELECT * FROM privacy_pools").fetchall():
            case [(int(version), *_)] if version > _NEWEST_FEATURES:
                raise InputError(_TOO_NEW)
            case [(version, before, float(total), counted, pending)] if (
                counted == known == dated and isinstance(latest, int | float) and latest <= total
            ):
                lost = lost or bool(pending)
            case _:
                version, before, total, lost = _VERSION, epsilon, 0.0, lost or existed
        # Shares of one epsilon mean nothing under another.
        if lost or before != epsilon:
            execute("UPDATE privacy_rows SET arrival = ?", [_EXHAUSTED])
        execute("DELETE FROM privacy_pools")
        state = version, epsilon, total, known, lost
        execute("INSERT INTO privacy_pools VALUES (?, ?, ?, ?, ?)", state)

    def spend(
        self, fingerprints: NDArray[np.uint64], share: float, *, features: int = 1
    ) -> NDArray[np.bool_]:
        """Charge a share of the allowance, and commit. Returns which rows could pay it.

        Args:
            features: The version of the cells. When it changes, a flow that has been charged
                gets another fingerprint, so unknown rows count as having been there longest.
        """
        rows, database = fingerprints.view(np.int64), self._database
        with _transaction(database):
            state = database.execute("SELECT version, total, lost FROM privacy_pools")
            version, total, lost = state.fetchone()
            known = np.fromiter(
                database.execute("SELECT * FROM privacy_rows ORDER BY row"), "i8,f8"
            )
            is_known = np.isin(rows, known["f0"])
            arrival = _EXHAUSTED if lost else total
            if features != version:
                arrival = float(known["f1"].min(initial=arrival))
            arrivals = np.full(len(rows), arrival)
            arrivals[is_known] = known["f1"][known["f0"].searchsorted(rows[is_known])]
            database.executemany(
                "INSERT OR IGNORE INTO privacy_rows VALUES (?, ?)",
                ((row, arrival) for row in rows[~is_known].tolist()),
            )
            if (excess := len(known) - MAX_ROWS) > 0:
                gone = np.sort(known[~np.isin(known["f0"], rows)], order="f1")["f0"][:excess]
                database.executemany("DELETE FROM privacy_rows WHERE row = ?", zip(gone.tolist()))
            database.execute(
                "UPDATE privacy_pools SET version = ?, total = ?, lost = 0,"
                " known = (SELECT count(*) FROM privacy_rows)",
                [features, total + share],
            )
        spent = OBSERVED_SHARE + total + share - arrivals
        can_pay: NDArray[np.bool_] = spent <= 1 + 1e-9
        self.most_spent = max(self.most_spent, float(spent[can_pay].max(initial=0)))
        return can_pay


class SiteBudget:
    """A site's privacy spending on its updates, over all its rows together. It never refills.

    Args:
        database: As for `RowBudget`.
        lost: Whether earlier spending may be missing. The site then trains no more.
    """

    def __init__(self, database: sqlite3.Connection, epsilon: float, *, lost: bool = False) -> None:
        self.accountant = Accountant(epsilon)
        self._database = database
        with _transaction(database):
            if not database.execute(
                "SELECT 1 FROM sqlite_master WHERE name = 'site_privacy'"
            ).fetchall():
                # The sum of 1 / noise² over rounds, which means the same under any epsilon.
                database.execute("CREATE TABLE site_privacy (version, exposure)")
                database.execute("INSERT INTO site_privacy VALUES (?, 0.0)", [_VERSION])
            if lost:
                database.execute("DELETE FROM site_privacy")

    @property
    def spent(self) -> float:
        """The share of the allowance that is spent. A damaged record counts as all of it."""
        match self._database.execute("SELECT * FROM site_privacy").fetchall():
            case [(int(version), _)] if version > _VERSION:
                raise InputError(_TOO_NEW)
            case [(_, float(exposure))] if exposure >= 0:
                return exposure * self.accountant.multiplier(1) ** 2
        return 1.0

    def spend(self, noise: float) -> None:
        """Charge one update under a task's `noise` and commit, or raise `ProtocolError`."""
        if not noise:
            raise ProtocolError("this site trains only in rounds with site-level noise")
        with _transaction(self._database):
            if self.spent + (self.accountant.multiplier(1) / noise) ** 2 > 1 + 1e-9:
                raise ProtocolError("the round would take this site past its site_epsilon")
            self._database.execute("UPDATE site_privacy SET exposure = exposure + ?", [noise**-2])


@contextmanager
def _transaction(database: sqlite3.Connection) -> Iterator[None]:
    with database:
        # Locked before a total is read, so that two processes cannot spend the same share.
        if not database.in_transaction:
            database.execute("BEGIN IMMEDIATE")
        yield
