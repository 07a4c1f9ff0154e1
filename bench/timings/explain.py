"""`fedward bench explain`."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import click

from bench.timings._measure import beside, has_peer, json_option, race, show
from bench.timings._subject import TimedDetector, federated, subject_options
from edge_sdk.errors import InputError

_ROWS = 300


@click.command("explain")
@subject_options
@json_option
def command(files: tuple[Path, ...], test: Path | None, model: str, as_json: bool) -> None:
    """An explanation and its faithfulness, beside shap and Captum.

    Federates a detector on the labelled files (none: the synthetic ward), then explains a
    sample of the test rows that it flags. The JSON also holds each method's insertion curve.
    """
    results = compare(federated(files, test, model))
    if not as_json:
        del results["insertion_curve"]
    show(results, as_json=as_json)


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
        "random": lambda row: rng.permutation(len(scorer.players)),
    }
    curves = {
        name: np.mean([scorer.insertion(row, rank(row)) for row in cells[rows]], 0)
        for name, rank in rankings.items()
    }
    return {
        "features": len(scorer.players),
        "window": scorer.encoder.steps,
        "rows": len(rows),
        "one_explanation": beside(race(entrants, heats=heats, heat_s=0.1)),
        "insertion_auc": {name: float(curve.mean()) for name, curve in curves.items()},
        "insertion_curve": {name: curve.round(4).tolist() for name, curve in curves.items()},
    }


def _peers(subject: TimedDetector) -> dict[str, Any]:
    from bench.peers import captum_rankings, shap_ranking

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
