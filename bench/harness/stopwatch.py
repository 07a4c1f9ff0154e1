"""Times fedward and its peers under the same conditions."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from statistics import median
from typing import Any

import click


def has_peer(module: str) -> bool:
    """Whether a peer can be timed. A missing one is reported on standard error."""
    if find_spec(module) is None:
        click.echo(f"{module} is not timed: install fedward with the [peers] extra", err=True)
        return False
    return True


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], *, passes: int = 15, pass_s: float = 0.02
) -> dict[str, float]:
    """The median CPU seconds per call of each function, on all of the process's threads.

    The functions take turns, so that other load slows all alike and the ratios hold.
    """

    def seconds_each(call: Callable[[], object], repeats: int) -> float:
        start = time.process_time()
        for _ in range(repeats):
            call()
        return (time.process_time() - start) / repeats

    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, int(pass_s / max(seconds_each(call, 3), 1e-7)))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(passes):
        for name, call in calls.items():
            times[name].append(seconds_each(call, repeats[name]))
    return {name: median(seconds) for name, seconds in times.items()}


def speed_figures(seconds: Mapping[str, float], *, per: int = 1) -> dict[str, float]:
    """Microseconds per item, for calls that handle `per` items, and fedward's speed-ups."""
    ours = seconds["fedward"]
    return {f"{name}_us": 1e6 * time / per for name, time in seconds.items()} | {
        f"times_faster_than_{name}": time / ours
        for name, time in seconds.items()
        if name != "fedward"
    }


def in_turn(function: Callable[[Any], object], items: Iterable[Any]) -> Callable[[], object]:
    """A call that applies `function` to the next item each time, starting again at the end."""
    return partial(next, map(function, cycle(items)))
