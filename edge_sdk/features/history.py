"""Each host's latest rows, in bounded memory, the same however a stream is cut into batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

MAX_HOSTS = 8192

# Hosts are forgotten only at multiples of this many rows, counted from the start of the stream.
# That is what makes the result independent of batch sizes.
BLOCK = 1024
# Blocks of grace that a host earns with each row, so that a flood of spoofed sources, seen
# once each, does not push out the devices that live here.
_GRACE = 256


def runs(count: int, *, after: int) -> Iterator[tuple[slice, bool]]:
    """Cut the rows that come `after` so many at the ends of blocks. Says which runs open one."""
    start = 0
    while start < count:
        into_block = (after + start) % BLOCK
        stop = min(count, start + BLOCK - into_block)
        yield slice(start, stop), into_block == 0
        start = stop


class Placement(NamedTuple):
    """Where a run of rows and their predecessors lie in a `Trail`."""

    rows: slice  # of the batch
    sources: NDArray[np.intp]  # (1 + depth, rows): each row, then its host's earlier ones
    newest: NDArray[np.intp]  # the last row of each host in the run
    slots: NDArray[np.intp]  # those hosts' slots


class Trail:
    """Some columns of the rows that a `History` remembers."""

    def __init__(self, depth: int, width: int, dtype: DTypeLike, *, absent: float) -> None:
        self._absent = absent
        # Hosts' rows, newest first, then room for the run in hand. Unused pages cost nothing.
        self._store = np.empty((MAX_HOSTS * depth + BLOCK, width), dtype)
        self._by_host = self._store[:-BLOCK].reshape(MAX_HOSTS, depth, width)

    def advance(self, placement: Placement, rows: NDArray[Any]) -> NDArray[Any]:
        """Remember the rows. Returns (1 + depth, rows, width): each, then those before it."""
        self._store[placement.sources[0]] = rows
        windows = self._store.take(placement.sources, axis=0)
        self._by_host[placement.slots] = windows[:-1].take(placement.newest, 1).swapaxes(0, 1)
        return windows

    def clear(self, slots: NDArray[np.intp]) -> None:
        self._by_host[slots] = self._absent


class History:
    """Gives each host a slot, and finds for each row the `depth` rows of its host before it."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._lags = np.arange(depth + 1)[:, None]
        self._trails: list[Trail] = []
        self._free = list(range(MAX_HOSTS))[::-1]
        self._slots: defaultdict[object, int] = defaultdict(self._free.pop)
        self._rows_by_slot = np.zeros(MAX_HOSTS, np.int64)
        self._last_block = np.zeros(MAX_HOSTS, np.int64)
        self._rows = 0

    def trail(self, width: int, dtype: DTypeLike, *, absent: float) -> Trail:
        """A new set of columns to remember. `absent` stands for rows before a host's first."""
        self._trails.append(Trail(self._depth, width, dtype, absent=absent))
        return self._trails[-1]

    def place(self, hosts: Sequence[object]) -> Iterator[Placement]:
        """Cut a batch into runs. Advance every trail over one run before taking the next."""
        for rows, opens_block in runs(len(hosts), after=self._rows):
            if opens_block and len(self._free) < BLOCK:
                self._forget_some()
            yield self._place_run(hosts, rows)
            self._rows += rows.stop - rows.start

    def _place_run(self, hosts: Sequence[object], rows: slice) -> Placement:
        known = len(self._slots)
        slots = np.fromiter(map(self._slots.__getitem__, hosts[rows]), np.intp)
        if len(self._slots) > known:
            arrivals = np.unique(slots[self._rows_by_slot[slots] == 0])
            for trail in self._trails:
                trail.clear(arrivals)

        # Sorted by host, a row's predecessors lie just before it, and beyond those in its slot.
        order = slots.argsort(kind="stable")
        position = order.argsort()
        by_host = slots[order]
        rank = position - by_host.searchsorted(slots)
        sources = np.where(
            self._lags <= rank,
            position + (MAX_HOSTS * self._depth - self._lags),
            slots * self._depth - rank + (self._lags - 1),
        )
        (newest,) = (by_host.searchsorted(slots, "right") - position == 1).nonzero()
        active = slots[newest]
        self._rows_by_slot[active] += rank[newest] + 1
        self._last_block[active] = self._rows // BLOCK
        return Placement(rows, sources, newest, active)

    def _forget_some(self) -> None:
        hosts = list(self._slots)
        slots = np.fromiter(self._slots.values(), np.intp)
        worth = self._last_block[slots] + _GRACE * np.minimum(self._rows_by_slot[slots], 16)
        least = worth.argsort(kind="stable")[: MAX_HOSTS // 2]
        self._rows_by_slot[slots[least]] = 0
        self._free.extend(self._slots.pop(hosts[index]) for index in least.tolist())
