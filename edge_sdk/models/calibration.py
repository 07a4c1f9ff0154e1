"""Fits `p` to what happened, from histograms of the graph's output alone."""

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import LOGITS, Calibration

# How firmly slope and bias are held at 1 and 0. Few or cleanly parted rows would otherwise
# send them anywhere; a few hundred doubtful rows outweigh it.
_PRIOR = np.array([20.0, 4.0])
_MIN_SLOPE = 0.05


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
