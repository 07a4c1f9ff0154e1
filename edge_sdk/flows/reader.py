"""Reads files, folders and standard input, whatever their format."""

import gzip
import io
import math
import os
import sys
import zlib
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from select import select as wait_for_io
from typing import cast

import numpy as np

from edge_sdk.errors import InputError
from edge_sdk.flows._capture_files import first_time, flows_of, flows_of_files, read_frames
from edge_sdk.flows._duplicates import Duplicates
from edge_sdk.flows._folders import SkippedFiles, files_in, first_end, merge
from edge_sdk.flows._frames import SECOND, Frames
from edge_sdk.flows._labels import BENIGN_WORDS, LabelChoice, normalise_label
from edge_sdk.flows._open_connections import INTERIM_NAME, OpenConnections
from edge_sdk.flows._pcap import is_capture
from edge_sdk.flows._side_logs import SideFiles, latest_end
from edge_sdk.flows._text_reader import TextReader, decode
from edge_sdk.flows.announcements import OnAnnouncement
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.clock import StreamClock
from edge_sdk.flows.layout import BENIGN, FLOWS, Batch, Layout
from edge_sdk.flows.limits import BLOCK_BYTES, GZIP_UNCHECKED_BYTES, MAX_GZIP_RATIO, MAX_LINE_BYTES
from edge_sdk.flows.names import NameTable
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import OnProblem, Problem, Tally, log_problem
from edge_sdk.flows.summary import FeedSummary
from edge_sdk.text import counted, listed

Source = str | os.PathLike[str]
Captures = tuple[Source, ...]
"""Capture files that are read as one stream."""

_PIPE_WAIT_S = 0.2
_PEEK_BYTES = 1 << 15
_UNSUPPORTED = {
    (b"\x0c\xa5", b"\xa5\x0c"): "is a binary nfdump file: convert it with nfdump -r FILE -o csv",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook or a zip file: save or unpack it as CSV",
    (b"\xfd7zXZ", b"BZh91AY", b"\x28\xb5\x2f\xfd"): "is compressed, but not by gzip: unpack it",
    (b"PAR1",): "is a Parquet file: save it as CSV",
}


def read_flows(
    source: Source | Captures,
    layout: Layout | None = None,
    *,
    on_problem: OnProblem = log_problem,
    link_bytes: int | None = None,
    names: NameTable | None = None,
    on_announcement: OnAnnouncement | None = None,
    payloads: bool = True,
    summary: FeedSummary | None = None,
) -> Iterator[Batch]:
    """Stream a file or "-" as batches in file order, or a folder's logs in time order.

    Every batch has `row`, each record's number in its file, and `label` if the file has labels.

    Args:
        layout: The columns that a detector needs. Without it, a sensor's file gives canonical
            flows and a table gives its own columns.
        on_problem: Called once per file for its damaged rows, and if a file is cut off.
        link_bytes: The link header's size, for sensors that count it. By default it is
            Ethernet's 14, or 0 if the file's packets are too small for that.
        names: Give the same table for all the files of one stream.
        on_announcement: Called with what devices say of themselves.
        payloads: Whether to read names and announcements, from packets or a sensor's records.
        summary: An empty one, to count the records that were left out or repaired.

    Raises:
        InputError: The source cannot be read, lacks what the layout needs, or has records of
            which none is a flow.
    """
    name, summary = source_name(source), FeedSummary() if summary is None else summary
    reader = PayloadReader(names, on_announcement) if payloads else None
    beside = SideFiles(
        source[0] if isinstance(source, tuple) else source, _texts, reader, on_problem
    )
    file = partial(
        _File, on_problem=on_problem, link_bytes=link_bytes, payloads=reader, summary=summary
    )
    batches: Iterable[Batch]
    if isinstance(source, tuple):
        peek = partial(file, layout=layout, on_problem=lambda _: None, block_bytes=_PEEK_BYTES)
        starts = [(first_time(peek(path).frames()), file(path, layout).frames()) for path in source]
        batches = file(name, layout).flows_of_files(starts)
    elif source != "-" and Path(source).is_dir():
        side_logs = {path.resolve() for path in beside.paths}
        batches = _read_folder(
            Path(source), partial(file, layout=layout or FLOWS), on_problem, side_logs
        )
    else:
        batches = file(source, layout)
    any_read = False
    for batch in _each_flow_once(batches, summary, live=source == "-"):
        if len(batch["row"]):
            any_read = True
            if reader and _is_flows(batch):
                beside.read_until(latest_end(batch))
                batch = reader.names.name_flows(batch)
            yield batch
    if reader:
        beside.read_until(math.inf)
        reader.report(Tally(name, on_problem))
    _report(name, summary, on_problem, any_read=any_read)


def _texts(path: Path, on_problem: OnProblem) -> Iterator[str]:
    return map(decode, _whole_lines(_File(path, None, on_problem)._blocks(), str(path)))


def as_streams(sources: Iterable[Source]) -> Iterator[Source | Captures]:
    """Join the capture files that follow each other, so that no connection is cut between them."""

    def is_capture_file(source: Source) -> bool:
        is_file = source != "-" and os.path.isfile(source)  # noqa: PTH113 (it never raises)
        return is_file and _File(source, None, lambda _: None).is_capture()

    for are_captures, group in groupby(sources, is_capture_file):
        run = tuple(group)
        yield from [run] if are_captures and len(run) > 1 else run


def source_name(source: Source | Captures) -> str:
    if isinstance(source, tuple):
        return f"{source[0]} and {counted(len(source) - 1, 'more capture')}"
    return "standard input" if source == "-" else str(source)


def _is_flows(batch: Batch) -> bool:
    """Whether a batch holds canonical flows. A table never keeps its rows' times."""
    return "ts" in batch and "dst_ip" in batch


def _report(name: str, summary: FeedSummary, on_problem: OnProblem, *, any_read: bool) -> None:
    notes = summary.notes()
    if summary.passed_over and not any_read:
        raise InputError(f"{name}: holds no flows; {notes['passed over']}")
    for message in notes.values():
        on_problem(Problem(name, message))


def _each_flow_once(
    batches: Iterable[Batch], summary: FeedSummary, *, live: bool
) -> Iterator[Batch]:
    connections, duplicates = OpenConnections(summary, live=live), Duplicates(summary)
    for batch in batches:
        # A capture's duplicates are removed as packets.
        text = batches.text if isinstance(batches, _File) else None
        if _is_flows(batch) and not (text and (text.is_canonical or not text.recognised)):
            yield from map(duplicates.remove, connections.count_once(batch))
        else:
            yield batch
    yield from map(duplicates.remove, connections.flush())


def _read_folder(
    folder: Path,
    open_file: Callable[..., "_File"],
    on_problem: OnProblem,
    side_logs: Container[Path],
) -> Iterator[Batch]:
    skipped = SkippedFiles(folder)
    files: list[tuple[float, Iterable[Batch]]] = []
    captures: list[tuple[int, Iterator[Frames]]] = []
    for path in files_in(folder, skipped.add):
        if path.resolve() in side_logs:
            continue
        start = open_file(
            path, on_problem=lambda _: None, payloads=None, summary=None, block_bytes=_PEEK_BYTES
        )
        try:
            if start.is_capture():
                captures.append((first_time(start.frames()), open_file(path).frames()))
                continue
            with closing(iter(start)) as batches:
                first = next(batches, None)
        except InputError as error:  # Sensors keep other logs beside their flow logs.
            skipped.add(path, str(error))
            continue
        # Interim records come first, so that each is known when its final record is read.
        in_order = first and _is_flows(first) and not INTERIM_NAME.search(path.name)
        file = open_file(path)
        files.append((first_end(first) if first and in_order else -np.inf, file))
    if captures:
        began = min(time for time, _ in captures) / SECOND
        files.append((began, open_file(folder).flows_of_files(captures)))
    if not files:
        raise InputError("; ".join([f"{folder}: holds no flow logs", *skipped.messages()[:1]]))
    for place, flows in files:
        if place == -np.inf:
            yield from flows
    # Each file is dropped once it has been read, with all that its reader remembers.
    ordered = [(place, iter(file)) for place, file in files if place > -np.inf]
    files.clear()
    yield from merge(ordered)
    for message in skipped.messages():
        on_problem(Problem(str(folder), message))


def read_labelled(
    paths: Iterable[Source],
    *,
    label: str | None = None,
    benign: Sequence[str] = (),
    layout: Layout | None = None,
    on_problem: OnProblem = log_problem,
) -> tuple[Layout, Batch]:
    """Read whole files to train or test on, with `label` and `file`, the index into `paths`.

    Args:
        label: The label column, where it is not obvious.
        benign: Its benign values, where they are not obvious.
        layout: The training files' layout, when these are the test files.

    Raises:
        InputError: A file is empty, unlabelled or unlike the first, or no row is benign.
    """
    choice, testing = LabelChoice(label, benign), layout is not None
    batches = []
    sources: list[str] = []
    for index, source in enumerate(paths):
        for path in _labelled_files(source, on_problem):
            file = _File(path, layout, on_problem, training=choice)
            try:
                batch = _labelled_rows(file, on_problem)
            except InputError as error:
                if testing or not sources or file.text.recognised:
                    raise
                raise InputError(f"{error} (all files must be like {sources[0]})") from error
            batches.append({**batch, "file": np.full(len(batch["row"]), index, np.int64)})
            sources.append(str(path))
            layout = file.text.layout
    if layout is None or not batches:
        raise InputError("no labelled files were given")
    rows = concatenate(batches, fill_missing=True)

    absent = [value for value in benign if normalise_label(value) not in choice.seen]
    if testing and len(absent) < len(benign):
        absent = []
    if absent or not (testing or BENIGN in rows["label"]):
        cause = f"no row has the label {listed(absent)}" if absent else "no row is benign"
        raise InputError(
            f"{', '.join(sources)}: {cause}; the classes are {listed(sorted(set(rows['label'])))}: "
            "add harmless rows, or name their label with --benign"
        )
    return layout, rows


def _labelled_files(source: Source, on_problem: OnProblem) -> Sequence[Source]:
    if not Path(source).is_dir():
        return [source]
    skipped, paths = SkippedFiles(Path(source)), []
    for path in files_in(Path(source), skipped.add):
        if INTERIM_NAME.search(path.name):
            skipped.add(path, "holds interim records, which conn.log counts again")
        else:
            paths.append(path)
    for message in skipped.messages():
        on_problem(Problem(str(source), message))
    return paths


def _labelled_rows(file: "_File", on_problem: OnProblem) -> Batch:
    source = file.tally.source
    batches = list(file)
    _report(source, file.tally.summary, on_problem, any_read=bool(batches))
    if not batches:
        raise InputError(f"{source}: has no rows")
    batch = concatenate(batches, fill_missing=True)
    batch.pop("interim", None)
    if "label" not in batch:
        raise InputError(f"{source}: found no label column: name it with --label")
    labels, last = batch["label"], batch["label"][-1]
    if (
        file.ends_mid_line
        and last
        and last not in labels[:-1]
        and any(whole != last and whole.startswith(last) for whole in {*labels, *BENIGN_WORDS})
    ):
        file.tally.warn("is cut off in its last row's label; read what comes before that row", 1)
        batch = select(batch, slice(-1))
    labelled = batch["label"] != ""
    if not labelled.any():
        raise InputError(f"{source}: none of its rows has a label")
    if unlabelled := int((~labelled).sum()):
        file.tally.warn(f"left out {counted(unlabelled, 'row')} with no label", unlabelled)
        return select(batch, labelled)
    return batch


class _File:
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
        for magics, advice in _UNSUPPORTED.items():
            if first.startswith(magics):
                raise InputError(f"{self.tally.source}: {advice}")
        if is_capture(first):
            yield from flows_of(
                self.frames(chain([first], blocks)), self._packet_tally(), self._payloads
            )
        else:
            yield from self._read_text(chain([first], blocks))

    def is_capture(self) -> bool:
        return is_capture(next(self._blocks(), b""))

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
            file: io.BufferedReader | gzip.GzipFile = cast(io.BufferedReader, raw)
            live = not raw.seekable()
            if file.peek(2).startswith(b"\x1f\x8b"):
                file, live = stack.enter_context(gzip.GzipFile(fileobj=raw)), False
            block = bytearray()
            try:
                while piece := file.read1(self._block_bytes - len(block)):
                    block += piece
                    # A pipe from a live sensor may not fill a block for hours.
                    paused = live and not wait_for_io([file], [], [], _PIPE_WAIT_S)[0]
                    if paused or len(block) == self._block_bytes:
                        if file is not raw and raw.seekable():
                            self._check_expansion(block, file.tell(), raw.tell())
                        yield bytes(block)
                        block.clear()
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                self._gzip_ends_early = True
                what = "cut off" if isinstance(error, EOFError) else "damaged"
                self.tally.warn(f"the gzip file is {what}; read what comes before that")
            if block:
                yield bytes(block)

    def _check_expansion(self, block: bytearray, unpacked: int, packed: int) -> None:
        """No sensor writes megabytes of nearly empty lines, but a few kilobytes of gzip can."""
        is_bomb = unpacked > max(GZIP_UNCHECKED_BYTES, MAX_GZIP_RATIO * packed)
        if is_bomb and (not block.strip() or 16 * block.count(b"\n") > len(block)):
            raise InputError(
                f"{self._path}: unpacks to over {MAX_GZIP_RATIO} times its size, in lines too short"
                " to be records"
            )

    def frames(self, blocks: Iterable[bytes] | None = None) -> Iterator[Frames]:
        source = self.tally.source
        if self._training:
            raise InputError(f"{source}: is a capture, which has no labels")
        if (layout := self.text.layout) and layout.name != FLOWS.name:
            raise InputError(
                f"{source}: is a capture, but the detector reads a table ({layout.name})"
            )
        return read_frames(blocks or self._blocks(), self.tally)

    def flows_of_files(self, files: Iterable[tuple[int, Iterator[Frames]]]) -> Iterator[Batch]:
        return flows_of_files(files, self._packet_tally(), self._payloads)

    def _packet_tally(self) -> Tally:
        source, summary = self.tally.source, self.tally.summary
        return Tally(source, self._on_problem, record="packet", place="packet", summary=summary)

    def _read_text(self, blocks: Iterable[bytes]) -> Iterator[Batch]:
        any_rows, clock = False, StreamClock(self.tally.summary)
        for batch in self._parse_text(blocks):
            any_rows = True
            yield clock.correct(batch) if _is_flows(batch) else batch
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
            yield rest + block[:end]
            rest = b""
        rest += block[end:]
    if rest:
        yield rest
