"""Computes a detector's metrics on test rows."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.data.dataset import Split
from bench.report.results import ExplainedAlert, ReliabilityBin, Scores
from edge_sdk.detect import metrics
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.detector import Detector, Verdicts
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.grid import Cells
from edge_sdk.flows.layout import BENIGN
from edge_sdk.learn.rows import label_indexes

_ALERTS = 6


def f1(labels: NDArray[Any], p: NDArray[np.float64]) -> float:
    return metrics.rates(metrics.cross_counts(labels != BENIGN, p >= 0.5, (2, 2))).f1


def all_classes(known: tuple[str, ...], labels: NDArray[Any]) -> list[str]:
    """The detector's classes, then any that only the test rows have."""
    return [*known, *sorted(set(labels.tolist()) - set(known))]


def scores(
    verdicts: Verdicts, labels: NDArray[Any], known: tuple[str, ...], *, float_f1: float
) -> Scores:
    classes = all_classes(known, labels)
    true, predicted = label_indexes(labels, classes), label_indexes(verdicts.classes, classes)
    confusion = metrics.cross_counts(true, predicted, (len(classes), len(classes)))
    outcomes = verdicts.p, 1.0 * (true == 0), 1.0 * (true > 0)
    curve = roc(*outcomes)
    return Scores(
        **metrics.rates(confusion)._asdict(),
        auc=area_under(curve) if curve[-1].all() else None,
        ece=metrics.calibration_error(*outcomes),
        class_accuracy=float((true == predicted).mean()),
        float_f1=float_f1,
        actions=dict(Counter(verdicts.actions.tolist())),
        classes=classes,
        confusion=confusion.tolist(),
        roc=curve.tolist(),
        reliability=[ReliabilityBin(*part) for part in metrics.reliability(*outcomes)],
    )


def explained_alerts(detector: Detector, verdicts: Verdicts, test: Split) -> list[ExplainedAlert]:
    """Explain the middle alert of each of the most common classes, whether right or wrong."""
    alerting = verdicts.actions == "intrusion"
    alerts = []
    for name, count in Counter(verdicts.classes[alerting].tolist()).most_common(_ALERTS):
        row = int(np.flatnonzero(alerting & (verdicts.classes == name))[count // 2])
        explanation = detector.explain(verdicts, row)
        alerts.append(
            ExplainedAlert(
                row=int(test.rows[row]),
                label=test.labels[row],
                predicted=name,
                p=float(verdicts.p[row]),
                faithfulness=explanation.faithfulness,
                top=explanation.top,
            )
        )
    return alerts


def probabilities(model: Model, cells: Cells) -> NDArray[np.float64]:
    scorer = Scorer(model)
    return scorer.probabilities[scorer.outputs(cells)[:, 0]]


def entropy(p: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of attack against benign, in bits: 0 when `p` is 0 or 1, and 1 when it is .5."""
    sides = np.array([p, 1 - p])
    bits: NDArray[np.float64] = -(sides * np.log2(sides.clip(1e-300))).sum(0)
    return bits


def uncertainty_error(p: NDArray[np.float64], benign: NDArray[Any], attack: NDArray[Any]) -> float:
    """UCE (Laves et al., 2019): how far the entropy is from the share of wrong verdicts."""
    wrong = np.where(p >= 0.5, benign, attack)
    return metrics.calibration_error(entropy(p), benign + attack - wrong, wrong)


def roc(p: NDArray[np.float64], benign: NDArray[Any], attack: NDArray[Any]) -> NDArray[np.float64]:
    """(points, 2): false- and true-positive rates as the threshold falls."""
    steps = np.unique(-p, return_inverse=True)[1] + 1
    totals = np.array([np.bincount(steps, side).cumsum() for side in (benign, attack)]).T
    moved = np.append(True, np.diff(totals.sum(1)) > 0)
    curve: NDArray[np.float64] = totals[moved] / np.maximum(totals[-1], 1)
    return curve


def area_under(curve: NDArray[np.float64]) -> float:
    return float(np.diff(curve[:, 0]) @ (curve[1:, 1] + curve[:-1, 1]) / 2)
