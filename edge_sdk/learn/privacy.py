"""Record-level differential privacy: what each row has spent, and when it must retire."""

import sqlite3
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from edge_sdk.learn.accountant import Accountant

Pool = Literal["training", "held out"]

OBSERVED_SHARE = 0.1
"""Any row may also have been observed, once, as traffic. That much is set aside from the start."""

MAX_ROWS = 2_000_000
"""Rows whose spending is remembered. Past that, the oldest that are no longer held go first."""

_RETIRED = -1e9


class Budget:
    """A gateway's privacy spending, in its database.

    A task charges every row of a pool alike. So a pool keeps one running total, and a row
    needs only the total at its arrival: it is written once, however many rounds follow.

    A row is known by its cells. Give the same flow the same cells in every round.

    Args:
        database: Opened with `synchronous=FULL`, so that a commit survives a power cut.
        lost: Whether earlier spending may be missing from the database, as after damage. The
            rows held at the next task then retire, as they do when `epsilon` is changed.
    """

    def __init__(self, database: sqlite3.Connection, epsilon: float, *, lost: bool = False) -> None:
        self.accountant = Accountant(epsilon)
        self._database = database
        with database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS privacy_pools"
                " (pool TEXT PRIMARY KEY, epsilon REAL, total REAL, lost INTEGER)"
            )
            database.execute(
                "CREATE TABLE IF NOT EXISTS privacy_rows (row INTEGER PRIMARY KEY, arrival REAL)"
            )
            database.executemany(
                "INSERT OR IGNORE INTO privacy_pools VALUES (?, ?, 0, 0)",
                [("training", epsilon), ("held out", epsilon)],
            )
            change = "UPDATE privacy_pools SET epsilon = ?1, total = total + 1 WHERE epsilon != ?1"
            database.execute(change, [epsilon])
            if lost:
                database.execute("UPDATE privacy_pools SET lost = 1")
        self.most_spent = 0.0

    def spend(
        self, pool: Pool, fingerprints: NDArray[np.uint64], share: float
    ) -> NDArray[np.bool_]:
        """Charge a share of the allowance, and commit. Returns which rows could pay it."""
        rows = fingerprints.view(np.int64)
        with self._database as database:
            query = "SELECT total, lost FROM privacy_pools WHERE pool = ?"
            total, lost = database.execute(query, [pool]).fetchone()
            known = np.fromiter(
                database.execute("SELECT * FROM privacy_rows ORDER BY row"), "i8,f8"
            )
            is_known = np.isin(rows, known["f0"])
            arrival = _RETIRED if lost else total
            arrivals = np.full(len(rows), arrival)
            arrivals[is_known] = known["f1"][known["f0"].searchsorted(rows[is_known])]
            database.executemany(
                "INSERT OR IGNORE INTO privacy_rows VALUES (?, ?)",
                ((row, arrival) for row in rows[~is_known].tolist()),
            )
            if (excess := len(known) - MAX_ROWS) > 0:
                gone = np.sort(known[~np.isin(known["f0"], rows)], order="f1")["f0"][:excess]
                database.executemany("DELETE FROM privacy_rows WHERE row = ?", zip(gone.tolist()))

            spent = OBSERVED_SHARE + total + share - arrivals
            able: NDArray[np.bool_] = spent <= 1 + 1e-9
            charge = "UPDATE privacy_pools SET total = ?, lost = 0 WHERE pool = ?"
            database.execute(charge, [total + share, pool])
        self.most_spent = max(self.most_spent, float(spent[able].max(initial=0)))
        return able
