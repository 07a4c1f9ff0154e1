"""A released detector's figures on test rows."""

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
    curve = metrics.roc(*outcomes)
    return Scores(
        **metrics.rates(confusion)._asdict(),
        auc=metrics.area_under(curve) if curve[-1].all() else None,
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
    """The middle alert of each of the commonest classes, whether it was right or wrong."""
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
