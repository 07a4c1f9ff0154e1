"""The graph's first output on one row, with only some of the row's features shown."""

from collections.abc import Callable
from functools import partial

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
