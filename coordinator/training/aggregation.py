"""Combines groups' sums so that a few poisoned groups cannot steer the result.

Masks hide which gateway sent false data, so only a whole group can be discounted.
"""

from collections.abc import Sequence
from itertools import compress
from math import inf
from statistics import median_low
from typing import Literal

import numpy as np

from edge_sdk.detect.bundle import LOGITS
from edge_sdk.learn.queries import Counts
from edge_sdk.models.compact import Floats

Aggregation = Literal["bounded mean", "mean", "trimmed mean", "median"]

MAJORITY = 3  # the fewest groups that outvote one
NOISE_FLOOR = 4  # standard deviations of privacy noise, under which a total gives a count as 0
_TRIMMED_SHARE = 0.3  # at each end: 5 poisoners in 100 spoil at most a quarter of groups of 5
# A good detector's errors are all under the floor, and it must not seem to make none.
_UNFLOORED = ("variance", "outputs", "baseline_outputs")
_NORM_BOUND, _WEIGHT_BOUND = 1.0, 1.5  # times the median group
_OUTLIER = 3  # times the median group
_SMALL_SIZE = 3  # a median below this says little about what is usual


def combine(
    updates: Sequence[Floats], weights: Sequence[float], how: Aggregation, usual_norm: float = inf
) -> Floats:
    """The fleet's update, from each group's sum of weighted updates and sum of weights.

    A bounded mean shortens each group's update to the median one's norm. A trimmed mean or median
    also discards what only one group has learned, and falls back on that if groups are few.

    Args:
        usual_norm: Of a group's mean update. It stands in where too few groups can outvote one.
    """
    sums, count = np.array(updates), len(updates)
    if how == "mean":
        return np.asarray(sums.sum(0) / sum(weights), np.float32)
    means = sums / np.array(weights)[:, None]
    trims = {"median": (count - 1) // 2, "trimmed mean": int(_TRIMMED_SHARE * count)}
    if trimmed := trims.get(how):
        return np.asarray(np.sort(means, axis=0)[trimmed:-trimmed].mean(0), np.float32)
    bound = _NORM_BOUND * min(
        median_norm(updates, weights), usual_norm if count < MAJORITY else inf
    )
    lengths = np.maximum(np.linalg.norm(means, axis=1), max(bound, 1e-30))
    shares = np.minimum(weights, _WEIGHT_BOUND * median_low(weights))
    return np.asarray((shares * bound / lengths) @ means / shares.sum(), np.float32)


def median_norm(updates: Sequence[Floats], weights: Sequence[float]) -> float:
    """Of the groups' mean updates. Of two, it is the shorter."""
    return float(median_low(np.linalg.norm(updates, axis=1) / weights))


def total(groups: Sequence[Counts]) -> Counts:
    """The groups' counts added up. Counts that noise alone could explain are taken as zero."""
    counts = {name: np.sum([group[name] for group in groups], axis=0) for name in groups[0]}
    floor = NOISE_FLOOR * np.sqrt(counts["variance"])
    return {
        name: np.where(part >= (0 if name in _UNFLOORED else floor), part, 0)
        for name, part in counts.items()
    }


def without_noisy(groups: Sequence[Counts]) -> list[Counts]:
    """Drop groups that claim far more noise than most, which would raise the floor for all."""
    usual = np.sort([group["variance"] for group in groups])[len(groups) // 2]
    return [group for group in groups if group["variance"] <= _OUTLIER**2 * usual]


def capped(groups: Sequence[Counts], sizes: Sequence[float]) -> list[Counts]:
    """The groups, each scaled down if its size is several times the median group's."""
    most = _OUTLIER * max(float(np.sort(sizes)[len(sizes) // 2]), _SMALL_SIZE)
    return [
        {name: np.rint(part * (most / size)).astype(np.int64) for name, part in group.items()}
        if size > most
        else group
        for group, size in zip(groups, sizes, strict=True)
    ]


def without_outliers(groups: Sequence[Counts]) -> list[Counts]:
    """Drop the groups of an evaluation whose loss is far above the median group's.

    A poisoner can hide false errors among many true rows, so each group's total loss is capped.
    """
    outputs = [group["outputs"].clip(0) for group in groups]
    losses = np.array([(each * np.logaddexp(0, [LOGITS, -LOGITS])).sum() for each in outputs])
    means = losses / np.maximum([each.sum() for each in outputs], 1)
    believed = means <= _OUTLIER * np.median(means) + 0.1
    return list(compress(capped(groups, losses.tolist()), believed))
