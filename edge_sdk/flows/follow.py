"""Follows a live log through rotation, truncation and restarts."""

import gzip
import hashlib
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from glob import escape
from pathlib import Path

import msgspec

from edge_sdk.errors import InputError
from edge_sdk.flows._records import join
from edge_sdk.flows._text import TextReader, decode
from edge_sdk.flows.layout import FLOWS, Batch
from edge_sdk.flows.limits import MAX_LINE_BYTES
from edge_sdk.flows.problems import OnProblem, Tally, log_problem

_VERSION = 1
_HEAD_BYTES = 4096
_BLOCKS_A_POLL = 8
_FINISHED_KEPT = 16
_GRACE_S = 5
"""How long a rotated file must be still, once a newer one has lines, to count as finished."""


class _Mark(msgspec.Struct, frozen=True, array_like=True):
    """How far one file has been read. Its first bytes identify it, even renamed or gzipped."""

    offset: int = 0
    head: bytes = b""
    line: int = 1
    row: int = 0
    header: str = ""

    def fits(self, start: bytes) -> bool:
        return self.head == _digest(start[: self.offset])


class _Position(msgspec.Struct, frozen=True):
    version: int
    modified_ns: int = 0
    reading: tuple[_Mark, ...] = ()
    finished: tuple[_Mark, ...] = ()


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
        self._tally = Tally(str(path), on_problem)
        self._link_bytes = link_bytes
        self._clock = clock
        self._logs: list[_Log] = []
        self._unreadable = False
        stored = _load(position, str(path)) if position else _Position(_VERSION, time.time_ns())
        self._modified_ns = stored.modified_ns
        self._finished = list(stored.finished)
        self._header = stored.reading[-1].header if stored.reading else ""
        self._unfound = [mark for mark in stored.reading if mark.offset]
        if not position:
            # File times are coarse: what was rotated a moment ago must not look new.
            self._modified_ns -= 10**9
            for log in self._open_rotated():
                self._finish(log, log.mark_of_start())

    @property
    def position(self) -> bytes:
        """Just past everything that `poll` has returned; a kilobyte or so."""
        reading = (*self._unfound, *(log.mark() for log in self._logs))
        position = _Position(_VERSION, self._modified_ns, reading, tuple(self._finished))
        return msgspec.msgpack.encode(position)

    @property
    def backlog_bytes(self) -> int:
        return sum(max(log.stat().st_size - log.offset, 0) for log in self._logs)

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
        return join(batches) if batches else None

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
            self._header = self._logs[-1].text.header
        for log in [log for log in self._logs if not log.intact()]:
            self._unfound.append(log.mark())
            self._logs.remove(log)
            log.close()
        live = self._open_live()
        if live or self._unfound:
            for log in self._open_rotated():
                self._adopt(log, is_live=False)
            if live:
                self._adopt(live, is_live=True)
            if self._unfound:
                self._unfound.clear()
                self._tally.say(
                    "was truncated or replaced, and no copy of it was found: "
                    "any lines that had not been read are lost"
                )

    def _open_live(self) -> "_Log | None":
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

    def _open_rotated(self) -> list["_Log"]:
        """The log's other generations that have changed since it was last read, oldest first."""
        stem, suffix = escape(self._path.stem), escape(self._path.suffix)
        folder, found = self._path.parent, []
        patterns = f"{stem}{suffix}[-._]*", f"{stem}[-._][0-9][0-9]*{suffix}*"
        paths = {path for pattern in patterns for path in folder.glob(pattern)}
        # zeekctl moves them to a folder for each day, beside `current`.
        paths.update(folder.parent.glob(f"[0-9][0-9][0-9][0-9]-??-??/{patterns[1]}"))
        for path in paths:
            with suppress(OSError):
                status = path.stat()
                if status.st_mtime_ns >= self._modified_ns and path.is_file():
                    found.append((status.st_mtime_ns, path, status))
        logs = []
        for _, path, status in sorted(found, key=lambda item: item[:2]):
            if not self._is_open(status):
                with suppress(OSError):
                    logs.append(self._open(path))
        return logs

    def _adopt(self, log: "_Log", *, is_live: bool) -> None:
        start = log.start()
        mark = next((mark for mark in self._unfound if mark.fits(start)), None)
        if mark and not (is_live and log.stat().st_size < mark.offset):
            self._unfound.remove(mark)
            log.resume(mark)
        elif is_live or not self._is_copy(start):
            # A writer whose file was truncated under it does not repeat the header.
            log.resume(_Mark(header=self._header))
        else:
            log.close()
            return
        self._logs.append(log)
        if is_live:
            # Older generations are open or finished, and are known by their first bytes.
            self._modified_ns = min(each.stat().st_mtime_ns for each in self._logs)

    def _is_copy(self, start: bytes) -> bool:
        """Whether a rotated file holds nothing new, as the gzip of one already seen does."""
        return any(mark.fits(start) for mark in self._finished) or any(
            (other := log.start()) and (other.startswith(start) or start.startswith(other))
            for log in self._logs
        )

    def _is_open(self, status: os.stat_result) -> bool:
        return any(os.path.samestat(status, log.stat()) for log in self._logs)

    def _open(self, path: Path) -> "_Log":
        text = TextReader(self._tally, FLOWS, link_bytes=self._link_bytes)
        return _Log(path, text, self._tally, self._clock())

    def _finish(self, log: "_Log", mark: _Mark) -> None:
        # Without a row, its first bytes are a header that other files share.
        if mark.row:
            self._finished = [*self._finished, _Mark(mark.offset, mark.head)][-_FINISHED_KEPT:]
        log.close()


class _Log:
    """One open generation of the log."""

    def __init__(self, path: Path, text: TextReader, tally: Tally, now: float) -> None:
        self.text = text
        self.offset = 0
        self.still_since = now
        self._tally = tally
        self._raw = path.open("rb", buffering=0)
        self._packed = gzip.GzipFile(fileobj=self._raw) if path.suffix == ".gz" else None
        self._unpacked = b""
        self._head = b""
        self._in_long_line = False

    def stat(self) -> os.stat_result:
        return os.fstat(self._raw.fileno())

    def start(self) -> bytes:
        if not self._packed:
            return os.pread(self._raw.fileno(), _HEAD_BYTES, 0)
        with suppress(zlib.error):
            packed = os.pread(self._raw.fileno(), 4 * _HEAD_BYTES, 0)
            return zlib.decompressobj(wbits=31).decompress(packed, _HEAD_BYTES)
        return b""

    def intact(self) -> bool:
        return bool(self._packed) or (
            self.stat().st_size >= self.offset and self.start().startswith(self._head)
        )

    def mark(self) -> _Mark:
        text = self.text
        return _Mark(self.offset, _digest(self._head), text.line, text.row, text.header)

    def mark_of_start(self) -> _Mark:
        start = self.start()
        return _Mark(len(start), _digest(start), row=len(start.splitlines()) - 1)

    def resume(self, mark: _Mark) -> None:
        self.offset, self._head = mark.offset, self.start()[: mark.offset]
        if mark.header and not self.start().startswith(b"{"):
            list(self.text.feed(mark.header))
        self.text.line, self.text.row = mark.line, mark.row

    def advance(self, batches: list[Batch], *, last: bool = False) -> bool:
        """Add the next block's flows; False if there was no whole line. `last` takes any."""
        block = self._read()
        end = len(block) if last else block.rfind(b"\n") + 1
        lines = block[:end]
        if not end and len(block) >= MAX_LINE_BYTES:
            # NULs are the hole that a writer leaves when its file is truncated under it.
            if not self._in_long_line and block.strip(b"\0"):
                self._tally.damaged(self.text.line, f"is longer than {MAX_LINE_BYTES:,} bytes")
                self._in_long_line = True
            end = len(block)
        elif end and self._in_long_line:
            lines, self._in_long_line = lines.partition(b"\n")[2], False
            self.text.line += 1
            self.text.row += 1
        if self.offset < _HEAD_BYTES:
            self._head += block[: min(end, _HEAD_BYTES - self.offset)]
        self.offset += end
        self._unpacked = self._unpacked[end:]
        if lines := lines.lstrip(b"\0"):
            try:
                batches.extend(self.text.feed(decode(lines)))
            except InputError as error:
                cause = str(error).removeprefix(f"{self._tally.source}: ")
                self._tally.say(cause, lines.count(b"\n"))
            batches += self.text.flush()
        return bool(end)

    def _read(self) -> bytes:
        if not self._packed:
            return os.pread(self._raw.fileno(), MAX_LINE_BYTES, self.offset)
        # An archive can be seen while it is still being written.
        with suppress(EOFError, zlib.error, gzip.BadGzipFile):
            self._packed.seek(self.offset + len(self._unpacked))
            while piece := self._packed.read1(MAX_LINE_BYTES - len(self._unpacked)):
                self._unpacked += piece
        return self._unpacked

    def close(self) -> None:
        self._raw.close()


def _digest(start: bytes) -> bytes:
    return hashlib.blake2b(start, digest_size=16).digest()


def _load(position: bytes, source: str) -> _Position:
    try:
        version = msgspec.msgpack.decode(position, type=dict[str, object]).get("version")
        if version == _VERSION:
            return msgspec.msgpack.decode(position, type=_Position)
    except msgspec.DecodeError as error:
        raise InputError(f"{source}: the stored position is damaged: {error}") from None
    raise InputError(f"{source}: the stored position has version {version!r}; upgrade fedward")
