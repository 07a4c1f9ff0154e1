"""Paths, folders and standard input to blocks of bytes."""

import gzip
import io
import re
import select
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from edge_sdk.errors import InputError
from edge_sdk.flows.limits import BLOCK_BYTES, MAX_LINE_BYTES
from edge_sdk.flows.problems import Tally

_PIPE_WAIT_S = 0.2
_ADVICE = {
    (b"\x0c\xa5", b"\xa5\x0c"): "is a binary nfdump file: convert it with nfdump -r FILE -o csv",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook or a zip file: save or unpack it as CSV",
    (b"\xfd7zXZ", b"BZh91AY", b"\x28\xb5\x2f\xfd"): "is compressed, but not by gzip: unpack it",
    (b"PAR1",): "is a Parquet file: save it as CSV",
}


class Blocks:
    """A file's bytes, unpacked if they are gzip. `cut_off` is set if those end early."""

    def __init__(self, path: str, tally: Tally) -> None:
        self.cut_off = False
        self._path = path
        self._tally = tally

    def __iter__(self) -> Iterator[bytes]:
        with ExitStack() as stack:
            if self._path == "-":
                file = sys.stdin.buffer
            else:
                try:
                    file = stack.enter_context(Path(self._path).open("rb"))
                except OSError as error:
                    raise InputError(f"{self._path}: {error.strerror}") from error
            raw = cast(io.BufferedReader, file)
            if raw.peek(2).startswith(b"\x1f\x8b"):
                yield from self._read(stack.enter_context(gzip.GzipFile(fileobj=raw)), live=False)
            else:
                yield from self._read(raw, live=not raw.seekable())

    def _read(self, file: io.BufferedIOBase, *, live: bool) -> Iterator[bytes]:
        block = bytearray()
        try:
            while piece := file.read1(BLOCK_BYTES - len(block)):
                block += piece
                # A pipe from a live sensor may not fill a block for hours.
                paused = live and not select.select([file], [], [], _PIPE_WAIT_S)[0]
                if paused or len(block) == BLOCK_BYTES:
                    yield bytes(block)
                    block.clear()
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.cut_off = True
            what = "cut off" if isinstance(error, EOFError) else "damaged"
            self._tally.say(f"the gzip file is {what}; read what comes before that")
        if block:
            yield bytes(block)


def refuse_binary(start: bytes, source: str) -> None:
    for magics, advice in _ADVICE.items():
        if start.startswith(magics):
            raise InputError(f"{source}: {advice}")


def whole_lines(blocks: Iterable[bytes], source: str) -> Iterator[bytes]:
    """Blocks that end where a line does; then the last line, if it has no end."""
    rest = b""
    for block in blocks:
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1
        if len(rest) + (block.find(b"\n") + 1 if end else len(block)) > MAX_LINE_BYTES:
            raise InputError(
                f"{source}: has a line longer than the limit, {MAX_LINE_BYTES:,} bytes"
            )
        if end:
            yield rest + block[:end]
            rest = b""
        rest += block[end:]
    if rest:
        yield rest


def files_in(folder: Path) -> list[Path]:
    """A folder's files, oldest first as far as their names tell."""
    paths = [
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        # Zeek's interim records of open connections, which conn.log counts again at their end.
        and not path.name.startswith("open_conn")
    ]
    return sorted(paths, key=_age)


def _age(path: Path) -> tuple[object, ...]:
    stem, generation = path.name.removesuffix(".gz"), 0
    # logrotate counts up with age (eve.json.2), and the live file has no number or date at all.
    if counted := re.fullmatch(r"(.*[a-z])\.([0-9]{1,3})", stem):
        stem, generation = counted[1], int(counted[2])
    place = str(path.parent / stem)
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), place)
    return not re.search(r"\d", stem), padded, -generation
