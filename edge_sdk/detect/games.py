"""The graph's first output on one row, with only some of the row's features shown."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.runtime import Runtime

Game = Callable[[NDArray[np.bool_]], NDArray[np.int8]]
"""From (coalitions, players), true where a player is shown, to an output for each coalition."""

_LOWEST, _HIGHEST = np.array(-128, np.float32), np.array(127, np.float32)
# Coalitions a product. For more, OpenBLAS wakes its threads, which a busy host keeps waiting.
_BLOCK = 64


class Games:
    """A graph's games, one for each row, of at most so many `coalitions` a call."""

    def __init__(self, runtime: Runtime, coalitions: int) -> None:
        self._runtime = runtime
        layers = runtime.dense_layers()
        layers[-1:] = [tuple(part[..., :1].copy() for part in layer) for layer in layers[-1:]]
        # Written out for every coalition, since numpy takes twice as long to broadcast.
        self._layers = [
            (matrix, np.tile(bias, coalitions), np.tile(scales, coalitions))
            for matrix, bias, scales in layers
        ]

    def on(self, words: NDArray[np.uint64], owned: NDArray[np.bool_]) -> Game:
        """`words` are the row's inputs, and `owned` is (players, words)."""
        if self._layers:
            return self._summed(words.view(np.int8), (owned * words).view(np.int8))
        owners = owned.argmax(0)
        return lambda shown: self._runtime.run((shown.take(owners, 1) * words).view(np.int8))[:, 0]

    def _summed(self, inputs: NDArray[np.int8], by_player: NDArray[np.int8]) -> Game:
        """The graph's own integer arithmetic, which float32 holds exactly, with less to multiply.

        Nearly all of a dense graph's work is in its wide first layer, which is linear. So each
        player's part in it is found once, and a coalition only adds up its players' parts. It
        rounds as XNNPACK does on x86; other kernels differ now and then by one output step.
        """
        (matrix, bias, scales), *rest = self._layers
        (used,) = inputs.nonzero()
        parts = by_player.take(used, 1)[:, None].astype(np.float32) @ matrix.take(used, 0)
        layers = (parts[:, 0], bias, scales), *rest

        def play(shown: NDArray[np.bool_]) -> NDArray[np.int8]:
            values = shown.astype(np.float32)
            if len(shown) % _BLOCK == 0:
                values = values.reshape(-1, _BLOCK, len(parts))
            for matrix, bias, scales in layers:
                values = values @ matrix
                flat = values.ravel()
                flat += bias[: flat.size]
                flat *= scales[: flat.size]
                np.rint(flat, flat).clip(_LOWEST, _HIGHEST, flat)
            return values.ravel().astype(np.int8)

        return play
