"""Measures a batch of one ordinary flow in plain Python, without numpy's cost per call.

It repeats the arithmetic of `Measurement`, and a test holds the two equal. It decides nothing: a
flow that is new, or near any limit, is left to `Measurement` before anything has been counted.
"""

from functools import cached_property
from math import exp, log, log1p, nan, sqrt
from operator import add, itemgetter, truediv
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices import measures
from edge_sdk.devices.behaviours import Naming, Standing
from edge_sdk.devices.catalogue import Catalogue
from edge_sdk.devices.measures import DAY, HOUR, MINUTE, FanCounters, Measurement
from edge_sdk.devices.running import Floats, Record, Slots
from edge_sdk.devices.services import SERVICE_KINDS
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_COUNT

_Numbers = tuple[float, ...]
_columns = itemgetter("ts", "duration", "src_packets", "dst_packets", "src_bytes", "dst_bytes")
_with_peaks = itemgetter(0, 1, 2, 4, 5, 6, 8, 9, 10)  # of a behaviour's windows: not the failures
_FLOORS = measures.FLOORS.ravel().tolist()
_KNOWN, _NEW, _UNJUDGED = map(int, (Standing.KNOWN, Standing.NEW, Standing.UNJUDGED))
_LOOKED_UP, _TIME = int(Naming.LOOKED_UP), SERVICE_KINDS.index("time")
_NO_ENVELOPE, _NO_HISTORY = (nan,) * 3, (nan,) * 11


def _constant(value: object, kind: type) -> NDArray[Any]:
    array: NDArray[Any] = np.array([value], kind)
    array.flags.writeable = False
    return array


# Indexed by a bool. They are shared, since making an array takes as long as a dozen lines here.
FLAGS = _constant(False, bool), _constant(True, bool)
_STANDINGS = _constant(_UNJUDGED, np.uint8), _constant(_KNOWN, np.uint8)


class OneFlow(Measurement):
    """A `Measurement` that holds results only once `count` has returned True.

    Attributes:
        behaviour, device: The flow's records in the catalogue's tables.
        numbers: Its duration, its packets each way and its bytes each way.
        measures: Its `values`, as plain numbers.
        gap: Seconds since the behaviour's flow before.
        is_known: It is learned and inside its envelope. Otherwise it is not judged.
    """

    expected = FLAGS[False]

    def __init__(self, batch: Batch, slots: Slots, catalogue: Catalogue) -> None:
        self._batch, self._slots, self._records = batch, slots, catalogue.table.records
        self.behaviour = self._records[slots.item()]
        self._before = bytes(self.behaviour)
        self.device = catalogue.devices.times.records[self.behaviour.device]

    def count(self, clock: float, fans: FanCounters) -> bool:
        """Whether the flow was ordinary, and has been counted."""
        given = list(map(np.ndarray.item, _columns(self._batch)))
        start, duration, packets, answers, sent, received = given
        if not (min(given) >= 0 and sum(given) < MAX_COUNT):
            return False
        row, device = self.behaviour, self.device
        if clock < device.learned_at:
            is_known, is_unjudged = False, row.standing != _NEW and not row.fleet_levels[0]
        else:
            is_known = row.standing == _KNOWN
            is_unjudged = row.standing == _UNJUDGED and not row.pool
        may_be_spoofed = row.source < measures.SHARED_COUNTERS or not device.confirmed
        if not (is_known or (is_unjudged and not may_be_spoofed)):
            return False

        self._ends_at = end = start + duration
        self._sizes = sent, received, sent / (packets or 1)
        self.has_failed = failed = not answers or (answers <= packets and received <= 40 * answers)
        amounts = [1.0, sent, received, failed] * 3
        if duration > MINUTE:
            for first, span in (1, MINUTE), (5, HOUR), (9, DAY):
                share = span / max(duration, span)
                amounts[first : first + 2] = sent * share, received * share
        windows = self._added(amounts, row, 4)
        over: _Numbers = _NO_ENVELOPE
        history: _Numbers = _NO_HISTORY
        request = nan
        if is_known:
            over, request = _over(windows, row), self._sizes[2] / max(row.largest[2], 40.0)
            was_dead = received > measures.FILE_BYTES and row.largest[1] < measures.ANSWER_BYTES
            if max(over) > measures.TOLERANCE or request > measures.LONG_REQUEST or was_dead:
                return False

        self.gap = min(abs(end - row.last_end), DAY)
        row.windows[:], row.last_end = windows, end
        if not is_known:
            history = self._count_unjudged(start, fans.source_records[row.source])
            self._raise_limits(row, windows)
            if row.pool:
                self._count_pool(self._records[row.pool], amounts)
        flows, sent_hour, _, failures = windows[4:8]
        recent = windows[0], flows, sent_hour, 100.0 * failures / flows, self.gap
        self.numbers = given[1:]
        self.measures = *recent, *over, *history, request, nan, nan
        self.is_known, self.standing, self.failed = is_known, _STANDINGS[is_known], FLAGS[failed]
        return True

    @cached_property
    def rows(self) -> NDArray[Any]:  # type: ignore[override]
        return np.frombuffer(self._before, measures.BLANK_BEHAVIOUR.dtype)

    @cached_property
    def values(self) -> Floats:  # type: ignore[override]
        return np.array(self.measures)[:, None]

    def _added(self, amounts: list[float], row: Record, each: int) -> list[float]:
        """The row's windows, of `each` totals, with the amounts. A window that has ended is new."""
        end, before, stored = self._ends_at, row.last_end, row.windows[:]
        if end // MINUTE != before // MINUTE:
            ended = each * (1 + (end // HOUR != before // HOUR) + (end // DAY != before // DAY))
            stored[:ended] = [0.0] * ended
        return list(map(add, amounts, stored))

    def _count_unjudged(self, start: float, source: Record) -> _Numbers:
        """The measures of the behaviour's history, and then of its source's fan-out."""
        row, failed, (sent, received, _) = self.behaviour, self.has_failed, self._sizes
        gap, size = start - row.last_start, log1p(sent + received)
        is_call = gap > measures.CALL_GAP_S
        pause = log(gap) if is_call else 0.0
        counted = 1.0, is_call, pause, pause * pause, size, size * size, sent, failed
        row.totals[:] = totals = list(map(add, row.totals[:], counted))
        flows, gaps, pauses, pause_squares, sizes, size_squares, sent_total, _ = totals

        address = float(hash(self._batch["dst_ip"].item()))
        sweeps = failed and address != row.last_address
        is_first = flows == 1 or (sweeps and row.naming != _LOOKED_UP and row.kind != _TIME)
        row.last_start, row.last_address = start, address
        source.windows[:] = fan_out = self._added([is_first, 1.0, failed] * 2, source, 3)
        source.last_end = self._ends_at
        contacts_minute, flows_minute, _, contacts_hour, flows_hour, failures = fan_out
        return (
            gaps + 1.0,
            exp(pauses / gaps) if gaps else nan,
            _spread(gaps, pauses, pause_squares),
            _spread(flows, sizes, size_squares),
            *(sent_total, flows, abs(start - row.first_seen)),
            *(contacts_minute, contacts_hour, flows_minute, 100.0 * failures / flows_hour),
        )

    def _count_pool(self, pool: Record, amounts: list[float]) -> None:
        pool.windows[:] = windows = self._added(amounts, pool, 4)
        pool.last_end = self._ends_at
        self._raise_limits(pool, windows)
        sent, received = (
            int(min(log(max(size, 40) / 40) / measures.SIZE_STEP, measures.SIZE_CLASSES - 1))
            for size in self._sizes[:2]
        )
        pool.sizes[sent] |= 1 << received

    def _raise_limits(self, row: Record, windows: list[float]) -> None:
        for stored, values in (row.peaks, _with_peaks(windows)), (row.largest, self._sizes):
            for index, largest in enumerate(stored[:]):
                if values[index] > largest:
                    stored[index] = values[index]


def _over(windows: list[float], row: Record) -> _Numbers:
    multiples = list(map(truediv, _with_peaks(windows), map(add, row.peaks[:], _FLOORS)))
    return max(multiples[0::3]), max(multiples[1::3]), max(multiples[2::3])


def _spread(count: float, total: float, squares: float) -> float:
    if count <= 1:
        return nan
    mean = total / count
    return round(1000 * sqrt(abs(squares / count - mean * mean))) / 1000
