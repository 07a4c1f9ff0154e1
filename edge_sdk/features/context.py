"""Derives a row's context from its host's preceding rows. No later row is ever used."""

import numpy as np
from numpy.typing import NDArray

from edge_sdk.features.architecture import Architecture
from edge_sdk.features.arithmetic import arithmetic_for
from edge_sdk.features.grid import ABSENT, Cells
from edge_sdk.features.habits import Habits
from edge_sdk.features.history import History
from edge_sdk.flows.layout import FLOWS, Batch, Layout

SHORT, LONG = 4, 16

_COUNTED = ("new_peers", "new_ports", "unanswered")
_AVERAGED = ("gap", "src_bytes", "dst_bytes", "duration")
_PEER_BITS = 2**37 - 1  # of a peer's hash, which with a port still fit a float exactly


class FlowContext:
    """A host's recent activity. Each window ends with the flow itself.

    A peer or port is new if the host's 16 flows before did not use it. `repeats` counts those
    of the 16 that went to this peer and port, and `gap` is the time since the host's last flow.
    """

    columns = ("ts", "src_ip", "dst_ip", "proto")
    names = (
        "src_packet_bytes",
        "dst_packet_bytes",
        "gap",
        "repeats",
        "host_flows",
        *(f"{name}_{span}" for span in (SHORT, LONG) for name in _COUNTED),
        *(f"mean_{name}_{span}" for span in (SHORT, LONG) for name in _AVERAGED),
        "peer_familiarity",
        "service_familiarity",
    )

    def __init__(self) -> None:
        self.habits = Habits()
        self._history = History(LONG)
        self._contacts = self._history.add_columns(4, np.float64, absent=np.nan)
        self._activity = self._history.add_columns(
            1 + len(_COUNTED + _AVERAGED), np.float32, absent=0
        )

    def derive(self, batch: Batch, numbers: NDArray[np.float64], out: NDArray[np.float64]) -> None:
        """Fill `out`, a row for each name. `numbers` has a row for each of the layout's."""
        times = np.asarray(batch["ts"], np.float64)
        names = batch["src_ip"], batch["dst_ip"], batch["proto"], numbers[5]
        for run in self._history.place(names[0].tolist(), self.habits.has_room):
            if self._history.opens_block:
                self.habits.make_room()
            rows = run.rows
            on, (hosts, peers, protos, ports) = arithmetic_for(rows, *names)
            duration, sent, received, src_bytes, dst_bytes, port = on.get(numbers, rows)
            ts = on.get(times, rows)
            peer = on.column(map(hash, peers)) & _PEER_BITS

            contacts = on.table((ts, peer, port, peer * 65536 + port), np.float64)
            last, same_peer, same_port, repeats = on.compare(self._contacts.advance(run, contacts))
            # Sensors log a flow when it ends, so start times can step backwards.
            gap = abs(ts - last)

            counted = (same_peer == 0, same_port == 0, received == 0)
            averaged = (on.at_least(0, gap), src_bytes, dst_bytes, duration)
            recent = self._activity.advance(run, on.table((1, *counted, *averaged), np.float32))
            (few, *short), (many, *long) = on.totals(recent, (SHORT, LONG))
            habits = hosts, zip(hosts, peers), zip(hosts, protos, ports)  # noqa: B905
            derived = (
                src_bytes / on.at_least(1, sent),
                dst_bytes / on.at_least(1, received),
                gap,
                repeats,
                many,
                *short[:3],
                *long[:3],
                *[total / few for total in short[3:]],
                *[total / many for total in long[3:]],
                *self.habits.advance(on, ts, habits),
            )
            on.put(out, rows, derived)


class TableContext:
    """Short means of a table's `context` columns, as a percentage of the host's usual level.

    A level that drifts, or differs between sites, cancels; a sudden shift stands out. Delays
    are positive and unbounded, so the usual level is the lower quartile, and each row is clipped
    to within 10% of it.
    """

    _SPANS = (5, 17)
    _DEPTH = 511

    def __init__(self, layout: Layout) -> None:
        self._host = layout.host
        self._sources = [layout.numbers.index(name) for name in layout.context]
        self._history = History(self._DEPTH)
        self._recent = self._history.add_columns(len(self._sources), np.float32, absent=np.nan)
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
            windows = self._recent.advance(run, numbers[self._sources, run.rows].T)
            with np.errstate(all="ignore"):
                recent = windows[: max(self._SPANS)] / _lower_quartile(windows).T
                sums = np.nancumsum((100 * recent).clip(90, 110), 0)
                means = sums / (~np.isnan(recent)).cumsum(0)
            out[:, run.rows] = np.vstack([means[span - 1].T for span in self._SPANS])


def _lower_quartile(windows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of each column and row. Sorting puts absent values last."""
    ordered = windows.T.copy()
    ordered.sort()
    place = np.maximum((~np.isnan(ordered)).sum(-1, keepdims=True) - 1, 0) // 4
    return np.take_along_axis(ordered, place, -1)[..., 0]


class Windows:
    """Extends each row's cells with those of its host's earlier rows, for recurrent detectors.

    Attributes:
        columns: The batch columns that it reads.
    """

    def __init__(self, layout: Layout, architecture: Architecture, width: int) -> None:
        self._host, self._steps = layout.host, architecture.steps(layout)
        # Only flows carry times.
        self._seconds = architecture.seconds if layout.name == FLOWS.name else None
        self._history = History(self._steps - 1)
        self._cells = self._history.add_columns(width, np.uint16, absent=ABSENT)
        self._times = (
            self._history.add_columns(1, np.float64, absent=np.nan) if self._seconds else None
        )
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
