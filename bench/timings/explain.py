"""`fedward bench explain`."""

from itertools import cycle
from pathlib import Path
from typing import Any

import click

from bench.timings._measure import beside, has_peer, json_option, race, show
from bench.timings._subject import federated, subject_options
from edge_sdk.errors import InputError

_ROWS = 300


@click.command("explain")
@subject_options
@json_option
def command(files: tuple[Path, ...], test: Path | None, as_json: bool) -> None:
    """An explanation and its faithfulness, beside shap.

    Federates a detector on the labelled files (none: the synthetic ward), then explains a
    sample of the test rows that it flags.
    """
    import numpy as np

    data, _, _, detector = federated(files, test)
    scorer, rng = detector.scorer, np.random.default_rng(0)
    verdicts = detector.judge(data.test.features)
    rows, cells = rng.permutation(verdicts.flagged)[:_ROWS].tolist(), verdicts.features.cells
    if not rows:
        raise InputError("the detector flags no test row, so there is nothing to explain")

    rankings: dict[str, Any] = {
        "fedward": lambda row: scorer.attribute(cells[row]).order,
        "random": lambda row: rng.permutation(len(scorer.players)),
    }
    ours, theirs = cycle(rows), cycle(rows)
    entrants: dict[str, Any] = {"fedward": lambda: detector.explain(verdicts, next(ours))}
    if has_peer("shap"):
        from bench.peers import shap_ranking

        rank = shap_ranking(scorer, cells.shape[1])
        rankings["shap"] = lambda row: rank(cells[row])
        entrants["shap"] = lambda: rank(cells[next(theirs)])

    results = {
        "features": len(scorer.players),
        "rows": len(rows),
        "one_explanation": beside(race(entrants, heat_s=0.1)),
        "insertion_auc": {
            name: float(np.mean([scorer.insertion(cells[row], ranking(row)) for row in rows]))
            for name, ranking in rankings.items()
        },
    }
    show(results, as_json=as_json)
