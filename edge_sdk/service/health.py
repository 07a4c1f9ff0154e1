"""What is wrong with the gateway, said aloud once and not a thousand times."""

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
    """Any thread may call it. Each notice is logged, and given to `announce`.

    Attributes:
        lost: What has been lost since the start, by kind.
    """

    def __init__(self) -> None:
        self.lost: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._standing: dict[tuple[str, str], str] = {}
        self._said_at: dict[str, float] = {}
        self._held: dict[str, Notice] = {}
        self._early: list[Notice] = []
        self._announce: Callable[[Notice], None] = self._early.append

    @property
    def problems(self) -> list[str]:
        return list(self._standing.values())

    @property
    def kinds(self) -> list[str]:
        """Of the standing problems."""
        return sorted({kind for kind, _ in list(self._standing)})

    def announce_to(self, announce: Callable[[Notice], None]) -> None:
        """Also passes on all that was said before there was anyone to tell."""
        self._announce = announce
        while self._early:
            announce(self._early.pop(0))

    def notify(self, kind: str, message: str, severity: Severity = "info", count: int = 0) -> None:
        notice = Notice(kind, message, severity, count)
        log.log(logging.INFO if severity == "info" else logging.WARNING, "%s", notice)
        self._announce(notice)

    def raise_alarm(self, kind: str, message: str, *, of: str = "") -> None:
        """A problem that stands until it is `clear_alarm`."""
        with self._lock:
            is_new = (kind, of) not in self._standing
            self._standing[kind, of] = message
        if is_new:
            self.notify(kind, message, "medium")

    def clear_alarm(self, kind: str, *, of: str = "") -> None:
        if message := self._standing.pop((kind, of), None):
            self.notify("recovered", f"no longer so: {message}")

    def count_loss(self, kind: str, message: str, count: int = 0) -> None:
        """Something that may happen again at once. Repeats are summed, and said later."""
        with self._lock:
            self.lost[kind] += count
            held = self._held.get(kind, Notice(kind, message))
            self._held[kind] = replace(held, count=held.count + count)
        self.tick()

    def tick(self, *, final: bool = False) -> None:
        now = time.monotonic()
        with self._lock:
            due = [
                self._held.pop(kind)
                for kind in list(self._held)
                if final or now - self._said_at.get(kind, -_REPEAT_S) >= _REPEAT_S
            ]
            self._said_at |= {notice.kind: now for notice in due}
        for notice in due:
            total = f" ({notice.count:,} lost in all)" if notice.count else ""
            self.notify(notice.kind, notice.message + total, "medium", notice.count)
