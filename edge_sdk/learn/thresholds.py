"""Calibrates a detector's probability `p`, and so its thresholds, from histograms of its output."""

from math import log

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import LOGIT_STEP, LOGITS, Calibration
from edge_sdk.detect.costs import Costs
from edge_sdk.models.compact import SMOOTHING

PASSED_SHARE = 0.999

# The lowest log-odds at which referral may begin. A few hundred held-out rows seldom include a flow
# that comes once a day, so their low scores do not justify referring below nine to one.
_LOWEST = log(9)
# Where a baseline mutes a site's ordinary flows, their scores say nothing of where to begin.
_USUAL = log(19)
# Upper limits: for an extrapolated threshold, and for one that `_TAIL_ROWS` rows reached.
_HIGHEST_ESTIMATED, _HIGHEST_SEEN = 4.0, 5.5
_TAIL_ROWS = 20
_CERTAIN = log(2 / SMOOTHING - 1)  # the log-odds that training aims at for an attack

# The prior's precision around slope 1 and bias 0. With few or separable rows the fit would
# otherwise diverge; a few hundred uncertain rows outweigh the prior.
_PRIOR = np.array([20.0, 4.0])
_MIN_SLOPE = 0.05


def pinned_calibration(benign: NDArray[np.int64]) -> Calibration:
    """Calibrate a detector that was trained on generated attacks.

    Their share of the rows says nothing of how common real ones are, so a fitted `p` would raise
    far too many alerts. Instead, under the default costs, referral starts above nearly all benign
    rows, and alerts start half-way from there to the highest trained log-odds.

    Args:
        benign: Held-out benign rows, counted by the first output's byte.
    """
    return calibration_from(max(_benign_quantile(benign), _LOWEST))


def calibration_from(log_odds: float = _USUAL) -> Calibration:
    """Under the default costs, refer above these log-odds, and alert from half-way to certainty."""
    start, costs = log_odds + LOGIT_STEP / 2, Costs()
    refer = log(costs.referral / (costs.miss - costs.referral))
    alert = log((costs.false_alarm - costs.referral) / costs.referral)
    slope = 2 * (alert - refer) / (_CERTAIN - start)
    return Calibration(float(slope), float(refer - slope * start))


def _benign_quantile(benign: NDArray[np.int64]) -> float:
    """The log-odds that `PASSED_SHARE` of benign rows stay within, up to the limits.

    Too few rows cannot show it, so it is read off an exponential tail fitted to their highest.
    """
    if (rows := int(benign.sum())) < 1:
        return _HIGHEST_ESTIMATED
    beyond = (1 - PASSED_SHARE) * rows
    tail = max(min(_TAIL_ROWS, rows), beyond)
    order = LOGITS.argsort()[::-1]
    reached = np.maximum.accumulate(benign[order].cumsum()).clip(0, tail)  # noise can be negative
    tail_start = LOGITS[order][reached.argmax()]
    excess = np.diff(reached, prepend=0) @ LOGITS[order] / tail - tail_start
    limit = np.clip(tail_start, _HIGHEST_ESTIMATED, _HIGHEST_SEEN)
    return float(min(tail_start + excess * log(tail / beyond), limit))


def fit_calibration(benign: NDArray[np.int64], attack: NDArray[np.int64]) -> Calibration:
    """Logistic regression on the log-odds. Each histogram counts rows by their output's byte.

    A temperature alone could not undo class weights, so a bias is fitted with it.
    """
    design = np.column_stack([LOGITS, np.ones_like(LOGITS)])
    identity = np.array([1.0, 0.0])
    fitted = identity
    for _ in range(200):
        p = Calibration(*fitted).probability(LOGITS)
        gradient = design.T @ (benign * p - attack * (1 - p)) + _PRIOR * (fitted - identity)
        hessian = design.T * ((benign + attack) * p * (1 - p)) @ design + np.diag(_PRIOR)
        step = np.linalg.solve(hessian, gradient)
        if fitted[0] <= _MIN_SLOPE and step[0] > 0:  # at its floor, only the bias can move
            step = np.array([0, gradient[1] / hessian[1, 1]])
        # Newton's full step overshoots where most rows are saturated.
        fitted = fitted - step / max(1, abs(design @ step).max())
        fitted[0] = max(fitted[0], _MIN_SLOPE)
    return Calibration(float(fitted[0]), float(fitted[1]))
