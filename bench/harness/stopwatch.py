"""Times fedward and its peers side by side."""

import time
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from statistics import median

import click


def has_peer(module: str) -> bool:
    """Whether a peer can be timed. Its absence is said aloud."""
    if find_spec(module) is None:
        click.echo(f"{module} is not timed: install fedward with the [peers] extra", err=True)
        return False
    return True


def time_interleaved(
    entrants: Mapping[str, Callable[[], object]], *, heats: int = 15, heat_s: float = 0.02
) -> dict[str, float]:
    """Median seconds a call for each entrant.

    They take turns, so that a noisy neighbour slows all alike and the ratios hold.
    """

    def seconds_each(call: Callable[[], object], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name, call in entrants.items():
        call()
        repeats[name] = max(1, int(heat_s / seconds_each(call, 3)))
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(heats):
        for name, call in entrants.items():
            times[name].append(seconds_each(call, repeats[name]))
    return {name: median(seconds) for name, seconds in times.items()}


def speed_figures(seconds: Mapping[str, float], *, per: int = 1) -> dict[str, float]:
    """A race's microseconds for each of `per` items, and how many times faster fedward was."""
    ours = seconds["fedward"]
    return {f"{name}_us": 1e6 * time / per for name, time in seconds.items()} | {
        f"times_faster_than_{name}": time / ours
        for name, time in seconds.items()
        if name != "fedward"
    }
