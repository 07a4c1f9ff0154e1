"""Holds histories for each source address in bounded memory, so that a flood evicts only itself."""

from collections.abc import Hashable
from operator import setitem
from typing import Any

History = tuple[Any, ...]
"""Time, value, time, value and so on, newest first. It is flat to save memory."""

LONGEST_HISTORY = 2 * 32

_FAIR_SHARE = 32
"""Values that a source keeps, however many others have."""

_SOURCE_COST = 2
"""A source takes about the memory of this many values."""

_UNUSED_IDLE_S, _IDLE_S = 3600, 30 * 86_400


class SourceEntries(dict[Any, History]):
    """One source's histories, least recently used first.

    Attributes:
        last: When one was last added to or used.
        used: Whether one ever named a flow.
        domains: Hashes of the domains that it looked up, or None once they are many.
    """

    __slots__ = ("domains", "last", "used")

    def __init__(self) -> None:
        self.last = 0.0
        self.used = False
        self.domains: tuple[int, ...] | None = ()

    @property
    def size(self) -> int:
        return sum(map(len, self.values())) // 2

    def trim(self, size: int) -> None:
        """Keep the two latest values of the histories that were used last."""
        kept = []
        for key, history in reversed(self.items()):
            size -= len(history[:4]) // 2
            if size < 0:
                break
            kept.append((key, history[:4]))
        self.clear()  # which, unlike deleting keys, frees the memory
        self.update(reversed(kept))


class SourceTable:
    """When it is full, idle sources go, then the busiest ones' oldest values, then new sources.

    Attributes:
        sources: In the order in which they first appeared.
        refused: New sources that were dropped for lack of room.
    """

    def __init__(self, limit: int) -> None:
        self.sources: dict[str, SourceEntries] = {}
        self.refused = 0
        self._limit = limit
        self._size = 0

    def entries(self, source: str, now: float) -> SourceEntries:
        """The histories of a source, with room for some more values."""
        if self._size >= self._limit:
            self._make_room(now)
        entries = self.sources.get(source)
        if entries is None:
            entries = self.sources[source] = SourceEntries()
            self._size += _SOURCE_COST
        entries.last = now
        return entries

    def add(self, entries: SourceEntries, key: Hashable, ts: float, value: object) -> bool:
        """Returns False if the value held already."""
        history = entries[key] = entries.pop(key, ())
        at = 0
        # Logs are not quite in time order, so a value can belong further back.
        while at < len(history) and history[at] > ts:
            at += 2
        if at < len(history) and history[at + 1] == value:
            return False
        entries[key] = (*history[:at], ts, value, *history[at:])[:LONGEST_HISTORY]
        self._size += len(history) < LONGEST_HISTORY
        return True

    def touch(self, sources: list[str], keys: list[Any], now: float) -> None:
        """Mark these histories as just used. Setting a popped key moves it to the end."""
        tables = list(map(self.sources.__getitem__, sources))
        list(map(setitem, tables, keys, map(dict.pop, tables, keys)))
        for source in set(sources):
            self.sources[source].used, self.sources[source].last = True, now

    def _make_room(self, now: float) -> None:
        wanted = self._limit * 7 // 8
        # The upper bound keeps one time far in the future from emptying the table.
        self.sources = {
            source: entries
            for source, entries in self.sources.items()
            if not (_IDLE_S if entries.used else _UNUSED_IDLE_S) < now - entries.last < 2 * _IDLE_S
        }
        sizes = [entries.size for entries in self.sources.values()]
        room = wanted - _SOURCE_COST * len(sizes)
        share = max(sizes, default=0)
        while share > _FAIR_SHARE and sum(min(size, share) for size in sizes) > room:
            share = max(share * 3 // 4, _FAIR_SHARE)
        for place, entries in enumerate(self.sources.values()):
            if sizes[place] > share:
                entries.trim(share)
                sizes[place] = entries.size
        self._size = sum(sizes) + _SOURCE_COST * len(sizes)
        while self._size > wanted:
            self.sources.popitem()
            self._size -= sizes.pop() + _SOURCE_COST
            self.refused += 1
