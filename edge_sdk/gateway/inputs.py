"""Where a gateway's flows come from, and whether they are still coming."""

import os
import time
from collections import deque

from edge_sdk.errors import InputError
from edge_sdk.flows import Batch, Flow, LiveCapture, LogFollower, Problem, stack_flows
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.settings import Input
from edge_sdk.service.health import Health

_BUSY_PACKETS = 1024
_BACKLOG_BYTES = 64 << 20


class FlowSource:
    """Call it from one thread.

    Attributes:
        busy: There may be more at once, although `poll` gave nothing.
    """

    def __init__(self, name: str, health: Health) -> None:
        self.name, self.flows, self.busy = name, 0, False
        self._health = health
        self._heard_at, self._refused = time.monotonic(), ""

    def poll(self, *, final: bool = False) -> Batch | None:
        batch = self._next(final)
        if batch:
            self.flows += len(batch["ts"])
            self._heard_at = time.monotonic()
            self._health.clear_alarm("silent input", of=self.name)
        return batch

    def check(self, silence_s: float) -> None:
        if time.monotonic() - self._heard_at > silence_s:
            message = f"no flow has come from {self.name} for {silence_s / 60:.3g} minutes"
            self._health.raise_alarm("silent input", message, of=self.name)

    def remember(self, store: GatewayDatabase) -> None:
        """Put in the store how far it has been read."""

    def close(self) -> None:
        """Release what it holds."""

    def _next(self, final: bool) -> Batch | None:
        raise NotImplementedError

    def _report(self, problem: Problem) -> None:
        self._refused = str(problem) if problem.lost else self._refused
        self._health.count_loss("input", str(problem), problem.lost)


class SubmittedSource(FlowSource):
    """Flows from `Gateway.submit` and the socket. Any thread may `offer`."""

    def __init__(self, health: Health, *, queue_flows: int, batch_flows: int) -> None:
        super().__init__("the firmware", health)
        self._queue: deque[Flow] = deque()
        self._queue_flows, self._batch_flows = queue_flows, batch_flows

    def offer(self, flow: Flow) -> bool:
        if len(self._queue) >= self._queue_flows:
            self._health.count_loss("overload", "flows came faster than they could be scored", 1)
            return False
        self._queue.append(flow)
        return True

    def _next(self, final: bool) -> Batch | None:
        count = min(len(self._queue), self._batch_flows)
        flows = [self._queue.popleft() for _ in range(count)]
        self.busy = bool(self._queue)
        return stack_flows(flows) if flows else None


class LogSource(FlowSource):
    def __init__(self, settings: Input, store: GatewayDatabase, health: Health) -> None:
        super().__init__(str(settings), health)
        self._key = f"position {settings}"

        def follow(position: bytes | None) -> LogFollower:
            return LogFollower(
                self.name, position, on_problem=self._report, link_bytes=settings.link_bytes
            )

        try:
            self._follower = follow(store.value(self._key))
        except InputError as error:
            self._follower = follow(None)
            health.raise_alarm("damaged state", f"{error}; reading it from the top", of=self.name)
        self._position, self._absent = b"", False

    def check(self, silence_s: float) -> None:
        super().check(silence_s)
        # A mistyped name cannot be told from a file that the sensor has yet to make.
        absent = not self.flows and not os.path.exists(self.name)  # noqa: PTH110 (it never raises)
        if self._absent and not absent:
            self._health.clear_alarm("silent input", of=self.name)
        self._absent = absent
        if absent or (self._refused and not self.flows):
            cause = self._refused or f"{self.name} was not found; waiting for it"
            self._health.raise_alarm("silent input", f"no flow can be read: {cause}", of=self.name)
        if self._follower.backlog_bytes > _BACKLOG_BYTES:
            self._health.raise_alarm("backlog", f"detection lags behind {self.name}", of=self.name)
        else:
            self._health.clear_alarm("backlog", of=self.name)

    def remember(self, store: GatewayDatabase) -> None:
        if (position := self._follower.position) != self._position:
            self._position = position
            store.put("state", self._key, position)

    def close(self) -> None:
        self._follower.close()

    def _next(self, final: bool) -> Batch | None:
        batch = None if final else self._follower.poll()
        self.busy = batch is not None
        return batch


class InterfaceSource(FlowSource):
    def __init__(self, settings: Input, health: Health) -> None:
        super().__init__(settings.interface, health)
        self._capture = LiveCapture(self.name, on_problem=self._report)

    def close(self) -> None:
        self._capture.close()

    def _next(self, final: bool) -> Batch | None:
        before = self._capture.packets
        batch = self._capture.flush() if final else self._capture.poll()
        self.busy = not final and (bool(batch) or self._capture.packets - before > _BUSY_PACKETS)
        return batch


def open_source(settings: Input, store: GatewayDatabase, health: Health) -> FlowSource:
    return LogSource(settings, store, health) if settings.log else InterfaceSource(settings, health)
