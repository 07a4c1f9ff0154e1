"""A member's share of the noise that hides a whole site's update in its group's sum.

This is the distributed discrete Gaussian of Kairouz, Liu and Steinke (2021). The ring is so wide
that each share spans thousands of integers, where their bound equals a plain Gaussian's.
"""

from math import sqrt

import numpy as np
from numpy.typing import NDArray

from edge_sdk.protocol.messages import threshold
from edge_sdk.trust.secure_random import discrete_gaussian

_ROOM = 8  # standard deviations. A sum that wrapped would lose accuracy, but no privacy.


def longest(noise: float, members: int) -> int:
    """The length, in steps of a 32-bit ring, that leaves room for every member and its noise."""
    return int((2**31 - 1) / (members + _ROOM * noise * sqrt(members / threshold(members))))


def blurred(
    update: NDArray[np.float32], *, scale: float, noise: float, members: int
) -> NDArray[np.int64]:
    """The update, cut to the length `scale`, in steps of the ring and with its share of noise."""
    length, exact = longest(noise, members), update.astype(np.float64)
    # Rounding toward zero cannot lengthen it.
    steps = (exact * (length / max(float(np.linalg.norm(exact)), scale))).astype(np.int64)
    # The fewest members that can finish must carry all of the noise between them.
    return steps + discrete_gaussian(noise * length / sqrt(threshold(members)), len(steps))
