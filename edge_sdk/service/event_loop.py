"""One thread that serves sockets, timers and calls from other threads."""

import logging
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from edge_sdk.errors import FleetError

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_S = 0.1


class EventLoop:
    """Everything on a loop runs on its one thread, so state machines need no locks.

    paho's own loop takes a thread and three descriptors for each client, and fails past
    descriptor 1023. This one can carry a thousand gateways.

    Attributes:
        selector: Register a socket with a callable that takes the ready events.
        tickers: Each is called ten times a second.
    """

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.tickers: list[Callable[[], None]] = []
        self._calls: deque[Callable[[], None]] = deque()
        self._wake_sender, self._wake_receiver = socket.socketpair()
        self._wake_sender.setblocking(False)
        self.selector.register(
            self._wake_receiver, selectors.EVENT_READ, lambda _: self._wake_receiver.recv(4096)
        )
        self._lock, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="fedward-network", daemon=True)
        self._thread.start()

    def __enter__(self) -> "EventLoop":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            self._wake()
        self._thread.join()
        for resource in (self.selector, self._wake_sender, self._wake_receiver):
            resource.close()

    def soon(self, action: Callable[[], None]) -> bool:
        """Queue an action from any thread. False, and nothing runs, if the loop has closed."""
        with self._lock:
            if not self._closed:
                self._calls.append(action)
                self._wake()
            return not self._closed

    def call(self, action: Callable[[], T]) -> T:
        """Run an action on the loop, from another thread, and return or raise as it does."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(action())
            except Exception as error:
                outcome.set_exception(error)

        if not self.soon(run):
            raise FleetError("the connection to the fleet is closed")
        return outcome.result()

    def _wake(self) -> None:
        with suppress(BlockingIOError):  # a wake-up is already pending
            self._wake_sender.send(b"\0")

    def _run(self) -> None:
        next_tick = time.monotonic()
        while not self._closed or self._calls:
            for key, events in self.selector.select(max(0, next_tick - time.monotonic())):
                guarded(key.data, events)
            while self._calls:
                guarded(self._calls.popleft())
            if time.monotonic() >= next_tick:
                for ticker in list(self.tickers):
                    guarded(ticker)
                next_tick = time.monotonic() + _TICK_S


def guarded(action: Callable[..., object], *arguments: Any) -> None:
    """One failure, such as a full disk, must not end the thread that serves everything else."""
    try:
        action(*arguments)
    except Exception as error:
        log.error(
            "a fleet message was dropped: %s", error, exc_info=log.isEnabledFor(logging.DEBUG)
        )
