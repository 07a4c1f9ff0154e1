"""KernelSHAP's sampling design.

A coalition is a set of features that keep the row's values. The others are set to the baseline.
"""

from functools import lru_cache
from itertools import combinations
from math import comb
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

COALITIONS = 256


class Design(NamedTuple):
    """Shapley values are `solver @ values`, given the output for each of `members`."""

    members: NDArray[np.bool_]  # (coalitions, features); the first is empty and the second full
    solver: NDArray[np.float64]  # (features, coalitions)


@lru_cache(maxsize=128)
def design_for(features: int) -> Design:
    """Exact up to eight features. The values always add up to the full output less the empty."""
    halves, weights = _halves(features)
    full = np.ones((1, features), bool)
    members = np.vstack([~full, full, halves, ~halves])

    # With the total shared out evenly, what is left is a least-squares fit that sums to zero.
    # Centring the coalitions keeps the minimum-norm solution on that constraint.
    share = members[2:].mean(1)
    root = np.sqrt(np.tile(weights, 2))
    fit = np.linalg.pinv((members[2:] - share[:, None]) * root[:, None], rcond=1e-9) * root
    on_full = 1 / features - fit @ share
    return Design(members, np.column_stack([-on_full - fit.sum(1), on_full, fit]))


def _halves(features: int) -> tuple[NDArray[np.bool_], list[float]]:
    """One coalition of each complementary pair, and its weight under the Shapley kernel."""
    sizes = list(range(1, features // 2 + 1))
    kernel = {s: (1 if 2 * s == features else 2) / (s * (features - s)) for s in sizes}
    budget = COALITIONS // 2 - 1  # empty and full are a pair too
    chosen: list[tuple[int, ...]] = []
    weights: list[float] = []

    # The smallest coalitions weigh most and are fewest, so take whole sizes while they fit.
    while sizes:
        size = sizes[0]
        pairs = comb(features, size) // (2 if 2 * size == features else 1)
        if pairs > budget - len(chosen):
            break
        chosen += list(combinations(range(features), size))[:pairs]
        weights += [kernel[sizes.pop(0)] / pairs] * pairs

    if sizes and (draws := budget - len(chosen)):
        rng = Random(features)  # numpy's would add 2 MB to a gateway
        mass = np.cumsum([kernel[size] for size in sizes])
        for index in mass.searchsorted((np.arange(draws) + 0.5) / draws * mass[-1]):
            chosen.append(tuple(rng.sample(range(features), sizes[index])))
        weights += [mass[-1] / draws] * draws

    halves = np.zeros((len(chosen), features), bool)
    for half, coalition in zip(halves, chosen, strict=True):
        half[list(coalition)] = True
    return halves, weights
