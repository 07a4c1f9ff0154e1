"""The detectors as int8 ONNX Runtime sessions."""

import logging
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from edge_sdk.detect.bundle import LOGIT_STEP
from edge_sdk.features.encoder import ONE
from edge_sdk.models.compact import CEILING, Compact, Floats
from edge_sdk.models.tflite_writer import weight_scales


def onnx_int8(network: Compact, weights: Floats, *, seven_bit: bool) -> Any:
    """An ONNX Runtime session on one thread, integer from end to end.

    Its input `x0` and its output are uint8 with 128 for zero, its fastest form on x86. Without
    VNNI its fastest kernel overflows on eight-bit weights, so it must either use its exact
    kernel, or take `seven_bit` weights and so a coarser model.
    """
    from onnx import TensorProto, helper, numpy_helper

    layers = network.layers(centred(network, weights))
    quantisation = [(1 / ONE, 128), *[(CEILING / 255, 0)] * (len(layers) - 1), (LOGIT_STEP, 128)]
    nodes: list[Any] = []
    constants: list[Any] = []
    for depth, (matrix, bias) in enumerate(layers):
        (scale, zero), (result_scale, result_zero) = quantisation[depth : depth + 2]
        scales = weight_scales(matrix) * (127 / 63 if seven_bit else 1)
        operands = [
            np.float32(scale),
            np.uint8(zero),
            np.rint(matrix / scales).astype(np.int8),
            scales,
            np.zeros(len(scales), np.int8),
            np.rint(bias / scales / scale).astype(np.int32),
            np.float32(result_scale),
            np.uint8(result_zero),
        ]
        names = [f"layer{depth}.{index}" for index in range(len(operands))]
        constants += map(numpy_helper.from_array, map(np.asarray, operands), names)
        nodes.append(
            helper.make_node(
                "QGemm", [f"x{depth}", *names], [f"x{depth + 1}"], domain="com.microsoft"
            )
        )
    source, result = (
        [helper.make_tensor_value_info(f"x{depth}", TensorProto.UINT8, ["rows", width])]
        for depth, width in ((0, len(layers[0][0])), (len(layers), len(layers[-1][1])))
    )
    model = helper.make_model(
        helper.make_graph(nodes, "compact", source, result, constants),
        ir_version=9,
        opset_imports=[helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)],
    )
    return onnx_session(model.SerializeToString(), seven_bit=seven_bit)


def onnx_session(model: bytes, *, seven_bit: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "0" if seven_bit else "1")
    return onnxruntime.InferenceSession(model, options)


def onnx_quantised(module: Any, inputs: int, *, seven_bit: bool) -> Any:
    """A session made by dynamic quantisation, which is ONNX Runtime's only int8 LSTM.

    Its input `x0` and its output are floats.
    """
    import torch
    from onnxruntime.quantization import quantize_dynamic

    with TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the tracing exporter, which keeps an LSTM whole
        exported, quantised = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(
            module,
            (torch.zeros(1, inputs),),
            str(exported),
            dynamo=False,
            input_names=["x0"],
            output_names=["logits"],
            dynamic_axes={"x0": {0: "rows"}, "logits": {0: "rows"}},
        )
        logging.disable(logging.WARNING)  # it advises pre-processing on every call
        try:
            quantize_dynamic(exported, quantised, per_channel=True, reduce_range=seven_bit)
        finally:
            logging.disable(logging.NOTSET)
        return onnx_session(quantised.read_bytes(), seven_bit=seven_bit)


def centred(network: Compact, weights: Floats) -> Floats:
    """The same detector, with class scores that average zero and so suit an int8 output."""
    weights = weights.copy()
    for part in network.layers(weights)[-1]:
        part[..., 1:] -= part[..., 1:].mean(-1, keepdims=True)
    return weights
