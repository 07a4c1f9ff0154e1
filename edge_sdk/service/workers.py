"""Threads that carry events to sinks and callbacks, so that a slow one delays only itself."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from edge_sdk.gateway.audit_log import Record
from edge_sdk.gateway.database import Store
from edge_sdk.service.health import Health
from edge_sdk.sinks.outlets import Outlet

log = logging.getLogger("edge_sdk.gateway")

T = TypeVar("T")
W = TypeVar("W", bound="Worker")

_RETRY_S = (0.25, 30.0)  # first and longest
_MAX_WAITING = 1024


class Worker:
    """A thread that calls `step` when it is woken, and once more as it stops.

    `step` returns the most seconds that may pass before its next call, or None for any.
    """

    def __init__(self, name: str, step: Callable[[], float | None], health: Health) -> None:
        self.stopping = False
        self._step, self._health = step, health
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"fedward-{name}", daemon=True)

    def __enter__(self: W) -> W:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping = True
        self.wake()
        self._thread.join()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def _run(self) -> None:
        while True:
            self._woken.clear()
            last = self.stopping
            try:
                pause = self._step()
            except Exception as error:
                log.debug("%s failed", self._thread.name, exc_info=True)
                self._health.mishap("fault", f"{self._thread.name} failed: {error!r}")
                pause = 1
            if last:
                return
            self._woken.wait(pause)


class Courier(Worker, Generic[T]):
    """Calls `deliver` with each item, in order. It drops, and counts, what cannot wait."""

    def __init__(self, name: str, deliver: Callable[[T], object], health: Health) -> None:
        super().__init__(name, self._deliver_all, health)
        self._name, self._deliver = name, deliver
        self._waiting: deque[T] = deque()

    def send(self, item: T) -> None:
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(item)
            self.wake()
        else:
            self._health.mishap("slow reader", f"the {self._name} is too slow for the events", 1)

    def _deliver_all(self) -> None:
        while self._waiting:
            try:
                self._deliver(self._waiting.popleft())
            except Exception as error:
                self._health.mishap(self._name, f"the {self._name} raised {error!r}", 1)


class Spooler(Worker):
    """Feeds a sink from the audit record, at least once, from where it last left off."""

    def __init__(
        self, name: str, outlet: Outlet, record: Record, store: Store, health: Health
    ) -> None:
        super().__init__("sink", self._catch_up, health)
        self.name = name
        self._outlet, self._record, self._store = outlet, record, store
        self._next = min(store.value(f"sink {name}", record.size), record.size)
        self._retry_s = _RETRY_S[0]
        store.put("state", f"sink {name}", self._next)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._outlet.close()

    @property
    def behind(self) -> int:
        return self._record.size - self._next

    def _catch_up(self) -> float | None:
        while self.behind > 0:
            events, gone, end = self._record.since(self._next)
            try:
                self._outlet.write(events)
            except OSError as error:
                cause = error.strerror or error
                self._health.trouble("sink down", f"{self.name} is down: {cause}", of=self.name)
                if gone and not self._store.get("record", self._next):
                    self._skip(end - len(events), gone)
                self._retry_s = min(2 * self._retry_s, _RETRY_S[1])
                return self._retry_s
            self._skip(end, gone)
            self._retry_s = _RETRY_S[0]
            self._health.mended("sink down", of=self.name)
        return None

    def _skip(self, to: int, gone: int) -> None:
        self._next = to
        self._store.put("state", f"sink {self.name}", to)
        if gone:
            self._health.mishap("spool full", f"{self.name} missed events while it was down", gone)
