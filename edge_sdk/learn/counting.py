"""Histograms of a detector's outputs and explanations, which add up across sites."""

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.metrics import cross_counts
from edge_sdk.detect.scorer import TOP, Scorer
from edge_sdk.features.grid import Cells
from edge_sdk.learn.queries import (
    FAITHFULNESS_BINS,
    Counts,
)
from edge_sdk.learn.rows import Rows


def output_counts(rows: Rows, outputs: NDArray[np.int8]) -> NDArray[np.int64]:
    """(2, 256): benign and attack rows, by the byte of the graph's first output."""
    return cross_counts(rows.labels > 0, outputs[:, 0].view(np.uint8), (2, 256))


def explained(scorer: Scorer, alerts: Cells) -> Counts:
    """Histograms of the alerts' faithfulness, and of the ranks that each feature held."""
    attributions = [scorer.attribute(row) for row in alerts]
    ranks = np.zeros((len(scorer.features), TOP), np.int64)
    for attribution in attributions:
        top = attribution.order[:TOP]
        ranks[top, np.arange(len(top))] += 1
    faithfulness = [attribution.faithfulness for attribution in attributions]
    return {
        "faithfulness": np.histogram(faithfulness, FAITHFULNESS_BINS, (0, 1))[0],
        "ranks": ranks,
    }
