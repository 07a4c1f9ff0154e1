"""What has stopped: always-on devices that have gone silent, and servers that do not answer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.addresses import Scope
from edge_sdk.devices.behaviours import Standing
from edge_sdk.devices.catalogue import Catalogue
from edge_sdk.devices.identity import DeviceEvent
from edge_sdk.devices.measures import DAY, HOUR, MINUTE, SHARED_COUNTERS, Measurement
from edge_sdk.devices.one_flow import OneFlow
from edge_sdk.devices.running import BySlot, Floats

_ALWAYS_ON_S = HOUR  # the longest pause of a device that counts as always on
_SILENT_PAUSES, _SHORTEST_SILENCE_S = 6, 30 * MINUTE
_LEAST_WATCHED_PAUSES = 8  # or its longest pause says little

_RELIABLE_FAILURES, _RELIABLE_FLOWS = 0.2, 10
_FAILING_FLOWS, _FAILING_S = 3, 3 * MINUTE
_LONGEST_GAP_S = 15 * MINUTE  # between two failures, that counts towards an outage
# With a single client, the fault may be the client's, and Internet servers come and go.
_FAILING_ALONE_S = {Scope.LOCAL: 10 * MINUTE, Scope.INTERNET: 6 * HOUR}


class Absences:
    """Each method appends what it finds to the device table's `events`."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        # For each server: when a client last failed, which did, and whether it was reported.
        self._failing: dict[tuple[str, str, int], tuple[float, set[int], bool]] = {}
        self._checked_at = 0.0

    def note(self, measured: Measurement, clock: Floats, end: Floats) -> None:
        """Take a batch of one flow or more, with the baseline's clock at each, and each's end."""
        if not (isinstance(measured, OneFlow) and _note_one(measured, clock.item(), end.item())):
            self._note_calls(measured, clock, end)
            self._find_outages(measured, end)

    def _note_calls(self, measured: Measurement, clock: Floats, end: Floats) -> None:
        """Record each device's signs of life, and find the silences that they end."""
        times = self._catalogue.devices.times.rows
        times["last_seen"][measured.rows["device"]] = end
        (rows,) = (measured.rows["source"] >= SHARED_COUNTERS).nonzero()
        if not len(rows):
            return
        by = BySlot(measured.rows["device"][rows])
        rows = by.sort(rows)
        clock = clock[rows]
        pauses = clock - by.previous(clock, times["last_call"])
        if np.count_nonzero(learning := clock < times["learned_at"][by.slots]):
            by.keep_largest(np.where(learning, pauses, 0.0)[None], times["longest_pause"])
        if not np.count_nonzero(pauses > _SHORTEST_SILENCE_S):
            return
        too_long = pauses > _allowed_pauses(times.take(by.slots))
        for row in (too_long & ~learning).nonzero()[0].tolist():
            if not times["is_silent"][slot := by.slots.item(row)]:
                self._report_silence(slot, end[rows[row]], pauses[row])
            times["is_silent"][slot] = False

    def find_silences(self, clock: float, ts: float) -> None:
        if clock - self._checked_at < MINUTE:
            return
        self._checked_at, times = clock, self._catalogue.devices.times.rows
        pauses = clock - times["last_call"]
        silent = (pauses > _allowed_pauses(times)) & (clock >= times["learned_at"])
        for slot in (silent & ~times["is_silent"]).nonzero()[0].tolist():
            times["is_silent"][slot] = True
            self._report_silence(slot, ts, pauses[slot])

    def _find_outages(self, measured: Measurement, end: Floats) -> None:
        if not (np.count_nonzero(measured.failed) or np.count_nonzero(measured.rows["failing"])):
            return
        table, by = self._catalogue.table.rows, measured.by_behaviour
        failed, end = by.sort(measured.failed), by.sort(end)
        gaps = np.minimum(by.sort(measured["since_last_flow"]), _LONGEST_GAP_S)
        steps = np.array([[failed], [failed * gaps]])
        flows, seconds = by.totals(steps, table["failing"][:, None], ~failed[None])[:, 0]

        (rows,) = ((flows >= _FAILING_FLOWS) & (seconds >= _FAILING_S)).nonzero()
        if not len(rows):
            return
        totals = table["totals"][by.slots[rows]]
        standing = by.sort(measured.standing)[rows]
        learned = (standing == Standing.KNOWN) | (standing == Standing.OUTSIDE)
        rows = rows[learned & _is_reliable(totals[:, 0], totals[:, -1])]
        # One look for each behaviour and minute, however fast it retries.
        minutes = np.floor(end[rows] / MINUTE)
        changed = (np.diff(by.slots[rows], prepend=-1) != 0) | (np.diff(minutes, prepend=-1) != 0)
        for row in sorted(rows[changed].tolist(), key=end.item):
            self._note_failure(by.slots.item(row), end.item(row), seconds.item(row))

    def postpone(self, event: DeviceEvent) -> None:
        if event.kind == "outage":
            behaviour = self._catalogue.behaviours[event.behaviour]
            self._failing.pop((behaviour.peer, behaviour.proto, behaviour.port), None)
        elif event.device:
            self._catalogue.devices.times.rows["is_silent"][event.device.slot] = False

    def _note_failure(self, slot: int, ts: float, seconds: float) -> None:
        catalogue = self._catalogue
        behaviour = catalogue.behaviours[slot]
        if behaviour.inbound or behaviour.scope not in _FAILING_ALONE_S:
            return
        server = behaviour.peer, behaviour.proto, behaviour.port
        last, clients, reported = self._failing.get(server, (ts, set(), False))
        if ts - last > (DAY if reported else HOUR):
            clients, reported = set(), False
        clients.add(catalogue.table.rows["device"].item(slot))
        if not reported and (len(clients) > 1 or seconds >= _FAILING_ALONE_S[behaviour.scope]):
            reported, device = True, catalogue.devices.by_key.get(behaviour.peer)
            peer = device.address if device else behaviour.peer
            catalogue.devices.events.append(DeviceEvent("outage", ts, device, peer, seconds, slot))
        self._failing[server] = ts, clients, reported

    def _report_silence(self, slot: int, ts: float, seconds: float) -> None:
        devices = self._catalogue.devices
        event = DeviceEvent("silent", float(ts), devices.by_slot[slot], seconds=float(seconds))
        devices.events.append(event)


def _note_one(flow: OneFlow, clock: float, end: float) -> bool:
    """Returns False, and notes nothing, if the flow may end a silence or show an outage."""
    row, device = flow.behaviour, flow.device
    pause = clock - device.last_call
    if row.source < SHARED_COUNTERS or not pause <= _SHORTEST_SILENCE_S:
        return False
    if not flow.has_failed:
        row.failing[:] = 0.0, 0.0
    elif _is_reliable(row.totals[0], row.totals[-1]):
        return False
    else:
        row.failing[0] += 1
        row.failing[1] += min(flow.gap, _LONGEST_GAP_S)
    device.last_seen, device.last_call = end, clock
    if clock < device.learned_at and pause > device.longest_pause[0]:
        device.longest_pause[0] = pause
    return True


def _is_reliable(flows: Any, failures: Any) -> Any:
    """Whether a server answered while it was learned, from numbers or from arrays."""
    return (flows >= _RELIABLE_FLOWS) & (failures <= _RELIABLE_FAILURES * flows)


def _allowed_pauses(times: NDArray[np.void]) -> Floats:
    longest = times["longest_pause"][:, 0]
    watched = times["learned_at"] - times["watched_from"]
    always_on = (longest > 0) & (
        longest <= np.minimum(_ALWAYS_ON_S, watched / _LEAST_WATCHED_PAUSES)
    )
    allowed = np.maximum(_SILENT_PAUSES * longest, _SHORTEST_SILENCE_S)
    return np.where(always_on & times["confirmed"], allowed, np.inf)
