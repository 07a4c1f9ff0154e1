"""Reads one file or pipe, whatever its format."""

import io
import os
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from select import select as wait_for_io
from typing import TYPE_CHECKING, cast

from edge_sdk.errors import InputError
from edge_sdk.flows._file_types import UNSUPPORTED, is_capture
from edge_sdk.flows._gzip import GZIP_ERRORS, LimitedGzip
from edge_sdk.flows._labels import LabelChoice
from edge_sdk.flows._text_reader import TextReader, decode
from edge_sdk.flows.clock import StreamClock
from edge_sdk.flows.layout import FLOWS, Batch, Layout
from edge_sdk.flows.limits import BLOCK_BYTES, MAX_LINE_BYTES
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import OnProblem, Problem, Tally
from edge_sdk.flows.summary import FeedSummary
from edge_sdk.text import counted

if TYPE_CHECKING:
    from edge_sdk.flows._frames import Frames

Source = str | os.PathLike[str]
Captures = tuple[Source, ...]
"""Capture files that are read as one stream."""

_PIPE_WAIT_S = 0.2


def source_name(source: Source | Captures) -> str:
    if isinstance(source, tuple):
        return f"{source[0]} and {counted(len(source) - 1, 'more capture')}"
    return "standard input" if source == "-" else str(source)


def is_flows(batch: Batch) -> bool:
    """Whether a batch holds canonical flows. A table never keeps its rows' times."""
    return "ts" in batch and "dst_ip" in batch


def report_summary(
    name: str, summary: FeedSummary, on_problem: OnProblem, *, any_read: bool
) -> None:
    notes = summary.notes()
    if summary.passed_over and not any_read:
        raise InputError(f"{name}: holds no flows; {notes['passed over']}")
    for message in notes.values():
        on_problem(Problem(name, message))


class FlowFile:
    """One file's batches.

    Attributes:
        text: Its text reader, whose `layout` is known once the first batch has been read.
    """

    def __init__(
        self,
        path: Source,
        layout: Layout | None,
        on_problem: OnProblem,
        *,
        training: LabelChoice | None = None,
        link_bytes: int | None = None,
        payloads: PayloadReader | None = None,
        summary: FeedSummary | None = None,
        block_bytes: int = BLOCK_BYTES,
    ) -> None:
        self.tally = Tally(source_name(path), on_problem, summary=summary)
        self.text = TextReader(
            self.tally, layout, training=training, link_bytes=link_bytes, payloads=payloads
        )
        self._payloads = payloads
        self._block_bytes = block_bytes
        self.ends_mid_line = False
        self._path = str(path)
        self._on_problem = on_problem
        self._training = training is not None
        self._gzip_ends_early = False

    def __iter__(self) -> Generator[Batch, None, None]:
        blocks = self._blocks()
        first = next(blocks, b"")
        for magics, advice in UNSUPPORTED.items():
            if first.startswith(magics):
                raise InputError(f"{self.tally.source}: {advice}")
        if is_capture(first):
            from edge_sdk.flows._capture_files import flows_of  # a log does not pay for this

            yield from flows_of(
                self.frames(chain([first], blocks)), self._packet_tally(), self._payloads
            )
        else:
            yield from self._read_text(chain([first], blocks))

    def is_capture(self) -> bool:
        return is_capture(next(self._blocks(), b""))

    def texts(self) -> Iterator[str]:
        return map(decode, _whole_lines(self._blocks(), self.tally.source))

    def _blocks(self) -> Iterator[bytes]:
        """The file's bytes, decompressed if they are gzip."""
        with ExitStack() as stack:
            try:
                raw = (
                    sys.stdin.buffer
                    if self._path == "-"
                    else stack.enter_context(Path(self._path).open("rb"))
                )
            except OSError as error:
                raise InputError(f"{self._path}: {error.strerror}") from error
            file: io.BufferedReader | LimitedGzip = cast(io.BufferedReader, raw)
            live = not raw.seekable()
            if file.peek(2).startswith(b"\x1f\x8b"):
                packed = LimitedGzip(cast(io.BufferedReader, raw), self.tally.source)
                file, live = stack.enter_context(packed), False
            pieces, size = list[bytes](), 0
            try:
                while piece := file.read1(self._block_bytes - size):
                    pieces.append(piece)
                    size += len(piece)
                    # A pipe from a live sensor may not fill a block for hours.
                    paused = live and not wait_for_io([file], [], [], _PIPE_WAIT_S)[0]
                    if paused or size == self._block_bytes:
                        block, pieces, size = b"".join(pieces), [], 0
                        if isinstance(file, LimitedGzip):
                            file.check_expansion(block)
                        yield block
            except GZIP_ERRORS as error:
                self._gzip_ends_early = True
                what = "cut off" if isinstance(error, EOFError) else "damaged"
                self.tally.warn(f"the gzip file is {what}; read what comes before that")
            if pieces:
                yield b"".join(pieces)

    def frames(self, blocks: Iterable[bytes] | None = None) -> "Iterator[Frames]":
        from edge_sdk.flows._capture_files import read_frames

        source = self.tally.source
        if self._training:
            raise InputError(f"{source}: is a capture, which has no labels")
        if (layout := self.text.layout) and layout.name != FLOWS.name:
            raise InputError(
                f"{source}: is a capture, but the detector reads a table ({layout.name})"
            )
        return read_frames(blocks or self._blocks(), self.tally)

    def first_packet_time(self) -> float:
        from edge_sdk.flows._capture_files import first_time

        return first_time(self.frames())

    def flows_of_files(self, files: "Iterable[tuple[float, FlowFile]]") -> Iterator[Batch]:
        """The flows of several captures, each given with its `first_packet_time`."""
        from edge_sdk.flows._capture_files import flows_of, merge_frames, repair_times

        merged = merge_frames([(began, file.frames()) for began, file in files])
        # A packet at the edge of a file has neighbours on both sides only after the merge.
        return flows_of(repair_times(merged, tally := self._packet_tally()), tally, self._payloads)

    def _packet_tally(self) -> Tally:
        source, summary = self.tally.source, self.tally.summary
        return Tally(source, self._on_problem, record="packet", place="packet", summary=summary)

    def _read_text(self, blocks: Iterable[bytes]) -> Iterator[Batch]:
        any_rows, clock = False, StreamClock(self.tally.summary)
        for batch in self._parse_text(blocks):
            any_rows = True
            yield clock.correct(batch) if is_flows(batch) else batch
        if self.tally.count and not any_rows:
            raise InputError(f"{self.tally.source}: has no usable row; {self.tally.first}")
        if self.text.side.kinds and not (any_rows or self.tally.summary.passed_over):
            raise InputError(f"{self.tally.source}: {self.text.side.why_no_flows}")
        self.tally.report()

    def _parse_text(self, blocks: Iterable[bytes]) -> Iterator[Batch]:
        texts: Iterable[tuple[str, bool]] = (
            (decode(lines), lines.endswith((b"\n", b"\r")))
            for lines in _whole_lines(blocks, self.tally.source)
        )
        later = None
        if self._training:
            texts = list(texts)
            later = [text for text, _ in texts[1:]]
        for text, ended in texts:
            if not ended and self._gzip_ends_early:
                break
            damaged, self.ends_mid_line = self.tally.count, not ended
            yield from self.text.feed(text, later=later)
            if not ended and self.tally.count > damaged:
                self.tally.warn("is cut off in its last row; read what comes before that")
        yield from self.text.flush()
        if not self.text.recognised:
            raise InputError(f"{self.tally.source}: {self.text.side.why_no_flows or 'is empty'}")


def _whole_lines(blocks: Iterable[bytes], source: str) -> Iterator[bytes]:
    """Blocks that end at a line break, and then the last line if it has no line break."""
    rest = b""
    for block in blocks:
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1
        if len(rest) + (block.find(b"\n") + 1 if end else len(block)) > MAX_LINE_BYTES:
            raise InputError(
                f"{source}: has a line longer than the limit, {MAX_LINE_BYTES:,} bytes"
            )
        if end:
            yield rest + memoryview(block)[:end]
            rest = b""
        rest += block[end:]
    if rest:
        yield rest
