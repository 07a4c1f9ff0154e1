"""Writes a full-int8 .tflite graph directly, with no TensorFlow and no sample rows."""

from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from numpy.typing import NDArray

from edge_sdk.detect.bundle import LOGIT_STEP
from edge_sdk.features.schema import ONE
from edge_sdk.learn.compact import CEILING, Compact, Floats
from edge_sdk.learn.networks import Network

# The oldest version with int8 kernels, which tflite-runtime 2.14 also runs.
_FULLY_CONNECTED_VERSION = 4


class Tensor(NamedTuple):
    id: int
    scale: float


def weight_scales(matrix: Floats) -> Floats:
    """One for each output, such that its largest weight becomes 127."""
    scales: Floats = np.maximum(abs(matrix).max(0), 1e-4) / 127
    return scales


class GraphWriter:
    """Collects tensors and operators, one method for each type of layer."""

    def __init__(self) -> None:
        self._buffers = [tflite.BufferT()]  # the format reserves buffer 0
        self._tensors: list[Any] = []
        self._operators: list[Any] = []

    def activation(self, width: int, *, scale: float, zero_point: int = 0) -> Tensor:
        """A (rows, width) tensor that is filled when the graph runs."""
        return Tensor(self._add([1, width], tflite.TensorType.INT8, [scale], zero_point), scale)

    def dense(self, source: Tensor, matrix: Floats, bias: Floats, *, hidden: bool) -> Tensor:
        """A layer with one weight scale an output: ReLU6 if `hidden`, else logits."""
        scales = weight_scales(matrix)
        # XNNPACK assumes these scales for the bias, whatever the file says.
        bias_scales = scales * source.scale
        weights = self._constant(np.rint(matrix / scales).T.astype(np.int8), scales)
        biases = self._constant(np.rint(bias / bias_scales).astype(np.int32), bias_scales)
        options = tflite.FullyConnectedOptionsT()
        if hidden:
            options.fusedActivationFunction = tflite.ActivationFunctionType.RELU6
            result = self.activation(len(bias), scale=CEILING / 255, zero_point=-128)
        else:
            result = self.activation(len(bias), scale=LOGIT_STEP)
        operator = tflite.OperatorT()
        operator.inputs, operator.outputs = [source.id, weights, biases], [result.id]
        operator.builtinOptionsType = tflite.BuiltinOptions.FullyConnectedOptions
        operator.builtinOptions = options
        self._operators.append(operator)
        return result

    def finish(self, source: Tensor, result: Tensor) -> bytes:
        graph = tflite.SubGraphT()
        graph.tensors, graph.operators = self._tensors, self._operators
        graph.inputs, graph.outputs = [source.id], [result.id]
        code = tflite.OperatorCodeT()
        code.builtinCode = code.deprecatedBuiltinCode = tflite.BuiltinOperator.FULLY_CONNECTED
        code.version = _FULLY_CONNECTED_VERSION
        model = tflite.ModelT()
        model.version, model.operatorCodes = 3, [code]
        model.subgraphs, model.buffers = [graph], self._buffers
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _constant(self, values: NDArray[Any], scales: Floats) -> int:
        kind = tflite.TensorType.INT8 if values.dtype == np.int8 else tflite.TensorType.INT32
        index = self._add(list(values.shape), kind, scales.tolist(), zero_point=0)
        buffer = tflite.BufferT()
        buffer.data = np.frombuffer(values.tobytes(), np.uint8)
        self._tensors[index].buffer = len(self._buffers)
        self._buffers.append(buffer)
        return index

    def _add(self, shape: list[int], kind: int, scales: list[float], zero_point: int) -> int:
        tensor = tflite.TensorT()
        tensor.shape, tensor.type = shape, kind
        tensor.quantization = tflite.QuantizationParametersT()
        tensor.quantization.scale = scales
        tensor.quantization.zeroPoint = [zero_point] * len(scales)
        self._tensors.append(tensor)
        return len(self._tensors) - 1


def export_graph(network: Network, weights: Floats) -> bytes:
    assert isinstance(network, Compact)
    layers = network.layers(network.centred(weights))
    writer = GraphWriter()
    source = result = writer.activation(len(layers[0][0]), scale=1 / ONE)
    for depth, (matrix, bias) in enumerate(layers, 1):
        result = writer.dense(result, matrix, bias, hidden=depth < len(layers))
    return writer.finish(source, result)
