"""Reads files, folders and standard input, whatever their format."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from edge_sdk.errors import InputError
from edge_sdk.flows._files import Blocks, files_in, refuse_binary, whole_lines
from edge_sdk.flows._labels import BENIGN_WORDS, LabelChoice, tidy
from edge_sdk.flows._pcap import is_capture, read_capture
from edge_sdk.flows._text import TextReader, decode
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.layout import BENIGN, FLOWS, Batch, Layout
from edge_sdk.flows.problems import OnProblem, Problem, Tally, log_problem
from edge_sdk.text import counted, listed

Source = str | os.PathLike[str]


def read_flows(
    source: Source,
    layout: Layout | None = None,
    *,
    on_problem: OnProblem = log_problem,
    link_bytes: int | None = None,
) -> Iterator[Batch]:
    """Stream a file, a folder of rotated logs or "-" as batches, in file order.

    Every batch has `row`, each record's number in its file, and `label` if the file has labels.

    Args:
        layout: The columns that a detector needs. Without it, a sensor's file gives canonical
            flows and a table gives its own columns.
        on_problem: Hears of damaged rows, once a file, and of a file that is cut off.
        link_bytes: The link header's size, for sensors that count it. By default it is
            Ethernet's 14, or 0 if the file's packets are too small for that.

    Raises:
        InputError: The source cannot be read, or lacks what the layout needs.
    """
    if source == "-" or not Path(source).is_dir():
        yield from _File(source, layout, on_problem, link_bytes=link_bytes)
        return
    # Sensors keep other logs beside their flow logs.
    passed_over, any_read = [], False
    for path in files_in(Path(source)):
        started = False
        try:
            for batch in _File(path, layout or FLOWS, on_problem, link_bytes=link_bytes):
                started = True
                yield batch
            any_read = True
        except InputError as error:
            if started:
                raise
            passed_over.append(error)
    if not any_read:
        example = f" ({passed_over[0]})" if passed_over else ""
        raise InputError(f"{source}: holds no flow logs{example}")
    if passed_over:
        message = f"passed over {counted(len(passed_over), 'file')}, such as {passed_over[0]}"
        on_problem(Problem(str(source), message))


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
        benign: Its harmless values, where they are not obvious.
        layout: The training files' layout, when these are the test files.

    Raises:
        InputError: A file is empty, unlabelled or unlike the first, or no row is benign.
    """
    choice, testing = LabelChoice(label, benign), layout is not None
    batches = []
    sources: list[str] = []
    for index, source in enumerate(paths):
        for path in files_in(Path(source)) if Path(source).is_dir() else [source]:
            file = _File(path, layout, on_problem, training=choice)
            try:
                batch = _labelled_rows(file)
            except InputError as error:
                if testing or not sources or file.layout_fits:
                    raise
                raise InputError(f"{error} (all files must be like {sources[0]})") from error
            batches.append({**batch, "file": np.full(len(batch["row"]), index, np.int64)})
            sources.append(str(path))
            layout = file.layout
    if layout is None or not batches:
        raise InputError("no labelled files were given")
    rows = concatenate(batches, fill_missing=True)

    absent = [value for value in benign if tidy(value) not in choice.seen]
    if testing and len(absent) < len(benign):
        absent = []
    if absent or not (testing or BENIGN in rows["label"]):
        cause = f"no row has the label {listed(absent)}" if absent else "no row is benign"
        raise InputError(
            f"{', '.join(sources)}: {cause}; the classes are {listed(sorted(set(rows['label'])))}: "
            "add harmless rows, or name their label with --benign"
        )
    return layout, rows


def _labelled_rows(file: "_File") -> Batch:
    source = file.tally.source
    batches = list(file)
    if not batches:
        raise InputError(f"{source}: has no rows")
    batch = concatenate(batches, fill_missing=True)
    if "label" not in batch:
        raise InputError(f"{source}: found no label column: name it with --label")
    labels, last = batch["label"], batch["label"][-1]
    if (
        file.ends_mid_line
        and last
        and last not in labels[:-1]
        and any(whole != last and whole.startswith(last) for whole in {*labels, *BENIGN_WORDS})
    ):
        file.tally.say("is cut off in its last row's label; read what comes before that row", 1)
        batch = select(batch, slice(-1))
    labelled = batch["label"] != ""
    if not labelled.any():
        raise InputError(f"{source}: none of its rows has a label")
    if unlabelled := int((~labelled).sum()):
        file.tally.say(f"left out {counted(unlabelled, 'row')} with no label", unlabelled)
        return select(batch, labelled)
    return batch


class _File:
    """One file's batches. Its `layout` is known once the first has come."""

    def __init__(
        self,
        path: Source,
        layout: Layout | None,
        on_problem: OnProblem,
        *,
        training: LabelChoice | None = None,
        link_bytes: int | None = None,
    ) -> None:
        self.tally = Tally("standard input" if path == "-" else str(path), on_problem)
        self._blocks = Blocks(str(path), self.tally)
        self._text = TextReader(self.tally, layout, training=training, link_bytes=link_bytes)
        self._on_problem = on_problem
        self.ends_mid_line = False
        self._whole = training is not None

    @property
    def layout(self) -> Layout | None:
        return self._text.layout

    @property
    def layout_fits(self) -> bool:
        return self._text.recognised

    def __iter__(self) -> Iterator[Batch]:
        blocks = iter(self._blocks)
        first = next(blocks, b"")
        refuse_binary(first, self.tally.source)
        blocks = chain([first], blocks)
        if is_capture(first):
            yield from self._read_capture(blocks)
            return
        any_rows = False
        for batch in self._read_text(blocks):
            any_rows = True
            yield batch
        if self.tally.count and not any_rows:
            raise InputError(f"{self.tally.source}: has no usable row; {self.tally.first}")
        self.tally.report()

    def _read_capture(self, blocks: Iterable[bytes]) -> Iterator[Batch]:
        source = self.tally.source
        if self._whole:
            raise InputError(f"{source}: is a capture, which has no labels")
        if self.layout and self.layout.name != FLOWS.name:
            raise InputError(
                f"{source}: is a capture, but the detector reads a table ({self.layout.name})"
            )
        packets = Tally(source, self._on_problem, record="packet", place="packet")
        yield from read_capture(blocks, packets)
        packets.report()

    def _read_text(self, blocks: Iterable[bytes]) -> Iterator[Batch]:
        texts: Iterable[tuple[str, bool]] = (
            (decode(lines), lines.endswith((b"\n", b"\r")))
            for lines in whole_lines(blocks, self.tally.source)
        )
        later = None
        if self._whole:
            texts = list(texts)
            later = [text for text, _ in texts[1:]]
        for text, ended in texts:
            if not ended and self._blocks.cut_off:
                break
            damaged, self.ends_mid_line = self.tally.count, not ended
            yield from self._text.feed(text, later=later)
            if not ended and self.tally.count > damaged:
                self.tally.say("is cut off in its last row; read what comes before that")
        yield from self._text.flush()
        if not self._text.recognised:
            raise InputError(f"{self.tally.source}: is empty")
