"""KernelSHAP (Lundberg and Lee, 2017) as a fixed design: coalitions, and a matrix to solve them."""

from functools import lru_cache
from itertools import combinations
from math import comb
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

COALITIONS = 256


class Design(NamedTuple):
    """Shapley values are `solver @ values`, given the game's value on each of `members`."""

    members: NDArray[np.bool_]  # (coalitions, players); the first is empty and the second full
    solver: NDArray[np.float64]  # (players, coalitions)


@lru_cache(maxsize=128)
def design_for(players: int) -> Design:
    """Exact up to eight players. The values always add up to full less empty."""
    halves, weights = _halves(players)
    everyone = np.ones((1, players), bool)
    members = np.vstack([~everyone, everyone, halves, ~halves])

    # With the total shared out evenly, what is left is a least-squares fit that sums to zero.
    # Centring the coalitions keeps the minimum-norm solution on that constraint.
    share = members[2:].mean(1)
    root = np.sqrt(np.tile(weights, 2))
    fit = np.linalg.pinv((members[2:] - share[:, None]) * root[:, None], rcond=1e-9) * root
    on_full = 1 / players - fit @ share
    return Design(members, np.column_stack([-on_full - fit.sum(1), on_full, fit]))


def _halves(players: int) -> tuple[NDArray[np.bool_], list[float]]:
    """One coalition of each complementary pair, and its weight under the Shapley kernel."""
    sizes = list(range(1, players // 2 + 1))
    kernel = {s: (1 if 2 * s == players else 2) / (s * (players - s)) for s in sizes}
    budget = COALITIONS // 2 - 1  # empty and full are a pair too
    chosen: list[tuple[int, ...]] = []
    weights: list[float] = []

    # The smallest coalitions weigh most and are fewest, so take whole sizes while they fit.
    while sizes:
        size = sizes[0]
        pairs = comb(players, size) // (2 if 2 * size == players else 1)
        if pairs > budget - len(chosen):
            break
        chosen += list(combinations(range(players), size))[:pairs]
        weights += [kernel[sizes.pop(0)] / pairs] * pairs

    if sizes and (draws := budget - len(chosen)):
        rng = Random(players)  # numpy's would add 2 MB to a gateway
        mass = np.cumsum([kernel[size] for size in sizes])
        for index in mass.searchsorted((np.arange(draws) + 0.5) / draws * mass[-1]):
            chosen.append(tuple(rng.sample(range(players), sizes[index])))
        weights += [mass[-1] / draws] * draws

    halves = np.zeros((len(chosen), players), bool)
    for half, coalition in zip(halves, chosen, strict=True):
        half[list(coalition)] = True
    return halves, weights
