"""Which peers and services each host has used, and since when: a long memory of bounded size."""

from collections import defaultdict
from itertools import chain

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.features.history import BLOCK, runs
from edge_sdk.flows.layout import Batch

MAX_HABITS = 32_768
"""Hosts, plus each one's peers, plus each one's services."""

WEEK = 7 * 86_400.0
"""Seconds after which anything is wholly familiar."""

# Added to both ages, so that what a host does in its first seconds is not news.
_SETTLING = 60.0
_VERSION = 1

_Key = str | tuple[str | float, ...]  # a host; a host and a peer; a host, a protocol and a port


class _Versioned(msgspec.Struct):
    version: int


class _Stored(_Versioned):
    rows: int
    keys: list[_Key]
    times: list[tuple[float, float]]


class Habits:
    """For how much of the time that a host has been watched it has known a peer or a service.

    Familiarity is earned with time, not with use: a beacon's thousandth call within the hour
    is nearly as strange as its first.
    """

    columns = ("ts", "src_ip", "dst_ip", "proto", "dst_port")
    names = ("peer_familiarity", "service_familiarity")

    def __init__(self) -> None:
        self._free = list(range(MAX_HABITS))[::-1]
        self._slots: defaultdict[_Key, int] = defaultdict(self._free.pop)
        self._first, self._last = np.full((2, MAX_HABITS), np.nan)
        self._rows = 0

    def derive(self, batch: Batch, out: NDArray[np.float64]) -> None:
        """Remember the flows, and fill `out` with a row of percentages for each name."""
        for rows, opens_block in runs(len(batch["ts"]), after=self._rows):
            if opens_block and len(self._free) < 3 * BLOCK:
                self._forget_some()
            ts, hosts = batch["ts"][rows], batch["src_ip"][rows].tolist()
            keys = chain(
                hosts,
                zip(hosts, batch["dst_ip"][rows].tolist(), strict=True),
                zip(
                    hosts,
                    batch["proto"][rows].tolist(),
                    batch["dst_port"][rows].tolist(),
                    strict=True,
                ),
            )
            known = len(self._slots)
            slots = np.fromiter(map(self._slots.__getitem__, keys), np.intp).reshape(3, -1)
            if len(self._slots) > known:
                arrivals, places = np.unique(slots, return_index=True)
                new = np.isnan(self._first[arrivals])
                self._first[arrivals[new]] = ts[places[new] % len(ts)]
            self._last[slots] = ts
            # Sensors log a flow when it ends, so start times can step backwards.
            ages = np.minimum(abs(ts - self._first.take(slots)) + _SETTLING, WEEK)
            np.minimum(100 * ages[1:] / ages[0], 100, out=out[:, rows])
            self._rows += len(hosts)

    def encode(self) -> bytes:
        """All that is remembered. It names hosts and peers, so it must stay at the site."""
        slots = list(self._slots.values())
        times = zip(self._first[slots].tolist(), self._last[slots].tolist(), strict=True)
        stored = _Stored(_VERSION, self._rows, list(self._slots), list(times))
        return msgspec.msgpack.encode(stored)

    @classmethod
    def decode(cls, data: bytes) -> "Habits":
        """Raises InputError if the data is damaged, or from a newer fedward."""
        try:
            version = msgspec.msgpack.decode(data, type=_Versioned).version
            if version != _VERSION:
                raise InputError(
                    f"the stored habits have format {version} and this fedward reads format"
                    f" {_VERSION}: upgrade fedward"
                )
            stored = msgspec.msgpack.decode(data, type=_Stored)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"the stored habits are damaged: {error}") from None
        room = MAX_HABITS - 3 * (-stored.rows % BLOCK)
        if not len(stored.keys) == len(stored.times) <= room:
            raise InputError("the stored habits are damaged: their counts disagree")
        habits = cls()
        slots = [habits._slots[key] for key in stored.keys]
        habits._first[slots], habits._last[slots] = np.reshape(stored.times, (-1, 2)).T
        habits._rows = stored.rows
        return habits

    def _forget_some(self) -> None:
        # A habit may lie unused for as long as it had lasted. A scan's targets, met once each,
        # therefore go before the peers that a device has called for days.
        keys = list(self._slots)
        slots = np.fromiter(self._slots.values(), np.intp)
        first, last = self._first[slots], self._last[slots]
        least = (last + np.minimum(last - first, WEEK)).argsort(kind="stable")[: MAX_HABITS // 2]
        self._first[slots[least]] = np.nan
        self._free.extend(self._slots.pop(keys[index]) for index in least.tolist())
