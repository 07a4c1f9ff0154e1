"""Reports input that a reader could use only in part."""

from collections.abc import Callable

import msgspec

from edge_sdk.flows.summary import FeedSummary
from edge_sdk.text import counted


class Problem(msgspec.Struct, frozen=True):
    """A warning about input. `str()` gives the line to show.

    Attributes:
        source: The file or interface.
        message: The place and the cause.
        lost: How many rows or packets were lost, where that is known.
    """

    source: str
    message: str
    lost: int = 0

    def __str__(self) -> str:
        return f"{self.source}: {self.message}"


OnProblem = Callable[[Problem], object]


def log_problem(problem: Problem) -> None:
    import logging  # which takes 3 ms, and most input has no problem

    logging.getLogger("edge_sdk.flows").warning("%s", problem)


class Tally:
    """Counts one source's damaged records, to report them as one problem.

    Attributes:
        summary: Counts the records that are valid, but were passed over or repaired.
    """

    def __init__(
        self,
        source: str,
        on_problem: OnProblem,
        *,
        record: str = "row",
        place: str = "line",
        summary: FeedSummary | None = None,
    ) -> None:
        self.summary = FeedSummary() if summary is None else summary
        self.source = source
        self.count = 0
        self._on_problem = on_problem
        self._record = record
        self._place = place
        self._first = (0, "")

    @property
    def first(self) -> str:
        return f"{self._place} {self._first[0]}: {self._first[1]}"

    def damaged(self, place: int, cause: str, count: int = 1) -> None:
        if not self.count or place < self._first[0]:
            self._first = (place, cause)
        self.count += count

    def warn(self, message: str, lost: int = 0) -> None:
        self._on_problem(Problem(self.source, message, lost))

    def report(self) -> None:
        """Report what has been damaged since the last report."""
        count, self.count = self.count, 0
        if count:
            where = "at" if count == 1 else "the first at"
            damaged = counted(count, f"damaged {self._record}")
            self.warn(f"skipped {damaged}, {where} {self.first}", count)
