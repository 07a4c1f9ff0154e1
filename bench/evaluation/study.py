"""A study's input and its result, which define the format of `evaluation.json`."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from msgspec import Struct, structs

from bench.data.dataset import Dataset
from bench.evaluation.estimates import Estimate, Estimates, Evaluator
from bench.evaluation.experiments import Experiment, ExperimentResult, LabelledFiles, Predictions
from bench.recipes import Recipe
from bench.report.results import Scores
from edge_sdk.errors import InputError

Row = Mapping[str, Estimate | float | None]
BRIEF = ("f1", "fpr", "class_accuracy", "ece", "expected_cost")  # the columns of a comparison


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
    """A study's outcome. `scores` are from the first seed, for the charts that show one run."""

    title: str
    summary: str
    tables: dict[str, Table] = {}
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
    skipped: dict[str, str]  # the reason for each study that could not run
    studies: dict[str, StudyResult]


class CannotRunError(InputError):
    """A study cannot run on this data, or with this install."""


def need_torch() -> None:
    if find_spec("torch") is None:
        raise CannotRunError("it needs torch: install fedward with the [torch] extra")


class SeedResults(list[ExperimentResult]):
    """One experiment's results, one per seed."""

    def predictions(self, index: int = 0) -> list[Predictions]:
        """Each seed's set of predictions with this index."""
        return [result.predictions[index] for result in self]


@dataclass(frozen=True)
class Subject:
    """What is being evaluated.

    Attributes:
        rounds: The user's `--rounds`, which also applies to any other recipe that a study trains.
        target: Other data, to transfer to.
    """

    experiment: Experiment
    data: Dataset
    evaluator: Evaluator
    rounds: int | None = None
    target: LabelledFiles | None = None

    @property
    def name(self) -> str:
        return self.experiment.recipe.plan.architecture.name

    def varied(self, **changes: Any) -> Experiment:
        return structs.replace(self.experiment, **changes)

    def with_recipe(self, **changes: Any) -> Experiment:
        return self.varied(recipe=structs.replace(self.experiment.recipe, **changes))

    def compared(self, results: Mapping[str, SeedResults], *names: str) -> Estimates:
        """A table's rows, from experiments that each made one set of predictions."""
        sets = {key: seeds.predictions() for key, seeds in results.items()}
        return self.evaluator.table(sets, *names)


Study = Generator[dict[str, Experiment], dict[str, SeedResults], StudyResult]
"""Yields once, to name the experiments that it needs, and is sent their results, one per seed.

All experiments are thus known before any starts, so studies share an executor and common results.
"""
