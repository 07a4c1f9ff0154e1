"""Finds Zeek's dns, ssl, http and dhcp logs beside its conn.log, and reads them in step with it."""

import heapq
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from edge_sdk.errors import InputError
from edge_sdk.flows._side_columns import COLUMNS
from edge_sdk.flows._side_records import SideRecords, count_rows, split_at_headers
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import OnProblem, Problem, Tally

Texts = Callable[[Path, OnProblem], Iterator[str]]
"""Gives a file's text, in blocks of whole lines."""

# What comes before the log's name, the name, and any times or number of a rotated file.
_LOG_NAME = re.compile(
    rf"(|.*[._-])(conn|{'|'.join(COLUMNS)})([0-9:T_.-]*\.(?:log|json)(?:[._-][0-9._-]+)?)(?:\.gz)?"
)
_START_TIME = re.compile(r"\d\d[:_]\d\d[:_]\d\d-(?=\d\d[:_])")
_FIRST_LINES = 20
_LONGEST_GAP_S = 365 * 86_400


def latest_end(batch: Batch) -> float:
    """When the batch's last flow ended, without a flow whose time is years after the others."""
    ends = np.sort(batch["ts"] + batch["duration"])[(len(batch["ts"]) - 1) // 2 :]
    gaps = np.flatnonzero(np.diff(ends) > _LONGEST_GAP_S)
    return float(ends[gaps[0] if len(gaps) else -1])


def live_side_logs(conn_log: Path) -> list[Path]:
    """They need not exist yet. There are none unless the path is named as Zeek's conn.log is."""
    name = _LOG_NAME.fullmatch(conn_log.name)
    if not name or name[2] != "conn":
        return []
    return [conn_log.with_name(f"{name[1]}{kind}{name[3]}") for kind in COLUMNS]


class SideFiles:
    """The side logs in a folder, or those of the same hours as one conn.log.

    Attributes:
        paths: The files that proved to be side logs.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        texts: Texts,
        payloads: PayloadReader | None,
        on_problem: OnProblem,
    ) -> None:
        self._texts, self._payloads, self._on_problem = texts, payloads, on_problem
        starts = {path: self._first_time(path) for path in _candidates(Path(source))}
        self._waiting = [
            (start, path, self._read(path)) for path, start in starts.items() if start is not None
        ]
        heapq.heapify(self._waiting)
        self.paths = {path for _, path, _ in self._waiting}

    def read_until(self, until: float) -> None:
        """The name table is bounded, so each file is read only as far as the flows have come."""
        while self._waiting and self._waiting[0][0] <= until:
            _, path, blocks = heapq.heappop(self._waiting)
            if (reached := next(blocks, None)) is not None:
                heapq.heappush(self._waiting, (reached, path, blocks))

    def _first_time(self, path: Path) -> float | None:
        """None if the file is no side log."""
        side = SideRecords(PayloadReader(), Tally("", _ignore))
        with suppress(InputError):
            lines = next(self._texts(path, _ignore), "").split("\n", _FIRST_LINES)[:-1]
            for part in split_at_headers("\n".join([*lines, ""])):
                side.take(part, 1)
            if side.kinds or not lines:
                return side.reached if not any("orig_pkts" in each for each in lines) else None
        return None

    def _read(self, path: Path) -> Iterator[float]:
        tally = Tally(str(path), self._on_problem)
        side, line = SideRecords(self._payloads, tally), 1
        try:
            for text in self._texts(path, self._on_problem):
                for part in split_at_headers(text):
                    taken, rest = side.take(part, line)
                    if unread := count_rows(rest):
                        tally.damaged(line, "not a record of this log, at or below it", unread)
                    line += taken + rest.count("\n")
                yield side.reached
        except InputError as error:
            self._on_problem(Problem(str(path), str(error).removeprefix(f"{path}: ")))
        tally.report()


def _candidates(source: Path) -> list[Path]:
    paths: Iterable[Path] = ()
    conn = _LOG_NAME.fullmatch(source.name)
    if is_folder := source.is_dir():
        # One level of links is followed, for zeekctl's `current`.
        paths = {
            path.resolve(): path for path in (*source.glob("*/*"), *source.rglob("*"))
        }.values()
    elif conn and conn[2] == "conn":
        with suppress(OSError):
            paths = list(source.parent.iterdir())
    return sorted(
        path
        for path in paths
        if (name := _LOG_NAME.fullmatch(path.name))
        and name[2] != "conn"
        and not path.name.startswith(".")
        and (is_folder or (conn and _period(name) == _period(conn)))
        and path.is_file()
    )


def _period(name: re.Match[str]) -> tuple[str, str]:
    """A rotated log is named from its first record to the rotation, so only the end is shared."""
    return name[1], _START_TIME.sub("", name[3])


def _ignore(problem: Problem) -> None:
    """A file's problems are reported when it is read, and not when it is first looked at."""
