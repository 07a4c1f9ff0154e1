"""Reads whole labelled files, to train or test on."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from edge_sdk.errors import InputError
from edge_sdk.flows._folders import SkippedFiles, files_in
from edge_sdk.flows._labels import BENIGN_WORDS, LabelChoice, normalise_label
from edge_sdk.flows._open_connections import INTERIM_NAME
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.flow_file import FlowFile, Source, report_summary
from edge_sdk.flows.layout import BENIGN, Batch, Layout
from edge_sdk.flows.limits import SMALL_BLOCK_BYTES
from edge_sdk.flows.problems import OnProblem, Problem, log_problem
from edge_sdk.text import counted, listed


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
            file = FlowFile(
                path, layout, on_problem, training=choice, block_bytes=SMALL_BLOCK_BYTES
            )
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


def _labelled_rows(file: FlowFile, on_problem: OnProblem) -> Batch:
    source = file.tally.source
    batches = list(file)
    report_summary(source, file.tally.summary, on_problem, any_read=bool(batches))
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
