"""Selects, concatenates and splits batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import BATCH_FLOWS


def text_column(text: str, rows: int) -> NDArray[Any]:
    """A column that has the same text in every row."""
    return np.array([text], dtype=object).repeat(rows)


def select(batch: Batch, rows: NDArray[Any] | slice) -> Batch:
    """The rows of a slice, at these indices, or where this mask is set."""
    if isinstance(rows, np.ndarray) and rows.dtype == bool:
        (rows,) = rows.nonzero()
    return {name: column[rows] for name, column in batch.items()}


def chunks(batch: Batch, size: int = BATCH_FLOWS) -> Iterator[Batch]:
    """Split a long batch of flows, so that its features need not all be in memory at once."""
    for start in range(0, len(batch["ts"]), size):
        yield select(batch, slice(start, start + size))


def even_chunks(batches: Iterable[Batch], size: int = BATCH_FLOWS) -> Iterator[Batch]:
    """A reader's flows in batches of one size, but for the last, whatever their file's format."""
    held: list[Batch] = []
    count = 0
    for batch in batches:
        held.append(batch)
        count += len(batch["ts"])
        if count >= size:
            merged, whole = concatenate(held, fill_missing=True), count - count % size
            yield from chunks(select(merged, slice(whole)), size)
            held, count = [select(merged, slice(whole, None))], count - whole
    if count:
        yield concatenate(held, fill_missing=True)


def concatenate(batches: Sequence[Batch], *, fill_missing: bool = False) -> Batch:
    """The rows of all the batches, in order, with the columns that all of them have.

    Args:
        fill_missing: Keep the other columns too, and fill them with "". This suits the readers'
            batches, in which only text columns and `interim` are optional.
    """
    names = dict.fromkeys(name for batch in batches for name in batch)
    return {
        name: np.concatenate(
            [b[name] if name in b else _blank(name, len(b["row"])) for b in batches]
        )
        for name in names
        if fill_missing or all(name in batch for batch in batches)
    }


def _blank(name: str, rows: int) -> NDArray[Any]:
    return np.zeros(rows, bool) if name == "interim" else text_column("", rows)


def in_time_order(batches: Sequence[Batch]) -> Batch:
    merged = concatenate(batches)
    return select(merged, merged["ts"].argsort(kind="stable"))


def number_keys(keys: Iterator[object]) -> NDArray[np.intp]:
    """A small number for each key, equal for equal keys."""
    numbers: dict[object, int] = {}
    return np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.intp)
