"""The default detector: a perceptron with hidden layers of 32 and 64, and its gradient.

Its first output is the log-odds of an attack, and the rest say which class of attack. So `p`
is one int8 value, and uncertainty between two kinds of attack never lowers it.
"""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from edge_sdk.features.encoder import ONE

Floats = NDArray[np.float32]
Labels = NDArray[np.intp]
"""Indexes into a fleet's classes, of which the first is benign."""

HIDDEN = (32, 64)  # the first layer is nearly all of the work, and twice as wide is no better
CEILING = 6  # ReLU6: a known range lets export quantise without seeing any rows
# Label smoothing. Without it logits grow without end, past what an int8 output can hold.
SMOOTHING = 0.002


class Compact:
    """A `Network` of three dense layers."""

    def __init__(self, inputs: int, classes: int) -> None:
        self._shapes = list(pairwise((inputs, *HIDDEN, classes)))
        self.size = sum((fan_in + 1) * fan_out for fan_in, fan_out in self._shapes)

    def layers(self, weights: Floats) -> list[tuple[Floats, Floats]]:
        """Views of each layer's (inputs, outputs) matrix and its bias."""
        layers, start = [], 0
        for fan_in, fan_out in self._shapes:
            block = weights[start : start + (fan_in + 1) * fan_out].reshape(-1, fan_out)
            layers.append((block[:-1], block[-1]))
            start += block.size
        return layers

    def initial(self, rng: np.random.Generator) -> Floats:
        weights = np.zeros(self.size, np.float32)
        for matrix, _ in self.layers(weights):
            matrix[:] = rng.uniform(-1, 1, matrix.shape) / np.sqrt(len(matrix))
        return weights

    def penalised(self, weights: Floats, *, lasso: float, decay: float) -> Floats:
        """The proximal step of a group lasso on each input's weights, and of weight decay.

        The lasso turns off whole inputs, which flattens a feature's curve where the data is weak.

        Args:
            lasso: What an input's weights lose of their root mean square.
        """
        weights = weights / np.float32(1 + decay)
        matrix, _ = self.layers(weights)[0]
        sizes = np.sqrt(_squares(matrix) / matrix.shape[1])
        matrix *= (1 - lasso / sizes.clip(lasso))[:, None]
        return weights

    def with_priors(self, weights: Floats, usual: Floats, own: Floats) -> Floats:
        """Shift the output biases by Bayes' rule, from the class priors `usual` to `own`."""
        weights = weights.copy()
        _, bias = self.layers(weights)[-1]
        bias += _prior_logits(own) - _prior_logits(usual)
        return weights

    def logits(self, weights: Floats, inputs: NDArray[np.int8]) -> Floats:
        return self._forward(self.layers(weights), inputs)[-1]

    def gradient(
        self,
        weights: Floats,
        inputs: NDArray[np.int8],
        labels: Labels,
        row_weights: Floats,
        clip: float | None = None,
    ) -> Floats:
        layers = self.layers(weights)
        *activations, logits = self._forward(layers, inputs)
        errors = _backward(
            layers, activations, logit_gradient(logits, labels) * row_weights[:, None]
        )
        units = (1 / ONE, *[1] * len(HIDDEN))
        if clip is not None:
            # A row's gradient in a dense layer is an outer product, whose length is the
            # product of its factors' (Goodfellow, 2015), so it need never be written out.
            squares = sum(
                (unit**2 * _squares(below) + 1) * _squares(error)
                for unit, below, error in zip(units, activations, errors, strict=True)
            )
            shrink = clip / np.sqrt(squares, dtype=np.float32).clip(clip)
            errors = [error * shrink[:, None] for error in errors]
        gradient = np.empty_like(weights)
        for depth, (matrix_gradient, bias_gradient) in enumerate(self.layers(gradient)):
            errors[depth].sum(0, out=bias_gradient)
            np.matmul(activations[depth].T, errors[depth] * units[depth], out=matrix_gradient)
        return gradient

    def input_gradient(self, weights: Floats, inputs: NDArray[np.int8]) -> Floats:
        layers = self.layers(weights)
        *activations, logits = self._forward(layers, inputs)
        first_output = np.zeros_like(logits)
        first_output[:, 0] = 1 / ONE
        return _backward(layers, activations, first_output)[0] @ layers[0][0].T

    def _forward(
        self, layers: list[tuple[Floats, Floats]], inputs: NDArray[np.int8]
    ) -> list[Floats]:
        activations = [inputs.astype(np.float32)]
        for depth, (matrix, bias) in enumerate(layers):
            output = activations[-1] @ matrix
            if depth == 0:
                output /= ONE  # cheaper here than on the wide inputs
            output += bias
            if depth < len(HIDDEN):
                output.clip(0, CEILING, out=output)
            activations.append(output)
        return activations


def _backward(
    layers: list[tuple[Floats, Floats]], activations: list[Floats], error: Floats
) -> list[Floats]:
    """The gradient at each layer's outputs, given the gradient at the last layer's."""
    errors = [error]
    for (matrix, _), below in zip(layers[:0:-1], activations[:0:-1], strict=True):
        errors.insert(0, (errors[0] @ matrix.T) * ((below > 0) & (below < CEILING)))
    return errors


def _prior_logits(shares: Floats) -> Floats:
    logits: Floats = np.log(shares)
    logits[0] = np.log(shares[1:].sum() / shares[0])
    logits[1:] -= logits[1:].mean()
    return logits


def _squares(rows: Floats) -> Floats:
    squares: Floats = np.einsum("ij,ij->i", rows, rows)
    return squares


def logit_gradient(logits: Floats, labels: Labels) -> Floats:
    """The gradient of each row's cross-entropy: attack or not, and, for an attack, its class."""
    attack = labels > 0
    gradient: Floats = np.exp((logits - logits[:, 1:].max(1, keepdims=True)).clip(-30, 0))
    gradient /= gradient[:, 1:].sum(1, keepdims=True)
    gradient -= SMOOTHING / (logits.shape[1] - 1)
    gradient[np.arange(len(labels)), labels] -= 1 - SMOOTHING
    gradient *= attack[:, None]
    gradient[:, 0] = 0.5 * np.tanh(0.5 * logits[:, 0]) - (attack - 0.5) * (1 - SMOOTHING)
    return gradient
