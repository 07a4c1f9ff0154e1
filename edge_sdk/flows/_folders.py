"""Lists a folder's files, and merges their flows into one stream in time order."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from edge_sdk.flows._merge import Clock, merge
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.layout import Batch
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


def merge_logs(files: Iterable[tuple[float, Iterable[Batch]]]) -> Iterator[Batch]:
    """Interleave files, each given with its `first_end`."""
    for parts, order in merge((first, _with_clocks(batches)) for first, batches in files):
        first, *others = (select(*part) for part in parts)
        yield select(concatenate([first, *others], fill_missing=True), order) if others else first


def _with_clocks(batches: Iterable[Batch]) -> Iterator[tuple[Batch, Clock]]:
    """A flow's place is the latest end so far."""
    latest = -np.inf
    for batch in batches:
        if len(batch["ts"]):
            clock = np.maximum.accumulate(np.maximum(batch["ts"] + batch["duration"], latest))
            latest = clock[-1]
            yield batch, clock
