"""The published detectors as a user of torch or ONNX Runtime would run them."""

import logging
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edge_sdk.models.compact import Floats
from edge_sdk.models.layers import Layered


class StockBiLSTM(nn.Module):
    """`bilstm` with the same weights, from torch's own bidirectional layers.

    They run the second backward pass over the whole window, though the verdict reads only
    its first step.
    """

    def __init__(self, network: Layered, weights: Floats, steps: int) -> None:
        super().__init__()
        arrays = network.arrays(weights)

        def linear() -> nn.Linear:
            matrix, bias = torch.tensor(next(arrays)), torch.tensor(next(arrays))
            layer = nn.Linear(matrix.shape[1], len(bias))
            layer.load_state_dict({"weight": matrix, "bias": bias})
            return layer

        def direction(suffix: str, units: int) -> dict[str, Tensor]:
            matrix = next(arrays)
            if len(matrix) == 4 * units:
                recurrent, bias = next(arrays), next(arrays)
            else:  # a first step, on which the forget gate and the state have no effect
                matrix, bias = (np.insert(a, [units] * units, 0, 0) for a in (matrix, next(arrays)))
                recurrent = np.zeros((4 * units, units), np.float32)
            parts = {"weight_ih": matrix, "weight_hh": recurrent, "bias_ih": bias}
            parts["bias_hh"] = np.zeros_like(bias)
            return {f"{name}_l0{suffix}": torch.tensor(part) for name, part in parts.items()}

        def both_ways(inputs: int, units: int) -> nn.LSTM:
            layer = nn.LSTM(inputs, units, batch_first=True, bidirectional=True)
            layer.load_state_dict(direction("", units) | direction("_reverse", units))
            return layer

        self.rows = nn.Sequential(nn.Unflatten(1, (steps, -1)), linear(), nn.Tanh())
        self.first, self.second = both_ways(32, 64), both_ways(128, 128)
        norm = nn.LayerNorm(256, elementwise_affine=False)
        self.head = nn.Sequential(norm, linear(), nn.ReLU6(), linear())

    def forward(self, inputs: Tensor) -> Any:
        return self.head(self.second(self.first(self.rows(inputs))[0])[0][:, -1])


def onnx_quantised(module: nn.Module, inputs: int, *, seven_bit: bool) -> Any:
    """A session as `onnx_int8` gives, but by dynamic quantisation, its one way to an int8 LSTM.

    Its input `x0` and its output are floats.
    """
    from onnxruntime.quantization import quantize_dynamic

    from bench.peers.compact import onnx_session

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
