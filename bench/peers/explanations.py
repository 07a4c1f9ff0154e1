"""fedward's explanations compared with those of shap and Captum."""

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

if TYPE_CHECKING:
    import torch

Ranking = Callable[[Cells], NDArray[np.intp]]
"""From one row to the players, the most important first."""


def shap_ranking(scorer: Scorer, module: "torch.nn.Module | None" = None) -> Ranking:
    """`shap.KernelExplainer` with the same baseline, players and number of coalitions.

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

    # Captum would pass over ReLU6 in silence, and has no public way to name an activation.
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
