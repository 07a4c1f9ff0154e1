"""Calibration for a detector that was trained on generated attacks.

Their share of the rows says nothing of how common real ones are, so a fitted `p` would raise
far too many alerts. It is pinned to the benign rows and the default costs instead.
"""

from math import log

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import LOGIT_STEP, LOGITS, Calibration
from edge_sdk.detect.costs import Costs
from edge_sdk.models.compact import SMOOTHING

PASSED_SHARE = 0.999

# Log-odds at which referral may begin. A few hundred held-out rows seldom hold the flow that
# comes once a day, so a quiet rehearsal is no reason to refer at less than nine to one.
_LOWEST = log(9)
# The most for an estimate, and for what `_TAIL_ROWS` rows really scored, as a young fleet's do.
_HIGHEST_GUESSED, _HIGHEST_SEEN = 4.0, 5.5
_TAIL_ROWS = 20
_CERTAIN = log(2 / SMOOTHING - 1)  # the log-odds that training aims at for an attack

# How firmly slope and bias are held at 1 and 0. Few or cleanly parted rows would otherwise
# send them anywhere; a few hundred doubtful rows outweigh it.
_PRIOR = np.array([20.0, 4.0])
_MIN_SLOPE = 0.05


def pinned_calibration(benign: NDArray[np.int64]) -> Calibration:
    """Refer what scores above nearly all benign rows; alert from half-way on to certainty.

    Args:
        benign: Held-out benign rows, counted by the first output's byte.
    """
    start = max(_rarely_passed(benign), _LOWEST) + LOGIT_STEP / 2
    costs = Costs()
    refer = log(costs.referral / (costs.miss - costs.referral))
    alert = log((costs.false_alarm - costs.referral) / costs.referral)
    slope = 2 * (alert - refer) / (_CERTAIN - start)
    return Calibration(float(slope), float(refer - slope * start))


def _rarely_passed(benign: NDArray[np.int64]) -> float:
    """The log-odds that `PASSED_SHARE` of benign rows stay within, up to the limits.

    Too few rows cannot show it, so it is read off an exponential tail fitted to their highest.
    """
    if (rows := int(benign.sum())) < 1:
        return _HIGHEST_GUESSED
    beyond = (1 - PASSED_SHARE) * rows
    tail = max(min(_TAIL_ROWS, rows), beyond)
    order = LOGITS.argsort()[::-1]
    reached = np.maximum.accumulate(benign[order].cumsum()).clip(0, tail)  # noise can be negative
    foot = LOGITS[order][reached.argmax()]
    excess = np.diff(reached, prepend=0) @ LOGITS[order] / tail - foot
    limit = np.clip(foot, _HIGHEST_GUESSED, _HIGHEST_SEEN)
    return float(min(foot + excess * log(tail / beyond), limit))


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
