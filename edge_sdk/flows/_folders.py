"""Lists a folder's files, and merges their flows into one stream in time order."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_MERGED_FILES
from edge_sdk.text import counted, listed

_CAUSES_SHOWN = 5


class SkippedFiles:
    """Collects the files of a folder that were not read, to name them by cause."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[str, list[str]] = {}

    def add(self, path: Path, cause: str) -> None:
        cause = cause.removeprefix(f"{path}: ")
        self._names.setdefault(cause, []).append(str(path.relative_to(self._folder)))

    def messages(self) -> list[str]:
        groups = list(self._names.items())
        if rest := [name for _, names in groups[_CAUSES_SHOWN:] for name in names]:
            groups[_CAUSES_SHOWN:] = [("name one alone to see why", rest)]
        return [
            f"passed over {counted(len(names), 'file')} ({listed(names)}): {cause}"
            for cause, names in groups
        ]


def files_in(folder: Path, on_skip: Callable[[Path, str], object]) -> list[Path]:
    """Each file once, through links too, and oldest first as far as the names show it."""
    files: list[Path] = []
    seen: set[Path] = set()
    waiting = deque([folder])
    while waiting:
        path = waiting.popleft()
        try:
            real = path.resolve(strict=True)
            if real in seen:
                continue
            if path != folder and path.name.startswith("."):
                on_skip(path, "is hidden")
                continue
            seen.add(real)
            if path.is_dir():
                waiting += sorted(path.iterdir())
            elif path.is_file():
                files.append(path)
            else:
                on_skip(path, "is not a regular file")
        except (OSError, RuntimeError) as error:  # Before Python 3.13, a loop of links.
            on_skip(path, f"cannot be read: {getattr(error, 'strerror', 'a loop of links')}")
    return sorted(files, key=_age)


def _age(path: Path) -> tuple[object, ...]:
    stem, generation = path.name.removesuffix(".gz"), 0
    # logrotate counts up with age (eve.json.2), and the live file has no number or date at all.
    if numbered := re.fullmatch(r"(.*[a-z])\.([0-9]{1,3})", stem):
        stem, generation = numbered[1], int(numbered[2])
    place = str(path.parent / stem)
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), place)
    return not re.search(r"\d", stem), padded, -generation


def first_end(batch: Batch) -> float:
    """A file's place among the others: sensors write a flow when it ends."""
    return float(batch["ts"][0] + batch["duration"][0])


class _Cursor:
    """A file's unread flows. `clock` is the latest end so far, which keeps them in file order."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches = iter(batches)
        self._batch: Batch = {}
        self._latest = -np.inf
        self.clock = np.zeros(0)

    def fill(self) -> bool:
        """Whether there are flows left."""
        while not len(self.clock):
            if (batch := next(self._batches, None)) is None:
                return False
            ends = np.maximum(batch["ts"] + batch["duration"], self._latest)
            self._batch, self.clock = batch, np.maximum.accumulate(ends)
        self._latest = self.clock[-1]
        return True

    def take(self, until: float) -> tuple[Batch, np.typing.NDArray[np.float64]]:
        count = int(self.clock.searchsorted(until, "right"))
        taken = select(self._batch, slice(count)), self.clock[:count]
        self._batch, self.clock = select(self._batch, slice(count, None)), self.clock[count:]
        return taken


def merge(files: Iterable[tuple[float, Iterable[Batch]]]) -> Iterator[Batch]:
    """Interleave files, each given with its `first_end`. Only overlapping ones are open at once."""
    waiting = deque(sorted(files, key=lambda file: file[0]))
    reading: list[_Cursor] = []
    while (reading := [cursor for cursor in reading if cursor.fill()]) or waiting:
        until = min((cursor.clock[-1] for cursor in reading), default=np.inf)
        if waiting and waiting[0][0] < until and len(reading) < MAX_MERGED_FILES:
            reading.append(_Cursor(waiting.popleft()[1]))
            continue
        batches, clocks = zip(*(cursor.take(until) for cursor in reading), strict=True)
        if len(batches) == 1:
            yield batches[0]
        else:
            order = np.concatenate(clocks).argsort(kind="stable")
            yield select(concatenate(batches, fill_missing=True), order)
