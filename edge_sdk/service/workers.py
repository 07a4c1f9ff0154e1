"""Background threads, one per task, so that a slow task delays only itself."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from edge_sdk.service.health import Health
from edge_sdk.service.queues import SheddingQueue, importance

log = logging.getLogger("edge_sdk.gateway")

T = TypeVar("T")
W = TypeVar("W", bound="Worker")

_MAX_WAITING = 1024


class Worker:
    """A thread that calls `step` when it is woken, and once more as it stops.

    `step` returns the longest wait in seconds before its next call, or None for no limit.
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
        self._step = lambda: None  # it usually refers to this worker's owner, in a cycle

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
                self._health.count_loss("fault", f"{self._thread.name} failed: {error!r}")
                pause = 1
            if last:
                return
            self._woken.wait(pause)


class Forwarder(Worker, Generic[T]):
    """Calls `deliver` with each item, in order. When full, it sheds the least important."""

    def __init__(self, name: str, deliver: Callable[[T], object], health: Health) -> None:
        super().__init__(name, self._deliver_all, health)
        self._name, self._deliver = name, deliver
        self._waiting: SheddingQueue[T] = SheddingQueue(_MAX_WAITING)

    def send(self, item: T) -> None:
        if not self._waiting.add(item, importance(item)):
            message = f"the {self._name} is too slow, so it misses the least important events"
            self._health.count_loss("slow reader", message, 1)
        self.wake()

    def _deliver_all(self) -> None:
        while items := self._waiting.take():
            try:
                self._deliver(items[0])
            except Exception as error:
                self._health.count_loss(self._name, f"the {self._name} raised {error!r}", 1)
