"""Unpacks gzip from a file or a pipe, within the limit on how far it may expand."""

import gzip
import io
import zlib

from edge_sdk.errors import InputError
from edge_sdk.flows.limits import GZIP_UNCHECKED_BYTES, MAX_GZIP_RATIO

GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)

_SHORTEST_RECORD = 16


class _Counted:
    """Knows how far it has read, which a pipe cannot tell."""

    def __init__(self, file: io.BufferedReader | io.FileIO) -> None:
        self._file, self.offset = file, 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.offset += len(data)
        return data

    def seek(self, offset: int) -> int:
        self.offset = self._file.seek(offset)
        return self.offset


class LimitedGzip(gzip.GzipFile):
    """No sensor writes megabytes of nearly empty lines, but a few kilobytes of gzip can."""

    def __init__(self, file: io.BufferedReader | io.FileIO, source: str) -> None:
        self._packed, self._source = _Counted(file), source
        super().__init__(fileobj=self._packed, mode="rb")

    def check_expansion(self, block: bytes | bytearray) -> None:
        """Raises `InputError` if the block that was read last is past the limit."""
        is_bomb = self.tell() > max(GZIP_UNCHECKED_BYTES, MAX_GZIP_RATIO * self._packed.offset)
        if is_bomb and (not block.strip() or _SHORTEST_RECORD * block.count(b"\n") > len(block)):
            raise InputError(
                f"{self._source}: unpacks to over {MAX_GZIP_RATIO} times its size, in lines too"
                " short to be records"
            )
