"""Reads one generation of a followed log, from any place in it."""

import gzip
import hashlib
import io
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from edge_sdk.errors import InputError
from edge_sdk.flows._gzip import GZIP_ERRORS, LimitedGzip
from edge_sdk.flows._text_reader import TextReader, decode
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import FOLLOWED_BYTES, MAX_LINE_BYTES
from edge_sdk.flows.problems import Tally

_HEAD_BYTES = 4096


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """How far one file has been read. Its first bytes identify it, even renamed or gzipped."""

    offset: int = 0
    head: bytes = b""
    line: int = 1
    row: int = 0
    header: str = ""

    def matches(self, start: bytes) -> bool:
        return self.head == _digest(start[: self.offset])


class LogFile:
    """One generation of a followed log: the live file, a renamed one, a copy or its gzip."""

    def __init__(self, path: Path, text: TextReader, tally: Tally, now: float) -> None:
        self.text = text
        self.offset = 0
        self.idle_since = now
        self._tally = tally
        self._raw = path.open("rb", buffering=0)
        self._gzip = LimitedGzip(self._raw, path.name) if path.suffix == ".gz" else None
        self._is_refused = False
        self._decompressed = b""
        self._head = b""
        self._in_long_line = False
        self._header = ""

    @property
    def backlog_bytes(self) -> int:
        return max(self.stat().st_size - self.offset, 0)

    def stat(self) -> os.stat_result:
        return os.fstat(self._raw.fileno())

    def start(self) -> bytes:
        if not self._gzip:
            return os.pread(self._raw.fileno(), _HEAD_BYTES, 0)
        # It may have several members, or still be growing.
        start, packed = b"", io.BytesIO(os.pread(self._raw.fileno(), 4 * _HEAD_BYTES, 0))
        with suppress(*GZIP_ERRORS), gzip.GzipFile(fileobj=packed) as file:
            while piece := file.read1(_HEAD_BYTES - len(start)):
                start += piece
        return start

    def contains(self, mark: Mark) -> bool:
        """Whether this file has the bytes that were read up to `mark`."""
        long_enough = self._gzip is not None or self.stat().st_size >= mark.offset
        return long_enough and mark.matches(self.start())

    def mark(self) -> Mark:
        text = self.text
        return Mark(
            self.offset, _digest(self._head), text.line, text.row, text.header or self._header
        )

    def mark_of_start(self) -> Mark:
        start = self.start()
        return Mark(len(start), _digest(start), row=len(start.splitlines()[1:]))

    def resume(self, mark: Mark) -> None:
        self.offset, self._head = mark.offset, self.start()[: mark.offset]
        self._header = mark.header
        self.text.line, self.text.row = mark.line, mark.row

    def advance(self, batches: list[Batch], *, last: bool = False) -> bool:
        """Add the next block's flows; False if it had no whole line. `last` ends a partial one."""
        block = self._read(FOLLOWED_BYTES)
        if len(block) == FOLLOWED_BYTES and b"\n" not in block:
            block = self._read(MAX_LINE_BYTES)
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
        self._decompressed = self._decompressed[end:]
        if lines := lines.lstrip(b"\0"):
            try:
                batches += self._convert(decode(lines))
            except InputError as error:
                cause = str(error).removeprefix(f"{self._tally.source}: ")
                self._tally.warn(cause, lines.count(b"\n"))
            batches += self.text.flush()
        return bool(end)

    def _convert(self, lines: str) -> list[Batch]:
        try:
            return list(self.text.feed(lines))
        except InputError:
            if self.text.recognised or not self._header:
                raise
        # These lines are far below their header, or their writer's file was truncated under it.
        self.text.line -= 1
        return list(self.text.feed(self._header + lines))

    def _read(self, size: int) -> bytes:
        if not self._gzip:
            return os.pread(self._raw.fileno(), size, self.offset)
        if self._is_refused:
            return b""
        # An archive can be seen while it is still being written.
        with suppress(*GZIP_ERRORS):
            self._gzip.seek(self.offset + len(self._decompressed))
            while piece := self._gzip.read1(max(size - len(self._decompressed), 0)):
                self._decompressed += piece
        try:
            self._gzip.check_expansion(self._decompressed)
        except InputError as error:
            self._tally.warn(f"{error}; the rest of it is not read")
            self._is_refused, self._decompressed = True, b""
        return self._decompressed[:size]

    def close(self) -> None:
        self._raw.close()


def _digest(start: bytes) -> bytes:
    return hashlib.blake2b(start, digest_size=16).digest()
