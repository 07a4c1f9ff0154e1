"""Follows a live log through rotation, truncation and restarts."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from glob import escape
from pathlib import Path

import msgspec

from edge_sdk.errors import InputError, decode_versioned
from edge_sdk.flows._log_file import LogFile, Mark
from edge_sdk.flows._pcap import is_capture
from edge_sdk.flows._text import TextReader
from edge_sdk.flows.batches import concatenate
from edge_sdk.flows.layout import FLOWS, Batch
from edge_sdk.flows.problems import OnProblem, Tally, log_problem

_VERSION = 1
_BLOCKS_A_POLL = 8
_FINISHED_KEPT = 16
_GRACE_S = 5
"""How long a rotated file must be still, once a newer one has lines, to count as finished."""


class _Position(msgspec.Struct, frozen=True):
    version: int
    modified_ns: int = 0
    reading: tuple[Mark, ...] = ()
    finished: tuple[Mark, ...] = ()


class LogFollower:
    """A sensor's log as it grows. Nothing blocks; use it from one thread.

    A new follower starts at the top of the file, which need not exist yet. Store `position`
    together with what you made of each batch, and a follower that is given it goes on from
    there, first through whatever was rotated in the meantime.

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
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._path = Path(path).absolute()
        if self._path.exists() and not self._path.is_file():
            raise InputError(f"{path}: only a regular file can be followed")
        with suppress(OSError), self._path.open("rb") as file:
            if is_capture(file.read(4)):
                raise InputError(f"{path}: a capture cannot be followed: use `fedward detect`")
        self._tally = Tally(str(path), on_problem)
        self._link_bytes = link_bytes
        self._clock = clock
        self._logs: list[LogFile] = []
        self._unreadable = False
        stored = _load(position, str(path)) if position else _Position(_VERSION, time.time_ns())
        self._modified_ns = stored.modified_ns
        self._finished = list(stored.finished)
        self._header = stored.reading[-1].header if stored.reading else ""
        self._unfound = [mark for mark in stored.reading if mark.offset]
        if not position:
            # File times are coarse, and compressing an old generation can make it look new.
            for path in self._rotated(since_ns=0)[-_FINISHED_KEPT // 2 :]:
                with suppress(OSError):
                    log = self._open(path)
                    self._finish(log, log.mark_of_start())
            self._modified_ns -= 10**9

    @property
    def position(self) -> bytes:
        """Just past everything that `poll` has returned; a kilobyte or so."""
        reading = (*self._unfound, *(log.mark() for log in self._logs))
        position = _Position(_VERSION, self._modified_ns, reading, tuple(self._finished))
        return msgspec.msgpack.encode(position)

    @property
    def backlog_bytes(self) -> int:
        return sum(log.backlog_bytes for log in self._logs)

    def poll(self) -> Batch | None:
        """The next canonical flows, a few thousand at most, or None if there are none yet."""
        self._look_around()
        batches: list[Batch] = []
        for log in list(self._logs):
            for _ in range(_BLOCKS_A_POLL):
                if batches or not log.advance(batches):
                    break
                log.still_since = self._clock()
            else:
                break
            if batches:
                break
            superseded = log is not self._logs[-1] and self._logs[-1].offset
            if superseded and self._clock() - log.still_since >= _GRACE_S:
                log.advance(batches, last=True)
                self._logs.remove(log)
                self._finish(log, log.mark())
        self._tally.report()
        return concatenate(batches, fill_missing=True) if batches else None

    def close(self) -> None:
        for log in self._logs:
            log.close()

    def __enter__(self) -> "LogFollower":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _look_around(self) -> None:
        """Notice truncation and rotation, and find where unread lines have gone."""
        if self._logs:
            self._header = self._logs[-1].mark().header
        for log in [log for log in self._logs if not log.holds(log.mark())]:
            self._lose(log)
        live = self._open_live()
        # A file that had no rows yet shows no sign of having been copied and truncated since.
        first_rows = any(not log.text.row and log.backlog_bytes for log in self._logs[-1:])
        if not (live or first_rows or self._unfound):
            return
        if live:
            for log in list(self._logs):
                # A longer copy can take a file's name, as under rsync.
                if not log.stat().st_nlink and log.text.row and live.holds(log.mark()):
                    self._lose(log)
            live.resume(self._claim(live) or Mark(header=self._header))
            self._logs.append(live)
        for path in self._rotated(since_ns=self._modified_ns):
            with suppress(OSError):
                self._adopt(self._open(path), place=len(self._logs) - bool(live or first_rows))
        if live:
            # Every generation that has changed since then is now open or finished.
            self._modified_ns = min(log.stat().st_mtime_ns for log in self._logs)
        if self._unfound:
            self._unfound.clear()
            self._tally.say(
                "was truncated or replaced, and no copy of it was found: "
                "any lines that had not been read are lost"
            )

    def _lose(self, log: LogFile) -> None:
        self._unfound.append(log.mark())
        self._logs.remove(log)
        log.close()

    def _claim(self, log: LogFile) -> Mark | None:
        """The place to go on from, if this is a file that was lost."""
        for mark in self._unfound:
            if log.holds(mark):
                self._unfound.remove(mark)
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
                self._tally.say(f"cannot be read: {error.strerror}")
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

    def _adopt(self, log: LogFile, *, place: int) -> None:
        """Read a rotated file, unless it holds nothing new, like the gzip of one already seen."""
        start = log.start()
        finished = any(mark.fits(start) for mark in self._finished)
        mark = None if finished else self._claim(log)
        if finished or (not mark and any(other.start().startswith(start) for other in self._logs)):
            log.close()
        else:
            log.resume(mark or Mark(header=self._header))
            self._logs.insert(place, log)

    def _is_open(self, status: os.stat_result) -> bool:
        return any(os.path.samestat(status, log.stat()) for log in self._logs)

    def _open(self, path: Path) -> LogFile:
        text = TextReader(self._tally, FLOWS, link_bytes=self._link_bytes)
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
