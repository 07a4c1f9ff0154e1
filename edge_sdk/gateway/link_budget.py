"""Counts a metered link's monthly bytes, and decides which traffic the gateway declines."""

import threading

from edge_sdk.devices.sketch import SKETCH
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.mqtt.connection import MESSAGE_BYTES, keepalive_s
from edge_sdk.protocol.messages import LABELS, SETTINGS_PART_BYTES
from edge_sdk.protocol.tasks import Task
from edge_sdk.service.gateway_settings import MB, Limits

MONTH_S = 30 * 86_400
_ROUND_BYTES = 20_000  # keys, shares and signatures in a group of 20
_HEARTBEAT_BYTES = 1400  # with its answer and their headers
_TASK_BYTES = 100_000  # with less room, a task would be downloaded and then declined
_OVERHEAD_SHARE = 0.4

# The share of the month's bytes at which each kind of traffic stops, counting the heartbeats and
# pings that are still to come. A run that took all it could still has room to be evaluated and
# released. Incidents never stop.
_TRAINING = {"census": 0.75, "train": 0.75, LABELS: 0.75, SKETCH: 0.85, "evaluate": 0.85}
_SHARES = _TRAINING | {"observe": 0.8, "release": 0.9}
_INVENTORY_SHARE = 0.8


class LinkBudget:
    """Months are 30 days long. Without `link_mb_a_month` it counts and stores nothing.

    Attributes:
        heartbeat_s: The setting, or longer if heartbeats would take too much of the link.
    """

    def __init__(self, limits: Limits, database: GatewayDatabase) -> None:
        self._trains, self._database = limits.trains, database
        self._allowance = limits.link_mb_a_month and limits.link_mb_a_month * MB
        self._reading, self._committed, self._lock = 0, 0.0, threading.Lock()
        self.heartbeat_s = limits.heartbeat_s
        while self._allowance and self._overhead_bytes(MONTH_S) > _OVERHEAD_SHARE * self._allowance:
            if 2 * self.heartbeat_s > 86_400:
                break
            self.heartbeat_s *= 2

    def read(self, link_bytes: int, now: float) -> None:
        """Record the connection's count of bytes since the gateway started."""
        if not self._allowance:
            return
        with self._lock:
            month, elapsed_s = divmod(int(now), MONTH_S)
            same_month = self._database.value("link month") == month
            used = same_month * self._database.value("link bytes", 0) + link_bytes - self._reading
            self._database.put("state", "link month", month)
            self._database.put("state", "link bytes", used)
            self._reading = link_bytes
            self._committed = used + self._overhead_bytes(MONTH_S - elapsed_s)

    @property
    def declines(self) -> tuple[str, ...]:
        """The kinds of traffic that the coordinator should not send."""
        untrained = () if self._trains else _TRAINING
        return tuple(
            kind
            for kind, share in _SHARES.items()
            if kind in untrained or not self._fits(share, 0 if kind == "release" else _TASK_BYTES)
        )

    @property
    def training_bytes(self) -> int | None:
        """What the month has left for training, so that the coordinator can fit a run to it."""
        if not (self._allowance and self._trains):
            return None
        left = _SHARES["train"] * self._allowance - self._committed - _TASK_BYTES
        return int(min(max(left, 0), 2**53))

    def affords(self, task: Task) -> bool:
        """The task's own download is spent either way, so it is no reason to fail the round."""
        answer = task.update_size * task.ring_bits // 8 + 4 * task.counts_size
        download = len(task.settings) + len(task.model)
        return self._fits(_SHARES.get(task.kind, 0), answer + _ROUND_BYTES - download)

    def affords_inventory(self, size: int) -> bool:
        return self._fits(_INVENTORY_SHARE, size + _HEARTBEAT_BYTES)

    def affords_settings(self, size: int) -> bool:
        """They stop when evaluations do, which leaves room for a release."""
        heartbeats = 2 + size // SETTINGS_PART_BYTES
        return self._fits(_SHARES["evaluate"], size + heartbeats * _HEARTBEAT_BYTES)

    def _fits(self, share: float, size: int) -> bool:
        allowance = self._allowance
        return not allowance or self._committed + size <= share * allowance

    def _overhead_bytes(self, seconds: float) -> float:
        pings = MESSAGE_BYTES / keepalive_s(self.heartbeat_s / 2)
        return seconds * (_HEARTBEAT_BYTES / self.heartbeat_s + pings)
