"""Background threads, one per task, so that a slow task delays only itself."""

import logging
import selectors
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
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
            last, failed = self.stopping, False
            try:
                pause = self._step()
            except Exception as error:
                log.debug("%s failed", self._thread.name, exc_info=True)
                self._health.count_loss("fault", f"{self._thread.name} failed: {error!r}")
                failed = True
            if last:
                return
            if failed:
                self._woken.wait(1)
            else:
                self._wait(pause)

    def _wait(self, pause: float | None) -> None:
        self._woken.wait(pause)


class SocketWorker(Worker):
    """Also calls `step` while one of `sockets` is readable."""

    def __init__(
        self, name: str, step: Callable[[], float | None], health: Health, sockets: Iterable[int]
    ) -> None:
        super().__init__(name, step, health)
        self._sockets = list(sockets)

    def __enter__(self) -> "SocketWorker":
        self._selector = selectors.DefaultSelector()
        self._wakes, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        for readable in self._wakes.fileno(), *self._sockets:
            self._selector.register(readable, selectors.EVENT_READ)
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for resource in self._selector, self._wakes, self._waker:
            resource.close()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()
            if self._thread.is_alive():
                with suppress(OSError):  # It is full of wakes, or has just been closed.
                    self._waker.send(b"\0")

    def _wait(self, pause: float | None) -> None:
        for key, _ in self._selector.select(0 if self._woken.is_set() else pause):
            if key.fd == self._wakes.fileno():
                self._wakes.recv(4096)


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
