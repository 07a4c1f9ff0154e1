"""Runs days of flows through a real gateway in minutes, on a clock that follows the flows."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from edge_sdk.errors import FedwardError
from edge_sdk.flows.batches import chunks
from edge_sdk.flows.layout import Batch
from edge_sdk.gateway.event_delivery import SAVE_S
from edge_sdk.gateway.inputs import FlowSource
from edge_sdk.gateway.lifecycle import Gateway

_STALL_S = 300


class Replay(FlowSource):
    """An input that waits for the store as a log does, and moves this process's clocks on.

    Attributes:
        skipped_s: How far the clocks are ahead.
    """

    can_wait = True

    def __init__(self, gateway: Gateway) -> None:
        super().__init__("the replay", gateway._health)
        self.gateway, self.skipped_s = gateway, 0.0
        self._batches: Iterator[Batch] | None = None
        self._ended = threading.Event()
        self._latest: float | None = None
        self._saved_at = 0.0

    def play(self, batches: Iterable[Batch]) -> None:
        """Returns once the gateway has scored them all. Give them in time order."""
        most = self.gateway.settings.limits.batch_flows
        self._ended.clear()
        self._batches = (part for batch in batches for part in chunks(batch, most))
        self.gateway._detection.thread.wake()
        flows = self.flows
        while not self._ended.wait(_STALL_S):
            if flows == self.flows:
                raise FedwardError(f"the gateway stopped reading: {self.gateway.status().problems}")
            flows = self.flows

    def _next(self, final: bool) -> Batch | None:
        batch = next(self._batches, None) if self._batches else None
        self.busy = batch is not None
        if batch is not None:
            self._skip_to(float(batch["ts"][-1]))
        elif self._batches:
            self._batches = None
            self._ended.set()
        return batch

    def _skip_to(self, ts: float) -> None:
        self.skipped_s += ts - (self._latest or ts)
        self._latest = ts
        if self.skipped_s - self._saved_at >= SAVE_S:  # the saving thread sleeps in real time
            self._saved_at = self.skipped_s
            self.gateway._database.commit()


@contextmanager
def replaying(settings: Path) -> Iterator[Replay]:
    """A running gateway. Nothing else in this process may depend on the time meanwhile."""
    wall, monotonic = time.time, time.monotonic
    with Gateway.from_config(settings) as gateway:
        replay = Replay(gateway)
        gateway._detection.sources = [replay, *gateway._detection.sources]
        with (
            patch.object(time, "time", lambda: wall() + replay.skipped_s),
            patch.object(time, "monotonic", lambda: monotonic() + replay.skipped_s),
        ):
            yield replay
