"""Follows a live log through rotation, truncation and restarts."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from glob import escape
from pathlib import Path

import msgspec

from edge_sdk.errors import InputError, decode_versioned
from edge_sdk.flows._duplicates import Duplicates
from edge_sdk.flows._file_types import is_capture
from edge_sdk.flows._log_file import LogFile, Mark
from edge_sdk.flows._open_connections import OpenConnections, interim_logs
from edge_sdk.flows._side_logs import latest_end, live_side_logs
from edge_sdk.flows._text_reader import TextReader
from edge_sdk.flows.announcements import OnAnnouncement
from edge_sdk.flows.batches import concatenate
from edge_sdk.flows.clock import StreamClock
from edge_sdk.flows.layout import FLOWS, Batch
from edge_sdk.flows.names import NameTable
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import OnProblem, Tally, log_problem
from edge_sdk.flows.summary import FeedSummary

_VERSION = 1
_BLOCKS_PER_POLL = 8
_SIDE_POLLS = 64
_FINISHED_KEPT = 16
_GRACE_S = 5
"""How long a rotated file must be idle, once a newer one has lines, to count as finished."""


class _Position(msgspec.Struct, frozen=True):
    version: int
    modified_ns: int = 0
    reading: tuple[Mark, ...] = ()
    finished: tuple[Mark, ...] = ()
    interim: dict[str, bytes] = {}  # the positions in Zeek's logs of open connections


class LogFollower(AbstractContextManager["LogFollower"]):
    """Reads a sensor's log as it grows. No call blocks. Use it from one thread.

    A new follower starts at the top of the file, which need not exist yet. Store `position`
    together with the results of each batch. A follower that is given a position resumes there,
    and first reads any files that were rotated in the meantime.

    Zeek's dns, ssl, http, dhcp, open_conn and conn_long logs beside a conn.log are followed with
    it. `names`, `on_announcement`, `payloads` and `summary` are as for `read_flows`.

    Raises:
        InputError: The path is not a regular file, or the position is damaged or too new.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        position: bytes | None = None,
        *,
        on_problem: OnProblem = log_problem,
        link_bytes: int | None = None,
        names: NameTable | None = None,
        on_announcement: OnAnnouncement | None = None,
        payloads: bool = True,
        summary: FeedSummary | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._path = Path(path).absolute()
        if self._path.exists() and not self._path.is_file():
            raise InputError(f"{path}: only a regular file can be followed")
        with suppress(OSError), self._path.open("rb") as file:
            if is_capture(file.read(4)):
                raise InputError(f"{path}: a capture cannot be followed: use `fedward detect`")
        self._tally = Tally(str(path), on_problem, summary=summary)
        summary = self._tally.summary
        self._connections = OpenConnections(summary, live=True)
        self._duplicates, self._times = Duplicates(summary), StreamClock(summary, live=True)
        self._link_bytes = link_bytes
        self._payloads = PayloadReader(names, on_announcement) if payloads else None
        self._clock = clock
        self._logs: list[LogFile] = []
        self._unreadable = False
        stored = _load(position, str(path)) if position else _Position(_VERSION, time.time_ns())
        self._modified_ns = stored.modified_ns
        self._finished = list(stored.finished)
        self._header = stored.reading[-1].header if stored.reading else ""
        self._missing = [mark for mark in stored.reading if mark.offset]
        if not position:
            # File times are coarse, and compressing an old generation can make it look new.
            for path in self._rotated(since_ns=0)[-_FINISHED_KEPT // 2 :]:
                with suppress(OSError):
                    log = self._open(path)
                    self._finish(log, log.mark_of_start())
            self._modified_ns -= 10**9
        self._interim = {
            log.name: LogFollower(
                log,
                stored.interim.get(log.name),
                on_problem=on_problem,
                payloads=False,
                clock=clock,
            )
            for log in interim_logs(self._path)
        }
        # These keep no position. Reading them again restores the names of flows still to come.
        since = (
            msgspec.msgpack.encode(_Position(_VERSION, stored.modified_ns)) if position else None
        )
        self._beside = [
            LogFollower(
                side,
                since,
                on_problem=on_problem,
                names=self._payloads.names,
                on_announcement=on_announcement,
                clock=clock,
            )
            for side in live_side_logs(self._path)
            if self._payloads
        ]

    @property
    def position(self) -> bytes:
        """The place just after the flows that `poll` has returned, in about a kilobyte."""
        reading = (*self._missing, *(log.mark() for log in self._logs))
        interim = {name: log.position for name, log in self._interim.items()}
        position = _Position(_VERSION, self._modified_ns, reading, tuple(self._finished), interim)
        return msgspec.msgpack.encode(position)

    @property
    def backlog_bytes(self) -> int:
        return sum(log.backlog_bytes for log in self._logs)

    def poll(self) -> Batch | None:
        """The next canonical flows, a few thousand at most, or None if there are none yet."""
        for _ in range(_BLOCKS_PER_POLL):
            # Interim records first, so that each is known when its final record is read.
            records = (follower._next_records() for follower in (*self._interim.values(), self))
            if not (batch := next(filter(None, records), None)):
                break
            (batch,) = self._connections.count_once(batch)
            if not any(log.text.is_canonical for log in self._logs):
                batch = self._duplicates.remove(batch)
            batch = self._times.correct(batch)
            if len(batch["row"]):
                return self._named(batch)
        return self._named(None)

    def _next_records(self) -> Batch | None:
        self._check_rotation()
        batches: list[Batch] = []
        for log in list(self._logs):
            for _ in range(_BLOCKS_PER_POLL):
                if batches or not log.advance(batches):
                    break
                log.idle_since = self._clock()
            else:
                break
            if batches:
                break
            superseded = log is not self._logs[-1] and self._logs[-1].offset
            if superseded and self._clock() - log.idle_since >= _GRACE_S:
                log.advance(batches, last=True)
                self._logs.remove(log)
                self._finish(log, log.mark())
        self._tally.report()
        return concatenate(batches, fill_missing=True) if batches else None

    def close(self) -> None:
        for follower in (*self._beside, *self._interim.values()):
            follower.close()
        for log in self._logs:
            log.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _named(self, batch: Batch | None) -> Batch | None:
        if not self._payloads:
            return batch
        for follower in self._beside:
            follower._read_until(latest_end(batch) if batch else None)
        self._payloads.report(self._tally)
        return batch and self._payloads.names.name_flows(batch)

    def _read_until(self, until: float | None) -> None:
        """Read a side log as far as the flows have come, or a little if there are none."""
        for _ in range(1 if until is None else _SIDE_POLLS):
            offsets = [log.offset for log in self._logs]
            if until is not None and any(log.text.side.reached > until for log in self._logs):
                return
            self.poll()
            if offsets == [log.offset for log in self._logs]:
                return

    def _check_rotation(self) -> None:
        """Detect truncation and rotation, and find the files that hold unread lines."""
        if self._logs:
            self._header = self._logs[-1].mark().header
        for log in [log for log in self._logs if not log.contains(log.mark())]:
            self._mark_missing(log)
        live = self._open_live()
        # A file that had no rows yet shows no sign of having been copied and truncated since.
        first_rows = any(not log.text.row and log.backlog_bytes for log in self._logs[-1:])
        if not (live or first_rows or self._missing):
            return
        if live:
            for log in list(self._logs):
                # A longer copy can take a file's name, as under rsync.
                if not log.stat().st_nlink and log.text.row and live.contains(log.mark()):
                    self._mark_missing(log)
            live.resume(self._recover_mark(live) or Mark(header=self._header))
            self._logs.append(live)
        for path in self._rotated(since_ns=self._modified_ns):
            with suppress(OSError):
                self._add_rotated(
                    self._open(path), place=len(self._logs) - bool(live or first_rows)
                )
        if live:
            # Every generation that has changed since then is now open or finished.
            self._modified_ns = min(log.stat().st_mtime_ns for log in self._logs)
        if self._missing:
            self._missing.clear()
            self._tally.warn(
                "was truncated or replaced, and no copy of it was found: "
                "any lines that had not been read are lost"
            )

    def _mark_missing(self, log: LogFile) -> None:
        self._missing.append(log.mark())
        self._logs.remove(log)
        log.close()

    def _recover_mark(self, log: LogFile) -> Mark | None:
        """The place to resume at, if this is one of the missing files."""
        for mark in self._missing:
            if log.contains(mark):
                self._missing.remove(mark)
                return mark
        return None

    def _open_live(self) -> LogFile | None:
        """The file at the path, if it is a new one."""
        try:
            status = self._path.stat()
            if not self._path.is_file() or self._is_open(status):
                return None
            log = self._open(self._path)
        except OSError as error:
            # Zeek creates the next file only when it has a line for it.
            if not isinstance(error, FileNotFoundError) and not self._unreadable:
                self._tally.warn(f"cannot be read: {error.strerror}")
                self._unreadable = True
            return None
        self._unreadable = False
        return log

    def _rotated(self, *, since_ns: int) -> list[Path]:
        """The log's other generations that are not open, oldest first."""
        stem, suffix = escape(self._path.stem), escape(self._path.suffix)
        folder, found = self._path.parent, []
        patterns = f"{stem}{suffix}[-._][0-9]*", f"{stem}[-._][0-9][0-9]*{suffix and suffix + '*'}"
        paths = {path for pattern in patterns for path in folder.glob(pattern)}
        paths.update(folder.glob(f"{stem}{suffix}.old"), folder.glob(f"{stem}{suffix}.gz"))
        # zeekctl moves them to a folder for each day, beside `current`.
        paths.update(folder.parent.glob(f"[0-9][0-9][0-9][0-9]-??-??/{patterns[1]}"))
        for path in paths:
            with suppress(OSError):
                status = path.stat()
                if status.st_mtime_ns >= since_ns and path.is_file() and not self._is_open(status):
                    found.append((status.st_mtime_ns, path))
        return [path for _, path in sorted(found)]

    def _add_rotated(self, log: LogFile, *, place: int) -> None:
        """Read a rotated file, unless it has nothing new, like the gzip of one already seen."""
        start = log.start()
        finished = any(mark.matches(start) for mark in self._finished)
        mark = None if finished else self._recover_mark(log)
        if finished or (not mark and any(other.start().startswith(start) for other in self._logs)):
            log.close()
        else:
            log.resume(mark or Mark(header=self._header))
            self._logs.insert(place, log)

    def _is_open(self, status: os.stat_result) -> bool:
        return any(os.path.samestat(status, log.stat()) for log in self._logs)

    def _open(self, path: Path) -> LogFile:
        text = TextReader(self._tally, FLOWS, link_bytes=self._link_bytes, payloads=self._payloads)
        return LogFile(path, text, self._tally, self._clock())

    def _finish(self, log: LogFile, mark: Mark) -> None:
        # Without a row, its first bytes are a header that other files share.
        if mark.row:
            self._finished = [*self._finished, Mark(mark.offset, mark.head)][-_FINISHED_KEPT:]
        log.close()


def _load(position: bytes, source: str) -> _Position:
    what = f"{source}: the stored position"
    try:
        return decode_versioned(msgspec.msgpack.decode, position, _Position, what, _VERSION)
    except msgspec.DecodeError as error:
        raise InputError(f"{what} is damaged: {error}") from None
