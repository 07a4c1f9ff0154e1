"""A bounded queue of events that sheds the least important one, and what makes one important."""

import threading
from collections import deque
from operator import itemgetter
from typing import Generic, TypeVar

from edge_sdk.incidents.events import Incident, Notice

T = TypeVar("T")

Importance = tuple[int, float]
"""A tier, then the cost of ignoring the event."""

_ROUTINE, _UNKNOWN_SOURCE, _KNOWN_DEVICE, _PROBLEM = range(4)


def importance(event: object) -> Importance:
    """Problem notices rank highest, because they report what was shed. They are rate-limited."""
    if isinstance(event, Incident):
        return _KNOWN_DEVICE if event.host else _UNKNOWN_SOURCE, event.cost
    is_problem = isinstance(event, Notice) and event.severity != "info"
    return _PROBLEM if is_problem else _ROUTINE, 0


class SheddingQueue(Generic[T]):
    """First in, first out. Any thread may call it."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._waiting: deque[tuple[Importance, T]] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, item: T, rank: Importance) -> bool:
        """False if the queue was full: the oldest of its least important items was then shed."""
        with self._lock:
            self._waiting.append((rank, item))
            if len(self._waiting) <= self._most:
                return True
            ranks = list(map(itemgetter(0), self._waiting))
            del self._waiting[ranks.index(min(ranks))]
            return False

    def take(self, most: int = 1) -> list[T]:
        with self._lock:
            return [self._waiting.popleft()[1] for _ in range(min(most, len(self._waiting)))]
