"""A trained detector, and its explanations compared with those of shap and Captum."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

from bench.harness.stopwatch import beside, has_peer, race
from edge_sdk.errors import InputError

if TYPE_CHECKING:
    import torch

    from bench.data.dataset import Dataset
    from edge_sdk import Detector
    from edge_sdk.models.compact import Floats
    from edge_sdk.models.networks import Network

_ROWS = 300


class TimedDetector(NamedTuple):
    data: "Dataset"
    network: "Network"
    weights: "Floats"
    detector: "Detector"

    def in_torch(self) -> dict[str, "torch.nn.Module"]:
        """The float detector: as a torch user would write it, and `pruned` if that does more
        work than fedward's graph."""
        from bench.peers.compact import TorchCompact
        from bench.peers.recurrent import StockBiLSTM
        from edge_sdk.learn.fedprox import LocalTraining
        from edge_sdk.models.compact import Compact
        from edge_sdk.models.recurrent import Recurrent

        network, weights, scorer = self.network, self.weights, self.detector.scorer
        if isinstance(network, Compact):
            return {"": TorchCompact(network, weights, LocalTraining()).module}
        assert isinstance(network, Recurrent)
        module = network.module(weights).cpu()
        if scorer.model.schema.architecture.name != "bilstm":
            return {"": module}
        return {"": StockBiLSTM(network, weights, scorer.encoder.steps), "_pruned": module}


def compare(subject: TimedDetector, *, at_most: int = _ROWS, heats: int = 15) -> dict[str, Any]:
    """Each method's latency, and its insertion curve on the int8 graph.

    fedward's time includes its check of faithfulness, which no other method makes.
    """
    import numpy as np

    detector, rng = subject.detector, np.random.default_rng(0)
    scorer, verdicts = detector.scorer, detector.judge(subject.data.test.features)
    rows, cells = rng.permutation(verdicts.flagged)[:at_most].tolist(), verdicts.features.cells
    if not rows:
        raise InputError("the detector flags no test row, so there is nothing to explain")

    def in_turn(explain: Callable[[Any], object], items: Any) -> Callable[[], object]:
        return partial(next, map(explain, cycle(items)))

    peers = _peers(subject)
    entrants = {"fedward": in_turn(partial(detector.explain, verdicts), rows)}
    entrants |= {name: in_turn(rank, cells[rows]) for name, rank in peers.items()}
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
        "one_explanation": beside(race(entrants, heats=heats, heat_s=0.1)),
        "insertion_auc": {name: float(curve.mean()) for name, curve in curves.items()},
        "insertion_curve": {name: curve.round(4).tolist() for name, curve in curves.items()},
    }


def _peers(subject: TimedDetector) -> dict[str, Any]:
    from bench.peers.explanations import captum_rankings, shap_ranking

    scorer = subject.detector.scorer
    modules = list(subject.in_torch().values()) if has_peer("torch") else []
    peers = {}
    if has_peer("shap"):
        peers["shap"] = shap_ranking(scorer)
        if modules:
            peers["shap_on_torch"] = shap_ranking(scorer, modules[0])
    if modules and has_peer("captum"):
        peers |= captum_rankings(scorer, modules[-1])
    return peers
