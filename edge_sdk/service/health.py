"""Tracks a daemon's alarms and losses, and reports each without flooding the log."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from edge_sdk.incidents.events import Notice, Severity

log = logging.getLogger("edge_sdk.gateway")

_REPEAT_S = 600


class Health:
    """Any thread may call it. Each notice is logged, and passed to `publish`.

    Attributes:
        lost: What has been lost since the start, by kind.
    """

    def __init__(self, publish: Callable[[Notice], None] = lambda _: None) -> None:
        self.lost: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._alarms: dict[tuple[str, str], str] = {}
        self._reported_at: dict[str, float] = {}
        self._pending: dict[str, Notice] = {}
        self._publish = publish

    @property
    def problems(self) -> list[str]:
        return list(self._alarms.values())

    @property
    def kinds(self) -> list[str]:
        """The kinds of the active alarms."""
        return sorted({kind for kind, _ in list(self._alarms)})

    def notify(self, kind: str, message: str, severity: Severity = "info", count: int = 0) -> None:
        notice = Notice(kind, message, severity, count)
        log.log(logging.INFO if severity == "info" else logging.WARNING, "%s", notice)
        self._publish(notice)

    def raise_alarm(self, kind: str, message: str, *, of: str = "") -> None:
        """Report a problem once. It stays active until `clear_alarm`; `of` names its subject."""
        with self._lock:
            is_new = (kind, of) not in self._alarms
            self._alarms[kind, of] = message
        if is_new:
            self.notify(kind, message, "medium")

    def clear_alarm(self, kind: str, *, of: str = "") -> None:
        if message := self._alarms.pop((kind, of), None):
            self.notify("recovered", f"resolved: {message}")

    def count_loss(self, kind: str, message: str, count: int = 0) -> None:
        """Report a loss that may recur at once. Repeats are summed and reported later."""
        with self._lock:
            self.lost[kind] += count
            pending = self._pending.get(kind, Notice(kind, message))
            self._pending[kind] = replace(pending, count=pending.count + count)
        self.tick()

    def tick(self, *, final: bool = False) -> None:
        now = time.monotonic()
        with self._lock:
            due = [
                self._pending.pop(kind)
                for kind in list(self._pending)
                if final or now - self._reported_at.get(kind, -_REPEAT_S) >= _REPEAT_S
            ]
            self._reported_at |= {notice.kind: now for notice in due}
        for notice in due:
            total = f" ({notice.count:,} lost in all)" if notice.count else ""
            self.notify(notice.kind, notice.message + total, "medium", notice.count)
