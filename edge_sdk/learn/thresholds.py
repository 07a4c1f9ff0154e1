"""Calibration for a detector that was trained on generated attacks.

Their share of the rows says nothing of how common real ones are, so a fitted `p` would raise
far too many alerts. It is pinned to the benign rows and the default costs instead.
"""

from math import log

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import LOGIT_STEP, LOGITS, Calibration
from edge_sdk.detect.decision import Costs
from edge_sdk.learn.compact import SMOOTHING

PASSED_SHARE = 0.999

_LOWEST, _HIGHEST = 1.0, 4.0  # log-odds at which referral may begin
_CERTAIN = log(2 / SMOOTHING - 1)  # the log-odds that training aims at for an attack


def pinned_calibration(benign: NDArray[np.int64]) -> Calibration:
    """Refer what scores above nearly all benign rows; alert from half-way on to certainty.

    Args:
        benign: Held-out benign rows, counted by the first output's byte.
    """
    order = LOGITS.argsort()
    passed = benign[order].cumsum()
    highest = LOGITS[order][passed.searchsorted(PASSED_SHARE * passed[-1])]
    start = np.clip(highest if passed[-1] else np.inf, _LOWEST, _HIGHEST) + LOGIT_STEP / 2
    costs = Costs()
    refer = log(costs.referral / (costs.miss - costs.referral))
    alert = log((costs.false_alarm - costs.referral) / costs.referral)
    slope = 2 * (alert - refer) / (_CERTAIN - start)
    return Calibration(float(slope), float(refer - slope * start))
