"""Running totals for many keys at once, the same however a stream is cut into batches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.intp]
Floats = NDArray[np.float64]


class SlotTable:
    """A growing array of records, whose freed rows are used again."""

    def __init__(self, blank: NDArray[Any]) -> None:
        self._blank = blank
        self.rows = blank.repeat(64)
        self._free = list(reversed(range(len(self.rows))))

    def __len__(self) -> int:
        return len(self.rows) - len(self._free)

    def take(self) -> int:
        if not self._free:
            size = len(self.rows)
            self.rows = np.concatenate([self.rows, self._blank.repeat(size // 2)])
            self._free = list(reversed(range(size, len(self.rows))))
        return self._free.pop()

    def free(self, slots: list[int]) -> None:
        self.rows[slots] = self._blank
        self._free += slots


class BySlot:
    """A batch's rows, sorted by slot and otherwise in their order.

    Its methods take and return values in that sorted order, with rows on the last axis. Each
    continues from what `stored` holds for a slot, and leaves the slot's newest value there.

    Attributes:
        order: The batch's row for each sorted row.
    """

    def __init__(self, slots: Slots) -> None:
        # numpy sorts 16-bit keys by radix, several times faster.
        small = len(slots) > 64 and slots.max() < 1 << 16
        self.order = (slots.astype(np.uint16) if small else slots).argsort(kind="stable")
        self.slots = slots.take(self.order)
        edges = np.ones(len(slots) + 1, bool)
        np.not_equal(self.slots[1:], self.slots[:-1], out=edges[1:-1])
        self._is_first = edges[:-1]
        (self._first,), (self._last,) = self._is_first.nonzero(), edges[1:].nonzero()
        self._distinct = self.slots.take(self._first)

    def previous(self, values: Floats, stored: NDArray[Any]) -> Floats:
        """For each row, the value of its slot's row before."""
        before = np.empty_like(values)
        before[1:] = values[:-1]
        before[self._first] = stored[self._distinct]
        stored[self._distinct] = values.take(self._last)
        return before

    def totals(
        self, values: Floats, stored: NDArray[Any], restart: NDArray[np.bool_] | None = None
    ) -> Floats:
        """Sums up to and including each row. This overwrites `values`.

        Args:
            values: (counters, rows).
            stored: (slots, counters).
            restart: The rows before which the sums return to zero.
        """
        carried, starts = stored[self._distinct].T, self._is_first
        if restart is not None:
            carried, starts = carried * ~restart.take(self._first), starts | restart
        if len(self._distinct) == len(self.slots):
            values += carried
            stored[self._distinct] = values.T
            return values
        values[:, self._first] += carried
        (begins,) = starts.nonzero()
        sums = values.cumsum(1)
        before = sums.take(begins, 1) - values.take(begins, 1)
        sums -= before.repeat(np.diff(begins, append=len(starts)), 1)
        stored[self._distinct] = sums.take(self._last, 1).T
        return sums

    def unsort(self, values: NDArray[Any]) -> NDArray[Any]:
        """Back into the batch's order."""
        places = np.empty_like(self.order)
        places[self.order] = np.arange(len(places))
        return values.take(places, -1)

    def keep_largest(self, values: Floats, stored: NDArray[Any]) -> None:
        """`values` is (counters, rows), and `stored` is (slots, counters)."""
        largest = np.fmax.reduceat(values, self._first, axis=1).T
        stored[self._distinct] = np.fmax(stored[self._distinct], largest)
