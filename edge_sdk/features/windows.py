"""Each row with its host's preceding rows. Windows hold cells alone, and never look ahead."""

import numpy as np

from edge_sdk.features.architecture import Architecture
from edge_sdk.features.grid import CELLS, Cells
from edge_sdk.features.history import History
from edge_sdk.flows.layout import FLOWS, Batch, Layout

ABSENT = CELLS
"""Fills the places in a window for which there is no row. It lies just off the grid."""


class Windows:
    """One stream's windows, the same however the stream is cut into batches.

    Attributes:
        columns: What it reads of a batch.
    """

    def __init__(self, layout: Layout, architecture: Architecture, width: int) -> None:
        self._host, self._steps = layout.host, architecture.steps(layout)
        # Only flows carry times.
        self._seconds = architecture.seconds if layout == FLOWS else None
        self._history = History(self._steps - 1)
        self._cells = self._history.trail(width, np.uint16, absent=ABSENT)
        self._times = self._history.trail(1, np.float64, absent=np.nan) if self._seconds else None
        self.columns = (layout.host,) if layout.host else ()

    def extend(self, batch: Batch, cells: Cells) -> Cells:
        """Each row's own cells, then those of its host's earlier rows, the latest first."""
        rows, width = cells.shape
        windows = np.empty((rows, self._steps, width), np.uint16)
        for run in self._history.place(batch[self._host].tolist() if self._host else [None] * rows):
            recent = self._cells.advance(run, cells[run.rows])
            if self._times and self._seconds:
                times = self._times.advance(run, np.asarray(batch["ts"])[run.rows, None])[..., 0]
                recent[1:][~(abs(times[1:] - times[0]) <= self._seconds)] = ABSENT
            windows[run.rows] = recent.swapaxes(0, 1)
        return windows.reshape(rows, self._steps * width)
