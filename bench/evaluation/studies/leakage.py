"""Study `leakage`, and warnings: signs that a test is easier than real traffic."""

import numpy as np

from bench.data.dataset import Dataset
from bench.evaluation.estimates import Estimate
from bench.evaluation.study import Row, Study, StudyResult, Subject, Table
from bench.report.scoring import f1
from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import CELLS
from edge_sdk.features.schema import histograms
from edge_sdk.flows.layout import BENIGN
from edge_sdk.learn.rows import fingerprints

_LEAKING_ACCURACY = 0.95  # balanced, so that an imbalanced test set cannot inflate it
_REPEATED_SHARE = 0.01  # of the test rows; a few agree by chance
_SHOWN = 5


def warnings(data: Dataset) -> list[str]:
    found = [
        f"the column {name!r} alone nearly predicts the label (balanced accuracy {score:.3f}): "
        "check that it describes the traffic, and not how the data was made"
        for name, score in list(single_columns(data).items())[:_SHOWN]
        if score >= _LEAKING_ACCURACY
    ]
    if (repeats := repeated(data)).mean() >= _REPEATED_SHARE:
        found.append(
            f"{repeats.sum():,} of {len(repeats):,} test rows ({repeats.mean():.1%}) repeat a "
            "training row, to the precision that the detector reads: they test memorisation"
        )
    if unknown := sorted(set(data.test.labels.tolist()) - set(data.classes)):
        found.append(f"only the test rows have these classes: {', '.join(unknown)}")
    return found


def single_columns(data: Dataset) -> dict[str, float]:
    """Each column's balanced accuracy on the test rows, as a look-up table. The best is first."""
    columns, attack = columns_of(data.layout), data.training.labels != BENIGN
    cells = data.training.features.cells[:, : len(columns)]
    differences = (
        histograms(cells[attack]) / attack.sum() - histograms(cells[~attack]) / (~attack).sum()
    )
    truth, scores = data.test.labels != BENIGN, dict[str, float]()
    for column, difference, tested in zip(
        columns, differences, data.test.features.cells.T, strict=False
    ):
        if column.kind == "number" and len(seen := np.flatnonzero(difference)):
            # A value that is absent from the training rows is classified like its neighbours.
            difference = np.interp(np.arange(CELLS), seen, np.sign(difference[seen]))
        correct = (difference[tested] > 0) == truth
        score = float(correct[truth].mean() + correct[~truth].mean()) / 2
        scores[column.name] = max(score, scores.get(column.name, 0))
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def repeated(data: Dataset) -> np.ndarray:
    """Which test rows the detector cannot tell from some training row."""
    test, training = (fingerprints(part.features.cells) for part in (data.test, data.training))
    return np.isin(test, training)


def leakage(subject: Subject) -> Study:
    seeds = (yield {"detector": subject.experiment})["detector"].predictions()
    data, attack = subject.data, subject.evaluator.attack
    repeats = repeated(data)
    rows: dict[str, Row] = {
        name: {
            "rows": int(chosen.sum()),
            "f1": Estimate.of(f1(data.test.labels[chosen], s.p[chosen]) for s in seeds)
            if attack[chosen].any()
            else None,
        }
        for name, chosen in {"new": ~repeats, "repeated": repeats}.items()
    }
    best = list(single_columns(data).items())[:_SHOWN]
    always = f1(data.test.labels, np.ones(len(attack)))
    result = StudyResult(
        "Label leakage",
        f"{attack.mean():.1%} of the test rows are attacks, so alarming at everything scores F1 "
        f"{always:.3f}. The best single column has a balanced accuracy of {best[0][1]:.3f}.",
    )
    note = "A look-up table learned from the training rows. Guessing scores 0.5."
    columns = {name: {"balanced_accuracy": score} for name, score in best}
    result.tables["columns"] = Table("One column alone", note, columns)
    note = "The detector reads numbers to about 2%, so rows that close count as repeats."
    result.tables["repeats"] = Table("Test rows that repeat a training row", note, rows)
    return result
