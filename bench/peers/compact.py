"""`compact` and explanations in other frameworks, to check and to time fedward against."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import LOGIT_STEP
from edge_sdk.features.encoder import ONE
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.models.compact import CEILING, SMOOTHING, Compact, Floats, Labels
from edge_sdk.models.tflite_writer import weight_scales

if TYPE_CHECKING:
    import torch


class TorchCompact:
    """The float network and its FedProx step, written as a torch user would, on one thread."""

    def __init__(self, network: Compact, weights: Floats, settings: LocalTraining) -> None:
        import torch

        torch.set_num_threads(1)
        modules: list[torch.nn.Module] = []
        for matrix, bias in network.layers(weights):
            linear = torch.nn.Linear(*matrix.shape)
            linear.load_state_dict({"weight": torch.tensor(matrix.T), "bias": torch.tensor(bias)})
            modules += [linear, torch.nn.ReLU6()]
        self.module = torch.nn.Sequential(*modules[:-1])
        self._start = [parameter.detach().clone() for parameter in self.module.parameters()]
        self._optimiser = torch.optim.Adam(self.module.parameters(), settings.rate)
        self._mu = settings.mu

    def step(self, inputs: NDArray[np.int8], labels: Labels, row_weights: Floats) -> None:
        import torch
        from torch.nn import functional

        logits, targets = self.module(torch.from_numpy(inputs) / ONE), torch.from_numpy(labels)
        attack = torch.where(targets > 0, 1 - SMOOTHING / 2, SMOOTHING / 2)
        losses = functional.binary_cross_entropy_with_logits(logits[:, 0], attack, reduction="none")
        losses += functional.cross_entropy(
            logits[:, 1:], targets - 1, ignore_index=-1, reduction="none", label_smoothing=SMOOTHING
        )
        self._optimiser.zero_grad()
        torch.autograd.backward(losses @ torch.from_numpy(row_weights))
        with torch.no_grad():
            for parameter, start in zip(self.module.parameters(), self._start, strict=True):
                assert parameter.grad is not None
                parameter.grad.add_(parameter - start, alpha=self._mu)
        self._optimiser.step()

    def flat(self, part: Callable[[Any], "torch.Tensor"]) -> Floats:
        """Something of each parameter, such as its gradient, in the order of flat weights."""
        return np.concatenate(
            [part(p).detach().numpy().T.ravel() for p in self.module.parameters()]
        )


def onnx_int8(network: Compact, weights: Floats, *, seven_bit: bool) -> Any:
    """An ONNX Runtime session on one thread, integer from end to end.

    Its input `x0` and its output are uint8 with 128 for zero, its fastest form on x86. Without
    VNNI its fastest kernel overflows on eight-bit weights, so it must either use its exact
    kernel, or take `seven_bit` weights and so a coarser model.
    """
    from onnx import TensorProto, helper, numpy_helper

    layers = network.layers(network.centred(weights))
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
