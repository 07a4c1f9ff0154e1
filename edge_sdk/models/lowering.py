"""Each type of layer as int8 operators, unrolled so that every step is a tensor of its own."""

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from edge_sdk.detect.bundle import LOGIT_STEP
from edge_sdk.models import layers
from edge_sdk.models.compact import CEILING, Floats
from edge_sdk.models.tflite_writer import UNIT, GraphWriter, Tensor

# Beyond these, sigmoid and tanh are within one step of their limits.
_SIGMOID_RANGE, _TANH_RANGE = 6, 3
# An LSTM's cell can grow by 1 a step, but is read through tanh, and so seldom matters past this.
_CELL_RANGE = 4


class Lowering:
    """Writes layers into a graph, taking their weights from `arrays` in turn."""

    def __init__(self, writer: GraphWriter, arrays: Iterator[Floats]) -> None:
        self._writer, self._arrays = writer, arrays

    def stack(self, stack: layers.Stack, steps: list[Tensor]) -> list[Tensor]:
        for layer in stack:
            steps = self._layer(layer, steps)
        return steps

    def _layer(self, layer: layers.Layer, steps: list[Tensor]) -> list[Tensor]:
        writer = self._writer
        match layer:
            case layers.Dense(activation=activation):
                matrix, bias = self._take(layer)
                return [self._dense(step, matrix, bias, activation) for step in steps]
            case layers.Window(count):
                return writer.split(steps[0], [steps[0].width // count] * count)
            case layers.Fields(parts):
                fields = writer.split(steps[0], [dense.inputs for dense in parts])
                return [self._layer(d, [field])[0] for d, field in zip(parts, fields, strict=True)]
            case layers.Convolution():
                return self._convolution(layer, steps)
            case layers.Pool(size):
                groups = (steps[at : at + size] for at in range(0, len(steps), size))
                larger = partial(writer.apply, "MAXIMUM")
                return [group[0]._replace(id=reduce(larger, group).id) for group in groups]
            case layers.LSTM(reverse=reverse):
                order = slice(None, None, -1 if reverse else 1)
                matrix, recurrent, bias = self._take(layer)
                return self._lstm(steps[order], np.hstack([matrix, recurrent]), bias)[order]
            case layers.FirstStep(units=units):
                # The forget gate's weights are never read in a first step.
                matrix, bias = (
                    np.insert(part, [units] * units, 0, 0) for part in self._take(layer)
                )
                return self._lstm(steps, matrix, bias)
            case layers.Parallel(branches):
                results = [self.stack(branch, steps) for branch in branches]
                return [writer.join(parts) for parts in zip(*results, strict=True)]
            case layers.Newest():
                return steps[-1:]
            case layers.Normalise():
                return [self._normalise(step) for step in steps]
            case layers.Dropout():
                return steps
        raise TypeError(f"no lowering for {layer}")

    def _take(self, layer: layers.Layer) -> list[Floats]:
        return [next(self._arrays) for _ in layer.shapes()]

    def _dense(self, source: Tensor, matrix: Floats, bias: Floats, activation: str) -> Tensor:
        """The matrix may have columns to spare, for inputs that are zero."""
        dense = partial(self._writer.dense, source, matrix[:, : source.width].T, bias)
        match activation:
            case "relu6":
                return dense(step=CEILING / 255, offset=128 * CEILING / 255)
            case "tanh":
                step = _TANH_RANGE * UNIT
                return self._writer.apply("TANH", dense(step=step, scale=step))
            case "sigmoid":
                step = _SIGMOID_RANGE * UNIT
                result = dense(step=step, scale=step)
                return self._writer.apply("LOGISTIC", result, scale=1 / 256, zero=-128)
        # Class scores that average zero choose the same class, and suit an int8 output.
        matrix, bias = matrix.copy(), bias.copy()
        for part in (matrix, bias):
            part[1:] -= part[1:].mean(0)
        return self._writer.dense(source, matrix.T, bias, step=LOGIT_STEP, scale=LOGIT_STEP)

    def _convolution(self, layer: layers.Convolution, steps: list[Tensor]) -> list[Tensor]:
        matrix, bias = self._take(layer)
        results = []
        for at in range(len(steps)):
            taps = self._writer.join(steps[max(at - layer.reach, 0) : at + layer.reach + 1])
            padding = max(layer.reach - at, 0) * steps[at].width
            results.append(self._dense(taps, matrix[:, padding:], bias, layer.dense.activation))
        return results

    def _lstm(self, steps: list[Tensor], matrix: Floats, bias: Floats) -> list[Tensor]:
        apply = self._writer.apply
        input_gate, forget_gate, candidate, output_gate = zip(
            np.split(matrix, 4), np.split(bias, 4), strict=True
        )
        hidden: list[Tensor] = []
        cell = None
        for count, step in enumerate(steps, 1):
            gate = partial(self._dense, self._writer.join([step, *hidden[-1:]]))
            fresh = apply("MUL", gate(*input_gate, "sigmoid"), gate(*candidate, "tanh"))
            if cell is None:
                cell = fresh
            else:
                kept = apply("MUL", gate(*forget_gate, "sigmoid"), cell, scale=cell.step[0])
                cell = apply("ADD", kept, fresh, scale=min(count, _CELL_RANGE) * UNIT)
            hidden.append(apply("MUL", gate(*output_gate, "sigmoid"), apply("TANH", cell)))
        return hidden

    def _normalise(self, source: Tensor) -> Tensor:
        width = source.width
        average = np.full((width, 1), 1 / width), np.zeros(1)
        mean = self._writer.dense(source, *average, step=UNIT / 2, scale=UNIT / 2)
        unit = self._writer.apply("L2_NORMALIZATION", self._writer.apply("SUB", source, mean))
        return unit._replace(step=unit.step * np.sqrt(width))
