"""Limits the memory of a program and its children, and kills them if they exceed it."""

import os
import re
import signal
import threading
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from edge_sdk.errors import FedwardError
from edge_sdk.service.gateway_settings import MB

_CGROUPS = Path("/sys/fs/cgroup/memory")
_WATCH_S = 0.02


def megabytes(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / MB


class MemoryLimit:
    """Start the program with `launcher` before its command, and give its id to `watch`.

    A cgroup misses no peak, however brief, but does not count libraries that another process
    read first. The watchdog counts those, and needs no privilege. So both apply where they can.

    Attributes:
        peak_mb: The largest total that the watchdog has measured.

    Raises:
        FedwardError: On exit, if a process was killed.
    """

    def __init__(self, limit_mb: float) -> None:
        self.peak_mb, self._limit_mb = 0.0, limit_mb
        self._stopped = threading.Event()
        self._watchdogs: list[threading.Thread] = []

    def __enter__(self) -> "MemoryLimit":
        self._cgroup = _new_cgroup(int(self._limit_mb * MB))
        self.enforcer = "cgroup, watchdog" if self._cgroup else "watchdog"
        self.launcher = []
        if self._cgroup:
            join = 'echo $$ > "$0/cgroup.procs" && exec "$@"'
            self.launcher = ["sh", "-c", join, str(self._cgroup)]
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        for watchdog in self._watchdogs:
            watchdog.join()
        killer = "watchdog" if self.peak_mb > self._limit_mb else ""
        if self._cgroup:
            if re.search(r"oom_kill [1-9]", (self._cgroup / "memory.oom_control").read_text()):
                killer = "cgroup"
            _remove(self._cgroup)
        if killer:
            raise FedwardError(f"the {killer} killed a process at {self._limit_mb:g} MB")

    def watch(self, pid: int) -> None:
        self._watchdogs.append(threading.Thread(target=self._watch, args=(pid,)))
        self._watchdogs[-1].start()

    def _watch(self, pid: int) -> None:
        while not self._stopped.wait(_WATCH_S):
            pids = with_children(pid)
            self.peak_mb = max(self.peak_mb, _total_mb(pids))
            if self.peak_mb > self._limit_mb:
                _kill(pids)
                return


def _new_cgroup(limit: int) -> Path | None:
    """A cgroup inside this process's own, whose limits still apply. It needs cgroups v1."""
    own = re.search(r"(?m)^\d+:memory:/(.*)", Path("/proc/self/cgroup").read_text())
    try:
        cgroup = own and Path(mkdtemp(prefix="fedward-", dir=_CGROUPS / own[1]))
    except OSError:
        return None
    if cgroup:
        (cgroup / "memory.limit_in_bytes").write_text(str(limit))
        (cgroup / "memory.swappiness").write_text("0")
    return cgroup


def _remove(cgroup: Path) -> None:
    while remaining := (cgroup / "cgroup.procs").read_text().split():
        _kill(list(map(int, remaining)))
    cgroup.rmdir()


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def with_children(pid: int) -> list[int]:
    """A process and its children."""
    pids = [pid]
    with suppress(OSError):  # a thread, or the process, has just ended
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            pids += map(int, path.read_text().split())
    return pids


def _total_mb(pids: list[int]) -> float:
    """Resident megabytes, with shared libraries counted once."""
    anonymous, files = 0.0, 0.0
    for pid in pids:
        with suppress(OSError, IndexError):  # it has just ended
            anonymous += megabytes(pid, "RssAnon")
            files = max(files, megabytes(pid, "RssFile"))
    return anonymous + files
