"""The labelled rows that a benchmark of privacy or robustness trains and tests on."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from bench.benchmarks._measure import json_option, show
from edge_sdk.cli import needs_extra


def on_labelled_files(measure: Callable[..., dict[str, Any]]) -> Callable[..., None]:
    """Give `measure` the `Dataset` that the command line names, and print what it returns."""

    @click.argument("files", nargs=-1, required=True, type=Path, metavar="FILE...")
    @click.option("--test", type=Path, metavar="FILE", help="Test on this, not on held-out rows.")
    @json_option
    @wraps(measure)
    def command(files: tuple[Path, ...], test: Path | None, as_json: bool, **options: Any) -> None:
        with needs_extra("bench"):
            import bench.simulation  # noqa: F401
            from bench.data.dataset import Dataset

        show(measure(Dataset.read(files, test), **options), as_json=as_json)

    return command


def rounds_option(default: int) -> Callable[..., Any]:
    return click.option("--rounds", type=click.IntRange(1), default=default, show_default=True)


def epsilon_option(*default: float) -> Callable[..., Any]:
    return click.option(
        "--epsilon",
        "epsilons",
        type=click.FloatRange(0),
        multiple=True,
        default=default,
        show_default=True,
        help="Repeat for several. 0 is no privacy.",
    )


def named(epsilon: float) -> str:
    return f"epsilon_{epsilon:g}" if epsilon else "no_privacy"
