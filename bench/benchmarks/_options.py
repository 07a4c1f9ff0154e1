"""Arguments and options that several benchmarks share."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import click

from bench import recipes
from bench.benchmarks._command import Results
from bench.data.dataset import Dataset
from bench.peers.comparison import TimedDetector
from bench.simulation import Setup
from bench.ward import write_ward
from edge_sdk.features.architecture import NAMES

T = TypeVar("T")


def on_labelled_files(measure: Callable[..., Results]) -> Callable[..., Results]:
    """Pass `measure` the `Dataset` that the command line names."""

    @click.argument("files", nargs=-1, required=True, type=Path, metavar="FILE...")
    @click.option("--test", type=Path, metavar="FILE", help="Test on this, not on held-out rows.")
    @wraps(measure)
    def command(files: tuple[Path, ...], test: Path | None, **options: Any) -> Results:
        return measure(Dataset.read(files, test), **options)

    return command


def rounds_option(default: int) -> Callable[..., Any]:
    return click.option("--rounds", type=click.IntRange(1), default=default)


def epsilon_option(*default: float) -> Callable[..., Any]:
    return click.option(
        "--epsilon",
        "epsilons",
        type=click.FloatRange(0),
        multiple=True,
        default=default,
        help="Repeat for several. 0 is no privacy.",
    )


def epsilon_key(epsilon: float) -> str:
    return f"epsilon_{epsilon:g}" if epsilon else "no_privacy"


def train_detector(
    files: tuple[Path, ...] = (), test: Path | None = None, model: str = "compact"
) -> TimedDetector:
    """On the labelled files, or else on the synthetic ward."""
    recipe = recipes.load(model)
    with TemporaryDirectory() as folder:
        paths = files or [write_ward(Path(folder))]
        data = Dataset.read(paths, test, architecture=recipe.plan.architecture)
    return TimedDetector.federated(data, recipe.plan, Setup(recipe.gateways, recipe.alpha))


def on_trained_detector(measure: Callable[..., T]) -> Callable[..., T]:
    """Pass `measure` a detector that is trained as the command line says."""

    @click.argument("files", nargs=-1, type=Path, metavar="[FILE]...")
    @click.option("--test", type=Path, metavar="FILE", help="Time on this file's rows.")
    @click.option("--model", type=click.Choice(NAMES), default="compact", help="The detector.")
    @wraps(measure)
    def command(files: tuple[Path, ...], test: Path | None, model: str, **options: Any) -> T:
        return measure(train_detector(files, test, model), **options)

    return command
