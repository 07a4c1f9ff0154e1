"""The unit of work: one learner on one data set with one seed. It is small enough to send."""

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
        digest: Of their contents, so that a changed file is never taken for the one that ran.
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
        names, held = (
            tuple(str(file.absolute()) for file in files),
            str(test.absolute()) if test else None,
        )
        return cls(names, held, label, tuple(benign), _digest(names, held))

    def read(self, architecture: Architecture) -> Dataset:
        """Raises InputError if the files cannot be used, or are not the ones first named."""
        data = _read(self.files, self.test, self.label, self.benign, self.digest, architecture)
        return as_canonical(data, self.columns) if self.columns else data


@lru_cache(maxsize=3)
def _read(
    files: tuple[str, ...],
    test: str | None,
    label: str | None,
    benign: tuple[str, ...],
    digest: str,
    architecture: Architecture,
) -> Dataset:
    if _digest(files, test) != digest:
        raise InputError(f"{files[0]}: the data differs from what this evaluation began with")
    paths, held = list(map(Path, files)), Path(test) if test else None
    return Dataset.read(paths, held, label=label, benign=benign, architecture=architecture)


def _digest(files: tuple[str, ...], test: str | None) -> str:
    digest = hashlib.sha256()
    for source in map(Path, (*files, test) if test else files):
        for path in (
            filter(Path.is_file, sorted(source.rglob("*"))) if source.is_dir() else [source]
        ):
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
            digest.update(b"\0end of file\0")
    return digest.hexdigest()


class Experiment(Struct, frozen=True):
    """All that decides a result. The seed is in the recipe's plan.

    Attributes:
        learner: A name in `learners.LEARNERS`.
        label_noise: The share of training rows whose label is turned round.
        withheld: For `new class`, the class.
    """

    source: LabelledFiles
    recipe: Recipe
    learner: str = "federated"
    label_noise: float = 0.0
    withheld: str = ""


def seeded(run: Experiment, seed: int) -> Experiment:
    plan = replace(run.recipe.plan, seed=seed)
    return replace(run, recipe=replace(run.recipe, plan=plan))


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
        """Through the int8 graph, as a gateway scores."""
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
    """What a run leaves.

    Attributes:
        predictions: One, unless the learner's own description says otherwise.
        model: A federated run's release, with its `report`.
    """

    predictions: list[Predictions]
    model: Model | None = None
    report: Report | None = None
    facts: dict[str, Any] = {}
