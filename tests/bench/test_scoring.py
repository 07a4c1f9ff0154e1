import numpy as np
import pytest
from sklearn import metrics as reference

from bench.report.scoring import area_under, entropy, roc, uncertainty_error


def test_auc_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    p = rng.random(3000).round(2)
    attack = rng.random(3000) < p**2
    auc = area_under(roc(p, 1.0 * ~attack, 1.0 * attack))
    assert auc == pytest.approx(reference.roc_auc_score(attack, p))


def test_uncertainty_error_sets_entropy_against_mistakes():
    # Half the rows have p = .5, and half of those are wrong; the rest are certain and right.
    p, benign, attack = np.array([0.0, 0.5]), np.array([10, 5]), np.array([0, 5])
    assert entropy(p).tolist() == [0, 1]
    assert uncertainty_error(p, benign, attack) == pytest.approx(0.5 * (1 - 0.5))
