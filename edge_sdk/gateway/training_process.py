"""The training process: one `Job` on standard input, one `JobResult` on standard output."""

import sqlite3
import sys
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from msgspec import Struct, msgpack
from msgspec.structs import replace

from edge_sdk.detect import runtime
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import ALERT, PASS
from edge_sdk.devices.baseline import Baseline
from edge_sdk.errors import FedwardError, ProtocolError
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.extract import Extractor, columns_of
from edge_sdk.flows import BENIGN, FLOWS, read_labelled
from edge_sdk.flows.batches import select, text_column
from edge_sdk.gateway.jobs import Job, JobResult, LearnJob, PersonaliseJob, SiteData, TaskJob
from edge_sdk.gateway.sample import pack_cells, unpack_cells, unpack_runs
from edge_sdk.gateway.schema import connect
from edge_sdk.gateway.state_folder import DATABASE, PRIVACY_MARK, SITE_PRIVACY_MARK
from edge_sdk.learn.alone import learn
from edge_sdk.learn.queries import Evaluate, read_query
from edge_sdk.learn.screening import screen
from edge_sdk.learn.site import Site
from edge_sdk.learn.unlabelled import (
    MIN_FLOWS,
    TrainingRows,
    against_own_baseline,
    generic_rows,
    labelled_rows,
    training_rows,
)
from edge_sdk.privacy.budget import RowBudget, SiteBudget
from edge_sdk.storage import write_atomically

_MAX_PREPARED_BYTES = 4 << 20  # which the gateway holds between tasks

Spending = TypeVar("Spending", RowBudget, SiteBudget)


class _Prepared(Struct):
    architecture: Architecture
    cells: bytes
    labels: list[str]


def learn_own(job: LearnJob, result: JobResult) -> None:
    # Flows that the last own detector flagged must not be learned as benign by the next one.
    runs = [
        select(flows, flows["action"] == PASS if job.has_own else flows["action"] != ALERT)
        for flows, _ in unpack_runs(job.data.runs)
    ]
    answered_rows = _from_answers(job.data, len(columns_of(FLOWS)))
    data, baseline = job.data, Baseline(home_networks=job.data.home_networks)
    model, result.flows, result.set_aside = learn(
        runs, labelled=answered_rows, fleet=data.fleet, trusted=data.trusted, baseline=baseline
    )
    # The gateway's own baseline has seen every flow, and not just a sample.
    result.model = replace(model, baseline=b"").encode()


def personalise_release(job: PersonaliseJob, result: JobResult) -> None:
    from edge_sdk.learn.personal import personalise  # armv7l lacks what it needs

    release = job.data.fleet
    assert release
    architecture = release.schema.architecture
    width = len(columns_of(FLOWS)) * architecture.steps(FLOWS)
    # Answers cover only flagged flows. Without ordinary ones, all traffic would look suspect.
    parts = _from_files(job.data, architecture, result) or [
        TrainingRows(cells[passed, :width], text_column(BENIGN, passed.sum()))
        for flows, cells in unpack_runs(job.data.runs)
        if cells.shape[1] >= width and (passed := flows["action"] == PASS).any()
    ]
    rows = _joined([_from_answers(job.data, width), *parts], width)
    result.flows = len(rows.labels)
    if result.flows and (own := personalise(release, *rows, costs=job.costs)):
        result.model = own.model.encode()


def answer(job: TaskJob, result: JobResult) -> None:
    query = read_query(job.task)
    if query.layout != FLOWS:
        return  # a table's columns, such as ports, are the site's own values
    architecture = Architecture()
    if schema := getattr(query, "schema", None):
        architecture = schema.architecture
    elif isinstance(query, Evaluate):
        architecture = Model.decode(job.task.model).schema.architecture
    parts = _from_files(job.data, architecture, result, private=job.epsilon is not None)
    generated = not parts
    width = len(columns_of(FLOWS)) * architecture.steps(FLOWS)
    # The latest rows are held out, so the analysts' few go first.
    answers = _from_answers(job.data, width)
    rows = _joined([answers, *(parts or _from_sample(job, architecture, result))], width)
    with (
        _budget(job, RowBudget, job.epsilon, PRIVACY_MARK, "privacy_pools") as budget,
        _budget(job, SiteBudget, job.site_epsilon, SITE_PRIVACY_MARK, "site_privacy") as whole,
    ):
        site = Site(
            FLOWS,
            *rows,
            min_rows=job.min_rows,
            budget=budget,
            site_budget=whole,
            generated=generated,
            answered=len(answers.labels),
        )
        contribution = site.work(job.task)
    if contribution:
        result.counts = contribution.counts.astype("<i8").tobytes()
        if contribution.update is not None:
            result.update = contribution.update.astype("<f4").tobytes()


def _from_answers(data: SiteData, width: int) -> TrainingRows:
    answered_rows = []
    for label, packed in data.answered_rows:
        with suppress(ValueError):
            if (cells := unpack_cells(packed)).shape[1] >= width:
                answered_rows.append(TrainingRows(cells[:, :width], text_column(label, len(cells))))
    return _joined(answered_rows, width)


def _from_files(
    data: SiteData, architecture: Architecture, result: JobResult, *, private: bool = False
) -> list[TrainingRows]:
    """With `private`, a flow is one row, since privacy is accounted per row."""

    def note(problem: object) -> None:
        result.file_problems.append(str(problem))

    parts = []
    for path in sorted(Path(data.labelled).rglob("[!.]*")) if data.labelled else ():
        try:
            if path.is_file():
                _, batch = read_labelled([path], layout=FLOWS, on_problem=note)
                parts.append(labelled_rows(batch, Extractor(FLOWS, architecture)))
                if not private:
                    parts.append(against_own_baseline(batch, architecture, data.home_networks))
        except (FedwardError, OSError) as error:
            note(f"not learned from: {error}")
    return parts


def _from_sample(job: TaskJob, architecture: Architecture, result: JobResult) -> list[TrainingRows]:
    if job.prepared:
        prepared = msgpack.decode(zlib.decompress(job.prepared), type=_Prepared)
        if prepared.architecture == architecture:
            return [TrainingRows(unpack_cells(prepared.cells), np.array(prepared.labels, object))]
    sampled = [
        (flows, cells, flows["action"] != ALERT) for flows, cells in unpack_runs(job.data.runs)
    ]
    if job.epsilon is None:
        flow_count = sum(int(kept.sum()) for _, _, kept in sampled)
        # Screening builds a model.
        if flow_count < max(job.min_rows, MIN_FLOWS) or not runtime.CAN_BUILD:
            return []
        runs = [select(flows, kept) for flows, _, kept in sampled]
        fleet, trusted, home = job.data.fleet, job.data.trusted, job.data.home_networks
        runs, result.set_aside = screen(runs, fleet=fleet, trusted=trusted, home_networks=home)
        rows = training_rows(runs, architecture=architecture, home_networks=home)
    elif architecture.steps(FLOWS) == 1:
        # Privacy is accounted per row, so a flow must be one row, the same in every round.
        # Replaying it among attacks would make it many. Attacks are added to synthetic traffic.
        own = [
            TrainingRows(cells[kept], text_column(BENIGN, kept.sum())) for _, cells, kept in sampled
        ]
        synthetic = generic_rows(job.seed)
        rows = _joined([*own, synthetic], synthetic.cells.shape[1])
    else:
        return []
    packed = msgpack.encode(_Prepared(architecture, pack_cells(rows.cells), rows.labels.tolist()))
    if len(packed := zlib.compress(packed, 1)) <= _MAX_PREPARED_BYTES:
        result.prepared = packed
    return [rows]


@contextmanager
def _budget(
    job: TaskJob, kind: type[Spending], epsilon: float | None, mark_name: str, table: str
) -> Iterator[Spending | None]:
    if epsilon is None:
        yield None
        return
    mark = Path(job.state, mark_name)
    with closing(connect(Path(job.state, DATABASE))) as database:
        begun = None
        with suppress(sqlite3.OperationalError):
            begun = database.execute(f"SELECT 1 FROM {table}").fetchone()
        budget = kind(database, epsilon, lost=mark.exists() and not begun)
        if not mark.exists():
            write_atomically(mark, b"")
        yield budget


def _joined(parts: list[TrainingRows], width: int) -> TrainingRows:
    none = TrainingRows(np.empty((0, width), np.uint16), text_column(BENIGN, 0))
    return TrainingRows(*map(np.concatenate, zip(none, *parts, strict=True)))


def main() -> None:
    result = JobResult()
    try:
        match job := msgpack.decode(sys.stdin.buffer.read(), type=Job):
            case TaskJob():
                answer(job, result)
            case PersonaliseJob():
                personalise_release(job, result)
            case LearnJob():
                learn_own(job, result)
    except ProtocolError as error:
        result.refusal = str(error)
    except (FedwardError, OSError, sqlite3.Error, ImportError) as error:
        result.error = str(error)
    sys.stdout.buffer.write(msgpack.encode(result))


if __name__ == "__main__":
    main()
