"""Runs a daemon as a service: signals, and systemd's readiness and watchdog messages."""

import ctypes
import os
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Protocol

from edge_sdk.errors import InputError

_M_ARENA_MAX = -8
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


class Daemon(Protocol):
    @property
    def stalled_s(self) -> float:
        """How long its main work has been stuck."""


def run_until_stopped(
    daemon: AbstractContextManager[Daemon], reload: Callable[[], object] | None = None
) -> None:
    """For a program's main thread, before it has started any other. SIGHUP calls `reload`."""
    signals = {*_STOP_SIGNALS, signal.SIGHUP} if reload else _STOP_SIGNALS
    # Threads inherit the mask, so a signal waits here and interrupts nothing.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    watched = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    watchdog_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 * watched
    # glibc gives each thread a heap of its own, and keeps what start-up has freed.
    libc = ctypes.CDLL(None)
    with suppress(AttributeError):
        libc.mallopt(_M_ARENA_MAX, 1)
    with daemon as running:
        with suppress(AttributeError):
            libc.malloc_trim(0)
        _notify("READY=1")
        while True:
            caught = signal.sigtimedwait(signals, watchdog_s / 3 or 3600)
            if caught and caught.si_signo in _STOP_SIGNALS:
                break
            if caught and reload:
                with suppress(InputError):  # the daemon has reported it, and runs on
                    reload()
            if watchdog_s and running.stalled_s < max(watchdog_s, 5):
                _notify("WATCHDOG=1")
        _notify("STOPPING=1")


def _notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            abstract = address.startswith("@")
            systemd.sendto(message.encode(), "\0" + address[1:] if abstract else address)
