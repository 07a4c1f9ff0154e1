"""Samples a gateway's unlabelled traffic, and answers the fleet's drift observations from it."""

import threading

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.costs import ACTIONS, Costs
from edge_sdk.errors import ProtocolError
from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import Cells
from edge_sdk.features.schema import Encoding
from edge_sdk.learn.counting import explained
from edge_sdk.learn.isolation import outputs_one_by_one
from edge_sdk.learn.queries import (
    DRIFT_BINS,
    Observe,
    read_query,
)
from edge_sdk.privacy.accountant import Accountant
from edge_sdk.privacy.budget import OBSERVED_SHARE
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.trust.secure_random import uniform

SAMPLE_ROWS = 2000


class Unobserved:
    """A uniform sample of the traffic since the last observe task. It is thread-safe.

    It lives in memory and is emptied by each answer, so no flow is observed twice. With
    `epsilon`, an answer costs the share that every row sets aside for it.
    """

    def __init__(self, *, min_rows: int = 10, epsilon: float | None = None) -> None:
        self._min_rows = min_rows
        self._multiplier = (
            Accountant(epsilon).multiplier(OBSERVED_SHARE) if epsilon is not None else 0.0
        )
        self._lock = threading.Lock()
        self._cells: Cells = np.empty((0, 0), np.uint16)
        self._seen = 0

    def add(self, cells: Cells) -> None:
        """Offer a batch's `Features.cells`, as the fleet's release extracted them."""
        with self._lock:
            if cells.shape[1] != self._cells.shape[1]:
                self._cells, self._seen = np.empty((SAMPLE_ROWS, cells.shape[1]), np.uint16), 0
            # Vitter's algorithm R.
            turn = np.arange(self._seen, self._seen + len(cells))
            drawn = ((1 - uniform(len(turn))) * (turn + 1)).astype(np.intp)
            places = np.where(turn < SAMPLE_ROWS, turn, drawn)
            kept = places < SAMPLE_ROWS
            self._cells[places[kept]] = cells[kept]
            self._seen += len(cells)

    def work(self, task: Task) -> Contribution | None:
        """Answer an observe task, or decline it with None where there is too little traffic."""
        query = read_query(task)
        if not isinstance(query, Observe):
            raise ProtocolError(f"a {query.kind} task cannot be answered from traffic")
        scorer = query.candidate(task.model)
        with self._lock:
            # With `epsilon`, declining would tell how many rows there are.
            if self._seen < self._min_rows and not self._multiplier:
                return None
            chosen = uniform(min(self._seen, SAMPLE_ROWS)).argsort()[: query.max_rows]
            cells, self._seen = self._cells[chosen], 0
        if cells.shape[1] < (width := len(columns_of(query.layout))):
            cells = np.empty((0, width), np.uint16)  # none came, or none of this layout
        outputs = outputs_one_by_one(scorer, cells) if self._multiplier else scorer.outputs(cells)
        actions = Costs().decide(scorer.probabilities[outputs[:, 0]])
        counts = {
            "features": [_binned(cells, encoding) for encoding in scorer.features.values()],
            "outputs": np.bincount(outputs[:, 0].view(np.uint8), minlength=256),
            "actions": np.bincount(actions, minlength=len(ACTIONS)),
        }
        if self._multiplier:
            return Contribution(query.pack_privately(counts, self._multiplier))
        alerts = cells[scorer.classify(outputs) > 0][: query.max_explained]
        return Contribution(query.pack(counts | explained(scorer, alerts)))


def _binned(cells: Cells, encoding: Encoding) -> NDArray[np.int64]:
    """Rows between each two of a number's edges, or with each of a category's flags."""
    column = cells[:, encoding.column]
    if encoding.edges:
        bins = np.searchsorted(encoding.edges, column, "right")
    else:
        bins = (column[:, None] == encoding.flags) @ np.arange(1, len(encoding.flags) + 1)
    return np.bincount(bins.clip(max=DRIFT_BINS - 1), minlength=DRIFT_BINS)
