"""Measures detection quality from counts, which are all that a coordinator has.

`benign` and `attack` count the benign and attack rows that got each `p`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

RELIABILITY_BINS = 15


class Rates(NamedTuple):
    f1: float
    precision: float
    recall: float
    accuracy: float
    fpr: float


def cross_counts(
    down: NDArray[Any], across: NDArray[Any], shape: tuple[int, ...]
) -> NDArray[np.int64]:
    """How many rows have each pair of values."""
    cells = down.astype(np.intp) * shape[1] + across
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def rates(confusion: NDArray[np.int64]) -> Rates:
    """Of attack against benign, from [true][predicted] counts whose first class is benign."""
    passed, false_alarms = int(confusion[0, 0]), int(confusion[0, 1:].sum())
    missed, caught = int(confusion[1:, 0].sum()), int(confusion[1:, 1:].sum())
    return Rates(
        f1=2 * caught / max(2 * caught + false_alarms + missed, 1),
        precision=caught / max(caught + false_alarms, 1),
        recall=caught / max(caught + missed, 1),
        accuracy=(caught + passed) / max(int(confusion.sum()), 1),
        fpr=false_alarms / max(false_alarms + passed, 1),
    )


def reliability(
    p: NDArray[np.float64], benign: NDArray[Any], attack: NDArray[Any]
) -> list[tuple[float, float, int]]:
    """For each occupied bin of `p`: its mean `p`, its share of attacks, and its rows."""
    bins = np.minimum(p * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(np.intp)
    totals = (np.bincount(bins, part) for part in (p * (benign + attack), attack, benign + attack))
    return [
        (float(expected / rows), float(seen / rows), int(rows))
        for expected, seen, rows in zip(*totals, strict=True)
        if rows
    ]


def calibration_error(p: NDArray[np.float64], benign: NDArray[Any], attack: NDArray[Any]) -> float:
    """ECE: how far `p` is from the share of attacks, averaged over rows."""
    bins = reliability(p, benign, attack)
    total = sum(rows for _, _, rows in bins)
    return sum(abs(mean_p - share) * rows / total for mean_p, share, rows in bins)
