"""Counts each behaviour's flows, and measures every flow against what its device has done."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.behaviours import Naming, Standing, is_known, is_new, is_roaming, one_of
from edge_sdk.devices.running import BySlot, Floats, Slots, records_of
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
_NOT_MEASURED = np.full((len(MEASURES), 1), np.nan)
_AT = {name: index for index, name in enumerate(MEASURES)}
_AT_RECENT, _AT_OVER, _AT_HISTORY, _AT_FAN_OUT = (
    slice(_AT[group[0]], _AT[group[-1]] + 1) for group in (_RECENT, _OVER, _HISTORY, _FAN_OUT)
)

_is_learned = one_of(Standing.KNOWN, Standing.FINDING)
_is_looked_up = one_of(Naming.LOOKED_UP)

SPANS = np.array([[MINUTE], [HOUR], [DAY]])
# Added to the learned peaks of flows, bytes sent and bytes received, so that what a quiet device
# does at a restart is not many times its envelope.
FLOORS = np.array([[10, 3e5, 2e6], [30, 5e5, 5e6], [150, 1e6, 2e7]], np.float32)
TOLERANCE = 2.0
# A roaming service admits flows up to these multiples of its largest, sent and received.
_ROAMING_FACTORS, _ROAMING_FLOORS = np.array([[8.0], [16.0]]), np.array([[5e4], [2e5]])
LONG_REQUEST = 1.25  # times the longest learned look-up
SHORTEST_LONG_REQUEST = 110  # bytes at the IP layer, which is a name of about 65 characters
FILE_BYTES = 20_000
CALL_GAP_S = 8.0  # flows closer together than this are one call
SIZE_CLASSES, SIZE_STEP = 16, np.log(2.3)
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
        ("fleet_levels", "u1", (3, 3)),  # 1 more than its type's `envelope_levels`, or 0 if unknown
        ("created", "f8"),  # on the baseline's clock
        ("first_seen", "f8"),
        ("last_start", "f8"),
        ("last_end", "f8"),
        ("last_address", "f8"),  # a hash
        ("windows", "f4", (3, 4)),  # for each span: flows, sent, received, failed
        ("peaks", "f4", (3, 3)),
        ("largest", "f4", 3),  # sent, received, and bytes per packet sent
        ("sizes", "u2", SIZE_CLASSES),  # a bit for each pair of size classes that was seen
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
        self.source_records = records_of(self.sources)

    def make_room(self, devices: int) -> None:
        if (lacking := SHARED_COUNTERS + devices - len(self.sources)) > 0:
            self.sources = np.append(self.sources, np.zeros(lacking, self.sources.dtype))
            self.source_records = records_of(self.sources)


class Measurement:
    """Counts one batch into the tables, and holds the results in the batch's order.

    Attributes:
        rows: Each flow's behaviour, as it was before the batch.
        standing: A `Standing` for each flow.
        expected: Its device is being learned, and its type does this, as much, at other sites.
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
        self.values = _NOT_MEASURED.repeat(len(slots), 1)
        self._learning = learning & ~is_new(self.standing)
        self.standing[self._learning] = Standing.UNJUDGED

        sent, answers = batch["src_packets"], batch["dst_packets"]
        # A refused TCP connection has one bare reset for each attempt.
        refused = (answers <= sent) & (batch["dst_bytes"] <= 40 * answers)
        self.failed = (answers == 0) | refused
        self._end = end
        self._amounts = amounts = np.empty((4, len(slots)))
        amounts[0], amounts[1], amounts[2] = 1.0, batch["src_bytes"], batch["dst_bytes"]
        amounts[3] = self.failed
        np.fmax(amounts, 0.0, out=amounts)  # one NaN would spoil every later sum
        self._request = self._amounts[1] / np.fmax(sent, 1)
        self._count_behaviours()
        self.expected = self._learning & (self.rows["fleet_levels"][:, 0, 0] > 0)
        self._beyond_fleet = self._leave_learning()

    @cached_property
    def by_behaviour(self) -> BySlot:
        return BySlot(self._slots)

    def __getitem__(self, name: str) -> Floats:
        value: Floats = self.values[_AT[name]]
        return value

    def judge(self, fans: FanCounters, confirmed: NDArray[np.bool_]) -> None:
        """Measure the flows against their envelopes, and settle their standing."""
        standing, learned = self.standing, self.rows
        (rows,) = (~_is_learned(standing)).nonzero()
        if len(rows):  # most batches have no flow that has not been learned
            is_first = self._count_calls(rows)
            learned = self._table.take(self._slots)  # a learning period may end within the batch
        if len(rows) < len(standing):
            self.values[_AT_OVER] = _over(self._windows, learned["peaks"])
            if len(beyond := self._beyond_fleet):
                self.values[_AT_OVER, beyond] = self._over_fleet(beyond)
            usual = np.maximum(learned["largest"][:, 2], 40.0)
            self["request_over_usual"][:] = self._request / usual
        if len(rows):
            self.values[_AT_OVER, rows] = self["request_over_usual"][rows] = np.nan
            if len(pooled := rows[self.rows["pool"][rows] > 0]):
                self._count_pools(pooled)
        self._find_excess()
        # A server that was dead throughout learning, and now sends a file, was never learned.
        if np.count_nonzero(large := self._amounts[2] > FILE_BYTES):
            was_dead = learned["largest"][:, 1] < ANSWER_BYTES
            is_pooled = is_known(standing) & (learned["pool"] > 0)
            standing[large & was_dead & is_pooled] = Standing.NEW
        if len(rows):
            # What a roaming service does within its envelope is no sign of a scan.
            counted = ~is_roaming(standing[rows])
            if np.count_nonzero(counted):
                self._count_fans(rows[counted], is_first[counted], fans, confirmed)

    def _leave_learning(self) -> Slots:
        """Flows outside their type's envelope are judged by it, and are not learned."""
        (rows,) = self.expected.nonzero()
        if len(rows):
            rows = rows[(self._over_fleet(rows) > TOLERANCE).any(0)]
            self._learning[rows] = self.expected[rows] = False
            self.standing[rows] = Standing.KNOWN
        return rows

    def _over_fleet(self, rows: Slots) -> Floats:
        multiples = np.exp2(self.rows["fleet_levels"][rows].astype(np.float32) - 1)
        return _over(self._windows[..., rows], FLOORS * (multiples - 1))

    def _count_behaviours(self) -> None:
        by = self.by_behaviour
        self._windows, gaps = self._in_windows(by, slice(None), self._amounts, self._table)
        flows, sent, failed = self._windows[0], self._windows[1, 1], self._windows[3, 1]
        self.values[_AT_RECENT] = flows[0], flows[1], sent, 100.0 * failed / flows[1], gaps

    def _in_windows(
        self, by: BySlot, rows: Slots | slice, amounts: Floats, table: NDArray[Any]
    ) -> tuple[Floats, Floats]:
        """Each row's totals as (amounts, spans, rows), and the time since its slot's last."""
        end, stored = by.sort(self._end[rows]), table["windows"]
        spans, before = SPANS[: stored.shape[1]], by.previous(end, table["last_end"])
        restarts = np.floor(end / spans) != np.floor(before / spans)
        totals = by.sort(amounts)[:, None].repeat(len(spans), 1)
        if len(amounts) == len(self._amounts):
            # A long connection's bytes are logged at its end, but were spread over all of it.
            totals[1:3] *= spans / np.fmax(by.sort(self._batch["duration"][rows]), spans)
        totals = by.totals(totals, stored, restarts)
        return by.unsort(totals), by.unsort(np.minimum(abs(end - before), DAY))

    def _count_calls(self, rows: Slots) -> NDArray[np.bool_]:
        """Returns which of the rows are first contacts."""
        by, table = BySlot(self._slots[rows]), self._table
        ordered = by.sort(rows)
        start, amounts = self._batch["ts"][ordered], self._amounts.take(ordered, 1)
        sent, failed = amounts[1], amounts[3]
        gap = start - by.previous(start, table["last_start"])
        is_call = gap > CALL_GAP_S
        pause, size = np.log(np.where(is_call, gap, 1.0)), np.log1p(sent + amounts[2])
        counted = (amounts[0], is_call, pause, pause * pause, size, size * size, sent, failed)
        totals = by.totals(np.array(counted)[:, None], table["totals"][:, None])[:, 0]
        flows, gaps, counts = totals[0], totals[1], totals[1::-1]
        # Of the pauses, and then of the sizes. A mean needs one value, and a spread needs two.
        means = totals[2:6:2] / np.where(counts > 0.0, counts, np.nan)
        squares = totals[3:6:2] / np.where(counts > 1.0, counts, np.nan)
        spreads = np.sqrt(abs(squares - means * means)).round(3)
        age = abs(start - table["first_seen"][by.slots])
        history = gaps + 1.0, np.exp(means[0]), spreads[0], spreads[1], totals[6], flows, age
        self.values[_AT_HISTORY, ordered] = history
        self._widen(by, self._windows.take(ordered, -1), ordered)

        # A sweep of one Internet network is one behaviour, but many contacts.
        addresses = self._batch["dst_ip"][ordered].tolist()
        hashes = np.fromiter(map(hash, addresses), np.float64, len(addresses))
        sweeps = (hashes != by.previous(hashes, table["last_address"])) & (failed > 0.0)
        if np.count_nonzero(sweeps):
            sweeps &= ~_is_looked_up(table["naming"][by.slots]) & (table["kind"][by.slots] != _TIME)
        return by.unsort((flows == 1.0) | sweeps)

    def _count_fans(
        self,
        rows: Slots,
        is_first: NDArray[np.bool_],
        fans: FanCounters,
        confirmed: NDArray[np.bool_],
    ) -> None:
        sources, ones, failed = self.rows["source"][rows], self._amounts[0][rows], self.failed[rows]
        amounts = np.array([is_first, ones, failed])
        windows, _ = self._in_windows(BySlot(sources), rows, amounts, fans.sources)
        contacts, flows = windows[0], windows[1]
        failed_share = 100.0 * windows[2, 1] / flows[1]
        self.values[_AT_FAN_OUT, rows] = contacts[0], contacts[1], flows[0], failed_share

        # Sources that may be spoofed are counted at their target, since each sends only once.
        stray = sources < SHARED_COUNTERS
        if np.count_nonzero(unconfirmed := ~confirmed[rows]):
            stray |= unconfirmed & (failed | (self._batch["proto"][rows] == "tcp"))
        if len(rows := rows[stray]):
            by = BySlot(self.rows["target"][rows])
            windows, _ = self._in_windows(by, rows, ones[None, : len(rows)], fans.targets)
            self["unknown_sources_minute"][rows] = windows[0, 0]

    def _count_pools(self, rows: Slots) -> None:
        table, pools = self._table, self.rows["pool"][rows]
        windows, _ = self._in_windows(BySlot(pools), rows, self._amounts[:, rows], table)
        sizes = np.log(self._amounts[1:3, rows].clip(40) / 40) / SIZE_STEP
        sent, received = sizes.clip(max=SIZE_CLASSES - 1).astype(np.intp)
        bits = (1 << received).astype(np.uint16)

        if (learning := self._learning[rows]).any():
            by = BySlot(pools[learning])
            self._widen(by, by.sort(windows[..., learning]), by.sort(rows[learning]))
            np.bitwise_or.at(table["sizes"], (pools[learning], sent[learning]), bits[learning])
        if learning.all():
            return
        rows, pools, sent, bits = (each[~learning] for each in (rows, pools, sent, bits))
        self.values[_AT_OVER, rows] = _over(windows[..., ~learning], table["peaks"][pools])
        nearby = (sent + np.array([[0], [-1], [1]])).clip(0, SIZE_CLASSES - 1)
        seen = table["sizes"][pools, nearby]
        near = np.bitwise_or.reduce(seen) & (bits | bits << 1 | bits >> 1)
        self["size_mismatch"][rows] = 2 - (near > 0) - (seen[0] & bits > 0)

        limits = np.maximum(table["largest"][pools, :2].T * _ROAMING_FACTORS, _ROAMING_FLOORS)
        oversized = rows[(self._amounts[1:3, rows] > limits).any(0)]
        self.standing[oversized] = Standing.NEW

    def _widen(self, by: BySlot, windows: Floats, rows: Slots) -> None:
        by.keep_largest(windows[:3], self._table["peaks"])
        sizes = self._amounts[1][rows], self._amounts[2][rows], self._request[rows]
        by.keep_largest(np.array(sizes), self._table["largest"])

    def _find_excess(self) -> None:
        over, long = self.values[_AT_OVER] > TOLERANCE, self["request_over_usual"] > LONG_REQUEST
        if np.count_nonzero(over) or np.count_nonzero(long):
            long &= (self._request > SHORTEST_LONG_REQUEST) & (self.rows["kind"] == _NAMES)
            self.standing[(over.any(0) | long) & ~is_new(self.standing)] = Standing.OUTSIDE


def envelope_levels(peaks: NDArray[np.float32]) -> NDArray[np.intp]:
    """Envelopes, coarsely: how many times each total doubles its floor."""
    return np.asarray(np.rint(np.log2(1 + peaks / FLOORS)), np.intp)


def _over(windows: Floats, peaks: NDArray[np.float32]) -> Floats:
    """Flows, bytes sent and bytes received, as multiples of the envelope in the worst window."""
    multiples: Floats = np.maximum.reduce(windows[:3] / (peaks + FLOORS).T, 1)
    return multiples
