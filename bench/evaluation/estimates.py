"""Metrics with their uncertainty, over seeds and over resamples of the test rows."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from bench.data.dataset import Dataset
from bench.evaluation.experiments import Predictions
from bench.report.scoring import all_classes, area_under, roc, uncertainty_error
from edge_sdk.detect import metrics
from edge_sdk.detect.costs import REFER, Costs
from edge_sdk.learn.rows import label_indexes

BOOTSTRAPS = 200
_Z = 1.96


class Estimate(Struct, frozen=True, omit_defaults=True):
    """A mean over seeds.

    Attributes:
        sd: Between seeds, where there are several.
        interval: The mean's 95% interval, from a bootstrap over the test rows.
    """

    mean: float
    sd: float | None = None
    interval: tuple[float, float] | None = None

    @classmethod
    def of(cls, values: Iterable[Any], interval: tuple[float, float] | None = None) -> "Estimate":
        numbers = list(map(float, values))
        return cls(fmean(numbers), stdev(numbers) if len(numbers) > 1 else None, interval)


Estimates = dict[str, dict[str, Estimate]]


class Evaluator:
    """Compares predictions with the labels of a data set's test rows."""

    def __init__(self, data: Dataset) -> None:
        self.classes = all_classes(data.classes, data.test.labels)
        self.truth = label_indexes(data.test.labels, self.classes)
        self.attack = self.truth > 0
        # Neighbours in time are not independent, so they are resampled in blocks.
        self._block = math.isqrt(len(self.truth)) if data.layout.ordered else 1

    def figures(self, predictions: Predictions) -> dict[str, float]:
        return next(self._figures(predictions, [np.ones(len(self.truth))]))

    def estimates(self, seeds: Sequence[Predictions], *names: str) -> dict[str, Estimate]:
        """The named metrics, or else all. Every learner is scored on the same resamples."""
        figures = list(map(self.figures, seeds))
        resampled = [list(self._figures(predictions, self._resamples())) for predictions in seeds]
        estimates = {}
        for name in names or figures[0]:
            means = np.mean([[sample[name] for sample in seed] for seed in resampled], axis=0)
            low, high = np.quantile(means, [0.025, 0.975]).tolist()
            estimates[name] = Estimate.of((seed[name] for seed in figures), (low, high))
        return estimates

    def table(self, sets: Mapping[str, Sequence[Predictions]], *names: str) -> Estimates:
        return {key: self.estimates(seeds, *names) for key, seeds in sets.items()}

    def cost(self, predictions: Predictions, weights: Any = None) -> float:
        """The mean cost per row, optionally weighted."""
        weights = 1.0 if weights is None else weights * len(weights) / (weights.sum() or 1)
        return Costs().mean(predictions.p, weights * ~self.attack, weights * self.attack)

    def confusion(self, predictions: Predictions, weights: Any = None) -> NDArray[Any]:
        size = len(self.classes)
        cells = self.truth * size + predictions.classes
        return np.bincount(cells, weights, size**2).reshape(size, size)

    def _resamples(self) -> Iterator[NDArray[np.int64]]:
        """How often each row is drawn."""
        rng, blocks = np.random.default_rng(0), -(-len(self.truth) // self._block)
        for _ in range(BOOTSTRAPS):
            drawn = np.bincount(rng.integers(blocks, size=blocks), minlength=blocks)
            yield drawn.repeat(self._block)[: len(self.truth)]

    def _figures(
        self, predictions: Predictions, samples: Iterable[NDArray[Any]]
    ) -> Iterator[dict[str, float]]:
        p, levels = np.unique(predictions.p, return_inverse=True)
        costs = Costs()
        places, referred = levels + len(p) * self.attack, costs.decide(p) == REFER
        for weights in samples:
            benign, attack = np.bincount(places, weights, 2 * len(p)).reshape(2, -1)
            confusion = self.confusion(predictions, weights)
            yield metrics.rates(confusion)._asdict() | {
                "auc": area_under(roc(p, benign, attack)),
                "class_accuracy": confusion.trace() / weights.sum(),
                "macro_f1": by_class(confusion)["f1"][confusion.any(1)].mean(),
                "ece": metrics.calibration_error(p, benign, attack),
                "uce": uncertainty_error(p, benign, attack),
                "expected_cost": costs.mean(p, benign, attack),
                "referred": (benign + attack)[referred].sum() / weights.sum(),
            }


def by_class(confusion: NDArray[Any]) -> dict[str, NDArray[np.float64]]:
    """Per class: precision, recall, F1, and the share that is predicted as any attack."""
    correct, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    return {
        "precision": correct / predicted.clip(1),
        "recall": correct / true.clip(1),
        "f1": 2 * correct / (true + predicted).clip(1),
        "called_attack": confusion[:, 1:].sum(1) / true.clip(1),
    }


def wilson_upper_bound(share: float, rows: int) -> float:
    """The top of Wilson's 95% interval. With no false alarms, a bootstrap would give 0."""
    spread = _Z * math.sqrt(share * (1 - share) / rows + (_Z / (2 * rows)) ** 2)
    return (share + _Z**2 / (2 * rows) + spread) / (1 + _Z**2 / rows)
