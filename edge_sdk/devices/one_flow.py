"""Measures a batch of one ordinary flow in plain Python, without numpy's cost per call.

It repeats the arithmetic of `Measurement`, and a test holds the two equal. It decides nothing: a
flow that is new, or near any limit, is left to `Measurement` before anything has been counted.
"""

from math import exp, floor, log, log1p, nan, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices import measures
from edge_sdk.devices.behaviours import Naming, Standing
from edge_sdk.devices.measures import DAY, MEASURES, FanCounters, Measurement
from edge_sdk.devices.running import Slots
from edge_sdk.devices.services import SERVICE_KINDS
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_COUNT

_Windows = list[list[float]]  # for each span, its totals
_COLUMNS = ("ts", "duration", "src_packets", "dst_packets", "src_bytes", "dst_bytes")
_SPANS, _FLOORS = measures.SPANS.ravel().tolist(), measures.FLOORS
_KNOWN, _NEW, _UNJUDGED = map(int, (Standing.KNOWN, Standing.NEW, Standing.UNJUDGED))
_LOOKED_UP, _TIME = int(Naming.LOOKED_UP), SERVICE_KINDS.index("time")
_PLAIN_FIELDS = ("standing", "device", "pool", "source")


class OneFlow(Measurement):
    """A `Measurement` that holds results only once `count` has returned True.

    Attributes:
        is_known: It is learned and inside its envelope. Otherwise it is not judged.
    """

    def __init__(self, batch: Batch, slots: Slots, table: NDArray[Any]) -> None:
        self._batch, self._slots, self._table = batch, slots, table
        self.rows, self._row = table.take(slots), table[slots.item()]

    def count(self, clock: float, times: NDArray[Any], fans: FanCounters) -> bool:
        """Whether the flow was ordinary, and has been counted. `times` are the devices'."""
        given = [self._batch[name].item() for name in _COLUMNS]
        if not (min(given) >= 0 and sum(given) < MAX_COUNT):
            return False
        start, self._duration, sent, answers, *self._bytes = given
        self._ends_at, self._per_packet = start + self._duration, self._bytes[0] / max(sent, 1)
        self._fails = not answers or (answers <= sent and self._bytes[1] <= 40 * answers)

        row = self._row
        standing, device, pool, source = map(int, map(row.__getitem__, _PLAIN_FIELDS))
        if clock < times["learned_at"].item(device):
            is_unjudged = standing != _NEW and not row["fleet_levels"].item(0)
            self.is_known = False
        else:
            is_unjudged, self.is_known = standing == _UNJUDGED and not pool, standing == _KNOWN
        may_be_spoofed = source < measures.SHARED_COUNTERS or not times["confirmed"].item(device)
        if not (self.is_known or (is_unjudged and not may_be_spoofed)):
            return False

        windows, before = self._windows_of(row)
        values = self._against_envelope(windows) if self.is_known else {}
        if values is None:
            return False
        row["windows"], row["last_end"] = windows, self._ends_at
        if not self.is_known:
            values = self._count_unjudged(start, pool, fans.sources[source])
        hour = windows[1]
        values["flows_minute"], values["flows_hour"] = windows[0][0], hour[0]
        values["sent_hour"], values["failed_share"] = hour[1], 100.0 * hour[3] / hour[0]
        values["since_last_flow"] = min(abs(self._ends_at - before), DAY)
        self.values = np.array([values.get(name, nan) for name in MEASURES])[:, None]
        self.standing = np.array([_KNOWN if self.is_known else _UNJUDGED], np.uint8)
        self.failed, self.expected = np.array([self._fails]), np.zeros(1, bool)
        return True

    def _windows_of(self, row: Any, amounts: list[float] | None = None) -> tuple[_Windows, float]:
        """The row's totals with this flow, and the end of its flow before."""
        windows, before, (sent, received) = [], float(row["last_end"]), self._bytes
        for span, stored in zip(_SPANS, row["windows"].tolist(), strict=False):
            share = span / max(self._duration, span)
            totals = amounts or [1.0, sent * share, received * share, float(self._fails)]
            if floor(self._ends_at / span) == floor(before / span):
                totals = list(map(float.__add__, totals, stored))
            windows.append(totals)
        return windows, before

    def _against_envelope(self, windows: _Windows) -> dict[str, float] | None:
        limits = (self._row["peaks"] + _FLOORS).tolist()
        rate, sent, received = (
            max(windows[0][n] / minute, windows[1][n] / hour, windows[2][n] / day)
            for n, (minute, hour, day) in enumerate(zip(*limits, strict=True))
        )
        _, answer, usual = self._row["largest"].tolist()
        request = self._per_packet / max(usual, 40.0)
        if (
            max(rate, sent, received) > measures.TOLERANCE
            or request > measures.LONG_REQUEST
            or (answer < measures.ANSWER_BYTES and self._bytes[1] > measures.FILE_BYTES)
        ):
            return None
        return {
            "rate_over_envelope": rate,
            "sent_over_envelope": sent,
            "received_over_envelope": received,
            "request_over_usual": request,
        }

    def _count_unjudged(self, start: float, pool: int, source: Any) -> dict[str, float]:
        row, failed = self._row, float(self._fails)
        gap, size = start - float(row["last_start"]), log1p(sum(self._bytes))
        is_call = float(gap > measures.CALL_GAP_S)
        pause = log(gap) if is_call else 0.0
        counted = 1.0, is_call, pause, pause * pause, size, size * size, self._bytes[0], failed
        row["totals"] = totals = list(map(float.__add__, row["totals"].tolist(), counted))
        flows, gaps, pauses, pause_squares, sizes, size_squares, sent, _ = totals
        self._widen_row(row)
        if pool:
            self._count_pool(self._table[pool])

        address = float(hash(self._batch["dst_ip"].item()))
        sweeps = self._fails and address != row["last_address"]
        is_first = flows == 1 or (sweeps and row["naming"] != _LOOKED_UP and row["kind"] != _TIME)
        row["last_start"], row["last_address"] = start, address
        (minute, hour), _ = self._windows_of(source, [float(is_first), 1.0, failed])
        source["windows"], source["last_end"] = (minute, hour), self._ends_at
        return {
            "calls": gaps + 1.0,
            "period": exp(pauses / gaps) if gaps else nan,
            "irregularity": _spread(gaps, pauses, pause_squares),
            "size_variation": _spread(flows, sizes, size_squares),
            "sent_total": sent,
            "flows_total": flows,
            "age": abs(start - float(row["first_seen"])),
            "new_contacts_minute": minute[0],
            "new_contacts_hour": hour[0],
            "new_flows_minute": minute[1],
            "new_failed_share": 100.0 * hour[2] / hour[1],
        }

    def _count_pool(self, pool: Any) -> None:
        pool["windows"], pool["last_end"] = self._windows_of(pool)[0], self._ends_at
        self._widen_row(pool)
        sent, received = (
            int(min(log(max(size, 40) / 40) / measures.SIZE_STEP, measures.SIZE_CLASSES - 1))
            for size in self._bytes
        )
        pool["sizes"][sent] |= 1 << received

    def _widen_row(self, row: Any) -> None:
        peaks, largest = row["peaks"], row["largest"]
        np.fmax(peaks, row["windows"][:, :3], peaks)
        largest[:] = list(map(max, largest.tolist(), (*self._bytes, self._per_packet)))


def _spread(count: float, total: float, squares: float) -> float:
    if count <= 1:
        return nan
    mean = total / count
    return round(1000 * sqrt(abs(squares / count - mean * mean))) / 1000
