"""Holds entries for each source address in bounded memory, so that a flood evicts only itself."""

from collections.abc import Hashable
from itertools import islice
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_FAIR_SHARE = 32
"""Entries that a source keeps, however many others have."""

_SOURCE_COST = 2
"""A source takes about the memory of this many entries."""

_UNUSED_IDLE_S, _IDLE_S = 3600, 30 * 86_400


class SourceEntries(dict[Key, Value]):
    """One source's entries, least recently used first.

    Attributes:
        last: When an entry was last added or used.
        used: Whether one ever named a flow.
        domains: Hashes of the domains that it looked up, or None once they are many.
    """

    __slots__ = ("domains", "last", "used")

    def __init__(self) -> None:
        self.last = 0.0
        self.used = False
        self.domains: tuple[int, ...] | None = ()


class SourceTable(Generic[Key, Value]):
    """When it is full, idle sources go, then the busiest ones' oldest entries, then new sources.

    Attributes:
        sources: In the order in which they first appeared.
        evicted: Entries that were dropped while their source was active.
    """

    def __init__(self, limit: int) -> None:
        self.sources: dict[str, SourceEntries[Key, Value]] = {}
        self.evicted = 0
        self._limit = limit
        self._size = 0

    def entries(self, source: str, now: float) -> SourceEntries[Key, Value]:
        """The entries of a source, with room for some more. Pass each new one to `put`."""
        if self._size >= self._limit:
            self._make_room(now)
        entries = self.sources.get(source)
        if entries is None:
            entries = self.sources[source] = SourceEntries()
            self._size += _SOURCE_COST
        entries.last = now
        return entries

    def put(self, entries: SourceEntries[Key, Value], key: Key, value: Value) -> None:
        self._size += entries.pop(key, None) is None
        entries[key] = value

    def touch(self, source: str, key: Key, now: float) -> None:
        entries = self.sources[source]
        entries[key] = entries.pop(key)
        entries.used, entries.last = True, now

    def _make_room(self, now: float) -> None:
        wanted = self._limit * 7 // 8
        for source, entries in list(self.sources.items()):
            # The upper bound keeps one time far in the future from emptying the table.
            if (_IDLE_S if entries.used else _UNUSED_IDLE_S) < now - entries.last < 2 * _IDLE_S:
                self._size -= len(self.sources.pop(source)) + _SOURCE_COST
        before = self._size
        share = max(map(len, self.sources.values()), default=0)
        while self._size > wanted and share > _FAIR_SHARE:
            share = max(share * 7 // 8, _FAIR_SHARE)
            for source, entries in self.sources.items():
                if len(entries) > share:
                    self._size -= len(entries) - share
                    self.sources[source] = _newest(entries, share)
        while self._size > wanted:
            self._size -= len(self.sources.popitem()[1]) + _SOURCE_COST
            before -= _SOURCE_COST
        self.evicted += before - self._size


def _newest(entries: SourceEntries[Key, Value], count: int) -> SourceEntries[Key, Value]:
    """A copy, because a dict that shrinks keeps its memory."""
    kept: SourceEntries[Key, Value] = SourceEntries()
    kept.update(islice(entries.items(), len(entries) - count, None))
    kept.last, kept.used, kept.domains = entries.last, entries.used, entries.domains
    return kept
