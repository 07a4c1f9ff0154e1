"""Selecting, joining and cutting batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import BATCH_FLOWS


def constant(text: str, rows: int) -> NDArray[Any]:
    """A column that repeats one text."""
    return np.array([text], dtype=object).repeat(rows)


def in_time_order(batches: Sequence[Batch]) -> Batch:
    merged = joined(batches)
    return select(merged, merged["ts"].argsort(kind="stable"))


def joined(batches: Sequence[Batch]) -> Batch:
    """One batch after another, keeping the columns that all of them have."""
    return {
        name: np.concatenate([batch[name] for batch in batches])
        for name in batches[0]
        if all(name in batch for batch in batches)
    }


def select(batch: Batch, rows: NDArray[Any] | slice) -> Batch:
    return {name: column[rows] for name, column in batch.items()}


def pieces(batch: Batch) -> Iterator[Batch]:
    """Cut a long batch up, so that its features need not all be in memory at once."""
    for start in range(0, len(batch["ts"]), BATCH_FLOWS):
        yield select(batch, slice(start, start + BATCH_FLOWS))
