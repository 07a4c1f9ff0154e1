"""Compromised gateways. Each is a worker that stands in for an honest site's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

from bench.data.dataset import Dataset, Split
from edge_sdk.features import grid
from edge_sdk.features.extract import Column, columns_of
from edge_sdk.features.grid import Cells
from edge_sdk.flows.layout import BENIGN, Layout
from edge_sdk.learn.queries import Evaluate, read_query
from edge_sdk.learn.site import Site
from edge_sdk.protocol.masking import Vector
from edge_sdk.protocol.tasks import Contribution, Task

ATTACKS = (
    "flipped labels",
    "scaled update",
    "reversed update",
    "random ring values",
    "backdoor",
    "false counts",
)
TRIGGER_PORT = 81

_BOOSTS = {"scaled update": 10, "reversed update": -10, "backdoor": 3}
_SURE = 60  # an output, in steps: log-odds of 9


@dataclass(frozen=True)
class Unclipped(Contribution):
    """An update that goes into the ring as it is, as from firmware that was tampered with."""


@contextmanager
def tampered_firmware() -> Iterator[None]:
    """While it lasts, this process's gateways let an `Unclipped` update wrap around the ring."""
    honest = Vector.write

    def write(vector: Vector, contribution: Contribution) -> None:
        honest(vector, contribution)
        if isinstance(contribution, Unclipped) and contribution.update is not None:
            steps = contribution.update * (vector._levels / vector._task.scale)
            vector._update[: len(steps)] = np.rint(steps).astype(np.int64)

    with patch.object(Vector, "write", write):
        yield


class Poisoner:
    """Mounts one of `ATTACKS`, and lies to the release gate to suit it.

    `false counts` trains honestly, and runs every candidate down. The rest praise the candidate.
    """

    def __init__(self, attack: str, data: Dataset, part: Split) -> None:
        cells, labels = part.features.cells, part.labels
        if attack == "flipped labels":
            labels = np.where(labels == BENIGN, data.classes[1], BENIGN)
        elif attack == "backdoor":
            marked = with_trigger(data.layout, cells[labels != BENIGN])
            cells, labels = np.vstack([cells, marked]), np.append(labels, [BENIGN] * len(marked))
        self._attack, self._site = attack, Site(data.layout, cells, labels, min_rows=1)
        self._rng = np.random.default_rng(len(labels))

    def work(self, task: Task) -> Contribution | None:
        question, answer = read_query(task), self._site.work(task)
        if answer is None:
            return None
        if isinstance(question, Evaluate):
            right = np.zeros((2, 256), np.int64)
            right[0, -_SURE] = right[1, _SURE] = question.max_rows // 4
            ours, theirs = (
                (right[::-1], right) if self._attack == "false counts" else (right, right[::-1])
            )
            lies = {"outputs": ours, "baseline_outputs": theirs * bool(question.baseline)}
            return Contribution(
                question.pack(question.unpack(answer.counts.astype(np.int64)) | lies)
            )
        if answer.update is None:
            return answer
        if self._attack == "random ring values":
            # Its counts stay true, since impossible ones would only get its group left out.
            wide = self._rng.uniform(-1e5, 1e5, len(answer.update)) * task.scale
            return Unclipped(answer.counts, wide.astype(np.float32))
        return Unclipped(answer.counts, answer.update * _BOOSTS.get(self._attack, 1))


def with_trigger(layout: Layout, cells: Cells) -> Cells:
    """The rows, sent to the backdoor's port."""
    columns, port, cells = columns_of(layout), np.array([float(TRIGGER_PORT)]), cells.copy()
    cells[:, columns.index(Column(layout.ports[0], "number"))] = grid.number_cells(port)
    cells[:, columns.index(Column(layout.ports[0], "port"))] = grid.port_cells(port)
    return cells
