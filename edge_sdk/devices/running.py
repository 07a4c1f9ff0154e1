"""Running totals for many keys at once, the same however a stream is cut into batches."""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.intp]
Floats = NDArray[np.float64]
Record = Any
"""A structured array's row, with its fields as attributes. Those with several axes are flat."""


class SlotTable:
    """A growing array of records, whose freed rows are used again."""

    def __init__(self, blank: NDArray[Any]) -> None:
        self._blank, self._blank_bytes = blank, blank.view(f"V{blank.itemsize}")
        self.rows = blank[:0]
        self._free: list[int] = []
        self.reserve(64)

    def __len__(self) -> int:
        return len(self.rows) - len(self._free)

    def take(self) -> int:
        if not self._free:
            self.reserve(len(self.rows) // 4)
        return self._free.pop()

    def take_many(self, count: int) -> list[int]:
        if count > len(self._free):
            self.reserve(max(count, len(self.rows) // 4))
        first = len(self._free) - count
        taken, self._free[first:] = self._free[first:], []
        return taken[::-1]

    def copy(self, source: int, slots: Slots) -> None:
        as_bytes = self.rows.view(self._blank_bytes.dtype)
        as_bytes[slots] = as_bytes[source]

    def reserve(self, more: int) -> None:
        """Add free rows. Growing in one step leaves no holes in the process's memory."""
        before, self.rows = self.rows, self._blank.repeat(len(self.rows) + more)
        as_bytes = self._blank_bytes.dtype
        self.rows.view(as_bytes)[: len(before)] = before.view(as_bytes)
        self._free[:0] = reversed(range(len(before), len(self.rows)))
        self.records = records_of(self.rows)

    def free(self, slots: list[int]) -> None:
        # As bytes, since numpy copies records one field at a time.
        self.rows.view(self._blank_bytes.dtype).put(slots, self._blank_bytes)
        self._free += slots


def records_of(rows: NDArray[Any]) -> Sequence[Record]:
    """The same memory, in which one value is read or written ten times as fast as by numpy."""
    records: Sequence[Record] = (_record_type(rows.dtype) * len(rows)).from_buffer(rows)
    return records


@cache
def _record_type(dtype: np.dtype[np.void]) -> Any:
    flat = [
        (name, dtype[name].base, dtype[name].shape and (prod(dtype[name].shape),))
        for name in dtype.names or ()
    ]
    return np.ctypeslib.as_ctypes_type(np.dtype(flat))  # type: ignore[arg-type]


class BySlot:
    """A batch's rows, sorted by slot and otherwise in their order.

    Its methods take and return values in that sorted order, with rows on the last axis. Each
    continues from what `stored` holds for a slot, and leaves the slot's newest value there.
    `stored` has the axes of the values in reverse, with slots in place of rows.
    """

    def __init__(self, slots: Slots) -> None:
        self._order: Slots | None = None
        self._first: Slots | slice
        self._last: Slots | slice
        self._distinct: Slots | slice
        if len(slots) == 1:
            # Nothing needs sorting, and a slice takes a fraction of the time of an index array.
            slot = slots.item()
            self.slots, self._distinct = slots, slice(slot, slot + 1)
            self._first = self._last = slice(None)
            self._has_repeats = False
            return
        # numpy sorts 16-bit keys by radix, several times faster.
        small = len(slots) > 64 and slots.max() < 1 << 16
        self._order = (slots.astype(np.uint16) if small else slots).argsort(kind="stable")
        self._places = np.empty_like(self._order)
        self._places[self._order] = np.arange(len(slots))
        self.slots = slots.take(self._order)
        edges = np.ones(len(slots) + 1, bool)
        np.not_equal(self.slots[1:], self.slots[:-1], out=edges[1:-1])
        self._is_first = edges[:-1]
        (self._first,), (self._last,) = self._is_first.nonzero(), edges[1:].nonzero()
        self._distinct = self.slots.take(self._first)
        self._has_repeats = len(self._distinct) < len(slots)

    def sort(self, values: NDArray[Any]) -> NDArray[Any]:
        """From the batch's order. The result may be `values` itself."""
        return values if self._order is None else values.take(self._order, -1)

    def unsort(self, values: NDArray[Any]) -> NDArray[Any]:
        """Back into the batch's order."""
        return values if self._order is None else values.take(self._places, -1)

    def previous(self, values: Floats, stored: NDArray[Any]) -> Floats:
        """For each row, the value of its slot's row before."""
        before = np.empty(len(values))
        before[1:] = values[:-1]
        before[self._first] = stored[self._distinct]
        stored[self._distinct] = values[self._last]
        return before

    def totals(
        self, values: Floats, stored: NDArray[Any], restart: NDArray[np.bool_] | None = None
    ) -> Floats:
        """Sums up to and including each row. This overwrites `values`.

        Args:
            values: (counters, windows, rows).
            restart: (windows, rows), true for the rows before which the sums return to zero.
        """
        carried = stored[self._distinct].T
        if not self._has_repeats:
            values += carried if restart is None else carried * ~restart
            stored[self._distinct] = values.T
            return values
        groups = self._is_first.cumsum() - 1
        for window, amounts in enumerate(values.swapaxes(0, 1)):
            starts = self._is_first if restart is None else self._is_first | restart[window]
            (begins,) = starts.nonzero()
            kept = carried[:, window].take(groups.take(begins), 1)
            if restart is not None:
                kept *= ~restart[window].take(begins)
            sums = amounts.cumsum(1)
            before = sums.take(begins, 1) - amounts.take(begins, 1) - kept
            np.subtract(sums, before.take(starts.cumsum() - 1, 1), out=amounts)
        stored[self._distinct] = values[..., self._last].T
        return values

    def keep_largest(self, values: Floats, stored: NDArray[Any]) -> None:
        if self._has_repeats:
            values = np.fmax.reduceat(values, self._is_first.nonzero()[0], axis=-1)
        stored[self._distinct] = np.fmax(stored[self._distinct], values.T)
