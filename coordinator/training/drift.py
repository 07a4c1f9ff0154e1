"""Measures how far traffic has drifted from a release's first observation."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from coordinator.training.aggregation import NOISE_FLOOR
from edge_sdk.detect.bundle import LOGITS, Model
from edge_sdk.detect.costs import REFER
from edge_sdk.learn import private_bins
from edge_sdk.learn.queries import Counts

FEATURE_LIMIT, SCORE_LIMIT, FAITHFULNESS_LIMIT = 0.2, 0.05, 0.2
_REFERRAL_LIMIT = 0.005
_CHANCE = 2  # standard deviations in each bin
_SCORES, _FAITHFULNESS, _REFERRALS = "the scores", "faithfulness", "the referral rate"


class Drift(Struct, frozen=True):
    """Each shift is the share of rows that changed bins, less what chance explains: 0 to 1.

    Attributes:
        moved: The quantities past their limits. Features come first, by falling shift.
    """

    features: dict[str, float]
    scores: float
    faithfulness: float
    referral_rate: float
    baseline_referral_rate: float
    moved: list[str]

    @property
    def needs_training(self) -> bool:
        """Calibration can follow the scores, but not new inputs or failing explanations."""
        return bool(set(self.moved) - {_SCORES, _REFERRALS})

    def __str__(self) -> str:
        more = f" and {len(self.moved) - 5} more" if len(self.moved) > 5 else ""
        return f"drift in {', '.join(self.moved[:5])}{more}" if self.moved else "no drift"


def measure(model: Model, baseline: Counts, latest: Counts) -> Drift:
    """Compare two of `Federation.observe`'s answers about one model."""
    noise = np.array([[baseline["variance"]], [latest["variance"]]], float)
    tenths = (model.calibration.probability(LOGITS) * 10).astype(int).clip(max=9)
    both = baseline, latest
    rows = np.array([[max(each["actions"].sum(), 1)] for each in both])

    def shift(before: NDArray[np.number], after: NDArray[np.number]) -> float:
        counts = np.array([before, after], float)
        # A count that noise has hidden is taken to be as near the other's as it can have been.
        alike = np.minimum((counts / rows)[::-1] * rows, NOISE_FLOOR * np.sqrt(noise))
        return _total_variation(np.where(counts, counts, alike), noise)

    pairs = zip(model.schema.features(), baseline["features"], latest["features"], strict=True)
    features = {name: shift(before, after) for name, before, after in pairs}
    noisy_bins = np.bincount(tenths[np.unique(private_bins.OUTPUTS)], minlength=10)
    outputs = np.array([np.bincount(tenths, each["outputs"], 10) for each in both], float)
    scores = _total_variation(outputs, noise * noisy_bins)
    faithfulness = shift(*(each["faithfulness"].reshape(5, -1).sum(1) for each in both))
    referred = [
        np.array([each["actions"][REFER], np.delete(each["actions"], REFER).sum()]) for each in both
    ]
    was, now = (float(each[0] / max(each.sum(), 1)) for each in referred)

    furthest = sorted(features, key=lambda name: -features[name])
    past_limit = {name: features[name] > FEATURE_LIMIT for name in furthest} | {
        _SCORES: scores > SCORE_LIMIT,
        _FAITHFULNESS: faithfulness > FAITHFULNESS_LIMIT,
        _REFERRALS: now > 2 * was and shift(*referred) > _REFERRAL_LIMIT,
    }
    moved = [name for name, past in past_limit.items() if past]
    return Drift(features, scores, faithfulness, now, was, moved)


def _total_variation(counts: NDArray[np.float64], noise: NDArray[np.float64]) -> float:
    rows = counts.sum(1)
    if not rows.all():
        return 0
    pooled = counts.sum(0) / rows.sum()
    variance = pooled * (1 - pooled) * (1 / rows).sum() + (noise / rows[:, None] ** 2).sum(0)
    # With Yates's correction: a quiet day explains one or two alerts, and each is a whole step.
    chance = _CHANCE * np.sqrt(variance) + (0.5 / rows).sum()
    gaps = np.abs(counts[0] / rows[0] - counts[1] / rows[1]) - chance
    return float(gaps.clip(0).sum() / 2)
