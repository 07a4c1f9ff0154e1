"""Ranks features by mutual information with the label, from a fleet's summed histograms."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

Shares = NDArray[np.float64]
"""(2, bins): how benign rows and attack rows spread over a feature's bins. Each sums to 1."""

_TWIN_DISTANCE = 0.01


def mutual_information(shares: Shares) -> float:
    """In bits, from 0 to 1, with benign and attack rows taken as equally common."""
    ratios = np.divide(shares, shares.mean(0), out=np.ones_like(shares), where=shares > 0)
    return float((shares * np.log2(ratios)).sum() / 2)


def rank(features: Mapping[str, Shares]) -> list[str]:
    """The names, most informative first, with each twin of a better feature moved to the end.

    Histograms of single columns hold no correlations. What they do show is two features that
    spread alike over their bins on both sides, as a copy or a rescaling of a column does.
    """
    kept: list[str] = []
    twins: list[str] = []
    for name in sorted(features, key=lambda name: -mutual_information(features[name])):
        is_twin = any(_alike(features[name], features[better]) for better in kept)
        (twins if is_twin else kept).append(name)
    return kept + twins


def _alike(one: Shares, other: Shares) -> bool:
    return one.shape == other.shape and abs(one - other).sum(1).max() / 2 < _TWIN_DISTANCE
