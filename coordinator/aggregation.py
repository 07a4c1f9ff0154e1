"""Combines groups' sums so that a few poisoned groups cannot steer the result.

Masks hide which gateway lied, so a group is the smallest thing that can be distrusted. Smaller
groups isolate more liars, and hide each honest gateway among fewer.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import LOGITS
from edge_sdk.learn.compact import Floats
from edge_sdk.learn.questions import Counts

Aggregation = Literal["mean", "trimmed mean", "median"]

LARGE_GROUP, SMALL_GROUP = 20, 5
_LARGE_ROUND = 50
_TRIMMED_SHARE = 0.3  # at each end: 5 poisoners in 100 spoil at most a quarter of groups of 5
_NOISE_FLOOR = 4  # standard deviations


def training_group_size(gateways: int) -> int:
    return SMALL_GROUP if gateways >= _LARGE_ROUND else LARGE_GROUP


def evaluation_group_size(gateways: int) -> int:
    """Aims for three groups at least, which outvote one liar, from nine gateways on."""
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
    floor = _NOISE_FLOOR * np.sqrt(counts["variance"])
    return {
        name: np.where(part >= floor, part, 0) if part.ndim else part
        for name, part in counts.items()
    }


def credible(groups: Sequence[Counts]) -> list[Counts]:
    """The groups of an evaluation, less any whose loss is far above the median group's."""
    losses = np.array([_log_loss(total([group])["outputs"]) for group in groups])
    believed = losses <= 3 * np.median(losses) + 0.1
    return [group for group, keep in zip(groups, believed, strict=True) if keep]


def _log_loss(outputs: NDArray[np.int64]) -> float:
    return float((outputs * np.logaddexp(0, [LOGITS, -LOGITS])).sum() / max(outputs.sum(), 1))
