"""Which peers and services each host has used, and since when.

Only bundles of version 0.1 read these features. Later ones use the devices' baseline.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.stored import decode_baseline
from edge_sdk.errors import InputError, decode_versioned
from edge_sdk.features.arithmetic import Arithmetic, Column
from edge_sdk.features.history import BLOCK

MAX_HABITS = 12_288
"""Hosts, plus each one's peers, plus each one's services."""

WEEK = 7 * 86_400.0
"""Seconds after which anything is wholly familiar."""

# Added to both ages, so that what a host does in its first seconds does not count as new.
_SETTLING = 60.0
_VERSION = 1

Key = str | tuple[str | float, ...]  # a host; a host and a peer; a host, a protocol and a port


class _StoredHabits(msgspec.Struct):
    version: int
    keys: list[Key]
    times: list[tuple[float, float]]


class Habits:
    """For how much of the time that a host has been watched it has known a peer or a service.

    Familiarity grows with time, not with use: a beacon's thousandth call within the hour
    is nearly as unfamiliar as its first.
    """

    def __init__(self) -> None:
        self._free = array("H", reversed(range(MAX_HABITS)))
        self._slots: defaultdict[Key, int] = defaultdict(self._free.pop)
        self._first, self._last = np.full((2, MAX_HABITS), np.nan)

    def advance(self, on: Arithmetic, ts: Column, keys: Iterable[Iterable[Key]]) -> list[Column]:
        """Remember at most `BLOCK` flows since `make_room`. Returns percentages.

        Args:
            keys: The flows' hosts, then each kind of habit that a percentage is wanted for.
        """
        ages = []
        for kind in keys:
            known = len(self._slots)
            slots = on.column(map(self._slots.__getitem__, kind))
            if len(self._slots) > known:
                self._record_first_use(np.atleast_1d(slots), np.atleast_1d(ts))
            self._last[slots] = ts
            # Sensors log a flow when it ends, so start times can step backwards.
            ages.append(on.at_most(WEEK, abs(ts - on.take(self._first, slots)) + _SETTLING))
        return [on.at_most(100, 100 * age / ages[0]) for age in ages[1:]]

    def _record_first_use(self, slots: NDArray[np.int64], ts: NDArray[np.float64]) -> None:
        # Backwards, because of several writes to one slot the last one stands.
        new = np.isnan(self._first[slots]).nonzero()[0][::-1]
        self._first[slots[new]] = ts[new]

    def encode(self) -> bytes:
        """All that is remembered. It names hosts and peers, so it must stay at the site."""
        slots = list(self._slots.values())
        times = zip(self._first[slots].tolist(), self._last[slots].tolist(), strict=True)
        stored = _StoredHabits(_VERSION, list(self._slots), list(times))
        return msgspec.msgpack.encode(stored)

    @classmethod
    def decode(cls, data: bytes) -> "Habits":
        """Raises InputError if the data is damaged, or from a newer fedward."""
        try:
            stored = decode_versioned(
                msgspec.msgpack.decode, data, _StoredHabits, "the store of habits", _VERSION
            )
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"the stored habits are damaged: {error}") from None
        if not len(stored.keys) == len(stored.times) <= MAX_HABITS:
            raise InputError("the stored habits are damaged: their counts disagree")
        habits = cls()
        slots = [habits._slots[key] for key in stored.keys]
        habits._first[slots], habits._last[slots] = np.reshape(stored.times, (-1, 2)).T
        habits.make_room()
        return habits

    def hosts(self) -> dict[str, float]:
        """When each host was first seen."""
        return {k: self._first.item(n) for k, n in self._slots.items() if isinstance(k, str)}

    def has_room(self, flows: int) -> bool:
        """Whether `make_room` is sure to forget nothing after so many more flows."""
        return len(self._free) >= 3 * (BLOCK + flows)

    def make_room(self) -> None:
        """Call it between blocks, so that what is forgotten does not depend on batch sizes."""
        if self.has_room(0):
            return
        # A habit may lie unused for as long as it had lasted. A scan's targets, met once each,
        # therefore go before the peers that a device has called for days.
        keys = list(self._slots)
        slots = np.fromiter(self._slots.values(), np.intp)
        first, last = self._first[slots], self._last[slots]
        worth = last + np.minimum(last - first, WEEK)
        # Ties go together, because the order of the keys depends on how the stream was cut.
        least = ~(worth > np.sort(worth)[len(worth) // 2])
        self._first[slots[least]] = np.nan
        self._free.extend(map(self._slots.pop, compress(keys, least.tolist())))


def decode_habits(data: bytes) -> Habits | Baseline:
    """Either version of what `Detector.habits` returns. Raises `InputError` if it is neither."""
    with suppress(InputError):
        return Habits.decode(data)
    return decode_baseline(data)
