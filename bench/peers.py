"""`compact` and explanations in other frameworks, to check and to time fedward against."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import LOGIT_STEP
from edge_sdk.detect.explain import COALITIONS
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.encoder import ONE
from edge_sdk.features.grid import Cells
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.models.compact import CEILING, SMOOTHING, Compact, Floats, Labels
from edge_sdk.models.tflite_writer import weight_scales

if TYPE_CHECKING:
    import torch

Ranking = Callable[[Cells], NDArray[np.intp]]
"""From one row to the players, the most important first."""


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


def shap_ranking(scorer: Scorer, module: "torch.nn.Module | None" = None) -> Ranking:
    """`shap.KernelExplainer` with the same baseline, players and number of coalitions.

    It calls the same int8 graph, or else the torch `module`.
    """
    import shap

    words = np.zeros(len(scorer.word_players), np.uint64)

    def log_odds(shown: NDArray[np.float64]) -> NDArray[Any]:
        inputs = np.multiply((shown > 0)[:, scorer.word_players], words, order="C").view(np.int8)
        if module is None:
            return LOGIT_STEP * scorer.runtime.run(inputs)[:, 0]
        import torch

        with torch.inference_mode():
            return np.asarray(module(torch.from_numpy(inputs) / ONE)[:, 0])

    explainer = shap.KernelExplainer(log_odds, np.zeros((1, len(scorer.players))))

    def rank(row: Cells) -> NDArray[np.intp]:
        words[:] = scorer.encoder.encode(row[None]).view(np.uint64)
        moved = 1.0 * (np.bincount(scorer.word_players, words != 0) > 0)
        # Without l1_reg, which would slow shap and leave all but ten features unranked.
        values = explainer.shap_values(moved, nsamples=COALITIONS, l1_reg=False, silent=True)
        return np.lexsort((moved == 0, -abs(values)))

    return rank


def captum_rankings(scorer: Scorer, module: "torch.nn.Module") -> dict[str, Ranking]:
    """Integrated Gradients (50 steps) and DeepLIFT on the float network, from the same baseline.

    Captum's DeepLIFT rescales at activation modules alone. Through an LSTM's steps, a product
    of gates or a normalisation, it takes the plain gradient.
    """
    import torch
    from captum.attr import DeepLift, IntegratedGradients
    from captum.attr._core import deep_lift

    # Captum would pass over ReLU6 in silence, and has no public way to name an activation.
    deep_lift.SUPPORTED_NON_LINEAR[torch.nn.ReLU6] = deep_lift.nonlinear

    def rank(method: Any, row: Cells) -> NDArray[np.intp]:
        inputs = (torch.from_numpy(scorer.encoder.encode(row[None])) / ONE).requires_grad_()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting forward, backward hooks")
            values = method.attribute(inputs, target=0).detach().numpy()
        by_word = values.reshape(len(scorer.word_players), -1).sum(1)
        return np.argsort(-abs(np.bincount(scorer.word_players, by_word)), kind="stable")

    return {
        "integrated_gradients": partial(rank, IntegratedGradients(module)),
        "deeplift": partial(rank, DeepLift(module)),
    }
