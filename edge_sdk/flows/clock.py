"""Corrects a flow whose time is far from that of the flows around it.

Everything downstream takes the flows' times as its clock, so one flow dated 2100 would otherwise
close every incident and expire what has been learned.
"""

import time

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge_sdk.flows._records import Floats
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.summary import FeedSummary

_HOUR, _DAY, _MONTH, _YEAR = 3600.0, 86_400.0, 30 * 86_400.0, 365 * 86_400.0
_WINDOW = 5
"""A median over this many flows ignores two wrong times in a row, and follows a true step."""
_SIDE = _WINDOW // 2
_RARE = 0.05
_EARLIEST_SET_CLOCK = 1.6e9


class StreamClock:
    """Gives a flow with a wrong time the time of its neighbours. It holds no flow back.

    Args:
        live: Whether flows arrive as they happen, so that this machine's clock is evidence too.
    """

    def __init__(self, summary: FeedSummary, *, live: bool = False) -> None:
        self._summary, self._live = summary, live
        self._earlier: Floats = np.zeros((2, 0))  # the last flows' starts and ends, as given
        self._arrived_at = time.monotonic()

    def correct(self, batch: Batch) -> Batch:
        start, count = batch["ts"], len(batch["ts"])
        # Zeek's interim records are in no order of time.
        if not count or ("interim" in batch and batch["interim"].all()):
            return batch
        end = start + batch["duration"]
        times = np.concatenate([self._earlier, [start, end]], axis=1)
        self._earlier = times[:, 1 - _WINDOW :].copy()
        before, self._arrived_at = self._arrived_at, time.monotonic()
        if times.shape[1] > _SIDE:
            if times[1].max() - times[1].min() <= _HOUR:
                return batch
            usual_start, usual_end = _running_median(times)[:, -count:]
            ahead, behind = start - usual_end, usual_start - end
            wrong = self._too_far(ahead, behind, end, self._arrived_at - before, times.shape[1])
        else:
            # Too few flows to outvote one. A time that is too early does no lasting harm.
            usual_end = np.full(count, time.time())
            clock_is_set = self._live and time.time() > _EARLIEST_SET_CLOCK
            wrong = (start > usual_end + _DAY) & clock_is_set
        endless = (end - usual_end > _MONTH) & (batch["duration"] > _MONTH) & ~wrong
        if not (wrong.any() or endless.any()):
            return batch
        self._summary.repair("a time far from its neighbours'", int(wrong.sum()))
        self._summary.repair("an impossible duration", int(endless.sum()))
        duration = np.where(endless | (wrong & (batch["duration"] > _MONTH)), 0, batch["duration"])
        return batch | {"ts": np.where(wrong, usual_end - duration, start), "duration": duration}

    def _too_far(
        self, ahead: Floats, behind: Floats, end: Floats, waited_s: float, known: int
    ) -> np.typing.NDArray[np.bool_]:
        # A sensor may write a flow hours after its end, but never before its start.
        most_ahead, most_behind = np.full(len(end), _HOUR), np.full(len(end), _DAY)
        # The first and last flows have neighbours on one side only, so a gap may be a real pause.
        most_behind[: max(_SIDE + len(end) - known, 0)] = _MONTH
        most_ahead[-_SIDE:] = _MONTH
        if self._live:
            from_now = end - time.time()
            most_ahead[from_now > _HOUR] = _HOUR + waited_s
            present = abs(from_now) <= _HOUR
            most_ahead[present] = most_behind[present] = np.inf
        wrong = (ahead > most_ahead) | (behind > most_behind)
        if wrong.sum() > max(_SIDE, _RARE * len(end)):
            wrong &= np.maximum(ahead, behind) > _YEAR  # The file is not in time order.
        return wrong


def _running_median(times: Floats) -> Floats:
    """For each flow, the median of the window around it, or of the nearest whole window."""
    size = min(_WINDOW, times.shape[1])
    medians = np.sort(sliding_window_view(times, size, axis=1))[..., (size - 1) // 2]
    return np.pad(medians, ((0, 0), ((size - 1) // 2, size // 2)), "edge")
