"""Writes a full-int8 .tflite file directly, with no TensorFlow and no sample rows.

Every activation is declared as bytes from -1 to 1, and a byte's real value is folded
into the dense layer that reads it. So any two can be joined without rescaling, and saturation
does the clipping.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from numpy.typing import NDArray

from edge_sdk.models.compact import Floats

UNIT = 1 / 128  # the scale that TANH and L2_NORMALIZATION must give

# The first version of each with int8 kernels, which tflite-runtime 2.14 also runs.
_VERSIONS = {
    "ADD": 2,
    "CONCATENATION": 2,
    "FULLY_CONNECTED": 4,
    "L2_NORMALIZATION": 2,
    "LOGISTIC": 2,
    "MAXIMUM": 2,
    "MUL": 2,
    "SPLIT_V": 2,
    "SUB": 2,
    "TANH": 2,
}


class Tensor(NamedTuple):
    """(rows, channels) of bytes. In each channel, the real value is `step` * byte + `offset`."""

    id: int
    step: NDArray[np.float64]
    offset: NDArray[np.float64]

    @property
    def width(self) -> int:
        return len(self.step)


def weight_scales(matrix: NDArray[Any]) -> Floats:
    """One scale per output, such that the output's largest weight becomes 127."""
    scales: Floats = np.maximum(abs(matrix).max(0), 1e-4) / 127
    return scales


def serialise(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class GraphWriter:
    """Collects tensors and operators. Equal constants are stored once."""

    def __init__(self) -> None:
        self._buffers = {b"": 0}  # the format reserves buffer 0
        self._codes: dict[str, int] = {}
        self._constants: dict[tuple[object, ...], int] = {}
        self._tensors: list[Any] = []
        self._operators: list[Any] = []

    def source(self, width: int, step: float) -> Tensor:
        """The graph's input."""
        return self._activation(width, UNIT)._replace(step=np.full(width, step))

    def dense(
        self,
        source: Tensor,
        matrix: NDArray[Any],
        bias: NDArray[Any],
        *,
        step: float,
        offset: float = 0,
        scale: float = UNIT,
    ) -> Tensor:
        """`source` @ `matrix` + `bias`, clipped to within 128 `step`s of `offset`.

        `scale` is declared to the next operator, where that one is not dense.
        """
        scales = weight_scales(matrix * (source.step / UNIT)[:, None])
        weights = np.rint(matrix * (source.step / UNIT)[:, None] / scales)
        # Through the rounded weights, so that a zero input still adds exactly nothing.
        biases = (bias - offset) / (scales * UNIT) + (source.offset / source.step) @ weights
        scales = scales * (scale / step)
        operands = [
            source.id,
            self._constant(weights.T.astype(np.int8), scales),
            # XNNPACK assumes these scales for the bias, whatever the file says.
            self._constant(np.rint(biases).astype(np.int32), scales * UNIT),
        ]
        result = self._activation(len(bias), scale)
        self._operator("FULLY_CONNECTED", operands, [result], tflite.FullyConnectedOptionsT())
        return Tensor(result.id, np.full(len(bias), step), np.full(len(bias), float(offset)))

    def apply(self, name: str, *sources: Tensor, scale: float = UNIT, zero: int = 0) -> Tensor:
        """An operator that keeps its first source's shape, and reads the declared scales."""
        options = {
            "ADD": tflite.AddOptionsT,
            "L2_NORMALIZATION": tflite.L2NormOptionsT,
            "MUL": tflite.MulOptionsT,
            "SUB": tflite.SubOptionsT,
        }.get(name)
        result = self._activation(sources[0].width, scale, zero)
        self._operator(name, [source.id for source in sources], [result], options and options())
        return result

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        ids, steps, offsets = zip(*parts, strict=True)
        result = self._activation(sum(part.width for part in parts), UNIT)
        self._operator("CONCATENATION", list(ids), [result], tflite.ConcatenationOptionsT(axis=1))
        return Tensor(result.id, np.concatenate(steps), np.concatenate(offsets))

    def split(self, source: Tensor, widths: Sequence[int]) -> list[Tensor]:
        if len(widths) == 1:
            return [source]
        results = [self._activation(width, UNIT) for width in widths]
        sizes, axis = (self._constant(np.array(value, np.int32)) for value in (widths, 1))
        options = tflite.SplitVOptionsT(numSplits=len(widths))
        self._operator("SPLIT_V", [source.id, sizes, axis], results, options)
        steps, offsets = (np.split(part, np.cumsum(widths)[:-1]) for part in source[1:])
        return list(map(Tensor, (result.id for result in results), steps, offsets))

    def finish(self, source: Tensor, result: Tensor) -> bytes:
        graph = tflite.SubGraphT(tensors=self._tensors, operators=self._operators)
        graph.inputs, graph.outputs = [source.id], [result.id]
        model = tflite.ModelT(version=3, subgraphs=[graph], operatorCodes=[])
        for name in self._codes:
            code = tflite.OperatorCodeT(version=_VERSIONS[name])
            code.builtinCode = code.deprecatedBuiltinCode = getattr(tflite.BuiltinOperator, name)
            model.operatorCodes.append(code)
        model.buffers = [
            tflite.BufferT(data=np.frombuffer(data, np.uint8) if data else None)
            for data in self._buffers
        ]
        return serialise(model)

    def _operator(self, name: str, sources: list[int], results: list[Tensor], options: Any) -> None:
        operator = tflite.OperatorT(opcodeIndex=self._codes.setdefault(name, len(self._codes)))
        operator.inputs, operator.outputs = sources, [result.id for result in results]
        if options:
            kind = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(tflite.BuiltinOptions, kind)
            operator.builtinOptions = options
        self._operators.append(operator)

    def _activation(self, width: int, scale: float, zero: int = 0) -> Tensor:
        index = self._add([1, width], tflite.TensorType.INT8, [scale], zero)
        return Tensor(index, np.full(width, scale), np.full(width, -zero * scale))

    def _constant(self, values: NDArray[Any], scales: Floats | None = None) -> int:
        buffer = self._buffers.setdefault(values.tobytes(), len(self._buffers))
        listed = [] if scales is None else scales.tolist()
        key = (buffer, values.shape, values.dtype, *listed)
        if key not in self._constants:
            kind = tflite.TensorType.INT8 if values.dtype == np.int8 else tflite.TensorType.INT32
            self._constants[key] = self._add(list(values.shape), kind, listed, zero=0)
            self._tensors[-1].buffer = buffer
        return self._constants[key]

    def _add(self, shape: list[int], kind: int, scales: list[float], zero: int) -> int:
        tensor = tflite.TensorT(shape=shape, type=kind)
        if scales:
            tensor.quantization = tflite.QuantizationParametersT(scale=scales)
            tensor.quantization.zeroPoint = [zero] * len(scales)
        self._tensors.append(tensor)
        return len(self._tensors) - 1
