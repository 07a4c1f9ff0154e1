"""Quantises contributions into vectors of modular integers, and adds masks and noise to them.

A vector's layout is:

counts (32 bits each) | coordinates clipped (32 bits) | update (8 to 32 bits each) | 64 zero bits
"""

from math import sqrt
from typing import Any

import numpy as np
from nacl.bindings import crypto_scalarmult
from nacl.exceptions import CryptoError
from nacl.utils import randombytes_deterministic
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.protocol.messages import threshold
from edge_sdk.protocol.tasks import Contribution, GroupSum, Task
from edge_sdk.trust.encoding import digest
from edge_sdk.trust.refusal import RefusedError
from edge_sdk.trust.secure_random import discrete_gaussian

_MAX_8_BIT_GROUP = 20  # above this, 8 bits would leave each member too few levels
_ZERO_BYTES = 8

_HEADROOM = 8  # standard deviations. A sum that wrapped would lose accuracy, but no privacy.


def check_contribution(task: Task, contribution: Contribution) -> None:
    """Raise `InputError` for what cannot be summed."""
    counts, update = contribution.counts, contribution.update
    if counts.shape != (task.counts_size,) or (counts.size and counts.dtype.kind not in "iu"):
        raise InputError(
            f"the task needs {task.counts_size} integers, not {counts.shape} of {counts.dtype}"
        )
    if counts.size and not -(2**31) <= int(counts.min()) <= int(counts.max()) < 2**31:
        raise InputError("a count does not fit in 32 bits")
    shape = (0,) if update is None else update.shape
    if shape != (task.update_size,):
        raise InputError(f"the task needs an update of {task.update_size} numbers, not {shape}")
    if update is not None and not np.isfinite(update).all():
        raise InputError("the update holds NaN or infinity")


def seed_hash(seed: bytes) -> bytes:
    return digest("seed", seed)


def pair_seed(
    own_key: bytes, peer_key: bytes, announcement: bytes, group: bytes, names: tuple[str, str]
) -> bytes:
    """Derive the seed of two members' pairwise mask (s_uv in Bonawitz et al.) by X25519."""
    try:
        shared = crypto_scalarmult(own_key, peer_key)
    except CryptoError as error:
        raise RefusedError("forbidden", "a member advertised a weak mask key") from error
    return digest("mask", shared, announcement, group, sorted(names))


class Vector:
    """A running sum, for one task in a group of `members`. It starts at zero."""

    def __init__(self, task: Task, members: int) -> None:
        bits = 32 if task.noise else task.ring_bits if members <= _MAX_8_BIT_GROUP else 16
        self._task, self._members = task, members
        self._type = np.dtype(f"<i{bits // 8}")
        self._levels = (2 ** (bits - 1) - 1) // members  # so that an honest sum cannot wrap
        if task.noise:
            self._levels = max_norm(task.noise, members)
        self._update_at = 4 * (task.counts_size + 1)
        self.size = self._update_at + task.update_size * bits // 8 + _ZERO_BYTES
        self._bytes = bytearray(self.size)
        self._counts, self._update = self._parts(self._bytes)

    def _parts(self, data: bytes | bytearray) -> tuple[NDArray[Any], NDArray[Any]]:
        return (
            np.frombuffer(data, "<i4", count=self._update_at // 4),
            np.frombuffer(data, self._type, offset=self._update_at),
        )

    def __bytes__(self) -> bytes:
        return bytes(self._bytes)

    def add(self, data: bytes, *, subtract: bool = False) -> None:
        operation = np.subtract if subtract else np.add
        for own, other in zip((self._counts, self._update), self._parts(data), strict=True):
            operation(own, other, out=own)

    def mask(self, seed: bytes, *, subtract: bool = False) -> None:
        self.add(randombytes_deterministic(self.size, seed), subtract=subtract)

    def write(self, contribution: Contribution) -> None:
        """Write a contribution: clip the update, and quantise it by stochastic rounding."""
        self._counts[:-1] = contribution.counts
        if contribution.update is None or not self._task.update_size:
            return
        size, scale = self._task.update_size, np.float32(self._task.scale)
        if self._task.noise:  # the clipped count stays 0, since no noise would cover it
            self._update[:size] = clip_and_add_noise(
                contribution.update,
                scale=float(scale),
                noise=self._task.noise,
                members=self._members,
            )
            return
        steps = np.clip(contribution.update, -scale, scale).astype(np.float32, copy=False)
        self._counts[-1] = np.count_nonzero(np.abs(contribution.update) > scale)
        steps *= np.float32(self._levels) / scale
        # Rounding need not be secret, so the update seeds it and a simulation is repeatable.
        seed = digest("rounding", steps[:: size // 1024 + 1].tobytes())
        noise = np.frombuffer(randombytes_deterministic(2 * size, seed), np.uint16)
        steps += noise * np.float32(2**-16)
        # Float rounding can carry a value at the limit one step past it.
        self._update[:size] = np.clip(np.floor(steps, out=steps), -self._levels, self._levels)

    @property
    def ends_in_zeros(self) -> bool:
        """Whether all masks have cancelled. A remaining mask passes with probability 2**-64."""
        return not any(self._bytes[-_ZERO_BYTES:])

    def read(self, members: tuple[str, ...]) -> GroupSum:
        step = np.float32(self._task.scale / self._levels)
        update = self._update[: self._task.update_size].astype(np.float32) * step
        return GroupSum(members, self._counts[:-1].astype(np.int64), update, int(self._counts[-1]))


def max_norm(noise: float, members: int) -> int:
    """The largest update norm, in ring steps, that leaves room for all members and their noise."""
    return int((2**31 - 1) / (members + _HEADROOM * noise * sqrt(members / threshold(members))))


def clip_and_add_noise(
    update: NDArray[np.float32], *, scale: float, noise: float, members: int
) -> NDArray[np.int64]:
    """Clip an update to the norm `scale`, quantise it, and add one member's share of the noise.

    This is the distributed discrete Gaussian of Kairouz, Liu and Steinke (2021), which hides a
    whole site's update in its group's sum. In a 32-bit ring each share spans thousands of integers,
    where their bound equals a continuous Gaussian's.
    """
    norm, exact = max_norm(noise, members), update.astype(np.float64)
    # Rounding toward zero cannot increase the norm.
    steps = (exact * (norm / max(float(np.linalg.norm(exact)), scale))).astype(np.int64)
    # The smallest set of members that can finish must supply all of the noise.
    return steps + discrete_gaussian(noise * norm / sqrt(threshold(members)), len(steps))
