"""A metered link: what has been used this month, and what the gateway must therefore give up."""

import threading

from edge_sdk.daemon.settings import MB, Limits
from edge_sdk.daemon.store import Store
from edge_sdk.protocol.tasks import Task

MONTH_S = 30 * 86_400
_ROUND_BYTES = 20_000  # keys, shares and signatures in a group of 20

# The share of the month's bytes at which each kind of task stops. Training goes first. The rest
# is kept for heartbeats, releases and incidents, which never stop.
_TRAINING = dict.fromkeys(("survey", "train", "moments"), 0.3)
_SHARES = _TRAINING | {"evaluate": 0.45, "observe": 0.45}


class Meter:
    """Months are 30 days long. Without `link_mb_a_month` it counts and stores nothing."""

    def __init__(self, limits: Limits, store: Store) -> None:
        self._limits, self._store = limits, store
        self._reading, self._lock = 0, threading.Lock()

    def read(self, link_bytes: int, now: float) -> None:
        """Take the connection's count of bytes since the gateway started."""
        if not self._limits.link_mb_a_month:
            return
        with self._lock:
            month = int(now // MONTH_S)
            used = self._used if self._store.value("link month") == month else 0
            self._store.put("state", "link month", month)
            self._store.put("state", "link bytes", used + link_bytes - self._reading)
            self._reading = link_bytes

    @property
    def declines(self) -> tuple[str, ...]:
        """The kinds of task that the coordinator should not even send."""
        untrained = () if self._limits.trains else (*_TRAINING, "evaluate")
        return tuple(kind for kind in _SHARES if kind in untrained or not self._fits(kind, 0))

    def affords(self, task: Task) -> bool:
        answer = task.update_size * task.ring_bits // 8 + 4 * task.counts_size
        return self._fits(task.kind, answer + _ROUND_BYTES)

    @property
    def _used(self) -> int:
        used: int = self._store.value("link bytes", 0)
        return used

    def _fits(self, kind: str, size: int) -> bool:
        allowance = self._limits.link_mb_a_month
        return not allowance or self._used + size <= _SHARES.get(kind, 0) * allowance * MB
