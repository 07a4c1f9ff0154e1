"""Compares a trained detector's explanations with those of shap and Captum."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.data.dataset import Dataset
from bench.harness.stopwatch import has_peer, in_turn, speed_figures, time_interleaved
from bench.simulation import Setup, federate
from coordinator.training.plan import Plan
from edge_sdk import Detector
from edge_sdk.detect.bundle import LOGIT_STEP
from edge_sdk.detect.explain import COALITIONS
from edge_sdk.detect.scorer import Scorer
from edge_sdk.errors import InputError
from edge_sdk.features.encoder import ONE
from edge_sdk.features.grid import Cells
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.models.compact import Compact, Floats
from edge_sdk.models.networks import Network

if TYPE_CHECKING:
    import torch

_ROWS = 300

Ranking = Callable[[Cells], NDArray[np.intp]]
"""Ranks one row's features, with the most important first."""


class TimedDetector(NamedTuple):
    data: Dataset
    network: Network
    weights: Floats
    detector: Detector

    @classmethod
    def federated(cls, data: Dataset, plan: Plan, setup: Setup) -> "TimedDetector":
        outcome = federate(data, plan, setup)
        training, detector = outcome.training, Detector.from_bytes(outcome.bundle)
        return cls(data, training.network, training.weights, detector)

    def in_torch(self) -> dict[str, "torch.nn.Module"]:
        """The float detector as a torch user would write it, under the key "".

        Where that does more work than fedward's graph, "_pruned" is a module that does not.
        """
        from bench.peers.torch_models import StockBiLSTM, TorchCompact
        from edge_sdk.models.recurrent import Recurrent

        network, weights, scorer = self.network, self.weights, self.detector.scorer
        if isinstance(network, Compact):
            return {"": TorchCompact(network, weights, LocalTraining()).module}
        assert isinstance(network, Recurrent)
        module = network.module(weights).cpu()
        if scorer.model.schema.architecture.name != "bilstm":
            return {"": module}
        return {"": StockBiLSTM(network, weights, scorer.encoder.steps), "_pruned": module}


def compare(trained: TimedDetector, *, at_most: int = _ROWS, passes: int = 15) -> dict[str, Any]:
    """Each method's latency, and its insertion curve on the int8 graph.

    fedward's time includes its check of faithfulness, which no other method makes.
    """
    detector, rng = trained.detector, np.random.default_rng(0)
    scorer, verdicts = detector.scorer, detector.judge(trained.data.test.features)
    rows, cells = rng.permutation(verdicts.flagged)[:at_most].tolist(), verdicts.features.cells
    if not rows:
        raise InputError("the detector flags no test row, so there is nothing to explain")

    peers = _peers(trained)
    calls = {"fedward": in_turn(partial(detector.explain, verdicts), rows)}
    calls |= {name: in_turn(rank, cells[rows]) for name, rank in peers.items()}
    rankings = {
        "fedward": lambda row: scorer.attribute(row).order,
        **peers,
        "random": lambda row: rng.permutation(len(scorer.features)),
    }
    curves = {
        name: np.mean([scorer.insertion(row, rank(row)) for row in cells[rows]], 0)
        for name, rank in rankings.items()
    }
    return {
        "features": len(scorer.features),
        "window": scorer.encoder.steps,
        "rows": len(rows),
        "one_explanation": speed_figures(time_interleaved(calls, passes=passes, pass_s=0.1)),
        "insertion_auc": {name: float(curve.mean()) for name, curve in curves.items()},
        "insertion_curve": {name: curve.round(4).tolist() for name, curve in curves.items()},
    }


def _peers(trained: TimedDetector) -> dict[str, Any]:
    scorer = trained.detector.scorer
    modules = list(trained.in_torch().values()) if has_peer("torch") else []
    peers = {}
    if has_peer("shap"):
        peers["shap"] = shap_ranking(scorer)
        if modules:
            peers["shap_on_torch"] = shap_ranking(scorer, modules[0])
    if modules and has_peer("captum"):
        peers |= captum_rankings(scorer, modules[-1])
    return peers


def shap_ranking(scorer: Scorer, module: "torch.nn.Module | None" = None) -> Ranking:
    """`shap.KernelExplainer` with the same baseline, features and number of coalitions.

    It calls the same int8 graph, or else the torch `module`.
    """
    import shap

    words = np.zeros(len(scorer.word_features), np.uint64)

    def log_odds(shown: NDArray[np.float64]) -> NDArray[Any]:
        inputs = np.multiply((shown > 0)[:, scorer.word_features], words, order="C").view(np.int8)
        if module is None:
            return LOGIT_STEP * scorer.runtime.run(inputs)[:, 0]
        import torch

        with torch.inference_mode():
            return np.asarray(module(torch.from_numpy(inputs) / ONE)[:, 0])

    explainer = shap.KernelExplainer(log_odds, np.zeros((1, len(scorer.features))))

    def rank(row: Cells) -> NDArray[np.intp]:
        words[:] = scorer.encoder.encode(row[None]).view(np.uint64)
        moved = 1.0 * (np.bincount(scorer.word_features, words != 0) > 0)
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

    # Captum silently ignores ReLU6, and has no public way to register an activation.
    deep_lift.SUPPORTED_NON_LINEAR[torch.nn.ReLU6] = deep_lift.nonlinear

    def rank(method: Any, row: Cells) -> NDArray[np.intp]:
        inputs = (torch.from_numpy(scorer.encoder.encode(row[None])) / ONE).requires_grad_()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting forward, backward hooks")
            values = method.attribute(inputs, target=0).detach().numpy()
        by_word = values.reshape(len(scorer.word_features), -1).sum(1)
        return np.argsort(-abs(np.bincount(scorer.word_features, by_word)), kind="stable")

    return {
        "integrated_gradients": partial(rank, IntegratedGradients(module)),
        "deeplift": partial(rank, DeepLift(module)),
    }
