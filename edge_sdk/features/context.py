"""Numbers derived from a row and its host's preceding rows. Nothing looks ahead."""

import numpy as np
from numpy.typing import NDArray

from edge_sdk.features.habits import Habits
from edge_sdk.features.history import History
from edge_sdk.flows.layout import Batch, Layout

SHORT, LONG = 4, 16

_COUNTED = ("new_peers", "new_ports", "unanswered")
_AVERAGED = ("gap", "src_bytes", "dst_bytes", "duration")


class FlowContext:
    """What a host has been doing lately. Each window ends with the flow itself.

    A peer or port is new if the host's 16 flows before had no such. `repeats` counts those
    of the 16 that went to this peer and port, and `gap` is the time since the last of them all.
    """

    columns = Habits.columns
    names = (
        "src_packet_bytes",
        "dst_packet_bytes",
        "gap",
        "repeats",
        "host_flows",
        *(f"{name}_{span}" for span in (SHORT, LONG) for name in _COUNTED),
        *(f"mean_{name}_{span}" for span in (SHORT, LONG) for name in _AVERAGED),
        *Habits.names,
    )

    def __init__(self) -> None:
        self.habits = Habits()
        self._history = History(LONG)
        self._contacts = self._history.trail(3, np.float64, absent=np.nan)
        self._conduct = self._history.trail(1 + len(_COUNTED + _AVERAGED), np.float32, absent=0)

    def derive(self, batch: Batch, numbers: NDArray[np.float64], out: NDArray[np.float64]) -> None:
        """Fill `out`, a row for each name. `numbers` has a row for each of the layout's."""
        duration, packets, sizes, port = numbers[0], numbers[1:3], numbers[3:5], numbers[5]
        np.divide(sizes, np.maximum(packets, 1), out=out[:2])
        self.habits.derive(batch, out[19:])
        peer = np.fromiter(map(hash, batch["dst_ip"].tolist()), np.int64)
        contacts = np.array([batch["ts"], peer, port], np.float64).T

        for run in self._history.place(batch["src_ip"].tolist()):
            rows = run.rows
            windows = self._contacts.advance(run, contacts[rows])
            same = windows[1:] == windows[0]
            # Sensors log a flow when it ends, so start times can step backwards.
            gap = out[2, rows] = abs(windows[0, :, 0] - windows[1, :, 0])
            out[3, rows] = (same[..., 1] & same[..., 2]).sum(0, np.uint8)

            conduct = np.empty((8, len(gap)), np.float32)
            conduct[0] = 1
            conduct[1:3] = ~same.any(0).T[1:]
            conduct[3] = packets[1, rows] == 0
            conduct[4] = np.fmax(gap, 0)
            conduct[5:7] = sizes[:, rows]
            conduct[7] = duration[rows]
            recent = self._conduct.advance(run, conduct.T)
            totals = np.array([recent[:SHORT].sum(0), recent[:LONG].sum(0)]).swapaxes(1, 2)
            out[4, rows] = totals[1, 0]
            out[5:11, rows] = totals[:, 1:4].reshape(6, -1)
            out[11:19, rows] = (totals[:, 4:] / totals[:, :1]).reshape(8, -1)


class TableContext:
    """Short medians of a table's `context` columns, as a percentage of the host's long one.

    A level that drifts, or differs between sites, cancels; a sudden shift stands out.
    """

    _SPANS = (5, 17)
    _DEPTH = 255

    def __init__(self, layout: Layout) -> None:
        self._host = layout.host
        self._sources = [layout.numbers.index(name) for name in layout.context]
        self._history = History(self._DEPTH)
        self._trail = self._history.trail(len(self._sources), np.float32, absent=np.nan)
        self.columns = (layout.host,) if layout.host else ()

    @classmethod
    def names(cls, layout: Layout) -> tuple[str, ...]:
        return tuple(
            f"{name} (last {span}, % of usual)" for span in cls._SPANS for name in layout.context
        )

    def derive(self, batch: Batch, numbers: NDArray[np.float64], out: NDArray[np.float64]) -> None:
        """Fill `out`, a row for each name. `numbers` has a row for each of the layout's."""
        hosts = batch[self._host].tolist() if self._host else [None] * numbers.shape[1]
        for run in self._history.place(hosts):
            windows = self._trail.advance(run, numbers[self._sources, run.rows].T)
            recent = np.concatenate([_median(windows[:span]) for span in self._SPANS])
            usual = np.tile(_median(windows), (len(self._SPANS), 1))
            with np.errstate(all="ignore"):
                out[:, run.rows] = 100 * recent / usual


def _median(windows: NDArray[np.float32]) -> NDArray[np.float32]:
    """The lower median of each column and row. Sorting puts absent values last."""
    ordered = np.ascontiguousarray(windows.T)
    ordered.sort()
    middle = np.maximum((~np.isnan(ordered)).sum(-1, keepdims=True) - 1, 0) // 2
    return np.take_along_axis(ordered, middle, -1)[..., 0]
