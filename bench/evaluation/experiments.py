"""An experiment, which is one learner on one data set with one seed, and its result."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from bench.data.dataset import Dataset, Split
from bench.evaluation.column_mapping import as_canonical
from bench.recipes import Recipe
from bench.report.results import Report
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.scorer import Scorer
from edge_sdk.errors import InputError
from edge_sdk.features.architecture import Architecture


class LabelledFiles(Struct, frozen=True):
    """Labelled files, by absolute path, and how to read them.

    Attributes:
        digest: Of their contents, so that a stored result is never reused for a changed file.
        columns: Read only these canonical columns.
    """

    files: tuple[str, ...]
    test: str | None
    label: str | None
    benign: tuple[str, ...]
    digest: str
    columns: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        files: Sequence[Path],
        test: Path | None = None,
        *,
        label: str | None = None,
        benign: Sequence[str] = (),
    ) -> "LabelledFiles":
        names = tuple(str(file.absolute()) for file in files)
        held = str(test.absolute()) if test else None
        return cls(names, held, label, tuple(benign), _digest(names, held))

    def read(self, architecture: Architecture) -> Dataset:
        """Raises InputError if the files cannot be used, or have changed."""
        data = _read(replace(self, columns=()), architecture)
        return as_canonical(data, self.columns) if self.columns else data


@lru_cache(maxsize=3)
def _read(source: LabelledFiles, architecture: Architecture) -> Dataset:
    if _digest(source.files, source.test) != source.digest:
        raise InputError(f"{source.files[0]}: the data has changed since the evaluation began")
    paths, test = list(map(Path, source.files)), Path(source.test) if source.test else None
    return Dataset.read(
        paths, test, label=source.label, benign=source.benign, architecture=architecture
    )


def _digest(files: tuple[str, ...], test: str | None) -> str:
    digest = hashlib.sha256()
    for source in map(Path, (*files, test) if test else files):
        paths = filter(Path.is_file, sorted(source.rglob("*"))) if source.is_dir() else [source]
        for path in paths:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
            digest.update(b"\0end of file\0")
    return digest.hexdigest()


class Experiment(Struct, frozen=True):
    """Everything that determines a result, small enough to send to a worker.

    The seed is in the recipe's plan.

    Attributes:
        learner: A name in `learners.LEARNERS`.
        label_noise: The share of training rows whose label is flipped.
        withheld: The class that the `new class` learner first trains without.
    """

    source: LabelledFiles
    recipe: Recipe
    learner: str = "federated"
    label_noise: float = 0.0
    withheld: str = ""


def seeded(experiment: Experiment, seed: int) -> Experiment:
    plan = replace(experiment.recipe.plan, seed=seed)
    return replace(experiment, recipe=replace(experiment.recipe, plan=plan))


class Predictions(Struct, frozen=True):
    """For each test row, the probability of an attack and the class's index."""

    packed_p: bytes
    packed_classes: bytes

    @classmethod
    def of(cls, p: NDArray[Any], likeliest_attack: ArrayLike) -> "Predictions":
        classes = np.where(p >= 0.5, likeliest_attack, 0)
        return cls(p.astype("<f8").tobytes(), classes.astype(np.uint8).tobytes())

    @classmethod
    def by(cls, model: Model, test: Split) -> "Predictions":
        """Score through the int8 graph, as a gateway does."""
        scorer = Scorer(model)
        outputs = scorer.outputs(test.features.cells)
        return cls.of(scorer.probabilities[outputs[:, 0]], scorer.classify(outputs))

    @property
    def p(self) -> NDArray[np.float64]:
        return np.frombuffer(self.packed_p, "<f8")

    @property
    def classes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.packed_classes, np.uint8)


class ExperimentResult(Struct, frozen=True):
    """An experiment's output.

    Attributes:
        predictions: One set, unless the learner's docstring says otherwise.
        model: A federated run's release, with its `report`.
    """

    predictions: list[Predictions]
    model: Model | None = None
    report: Report | None = None
    facts: dict[str, Any] = {}
