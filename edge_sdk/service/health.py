"""Tracks a daemon's alarms and losses, and reports each without flooding the log."""

import logging
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from edge_sdk.incidents.events import Notice, Severity
from edge_sdk.text import printable

log = logging.getLogger("edge_sdk.gateway")

_REPEAT_S = 600
_STANDING_S = 3600
_RECURRING_S = 60
_MAX_WORDINGS = 8
"""Of one kind or alarm. Further ones count as repeats, so that varied input cannot flood sinks."""

_PARTICULARS = re.compile(r"\d[\d,.]*|'[^']*'")


class _Loss(NamedTuple):
    began_at: float
    latest_at: float
    message: str


class Health:
    """Any thread may call it. Each notice is logged, and passed to `publish`.

    Messages that differ only in numbers or quoted values are repeats of one another.

    Attributes:
        lost: What has been lost since the start, by kind.
    """

    def __init__(self, publish: Callable[[Notice], None] = lambda _: None) -> None:
        self.lost: Counter[str] = Counter()
        self.publish = publish
        self._lock = threading.RLock()
        self._alarms: dict[tuple[str, str], str] = {}
        self._alarm_wordings: dict[tuple[str, str], set[str]] = {}
        self._reported_at: dict[tuple[str, str], float] = {}
        self._pending: dict[tuple[str, str], Notice] = {}
        self._losses: dict[str, _Loss] = {}

    @property
    def problems(self) -> list[str]:
        """The active alarms, and the losses of the last hour."""
        return [message for _, message in self._problems()]

    @property
    def kinds(self) -> list[str]:
        """The kinds of the problems."""
        return sorted({kind for kind, _ in self._problems()})

    def notify(self, kind: str, message: str, severity: Severity = "info", count: int = 0) -> None:
        notice = Notice(kind, _encodable(message), severity, count)
        log.log(logging.INFO if severity == "info" else logging.WARNING, "%s", notice)
        self.publish(notice)

    def raise_alarm(self, kind: str, message: str, *, of: str = "") -> None:
        """Report a problem once. It stays active until `clear_alarm`; `of` names its subject."""
        wording = _PARTICULARS.sub("", message)
        with self._lock:
            self._alarms[kind, of] = message
            reported = self._alarm_wordings.setdefault((kind, of), set())
            if wording in reported or len(reported) >= _MAX_WORDINGS:
                return
            reported.add(wording)
        self.notify(kind, message, "medium")

    def clear_alarm(self, kind: str, *, of: str = "") -> None:
        with self._lock:
            message = self._alarms.pop((kind, of), None)
            self._alarm_wordings.pop((kind, of), None)
        if message:
            self.notify("recovered", f"resolved: {message}")

    def report_loss(self, kind: str, message: str, count: int) -> None:
        """Report a loss now. The caller limits how often."""
        self._note_loss(kind, message, count)
        self.notify(kind, message, "medium", count)

    def count_loss(self, kind: str, message: str, count: int = 0) -> None:
        """Report a loss that may recur at once. Repeats are summed and reported later."""
        key = kind, _PARTICULARS.sub("", message)
        self._note_loss(kind, message, count)
        with self._lock:
            is_new = key not in self._reported_at
            if is_new and sum(each == kind for each, _ in self._reported_at) >= _MAX_WORDINGS:
                key, message = (kind, ""), f"there were other causes too, such as: {message}"
            pending = self._pending.get(key, Notice(kind, message))
            self._pending[key] = replace(pending, count=pending.count + count)
        self.tick()

    def tick(self, *, final: bool = False) -> None:
        now = time.monotonic()
        with self._lock:
            recent = {key: at for key, at in self._reported_at.items() if now - at < _REPEAT_S}
            keys = [key for key in self._pending if final or key not in recent]
            due = [self._pending.pop(key) for key in keys]
            self._reported_at = recent | dict.fromkeys(keys, now)
        for notice in due:
            total = f" ({notice.count:,} lost in all)" if notice.count else ""
            self.notify(notice.kind, notice.message + total, "medium", notice.count)

    def _note_loss(self, kind: str, message: str, count: int) -> None:
        now = time.monotonic()
        with self._lock:
            self.lost[kind] += count
            if count or kind == "fault":
                earlier = self._losses.get(kind, _Loss(now, now, ""))
                began_at = earlier.began_at if now - earlier.latest_at < _STANDING_S else now
                self._losses[kind] = _Loss(began_at, now, message)

    def _problems(self) -> list[tuple[str, str]]:
        now = time.monotonic()
        with self._lock:
            problems = [(kind, message) for (kind, _), message in self._alarms.items()]
            for kind, (began_at, latest_at, message) in self._losses.items():
                # Every sensor writes a damaged row now and then.
                is_isolated = kind == "input" and latest_at - began_at < _RECURRING_S
                if now - latest_at < _STANDING_S and not is_isolated:
                    total = f" ({self.lost[kind]:,} lost in all)" if self.lost[kind] else ""
                    problems.append((kind, f"in the last hour: {message}{total}"))
        return [(kind, _encodable(message)) for kind, message in problems]


def _encodable(message: str) -> str:
    """A file's name or a caller's text may hold lone surrogates, which JSON cannot."""
    return "\n".join(map(printable, message.split("\n")))
