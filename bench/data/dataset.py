"""Reads labelled files, holds out test rows, and partitions the rest among sites."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.extract import Extractor, Features
from edge_sdk.flows import read_labelled
from edge_sdk.flows.batches import select
from edge_sdk.flows.layout import BENIGN, Batch, Layout
from edge_sdk.learn.queries import MAX_CLASSES
from edge_sdk.learn.rows import Rows, fingerprints, held_out, label_indexes

TEST_SHARE = 0.2
_MIN_ROWS = 5  # per site, however skewed the partition is


@dataclass(frozen=True)
class Split:
    """Rows with their features, class names, row numbers in their files, and original columns."""

    features: Features
    labels: NDArray[Any]
    rows: NDArray[np.int64]
    batch: Batch = field(default_factory=dict)

    @classmethod
    def of(cls, layout: Layout, batch: Batch, architecture: Architecture) -> "Split":
        """Extract features one file at a time, before splitting, as context needs every row."""
        files = [
            Extractor(layout, architecture).extract(select(batch, rows))
            for rows in (batch["file"] == file for file in np.unique(batch["file"]))
        ]
        cells, numbers, texts, _ = zip(*files, strict=True)
        joined = Features(
            np.vstack(cells), np.hstack(numbers), list(map(np.hstack, zip(*texts, strict=True)))
        )
        return cls(joined, batch["label"], batch["row"], batch)

    def take(self, chosen: NDArray[Any]) -> "Split":
        cells, numbers, texts, _ = self.features
        features = Features(cells[chosen], numbers[:, chosen], [text[chosen] for text in texts])
        batch = select(self.batch, chosen)
        return Split(features, self.labels[chosen], self.rows[chosen], batch)


@dataclass(frozen=True)
class Dataset:
    layout: Layout
    classes: tuple[str, ...]
    training: Split
    test: Split
    held_out: Literal["test file", "by time", "at random"]

    @classmethod
    def read(
        cls,
        files: Sequence[Path],
        test: Path | None = None,
        *,
        label: str | None = None,
        benign: Sequence[str] = (),
        architecture: Architecture = Architecture(),
    ) -> "Dataset":
        """Without a test file, a fifth of the rows is held out: the latest, or distinct ones."""
        layout, batch = read_labelled(files, label=label, benign=benign)
        classes = _classes(batch["label"], ", ".join(map(str, files)))
        whole = Split.of(layout, batch, architecture)
        if test:
            tested = Split.of(
                *read_labelled([test], label=label, benign=benign, layout=layout), architecture
            )
            return cls(layout, classes, whole, tested, "test file")
        # The cells are shifted, or this would select the same rows that each gateway holds out.
        rows = Rows(whole.features.cells + 1, label_indexes(whole.labels, classes))
        held = held_out(rows, TEST_SHARE, ordered=layout.ordered)
        if not held.any():
            raise InputError(f"{files[0]}: too few distinct rows to hold any out for testing")
        if layout.ordered:
            return cls(layout, classes, whole.take(~held), whole.take(held), "by time")
        # Duplicates are tested once, or a row with thousands of copies would decide the score.
        marks = fingerprints(rows.cells) + rows.labels.astype(np.uint64)
        firsts = np.sort(np.unique(marks, return_index=True)[1])
        return cls(
            layout, classes, whole.take(~held), whole.take(firsts[held[firsts]]), "at random"
        )

    def partition(self, count: int, *, alpha: float, rng: np.random.Generator) -> list[Split]:
        """Partition each class by a Dirichlet draw. A lower `alpha` gives a less even partition."""
        names = self.training.labels
        if len(names) < count * _MIN_ROWS:
            raise InputError(
                f"{len(names)} training rows are too few for {count} gateways: "
                f"each needs {_MIN_ROWS}"
            )
        labels = label_indexes(names, self.classes)
        owners = np.empty(len(labels), np.intp)
        for label in range(len(self.classes)):
            members = labels == label
            owners[members] = rng.choice(count, members.sum(), p=rng.dirichlet([alpha] * count))
        floor = rng.choice(len(labels), count * _MIN_ROWS, replace=False)
        owners[floor] = np.arange(len(floor)) % count
        return [self.training.take(np.flatnonzero(owners == site)) for site in range(count)]


def _classes(labels: NDArray[Any], source: str) -> tuple[str, ...]:
    names = set(labels.tolist())
    attacks = sorted(names - {BENIGN})
    if not attacks:
        raise InputError(f"{source}: every row is benign, and training needs attacks too")
    if BENIGN not in names:
        raise InputError(f"{source}: no row is benign, and training needs some; see --benign")
    if len(names) > MAX_CLASSES:
        raise InputError(f"{source}: {len(names)} labels are more than {MAX_CLASSES}; see --label")
    return (BENIGN, *attacks)
