"""Counts each behaviour's flows, and measures every flow against what its device has done."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.behaviours import Naming, Standing
from edge_sdk.devices.running import BySlot, Floats, Slots
from edge_sdk.devices.services import SERVICE_KINDS
from edge_sdk.flows.layout import Batch

MINUTE, HOUR, DAY = 60.0, 3600.0, 86_400.0

DIRECTIONS = ("to the Internet", "local", "to a group", "inbound")
"""Indexed by the peer's `Scope`, but for the last."""

ANSWER_BYTES = 41
"""A peer that has sent less in every flow has at most refused a connection."""

SHARED_COUNTERS = 4096
"""Addresses that are no device's share this many counters, so that they cannot fill memory."""

# Of this behaviour. Each window is a minute, an hour or a day of the clock.
_RECENT = ("flows_minute", "flows_hour", "sent_hour", "failed_share", "since_last_flow")
# As multiples of the envelope: the behaviour's own, or for a new one that of its service.
_OVER = ("rate_over_envelope", "sent_over_envelope", "received_over_envelope")
# Of a behaviour that has not been learned, since it began.
_HISTORY = ("calls", "period", "irregularity", "size_variation", "sent_total", "flows_total", "age")
# Of all the source's flows that have not been learned.
_FAN_OUT = ("new_contacts_minute", "new_contacts_hour", "new_flows_minute", "new_failed_share")
MEASURES = (
    *(*_RECENT, *_OVER, *_HISTORY, *_FAN_OUT),
    "request_over_usual",  # bytes per packet sent, as a multiple of the behaviour's largest
    "size_mismatch",  # 0 if the service has had flows of this size, 1 if nearly, and else 2
    "unknown_sources_minute",  # flows to this target from sources that may be spoofed
)
_AT = {name: index for index, name in enumerate(MEASURES)}
_AT_RECENT, _AT_OVER, _AT_HISTORY, _AT_FAN_OUT = (
    slice(_AT[group[0]], _AT[group[-1]] + 1) for group in (_RECENT, _OVER, _HISTORY, _FAN_OUT)
)

_SPANS = np.array([MINUTE, HOUR, DAY])
# Added to the learned peaks of flows, bytes sent and bytes received, so that what a quiet device
# does at a restart is not many times its envelope.
_FLOORS = np.array([[10, 3e5, 2e6], [30, 5e5, 5e6], [150, 1e6, 2e7]], np.float32)
_TOLERANCE = 2.0
# A roaming service admits flows up to these multiples of its largest, sent and received.
_ROAMING_FACTORS, _ROAMING_FLOORS = np.array([[8.0], [16.0]]), np.array([[5e4], [2e5]])
_LONG_REQUEST = 1.25  # times the longest learned look-up
_SHORTEST_LONG_REQUEST = 110  # bytes at the IP layer, which is a name of about 65 characters
_FILE_BYTES = 20_000
_CALL_GAP_S = 8.0  # flows closer together than this are one call
_SIZE_CLASSES, _SIZE_STEP = 16, np.log(2.3)
_NAMES, _TIME = SERVICE_KINDS.index("names"), SERVICE_KINDS.index("time")

BLANK_BEHAVIOUR = np.zeros(
    1,
    [
        ("device", "i4"),
        ("pool", "i4"),  # the slot that sums its service over all Internet peers, or 0
        ("source", "i4"),  # its rows among the `FanCounters`
        ("target", "i4"),
        ("standing", "u1"),  # KNOWN for all that was learned
        ("kind", "u1"),
        ("direction", "u1"),
        ("naming", "u1"),
        ("novelty", "u1"),
        ("reported", "?"),
        ("convicted", "?"),
        ("created", "f8"),  # on the baseline's clock
        ("first_seen", "f8"),
        ("last_start", "f8"),
        ("last_end", "f8"),
        ("last_address", "f8"),  # a hash
        ("windows", "f4", (3, 4)),  # for each span: flows, sent, received, failed
        ("peaks", "f4", (3, 3)),
        ("largest", "f4", 3),  # sent, received, and bytes per packet sent
        ("sizes", "u2", _SIZE_CLASSES),  # a bit for each pair of size classes that was seen
        # Flows, gaps between calls, the sum of their logarithms and of its squares, the same two
        # for sizes, bytes sent, and failures. They stop once the behaviour has been learned.
        ("totals", "f8", 8),
        ("failing", "f4", 2),  # flows and seconds since it was last answered
    ],
)
BLANK_BEHAVIOUR["last_start"] = np.nan


class FanCounters:
    """Recent activity by source and by target."""

    def __init__(self) -> None:
        self.sources = np.zeros(SHARED_COUNTERS, [("last_end", "f8"), ("windows", "f4", (2, 3))])
        self.targets = np.zeros(SHARED_COUNTERS, [("last_end", "f8"), ("windows", "f4", (1, 1))])

    def make_room(self, devices: int) -> None:
        if (lacking := SHARED_COUNTERS + devices - len(self.sources)) > 0:
            self.sources = np.append(self.sources, np.zeros(lacking, self.sources.dtype))


class Measurement:
    """Counts one batch into the tables, and holds the results in the batch's order.

    Attributes:
        rows: Each flow's behaviour, as it was before the batch.
        standing: A `Standing` for each flow.
        values: A row for each of `MEASURES`; NaN where it does not apply.
    """

    def __init__(
        self,
        batch: Batch,
        end: Floats,
        slots: Slots,
        table: NDArray[Any],
        learning: NDArray[np.bool_],
    ) -> None:
        self._batch, self._slots, self._table = batch, slots, table
        self.rows = table.take(slots)
        self.standing = self.rows["standing"].copy()
        self.values = np.full((len(MEASURES), len(slots)), np.nan)
        self._learning = learning & (self.standing != Standing.NEW)
        self.standing[self._learning] = Standing.UNJUDGED

        sent, answers = batch["src_packets"], batch["dst_packets"]
        # A refused TCP connection has one bare reset for each attempt.
        refused = (answers <= sent) & (batch["dst_bytes"] <= 40 * answers)
        self.failed = (answers == 0) | refused
        self._end = end
        self._amounts = np.array(
            [np.ones(len(slots)), batch["src_bytes"], batch["dst_bytes"], self.failed], np.float64
        )
        np.fmax(self._amounts, 0, out=self._amounts)  # one NaN would spoil every later sum
        self._request = self._amounts[1] / np.fmax(sent, 1)
        self._count_behaviours()

    def __getitem__(self, name: str) -> Floats:
        value: Floats = self.values[_AT[name]]
        return value

    def judge(self, fans: FanCounters, confirmed: NDArray[np.bool_]) -> None:
        """Measure the flows against their envelopes, and settle their standing."""
        standing, learned = self.standing, self.rows
        (rows,) = ((standing != Standing.KNOWN) & (standing != Standing.FINDING)).nonzero()
        if len(rows):  # most batches have no flow that has not been learned
            is_first = self._count_calls(rows)
            learned = self._table.take(self._slots)  # a learning period may end within the batch
        self.values[_AT_OVER] = _over(self._windows, learned["peaks"])
        self["request_over_usual"][:] = self._request / np.maximum(learned["largest"][:, 2], 40)
        if len(rows):
            self.values[_AT_OVER, rows] = self["request_over_usual"][rows] = np.nan
            if len(pooled := rows[self.rows["pool"][rows] > 0]):
                self._count_pools(pooled)
        self._find_excess()
        # A server that was dead throughout learning, and now sends a file, was never learned.
        if (large := self._amounts[2] > _FILE_BYTES).any():
            was_dead = learned["largest"][:, 1] < ANSWER_BYTES
            is_pooled = (standing == Standing.KNOWN) & (learned["pool"] > 0)
            standing[large & was_dead & is_pooled] = Standing.NEW
        if len(rows):
            # What a roaming service does within its envelope is no sign of a scan.
            counted = standing[rows] != Standing.ROAMING
            if counted.any():
                self._count_fans(rows[counted], is_first[counted], fans, confirmed)

    def _count_behaviours(self) -> None:
        by = self.by_behaviour = BySlot(self._slots)
        self._windows, gaps = self._in_windows(by, slice(None), self._amounts, self._table)
        (flows, *_), (hourly, sent, _, failed) = self._windows[:2]
        self.values[_AT_RECENT] = flows, hourly, sent, 100 * failed / hourly, gaps

    def _in_windows(
        self, by: BySlot, rows: Slots | slice, amounts: Floats, table: NDArray[Any]
    ) -> tuple[Floats, Floats]:
        """Each row's totals as (spans, amounts, rows), and the time since its slot's last."""
        end, amounts = self._end[rows].take(by.order), amounts.take(by.order, 1)
        stored, before = table["windows"], by.previous(end, table["last_end"])
        spans = _SPANS[: stored.shape[1], None]
        restarts = np.floor(end / spans) != np.floor(before / spans)
        totals = np.repeat(amounts[None], len(spans), 0)
        if len(amounts) == len(self._amounts):
            # A long connection's bytes are logged at its end, but were spread over all of it.
            duration = self._batch["duration"][rows].take(by.order)
            totals[:, 1:3] *= (spans / np.fmax(duration, spans))[:, None]
        for span, restart in enumerate(restarts):
            totals[span] = by.totals(totals[span], stored[:, span], restart)
        return by.unsort(totals), by.unsort(np.minimum(abs(end - before), DAY))

    def _count_calls(self, rows: Slots) -> NDArray[np.bool_]:
        """Returns which of the rows are first contacts."""
        by, table = BySlot(self._slots[rows]), self._table
        ordered = rows[by.order]
        start, (_, sent, received, failed) = self._batch["ts"][ordered], self._amounts[:, ordered]
        gap = start - by.previous(start, table["last_start"])
        is_call = gap > _CALL_GAP_S
        pause, size = np.log(np.where(is_call, gap, 1)), np.log1p(sent + received)
        counted = (np.ones(len(rows)), is_call, pause, pause**2, size, size**2, sent, failed)
        flows, gaps, *sums, total, _ = by.totals(np.array(counted), table["totals"])
        with np.errstate(all="ignore"):
            period, mean_size = sums[0] / gaps, sums[2] / flows
            spreads = np.sqrt(np.abs([sums[1] / gaps - period**2, sums[3] / flows - mean_size**2]))
        spreads[0, gaps < 2] = spreads[1, flows < 2] = np.nan
        age = abs(start - table["first_seen"][by.slots])
        history = gaps + 1, np.exp(period), *spreads.round(3), total, flows, age
        self.values[_AT_HISTORY, ordered] = history
        self._widen(by, self._windows[..., ordered], ordered)

        # A sweep of one Internet network is one behaviour, but many contacts.
        addresses = self._batch["dst_ip"][ordered].tolist()
        hashes = np.fromiter(map(hash, addresses), np.float64, len(addresses))
        moved = hashes != by.previous(hashes, table["last_address"])
        unnamed = table["naming"][by.slots] != Naming.LOOKED_UP
        sweeps = moved & (failed > 0) & unnamed & (table["kind"][by.slots] != _TIME)
        return by.unsort((flows == 1) | sweeps)

    def _count_fans(
        self,
        rows: Slots,
        is_first: NDArray[np.bool_],
        fans: FanCounters,
        confirmed: NDArray[np.bool_],
    ) -> None:
        behaviours, ones = self.rows[["source", "target"]][rows], np.ones(len(rows))
        amounts = np.array([is_first, ones, self.failed[rows]])
        by = BySlot(behaviours["source"])
        (minute, hour), _ = self._in_windows(by, rows, amounts, fans.sources)
        self.values[_AT_FAN_OUT, rows] = minute[0], hour[0], minute[1], 100 * hour[2] / hour[1]

        # Sources that may be spoofed are counted at their target, since each sends only once.
        unfinished = self.failed[rows] | (self._batch["proto"][rows] == "tcp")
        stray = (unfinished & ~confirmed[rows]) | (behaviours["source"] < SHARED_COUNTERS)
        if stray.any():
            rows, by = rows[stray], BySlot(behaviours["target"][stray])
            windows, _ = self._in_windows(by, rows, ones[None, : len(rows)], fans.targets)
            self["unknown_sources_minute"][rows] = windows[0, 0]

    def _count_pools(self, rows: Slots) -> None:
        table, pools = self._table, self.rows["pool"][rows]
        windows, _ = self._in_windows(BySlot(pools), rows, self._amounts[:, rows], table)
        sizes = np.log(self._amounts[1:3, rows].clip(40) / 40) / _SIZE_STEP
        sent, received = sizes.clip(max=_SIZE_CLASSES - 1).astype(np.intp)
        bits = (1 << received).astype(np.uint16)

        if (learning := self._learning[rows]).any():
            by = BySlot(pools[learning])
            self._widen(by, windows[..., learning][..., by.order], rows[learning][by.order])
            np.bitwise_or.at(table["sizes"], (pools[learning], sent[learning]), bits[learning])
        if learning.all():
            return
        rows, pools, sent, bits = (each[~learning] for each in (rows, pools, sent, bits))
        self.values[_AT_OVER, rows] = _over(windows[..., ~learning], table["peaks"][pools])
        nearby = (sent + np.array([[0], [-1], [1]])).clip(0, _SIZE_CLASSES - 1)
        seen = table["sizes"][pools, nearby]
        near = np.bitwise_or.reduce(seen) & (bits | bits << 1 | bits >> 1)
        self["size_mismatch"][rows] = 2 - (near > 0) - (seen[0] & bits > 0)

        limits = np.maximum(table["largest"][pools, :2].T * _ROAMING_FACTORS, _ROAMING_FLOORS)
        oversized = rows[(self._amounts[1:3, rows] > limits).any(0)]
        self.standing[oversized] = Standing.NEW

    def _widen(self, by: BySlot, windows: Floats, rows: Slots) -> None:
        for span, totals in enumerate(windows):
            by.keep_largest(totals[:3], self._table["peaks"][:, span])
        sizes = np.vstack([self._amounts[1:3, rows], self._request[rows]])
        by.keep_largest(sizes, self._table["largest"])

    def _find_excess(self) -> None:
        excess = (self.values[_AT_OVER] > _TOLERANCE).any(0)
        long_request = (self["request_over_usual"] > _LONG_REQUEST) & (
            self._request > _SHORTEST_LONG_REQUEST
        )
        excess |= long_request & (self.rows["kind"] == _NAMES)
        self.standing[excess & (self.standing != Standing.NEW)] = Standing.OUTSIDE


def _over(windows: Floats, peaks: NDArray[np.float32]) -> Floats:
    """Flows, bytes sent and bytes received, as multiples of the envelope in the worst window."""
    multiples: Floats = (windows[:, :3] / (peaks + _FLOORS).transpose(1, 2, 0)).max(0)
    return multiples
