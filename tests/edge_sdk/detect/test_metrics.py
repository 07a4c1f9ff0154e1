import numpy as np
import pytest
from sklearn import metrics as reference

from edge_sdk.detect import metrics


def test_rates_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    p = rng.random(3000).round(2)
    attack = rng.random(3000) < p**2
    rates = metrics.rates(metrics.cross_counts(attack, p >= 0.5, (2, 2)))
    assert rates.f1 == pytest.approx(reference.f1_score(attack, p >= 0.5))
    assert rates.accuracy == pytest.approx(reference.accuracy_score(attack, p >= 0.5))
    assert rates.fpr == pytest.approx((p[~attack] >= 0.5).mean())


def test_calibration_error_weighs_bins_by_their_rows():
    p, benign, attack = np.array([0.1, 1.0]), np.array([27, 2]), np.array([3, 8])
    assert metrics.calibration_error(p, benign, attack) == pytest.approx(0.2 * 10 / 40)
