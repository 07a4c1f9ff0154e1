"""The graph's first output on one row, with only some of the row's features shown."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import combinations
from math import comb
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.first_layer import FirstLayer, first_layer
from edge_sdk.detect.runtime import Runtime

Game = Callable[[NDArray[np.bool_]], NDArray[np.int8]]
"""From (coalitions, players), true where a player is shown, to an output for each coalition."""

Games = Callable[[NDArray[np.uint64], NDArray[np.bool_]], Game]
"""From a row's words of inputs, and (players, words) of who owns each, to its game."""

_LOWEST, _HIGHEST = np.array(-128, np.float32), np.array(127, np.float32)
# Coalitions a product. For more, OpenBLAS wakes its threads, which a busy host keeps waiting.
_BLOCK = 64

COALITIONS = 256


def games_on(runtime: Runtime, coalitions: int) -> Games:
    """For at most so many `coalitions` a call."""
    layer = first_layer(runtime)
    return _Summed(layer, coalitions) if layer else partial(_whole, runtime)


def _whole(runtime: Runtime, words: NDArray[np.uint64], owned: NDArray[np.bool_]) -> Game:
    owners = owned.argmax(0)
    return lambda shown: runtime.run((shown.take(owners, 1) * words).view(np.int8))[:, 0]


class _Summed:
    """A wide first layer is linear, so each player's part in it is found once, and a coalition
    only adds up its players' parts.

    float32 holds these integers exactly. They are rounded as XNNPACK does on x86; other kernels
    differ now and then by one step.
    """

    def __init__(self, layer: FirstLayer, coalitions: int) -> None:
        self._matrix = layer.matrix
        # Written out for every coalition, since numpy takes twice as long to broadcast.
        self._bias, self._scales = np.tile([layer.bias, layer.scales], coalitions)
        # Two, since a runtime is slow to go between a design's many rows and a curve's few.
        self._for_many, self._for_few = Runtime(layer.rest), Runtime(layer.rest)

    def __call__(self, words: NDArray[np.uint64], owned: NDArray[np.bool_]) -> Game:
        (used,) = words.view(np.int8).nonzero()
        inputs = (owned * words).view(np.int8).take(used, 1).astype(np.float32)
        return partial(self._play, (inputs[:, None] @ self._matrix.take(used, 0))[:, 0])

    def _play(self, parts: NDArray[np.float32], shown: NDArray[np.bool_]) -> NDArray[np.int8]:
        members = shown.astype(np.float32)
        if len(shown) % _BLOCK:
            rest, sums = self._for_few, members.dot(parts).ravel()
        else:
            rest, sums = self._for_many, (members.reshape(-1, _BLOCK, len(parts)) @ parts).ravel()
        sums += self._bias[: sums.size]
        sums *= self._scales[: sums.size]
        np.rint(sums, sums).clip(_LOWEST, _HIGHEST, sums)
        return rest.run(sums.astype(np.int8).reshape(len(shown), -1))[:, 0]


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
