"""Rényi differential-privacy accounting, at one order that is fixed in advance.

At a fixed order, costs add up however the coordinator chooses its tasks (Feldman and Zrnic,
"Individual Privacy Accounting via a Rényi Filter", 2021). So (ε, δ) becomes one allowance,
and each task takes a share of it.
"""

from functools import lru_cache
from math import lgamma, log, log1p, sqrt

import numpy as np

from edge_sdk.errors import InputError

DELTA = 1e-5
MIN_EPSILON, MAX_EPSILON = 0.05, 100.0


class Accountant:
    """Turns shares of (ε, `DELTA`) into noise, and back into ε."""

    def __init__(self, epsilon: float) -> None:
        if not MIN_EPSILON <= epsilon <= MAX_EPSILON:
            raise InputError(f"epsilon must be from {MIN_EPSILON} to {MAX_EPSILON}, not {epsilon}")
        # A Gaussian's cost is proportional to the order, so take the order that needs least noise.
        self.order = max(range(2, 1024), key=lambda order: (epsilon - _offset(order)) / order)
        self._allowance = epsilon - _offset(self.order)

    def epsilon(self, share: float) -> float:
        """The ε of a row that has spent this share of its allowance."""
        return share * self._allowance + _offset(self.order) if share else 0.0

    def multiplier(self, share: float, *, sampling_rate: float = 1.0, steps: int = 1) -> float:
        """The noise multiplier (sigma over sensitivity) at which `steps` sums cost `share`."""
        return _multiplier(share * self._allowance / steps, sampling_rate, self.order)


def _offset(order: int) -> float:
    """The term that converts a Rényi cost to ε (Canonne, Kamath and Steinke, 2020, prop. 12)."""
    return log1p(-1 / order) - log(DELTA * order) / (order - 1)


@lru_cache(maxsize=64)
def _multiplier(cost: float, sampling_rate: float, order: int) -> float:
    low, high = 0.0, sqrt(order / (2 * cost))  # the higher is exact when every row is used
    for _ in range(50 if sampling_rate < 1 else 0):
        middle = (low + high) / 2
        if _sampled_cost(middle, sampling_rate, order) > cost:
            low = middle
        else:
            high = middle
    return high


def _sampled_cost(multiplier: float, rate: float, order: int) -> float:
    """The Rényi cost of a Poisson-sampled Gaussian (Mironov, Talwar and Zhang, 2019, 3.3)."""
    terms = [
        lgamma(order + 1)
        - lgamma(k + 1)
        - lgamma(order - k + 1)
        + k * log(rate)
        + (order - k) * log1p(-rate)
        + k * (k - 1) / (2 * multiplier**2)
        for k in range(order + 1)
    ]
    return float(np.logaddexp.reduce(terms)) / (order - 1)
