"""Interleaves the rows of several files in time order, for logs and captures alike."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.limits import MAX_MERGED_FILES

_Block = TypeVar("_Block")
Clock = NDArray[np.float64]
"""A time in seconds for each row of a block. It never falls, so that a file keeps its own order."""


def merge(
    files: Iterable[tuple[float, Iterator[tuple[_Block, Clock]]]],
) -> Iterator[tuple[list[tuple[_Block, slice]], NDArray[np.intp] | slice]]:
    """Some rows of a few blocks at a time, and the order to put them in once they are joined.

    Each file is given with its first time, and has no empty block. Only files that overlap in time
    are open at once.
    """
    waiting = deque(sorted(files, key=lambda file: file[0]))
    reading: dict[Iterator[tuple[_Block, Clock]], tuple[_Block, Clock, int]] = {}

    def read_next(file: Iterator[tuple[_Block, Clock]]) -> None:
        if following := next(file, None):
            reading[file] = *following, 0
        else:
            reading.pop(file, None)

    while reading or waiting:
        until = min((clock[-1] for _, clock, _ in reading.values()), default=np.inf)
        if waiting and waiting[0][0] <= until and len(reading) < MAX_MERGED_FILES:
            read_next(waiting.popleft()[1])
            continue
        parts, clocks = [], []
        for file, (block, clock, start) in reading.items():
            if (end := int(clock.searchsorted(until, "right"))) > start:
                parts.append((block, slice(start, end)))
                clocks.append(clock[start:end])
                reading[file] = block, clock, end
        yield parts, np.concatenate(clocks).argsort(kind="stable") if clocks[1:] else slice(None)
        for file in [file for file, (_, clock, end) in reading.items() if end == len(clock)]:
            read_next(file)
