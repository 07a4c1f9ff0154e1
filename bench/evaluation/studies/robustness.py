"""Studies `skew`, `label-noise`, `input-noise` and `gateways`: one harder condition each."""

import numpy as np

from bench.evaluation.estimates import Estimates
from bench.evaluation.experiments import ExperimentResult, Predictions
from bench.evaluation.study import BRIEF, Study, StudyResult, Subject, Table
from edge_sdk.detect.scorer import Scorer, likeliest_attack
from edge_sdk.features.encoder import ONE
from edge_sdk.features.grid import Cells

_AMPLITUDES = (0.02, 0.05, 0.1)
_BLOCK = 4096


def skew(subject: Subject) -> Study:
    alphas = subject.experiment.recipe.alpha, 0.1
    results = yield {f"Dirichlet {alpha:g}": subject.with_recipe(alpha=alpha) for alpha in alphas}
    note = "Each class is split among the sites by a Dirichlet draw. A lower value is less even."
    return _changes("Sites that differ more", note, subject.compared(results, *BRIEF))


def label_noise(subject: Subject) -> Study:
    noisy = subject.varied(label_noise=0.05)
    results = yield {"as labelled": subject.experiment, "5% wrong": noisy}
    note = "Training labels, including calibration's, are flipped between attack and benign."
    return _changes("Wrong labels", note, subject.compared(results, *BRIEF))


def gateways(subject: Subject) -> Study:
    counts = subject.experiment.recipe.gateways, 10, 15, 20
    results = yield {f"{count} gateways": subject.with_recipe(gateways=count) for count in counts}
    note = "The same rows are split among more gateways, or fewer."
    return _changes("The size of the fleet", note, subject.compared(results, *BRIEF))


def input_noise(subject: Subject) -> Study:
    results = (yield {"detector": subject.experiment})["detector"]
    cells, sets = subject.data.test.features.cells, {"none": results.predictions()}
    for size in _AMPLITUDES:
        sets[f"±{size}"] = [_with_noise(result, cells, size) for result in results]
    note = "Each input of the graph, which spans 0 to 1, moves up or down at random by this amount."
    return _changes("Noisy inputs", note, subject.evaluator.table(sets, *BRIEF))


def _with_noise(result: ExperimentResult, cells: Cells, size: float) -> Predictions:
    assert result.model
    scorer, rng, blocks = Scorer(result.model), np.random.default_rng(0), []
    for block in np.array_split(cells, len(cells) // _BLOCK + 1):
        inputs = scorer.encoder.encode(block)
        signs = 2 * rng.integers(2, size=inputs.shape, dtype=np.int16) - 1
        noisy = (inputs + signs * round(size * ONE)).clip(-ONE, ONE)
        blocks.append(scorer.runtime.run(noisy.astype(np.int8)))
    outputs = np.vstack(blocks)
    return Predictions.of(scorer.probabilities[outputs[:, 0]], likeliest_attack(outputs))


def _changes(title: str, note: str, rows: Estimates) -> StudyResult:
    """Compare the rest of `rows` with the first."""
    (usual, before), *rest = ((name, row["f1"].mean) for name, row in rows.items())
    changes = "".join(f"; {name}, {f1:.4f} ({f1 - before:+.4f})" for name, f1 in rest)
    summary = f"F1: {usual}, {before:.4f}{changes}."
    return StudyResult(title, summary, {"figures": Table("On the same test rows", note, rows)})
