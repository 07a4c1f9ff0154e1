"""The recurrent detectors' gradients, from torch. No other gateway module imports torch."""

import os
import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edge_sdk.features.encoder import ONE
from edge_sdk.models import layers
from edge_sdk.models.compact import Floats, Labels, logit_gradient

_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Rows at a time, which bounds memory: a row's own gradient is as large as the model.
_BLOCK, _CLIPPED_BLOCK = 256, 16
# One by default: the matrices are small, and a gateway's other cores are for detection.
_THREADS = int(os.environ.get("OMP_NUM_THREADS") or 1)


class Recurrent(layers.Layered):
    """A `Network` of `layers`, on CUDA where there is one. Give each thread its own."""

    def module(self, weights: Floats) -> "Module":
        """The float detector, from flat inputs (1 is fully on) to logits."""
        return self._loaded(self._fused, weights)

    def logits(self, weights: Floats, inputs: NDArray[np.int8]) -> Floats:
        module, blocks = self.module(weights), torch.split(_floats(inputs), _BLOCK)
        with torch.no_grad():
            return _array(torch.cat([module(block) for block in blocks]))

    def gradient(
        self,
        weights: Floats,
        inputs: NDArray[np.int8],
        labels: Labels,
        row_weights: Floats,
        clip: float | None = None,
    ) -> Floats:
        module = self._loaded(self._fused if clip is None else self._hooked, weights)
        # The weights differ at every step, so seeding by them leaves a run repeatable.
        module.dropout_rng = np.random.default_rng(crc32(weights[-256:].tobytes()))
        total = torch.zeros(self.size, device=_DEVICE)
        block_size = _BLOCK if clip is None else _CLIPPED_BLOCK
        for start in range(0, len(inputs), block_size):
            block = slice(start, start + block_size)
            logits = module(_floats(inputs[block]))
            errors = logit_gradient(_array(logits), labels[block]) * row_weights[block, None]
            upstream = torch.as_tensor(errors, dtype=torch.float32, device=_DEVICE)
            if clip is None:
                parts = torch.autograd.grad(logits, module.weights, upstream)
            else:
                parts = _clipped_sum(logits, module.weights, upstream, clip)
            total += torch.cat([part.reshape(-1) for part in parts])
        return _array(total)

    def input_gradient(self, weights: Floats, inputs: NDArray[np.int8]) -> Floats:
        module = self.module(weights)
        blocks = (block.requires_grad_() for block in torch.split(_floats(inputs), _BLOCK))
        gradients = [torch.autograd.grad(module(block)[:, 0].sum(), block)[0] for block in blocks]
        return _array(torch.cat(gradients) / ONE)

    @cached_property
    def _fused(self) -> "Module":
        _configure_torch()
        return Module(self.stack, nn.LSTM).to(_DEVICE)

    @cached_property
    def _hooked(self) -> "Module":
        """The module with Opacus's hooks and LSTM, since hooks cannot see into a fused LSTM."""
        import opacus  # type: ignore[import-untyped]

        _configure_torch()
        module = Module(self.stack, opacus.layers.DPLSTM).to(_DEVICE)
        opacus.GradSampleModule(module, loss_reduction="sum")
        return module

    def _loaded(self, module: "Module", weights: Floats) -> "Module":
        module.dropout_rng = None
        with torch.no_grad():
            for parameter, array in zip(module.weights, self.arrays(weights), strict=True):
                parameter.copy_(torch.tensor(array))
        return module


def _configure_torch() -> None:
    torch.set_num_threads(_THREADS)
    # With TF32, a GPU's results would differ from a CPU's in the third digit.
    torch.backends.cudnn.allow_tf32 = False


def _clipped_sum(
    logits: Tensor, parameters: list[Any], upstream: Tensor, clip: float
) -> tuple[Tensor, ...]:
    with warnings.catch_warnings():
        # torch warns that the inputs need no gradient, for Opacus's hook on the first layer.
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        torch.autograd.backward(logits, upstream)
    rows = [parameter.grad_sample.flatten(1) for parameter in parameters]
    for parameter in parameters:
        parameter.grad = parameter.grad_sample = None
    norms = torch.stack([part.norm(dim=1) for part in rows]).norm(dim=0)
    return tuple(clip / norms.clamp(min=clip) @ part for part in rows)


def _floats(inputs: NDArray[np.int8]) -> Tensor:
    return torch.tensor(inputs, device=_DEVICE) / ONE


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().numpy()


class Module(nn.Module):
    """A stack of layers in torch.

    Attributes:
        weights: The parameters, in the order of the flat vector.
        dropout_rng: Draws dropout's masks. Without one, nothing is dropped.
    """

    def __init__(self, stack: layers.Stack, lstm: type[nn.Module]) -> None:
        super().__init__()
        self.weights: list[Any] = []
        self.dropout_rng: np.random.Generator | None = None
        self._stack, self._lstm = stack, lstm
        self._parts = nn.ModuleDict()  # by the identity of their layers, as equal ones recur
        self._build(stack)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._run(self._stack, inputs)[:, 0]

    def _build(self, stack: Iterable[layers.Layer]) -> None:
        part: Any
        for layer in stack:
            match layer:
                case layers.Dense(inputs, units, activation):
                    after = {"relu6": nn.ReLU6, "tanh": nn.Tanh, "logits": nn.Identity}[activation]
                    part = nn.Sequential(nn.Linear(inputs, units), after())
                    self.weights += part.parameters()
                case layers.FirstStep(inputs, units):
                    activations = nn.Sigmoid(), nn.Tanh(), nn.Sigmoid(), nn.Tanh()
                    part = nn.ModuleList([nn.Linear(inputs, 3 * units), *activations])
                    self.weights += part.parameters()
                case layers.LSTM(inputs, units):
                    part = self._lstm(inputs, units, batch_first=True)
                    part.bias_hh_l0.requires_grad_(False).zero_()  # one bias is enough
                    self.weights += part.weight_ih_l0, part.weight_hh_l0, part.bias_ih_l0
                case _:
                    self._build(layer.children())
                    continue
            self._parts[str(id(layer))] = part

    def _run(self, stack: layers.Stack, steps: Tensor) -> Tensor:
        for layer in stack:
            steps = self._step(layer, steps)
        return steps

    def _step(self, layer: layers.Layer, steps: Tensor) -> Any:
        part: Any = getattr(self._parts, str(id(layer)), None)
        match layer:
            case layers.Dense():
                return part(steps)
            case layers.Window(count):
                return steps.reshape(-1, count, steps.shape[1] // count)
            case layers.Fields(parts):
                fields = steps.split_with_sizes([dense.inputs for dense in parts], 1)
                return torch.stack(list(map(self._step, parts, fields)), 1)
            case layers.Convolution(reach, dense):
                padded, count = nn.functional.pad(steps, (0, 0, reach, reach)), steps.shape[1]
                taps = [padded[:, tap : tap + count] for tap in range(2 * reach + 1)]
                return self._step(dense, torch.cat(taps, 2))
            case layers.Pool(size):
                groups = range(0, steps.shape[1], size)
                return torch.stack([steps[:, at : at + size].max(1).values for at in groups], 1)
            case layers.LSTM(reverse=reverse):
                return part(steps.flip(1))[0].flip(1) if reverse else part(steps)[0]
            case layers.FirstStep():
                gates, input_gate, candidate, output_gate, tanh = part
                i, g, o = gates(steps).chunk(3, 2)
                return output_gate(o) * tanh(input_gate(i) * candidate(g))
            case layers.Parallel(branches):
                return torch.cat([self._run(branch, steps) for branch in branches], 2)
            case layers.Newest():
                return steps[:, -1:]
            case layers.Normalise(channels):
                return nn.functional.layer_norm(steps, [channels])
            case layers.Dropout(share) if share and self.dropout_rng:
                kept = self.dropout_rng.random(steps.shape, np.float32) >= share
                return steps * torch.tensor(kept, device=_DEVICE) / (1 - share)
        return steps
