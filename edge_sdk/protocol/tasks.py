"""A round's task, a gateway's contribution to it, and the sum that the coordinator receives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class Task(Struct, frozen=True):
    """What one round computes. It travels encrypted, and a group verifies that all saw the same.

    The protocol does not read `kind`, `settings` or `model`.

    Attributes:
        update_size: Length of each gateway's update; 0 for a task of counts alone.
        scale: Each coordinate of an update is clipped to ±`scale`.
        counts_size: Length of each gateway's counts.
        ring_bits: Bits per coordinate on the wire. Groups of more than 20 always use 16.
        noise: For site-level privacy. Above 0, each update is clipped to the L2 norm `scale`
            instead, and a group's sum, in 32 bits, carries noise of at least `noise` * `scale`.
            Every member adds its share, whatever its own settings, so the others can rely on it.
    """

    kind: str
    settings: bytes
    model: bytes = b""
    update_size: int = 0
    scale: float = 1.0
    counts_size: int = 0
    ring_bits: Literal[8, 16] = 8
    noise: float = 0.0

    def __post_init__(self) -> None:
        if min(self.update_size, self.counts_size) < 0:
            raise ValueError("a task's sizes cannot be negative")
        # The bounds keep every step of quantisation finite in float32.
        if not 1e-30 <= self.scale <= 1e30:
            raise ValueError(f"a task's scale must lie between 1e-30 and 1e30, not {self.scale}")
        if self.noise and not 0.01 <= self.noise <= 1e4:
            raise ValueError(f"a task's noise must be 0, or from 0.01 to 10,000, not {self.noise}")


@dataclass(frozen=True)
class Contribution:
    """One gateway's answer to a task. It leaves the gateway only under masks.

    Attributes:
        counts: `Task.counts_size` integers. They are summed in 32 bits and read as signed, so
            a group's total must stay within ±2**31.
        update: `Task.update_size` finite numbers, already weighted. The protocol clips and
            quantises them.
    """

    counts: NDArray[np.integer[Any]]
    update: NDArray[np.float32] | None = None


TaskHandler = Callable[[Task], Contribution | None]
"""Computes a gateway's answer to a task, or declines it with None."""


@dataclass(frozen=True)
class GroupSum:
    """All that the coordinator learns from one group.

    Attributes:
        members: The gateways whose contributions are in the sums.
        update: The sum, not the mean, of their clipped and quantised updates.
        clipped: How many coordinates they clipped between them.
    """

    members: tuple[str, ...]
    counts: NDArray[np.int64]
    update: NDArray[np.float32]
    clipped: int
