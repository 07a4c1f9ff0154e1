"""Turns a probability into the action with the lowest expected cost."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

ACTIONS = ("benign", "intrusion", "refer")
PASS, ALERT, REFER = range(3)

Cost = Annotated[float, Meta(gt=0, le=1e6)]


class Costs(Struct, frozen=True, forbid_unknown_fields=True):
    """What each outcome costs, in any one unit."""

    miss: Cost = 5.0
    false_alarm: Cost = 1.0
    referral: Cost = 0.25

    def decide(self, p: NDArray[np.float64]) -> NDArray[np.intp]:
        """Indexes into `ACTIONS`. With the defaults, p between .05 and .75 is referred."""
        expected = [p * self.miss, (1 - p) * self.false_alarm, np.full_like(p, self.referral)]
        actions: NDArray[np.intp] = np.argmin(expected, axis=0)
        return actions

    def mean(self, p: NDArray[np.float64], benign: NDArray[Any], attack: NDArray[Any]) -> float:
        """The cost per row, given how many benign and attack rows got each `p`."""
        paid = [attack * self.miss, benign * self.false_alarm, (benign + attack) * self.referral]
        return float(np.choose(self.decide(p), paid).sum() / max((benign + attack).sum(), 1))
