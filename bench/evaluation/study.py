"""What a study is given, and what it gives back: the shape of `evaluation.json`."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from msgspec import Struct, structs

from bench.data.dataset import Dataset
from bench.evaluation.estimates import Estimate, Judge
from bench.evaluation.experiments import Experiment, ExperimentResult, LabelledFiles, Predictions
from bench.recipes import Recipe
from bench.report.results import Scores
from edge_sdk.errors import InputError

Row = Mapping[str, Estimate | float | None]


class Table(Struct, frozen=True):
    title: str
    note: str
    rows: Mapping[str, Row]


class Plot(Struct, frozen=True):
    """Named series of (x, y) points, as lines or as `dots`."""

    title: str
    note: str
    x: str
    y: str
    series: dict[str, list[tuple[float, float]]]
    dots: bool = False
    log_x: bool = False


class StudyResult(Struct, frozen=True, omit_defaults=True):
    """A study's outcome. `scores` are of the first seed, for the charts that show one run."""

    title: str
    summary: str
    tables: dict[str, Table]
    plots: dict[str, Plot] = {}
    scores: Scores | None = None


class Evaluation(Struct, frozen=True, kw_only=True):
    format: int = 1
    fedward: str
    synthetic: bool
    files: list[str]  # names only
    sha256: str
    layout: str
    features: list[str]
    training_rows: int
    test_rows: int
    held_out: str
    recipe: Recipe
    seeds: int
    warnings: list[str]
    skipped: dict[str, str]  # why the data or the install did not allow each
    studies: dict[str, StudyResult]


class UnsuitedError(InputError):
    """A study cannot be made with this data, or with this install."""


def need_torch() -> None:
    if find_spec("torch") is None:
        raise UnsuitedError("it needs torch: install fedward with the [torch] extra")


@dataclass(frozen=True)
class Subject:
    """What is being evaluated.

    Attributes:
        rounds: The user's own number, which other recipes then take too.
        target: Other data, to transfer to.
    """

    run: Experiment
    data: Dataset
    judge: Judge
    rounds: int | None = None
    target: LabelledFiles | None = None

    @property
    def name(self) -> str:
        return self.run.recipe.plan.architecture.name

    def varied(self, **changes: Any) -> Experiment:
        return structs.replace(self.run, **changes)

    def with_recipe(self, **changes: Any) -> Experiment:
        return self.varied(recipe=structs.replace(self.run.recipe, **changes))

    def compared(
        self, results: Mapping[str, list[ExperimentResult]], *names: str
    ) -> dict[str, dict[str, Estimate]]:
        """A table's rows, from runs that each made one prediction."""
        return {key: self.judge.estimates(nth(seeds), *names) for key, seeds in results.items()}


def nth(seeds: list[ExperimentResult], index: int = 0) -> list[Predictions]:
    return [result.predictions[index] for result in seeds]


Study = Generator[dict[str, Experiment], dict[str, list[ExperimentResult]], StudyResult]
"""Yields once, to name the runs that it needs, and is sent each one's results, a seed apiece.

So all studies' runs are known before any starts, and can share an executor and each other's work.
"""
