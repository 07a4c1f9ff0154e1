"""Studies `skew`, `label-noise`, `input-noise` and `gateways`: one harder condition each."""

import numpy as np

from bench.evaluation.experiments import Experiment, ExperimentResult, Predictions
from bench.evaluation.study import BRIEF, Study, StudyResult, Subject, Table, predictions_of
from edge_sdk.detect.scorer import Scorer, likeliest_attack
from edge_sdk.features.encoder import ONE
from edge_sdk.features.grid import Cells

_AMPLITUDES = (0.02, 0.05, 0.1)
_BLOCK = 4096


def skew(subject: Subject) -> Study:
    return _compare(
        subject,
        "Sites that differ more",
        "Each class is split among the sites by a Dirichlet draw. A lower value is less even.",
        {
            f"Dirichlet {alpha:g}": subject.with_recipe(alpha=alpha)
            for alpha in (subject.experiment.recipe.alpha, 0.1)
        },
    )


def label_noise(subject: Subject) -> Study:
    return _compare(
        subject,
        "Wrong labels",
        "Training labels, including those for calibration, are flipped between attack and benign.",
        {"as labelled": subject.experiment, "5% wrong": subject.varied(label_noise=0.05)},
    )


def gateways(subject: Subject) -> Study:
    counts = (subject.experiment.recipe.gateways, 10, 15, 20)
    return _compare(
        subject,
        "The size of the fleet",
        "The same rows are split among more gateways, or fewer.",
        {f"{count} gateways": subject.with_recipe(gateways=count) for count in counts},
    )


def input_noise(subject: Subject) -> Study:
    results = (yield {"detector": subject.experiment})["detector"]
    cells = subject.data.test.features.cells
    return _changes(
        subject,
        "Noisy inputs",
        "Each of the graph's inputs, which spans 0 to 1, moves up or down at random by this amount.",
        {"none": predictions_of(results)}
        | {
            f"±{size}": [_with_noise(result, cells, size) for result in results]
            for size in _AMPLITUDES
        },
    )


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


def _compare(subject: Subject, title: str, note: str, runs: dict[str, Experiment]) -> Study:
    results = yield runs
    return _changes(
        subject, title, note, {name: predictions_of(seeds) for name, seeds in results.items()}
    )


def _changes(
    subject: Subject, title: str, note: str, sets: dict[str, list[Predictions]]
) -> StudyResult:
    """Compare the rest of `sets` with the first."""
    rows = {name: subject.evaluator.estimates(seeds, *BRIEF) for name, seeds in sets.items()}
    (usual, before), *rest = ((name, row["f1"].mean) for name, row in rows.items())
    changes = "".join(f"; {name}, {f1:.4f} ({f1 - before:+.4f})" for name, f1 in rest)
    summary = f"F1: {usual}, {before:.4f}{changes}."
    return StudyResult(title, summary, {"figures": Table("On the same test rows", note, rows)})
