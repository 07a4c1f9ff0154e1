"""Time the whole detector, against pandas with torch and shap, and LightGBM.

Trains a detector on the labelled files, or else on the synthetic ward. fedward's time includes
computing features and novelty, except in `from_cells`. The peers get their features precomputed.
"""

from itertools import cycle

import lightgbm
import numpy as np

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks._options import on_trained_detector
from bench.harness.stopwatch import has_peer, speed_figures, time_interleaved
from bench.peers.comparison import TimedDetector, shap_ranking
from bench.report.scoring import f1
from edge_sdk.features.encoder import ONE
from edge_sdk.flows import BENIGN

_BATCH = 4096


@benchmark("stack", __doc__)
@on_trained_detector
def command(trained: TimedDetector) -> Results:
    return compare(trained)


def compare(trained: TimedDetector) -> Results:
    results = {"in_batches": _in_batches(trained)}
    if all(map(has_peer, ("pandas", "torch", "shap"))):
        results["flow_to_explained_verdict"] = _explained(trained)
    return results


def _explained(trained: TimedDetector) -> dict[str, float]:
    import pandas
    import torch

    detector, features = trained.detector, trained.data.test.features
    scorer, module = detector.scorer, trained.in_torch()[""]
    rows = detector.judge(features).flagged[::7][:300].tolist()
    flows = cycle([trained.data.test.take(np.array([row])).batch for row in rows])
    records = cycle([dict(enumerate(features.cells[row].tolist())) for row in rows])
    rank = shap_ranking(scorer, module)

    def usual() -> object:
        cells = pandas.DataFrame([next(records)]).to_numpy(np.uint16)
        with torch.inference_mode():
            return module(torch.from_numpy(scorer.encoder.encode(cells)) / ONE), rank(cells[0])

    def ours() -> object:
        return detector.explain(detector.score(next(flows)), 0)

    return speed_figures(
        time_interleaved({"fedward": ours, "pandas_torch_shap": usual}, pass_s=0.1)
    )


def _in_batches(trained: TimedDetector) -> dict[str, float]:
    """LightGBM keeps only as many of its 200 trees as it takes to reach fedward's F1."""
    detector, training, test = trained.detector, trained.data.training, trained.data.test
    ours = f1(test.labels, detector.judge(test.features).p)
    trees = lightgbm.train(
        {"objective": "binary", "reg_lambda": 1, "verbose": -1},
        lightgbm.Dataset(training.features.cells.astype(np.float32), training.labels != BENIGN),
        num_boost_round=200,
    )
    table = test.features.cells.astype(np.float32)
    for count in range(5, 201, 5):
        if (theirs := f1(test.labels, trees.predict(table, num_iteration=count))) >= ours:
            break
    rows = np.arange(_BATCH) % len(table)
    batch, cells, table = test.take(rows).batch, test.features.cells[rows], table[rows]
    calls = {
        "fedward": lambda: detector.score(batch),
        "from_cells": lambda: detector.scorer.outputs(cells),
        "lightgbm": lambda: trees.predict(table, num_iteration=count, num_threads=1),
        "lightgbm_200_trees": lambda: trees.predict(table, num_threads=1),
    }
    figures = {"fedward_f1": ours, "lightgbm_f1": theirs, "lightgbm_trees": count}
    seconds = time_interleaved(calls)
    from_cells = seconds.pop("from_cells")
    figures["from_cells_us"] = 1e6 * from_cells / _BATCH
    figures["from_cells_times_faster_than_lightgbm"] = seconds["lightgbm"] / from_cells
    return figures | speed_figures(seconds, per=_BATCH)
