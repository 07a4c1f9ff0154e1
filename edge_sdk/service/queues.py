"""A bounded queue of events that sheds the least important one, and what makes one important."""

import threading
from collections import deque
from operator import itemgetter
from typing import Generic, TypeVar

from edge_sdk.incidents.events import Incident, Notice

T = TypeVar("T")

_ROUTINE, _PROBLEM = -1, 3  # below and above every incident


def importance(event: object) -> float:
    """Problem notices rank highest, because they report what was shed. They are rate-limited."""
    if isinstance(event, Incident):
        return event.importance
    return _PROBLEM if isinstance(event, Notice) and event.severity != "info" else _ROUTINE


class SheddingQueue(Generic[T]):
    """First in, first out. Any thread may call it."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._waiting: deque[tuple[float, T]] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, item: T, rank: float) -> bool:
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
