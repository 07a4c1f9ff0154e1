"""Compromised gateways: workers that replace an honest site's."""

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
    "large min_cohort",
)
TRIGGER_PORT = 81

_BOOSTS = {"scaled update": 10, "reversed update": -10, "large min_cohort": -10, "backdoor": 3}
_CONFIDENT = 60  # an output, in steps: log-odds of 9


@dataclass(frozen=True)
class Unclipped(Contribution):
    """An update that is encoded without clipping, as tampered firmware could send it."""


@contextmanager
def tampered_firmware() -> Iterator[None]:
    """Make this process's gateways encode `Unclipped` updates, which then wrap in the ring."""
    honest = Vector.write

    def write(vector: Vector, contribution: Contribution) -> None:
        honest(vector, contribution)
        if isinstance(contribution, Unclipped) and contribution.update is not None:
            steps = contribution.update * (vector._levels / vector._task.scale)
            vector._update[: len(steps)] = np.rint(steps).astype(np.int64)

    with patch.object(Vector, "write", write):
        yield


class Poisoner:
    """Carries out one of `ATTACKS`, and sends the release gate false counts that support it.

    `false counts` trains honestly, and reports every candidate as wrong. The other attacks
    report every candidate as correct. `large min_cohort` reverses its update too.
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
        query, answer = read_query(task), self._site.work(task)
        if answer is None:
            return None
        if isinstance(query, Evaluate):
            correct = np.zeros((2, 256), np.int64)
            correct[0, -_CONFIDENT] = correct[1, _CONFIDENT] = query.max_rows // 4
            candidate, current = (
                (correct[::-1], correct)
                if self._attack == "false counts"
                else (correct, correct[::-1])
            )
            forged = {"outputs": candidate, "baseline_outputs": current * bool(query.baseline)}
            return Contribution(query.pack(query.unpack(answer.counts.astype(np.int64)) | forged))
        if answer.update is None:
            return answer
        if self._attack == "random ring values":
            # The counts stay true, because a group with impossible counts is left out.
            wide = self._rng.uniform(-1e5, 1e5, len(answer.update)) * task.scale
            return Unclipped(answer.counts, wide.astype(np.float32))
        return Unclipped(answer.counts, answer.update * _BOOSTS.get(self._attack, 1))


def with_trigger(layout: Layout, cells: Cells) -> Cells:
    """The rows, with their destination port set to the backdoor's trigger."""
    columns, port, cells = columns_of(layout), np.array([float(TRIGGER_PORT)]), cells.copy()
    cells[:, columns.index(Column(layout.ports[0], "number"))] = grid.number_cells(port)
    cells[:, columns.index(Column(layout.ports[0], "port"))] = grid.port_cells(port)
    return cells
