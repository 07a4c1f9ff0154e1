"""Combines groups' sums so that a few poisoned groups cannot steer the result.

Masks hide which gateway sent false data, so only a whole group can be discounted. Smaller groups
isolate more poisoners, but hide each honest gateway among fewer others.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Literal

import numpy as np

from edge_sdk.detect.bundle import LOGITS
from edge_sdk.learn.queries import Counts
from edge_sdk.models.compact import Floats

Aggregation = Literal["mean", "trimmed mean", "median"]

LARGE_GROUP, SMALL_GROUP = 20, 5
NOISE_FLOOR = 4  # standard deviations of privacy noise, under which a total gives a count as 0
_LARGE_ROUND = 50
_TRIMMED_SHARE = 0.3  # at each end: 5 poisoners in 100 spoil at most a quarter of groups of 5
# A good detector's errors are all under the floor, and it must not seem to make none.
_UNFLOORED = ("variance", "outputs", "baseline_outputs")
_OUTLIER = 3  # times the median group
_SMALL_SIZE = 3  # a median below this says little about what is usual


def training_group_size(gateways: int) -> int:
    return SMALL_GROUP if gateways >= _LARGE_ROUND else LARGE_GROUP


def evaluation_group_size(gateways: int) -> int:
    """Aims for three groups at least, which outvote one poisoner, from nine gateways on."""
    if gateways >= _LARGE_ROUND:
        return SMALL_GROUP
    return -(-gateways // 3) if gateways >= 9 else LARGE_GROUP


def combine(updates: Sequence[Floats], weights: Sequence[float], how: Aggregation) -> Floats:
    """The fleet's update, from each group's sum of weighted updates and sum of weights."""
    trimmed = {
        "mean": 0,
        "trimmed mean": int(_TRIMMED_SHARE * len(updates)),
        "median": (len(updates) - 1) // 2,
    }[how]
    sums = np.array(updates)
    if trimmed:
        update = np.sort(sums / np.array(weights)[:, None], axis=0)[trimmed:-trimmed].mean(0)
    else:
        update = sums.sum(0) / sum(weights)
    return np.asarray(update, np.float32)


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
