"""The detectors as a torch user would write them, with fedward's weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edge_sdk.features.encoder import ONE
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.models.compact import SMOOTHING, Compact, Floats, Labels
from edge_sdk.models.layers import Layered


class StockBiLSTM(nn.Module):
    """`bilstm` with the same weights, from torch's own bidirectional layers.

    They run the second backward pass over the whole window, though the output uses only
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


class TorchCompact:
    """The float network and its FedProx step, written as a torch user would, on one thread."""

    def __init__(self, network: Compact, weights: Floats, settings: LocalTraining) -> None:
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

    def flat(self, part: Callable[[Any], Tensor]) -> Floats:
        """`part` of each parameter, such as its gradient, in the order of the flat weights."""
        return np.concatenate(
            [part(p).detach().numpy().T.ravel() for p in self.module.parameters()]
        )
