"""Keeps each host's latest rows in bounded memory, independently of batch sizes."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

MAX_HOSTS = 4096

# Hosts are evicted only at multiples of this many rows, counted from the start of the stream.
# That is what makes the result independent of batch sizes.
BLOCK = 1024
# Each row delays its host's eviction by this many blocks, so that a flood of spoofed sources,
# seen once each, does not evict the site's devices.
_BLOCKS_PER_ROW = 256

_Indexes = NDArray[np.integer[Any]] | int


class Placement(NamedTuple):
    """Where a run of rows and their predecessors lie in `HistoryColumns`."""

    rows: slice  # of the batch
    sources: NDArray[np.intp]  # (1 + depth, rows): each row, then its host's earlier ones
    newest: NDArray[np.intp]  # the last row of each host in the run
    slots: NDArray[np.intp]  # those hosts' slots


class SingleRow(NamedTuple):
    """A run of one row, as firmware submits them. It needs no sorting, so it costs far less."""

    rows: slice
    slot: int


class HistoryColumns:
    """Some columns of the rows that a `History` remembers."""

    def __init__(self, depth: int, width: int, dtype: DTypeLike, *, absent: float) -> None:
        self._absent = absent
        # Hosts' rows, newest first, then room for the current run. Unused pages cost nothing.
        self._store = np.empty((MAX_HOSTS * depth + BLOCK, width), dtype)
        self._by_host = self._store[:-BLOCK].reshape(MAX_HOSTS, depth, width)
        # Reused, because fresh pages from the system cost more than filling them does.
        self._windows = np.empty(((1 + depth) * BLOCK, width), dtype)
        # With each row as one item, numpy moves rows several times as fast.
        self._items = self._store.view(f"V{self._store.strides[0]}")[:, 0]
        self._items_by_host = self._items[:-BLOCK].reshape(MAX_HOSTS, depth)
        self._single = self._windows[: 1 + depth, None]
        self._single_parts = self._single[0], self._single[1:, 0], self._single[:-1, 0]

    def advance(self, placement: Placement | SingleRow, rows: NDArray[Any]) -> NDArray[Any]:
        """Remember the rows. Returns (1 + depth, rows, width): each, then those before it.

        The next call overwrites the result.
        """
        if isinstance(placement, SingleRow):
            newest, earlier, kept = self._single_parts
            stored = self._by_host[placement.slot]
            newest[...], earlier[...] = rows, stored
            stored[...] = kept
            return self._single
        sources = placement.sources
        windows = self._windows[: sources.size].reshape(*sources.shape, -1)
        items = windows.view(self._items.dtype)[..., 0]
        windows[0] = rows
        self._items[sources[0]] = items[0]
        self._store.take(sources, 0, windows, "clip")  # the default mode would buffer a copy
        self._items_by_host[placement.slots] = items[:-1].take(placement.newest, 1).T
        return windows

    def clear(self, slots: NDArray[np.intp] | int) -> None:
        self._by_host[slots] = self._absent


class History:
    """Gives each host a slot, and finds for each row the `depth` rows of its host before it."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._lags = np.arange(depth + 1)[:, None]
        self._column_sets: list[HistoryColumns] = []
        self._free = array("H", reversed(range(MAX_HOSTS)))
        self._slots: defaultdict[object, int] = defaultdict(self._free.pop)
        self._rows_by_slot = np.zeros(MAX_HOSTS, np.int64)
        self._last_block = np.zeros(MAX_HOSTS, np.int64)
        self._rows = 0
        self.opens_block = True  # of the current run

    def add_columns(self, width: int, dtype: DTypeLike, *, absent: float) -> HistoryColumns:
        """A new set of columns to remember. `absent` stands for rows before a host's first."""
        self._column_sets.append(HistoryColumns(self._depth, width, dtype, absent=absent))
        return self._column_sets[-1]

    def place(
        self, hosts: Sequence[object], has_room: Callable[[int], bool] = lambda rows: True
    ) -> Iterator[Placement | SingleRow]:
        """Cut a batch into runs. Advance every set of columns over one run before taking the next.

        A run goes on past the end of a block if no eviction can be due there.

        Args:
            has_room: Whether the caller would evict nothing after this many more rows.
        """
        start = 0
        while start < len(hosts):
            if self.opens_block and len(self._free) < BLOCK:
                self._evict_half()
            count, left = min(len(hosts) - start, BLOCK), BLOCK - self._rows % BLOCK
            if count > left and not (len(self._free) - left >= BLOCK and has_room(left)):
                count = left
            rows = slice(start, start + count)
            yield self._place_run(hosts, rows) if count > 1 else self._place_one(hosts, rows)
            self._rows += count
            self.opens_block = self._rows % BLOCK == 0
            start += count

    def _place_one(self, hosts: Sequence[object], rows: slice) -> SingleRow:
        slot = self._slots[hosts[rows.start]]
        if not self._rows_by_slot[slot]:
            self._clear(slot)
        self._count(slot, 1, 0)
        return SingleRow(rows, slot)

    def _place_run(self, hosts: Sequence[object], rows: slice) -> Placement:
        known = len(self._slots)
        slots = np.fromiter(map(self._slots.__getitem__, hosts[rows]), np.intp)
        if len(self._slots) > known:
            self._clear(slots[self._rows_by_slot[slots] == 0])

        # Sorted by host, a row's predecessors lie just before it, and beyond those in its slot.
        order = slots.astype(np.uint16).argsort(kind="stable")  # a radix sort, at 16 bits
        places = np.arange(len(slots))
        position = np.empty_like(order)
        position[order] = places
        by_host = slots.take(order)
        opens = np.ones(len(slots) + 1, bool)
        np.not_equal(by_host[1:], by_host[:-1], out=opens[1:-1])
        rank = position - np.maximum.accumulate(places * opens[:-1]).take(position)
        sources = np.where(
            self._lags <= rank,
            position + (MAX_HOSTS * self._depth - self._lags),
            slots * self._depth - rank + (self._lags - 1),
        )
        newest = order[opens[1:]]
        active = slots[newest]
        self._count(active, rank[newest] + 1, newest.astype(np.int64, copy=False))
        return Placement(rows, sources, newest, active)

    def _clear(self, slots: NDArray[np.intp] | int) -> None:
        for columns in self._column_sets:
            columns.clear(slots)

    def _count(self, slots: _Indexes, rows: _Indexes, newest: _Indexes) -> None:
        self._rows_by_slot[slots] += rows
        self._last_block[slots] = (self._rows + newest) // BLOCK

    def _evict_half(self) -> None:
        hosts = list(self._slots)
        slots = np.fromiter(self._slots.values(), np.intp)
        priority = self._last_block[slots] + _BLOCKS_PER_ROW * np.minimum(
            self._rows_by_slot[slots], 16
        )
        least = priority.argsort(kind="stable")[: MAX_HOSTS // 2]
        self._rows_by_slot[slots[least]] = 0
        self._free.extend(map(self._slots.pop, map(hosts.__getitem__, least.tolist())))
