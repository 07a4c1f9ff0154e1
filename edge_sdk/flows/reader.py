"""Reads a file, a folder or standard input as one stream, with its names."""

import math
import os
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from edge_sdk.errors import InputError
from edge_sdk.flows._duplicates import Duplicates
from edge_sdk.flows._folders import SkippedFiles, files_in, first_end, merge_logs
from edge_sdk.flows._open_connections import INTERIM_NAME, OpenConnections
from edge_sdk.flows._side_logs import SideFiles, latest_end
from edge_sdk.flows.announcements import OnAnnouncement
from edge_sdk.flows.batches import chunks
from edge_sdk.flows.flow_file import (
    Captures,
    FlowFile,
    Source,
    is_flows,
    report_summary,
    source_name,
)
from edge_sdk.flows.layout import FLOWS, Batch, Layout
from edge_sdk.flows.limits import SMALL_BLOCK_BYTES
from edge_sdk.flows.names import NameTable
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import OnProblem, Problem, Tally, log_problem
from edge_sdk.flows.summary import FeedSummary

_PEEK_BYTES = 1 << 15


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
        FlowFile, on_problem=on_problem, link_bytes=link_bytes, payloads=reader, summary=summary
    )
    batches: Iterable[Batch]
    if isinstance(source, tuple):
        peek = partial(file, layout=layout, on_problem=lambda _: None, block_bytes=_PEEK_BYTES)
        starts = [(peek(path).first_packet_time(), file(path, layout)) for path in source]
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
        if not len(batch["row"]):
            continue
        any_read = True
        if reader and is_flows(batch):
            for part in chunks(batch):
                beside.read_until(latest_end(part))
                yield reader.names.name_flows(part)
        else:
            yield batch
    if reader:
        beside.read_until(math.inf)
        reader.report(Tally(name, on_problem, summary=summary))
    report_summary(name, summary, on_problem, any_read=any_read)


def _texts(path: Path, on_problem: OnProblem) -> Iterator[str]:
    return FlowFile(path, None, on_problem, block_bytes=SMALL_BLOCK_BYTES).texts()


def as_streams(sources: Iterable[Source]) -> Iterator[Source | Captures]:
    """Join the capture files that follow each other, so that no connection is cut between them."""

    def is_capture_file(source: Source) -> bool:
        is_file = source != "-" and os.path.isfile(source)  # noqa: PTH113 (it never raises)
        return is_file and FlowFile(source, None, lambda _: None).is_capture()

    for are_captures, group in groupby(sources, is_capture_file):
        run = tuple(group)
        yield from [run] if are_captures and len(run) > 1 else run


def _each_flow_once(
    batches: Iterable[Batch], summary: FeedSummary, *, live: bool
) -> Iterator[Batch]:
    connections, duplicates = OpenConnections(summary, live=live), Duplicates(summary)
    for batch in batches:
        # A capture's duplicates are removed as packets.
        text = batches.text if isinstance(batches, FlowFile) else None
        if is_flows(batch) and not (text and (text.is_canonical or not text.recognised)):
            yield from map(duplicates.remove, connections.count_once(batch))
        else:
            yield batch
    yield from map(duplicates.remove, connections.flush())


def _read_folder(
    folder: Path,
    open_file: Callable[..., FlowFile],
    on_problem: OnProblem,
    side_logs: Container[Path],
) -> Iterator[Batch]:
    skipped = SkippedFiles(folder)
    files: list[tuple[float, Iterable[Batch]]] = []
    captures: list[tuple[float, FlowFile]] = []
    for path in files_in(folder, skipped.add):
        if path.resolve() in side_logs:
            continue
        start = open_file(
            path, on_problem=lambda _: None, payloads=None, summary=None, block_bytes=_PEEK_BYTES
        )
        try:
            if start.is_capture():
                captures.append((start.first_packet_time(), open_file(path)))
                continue
            with closing(iter(start)) as batches:
                first = next(batches, None)
        except InputError as error:  # Sensors keep other logs beside their flow logs.
            skipped.add(path, str(error))
            continue
        # Interim records come first, so that each is known when its final record is read.
        in_order = first and is_flows(first) and not INTERIM_NAME.search(path.name)
        file = open_file(path)
        files.append((first_end(first) if first and in_order else -np.inf, file))
    if captures:
        began = min(time for time, _ in captures)
        files.append((began, open_file(folder).flows_of_files(captures)))
    if not files:
        raise InputError("; ".join([f"{folder}: holds no flow logs", *skipped.messages()[:1]]))
    for place, flows in files:
        if place == -np.inf:
            yield from flows
    # Each file is dropped once it has been read, with all that its reader remembers.
    ordered = [(place, iter(file)) for place, file in files if place > -np.inf]
    files.clear()
    yield from merge_logs(ordered)
    for message in skipped.messages():
        on_problem(Problem(str(folder), message))
