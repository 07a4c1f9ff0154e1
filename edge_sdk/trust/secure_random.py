"""Randomness that must stay secret, from libsodium. No seed ever reaches it."""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

import numpy as np
from nacl.utils import random, randombytes_deterministic
from numpy.typing import NDArray


def secret_rng() -> np.random.Generator:
    """A generator for choosing rows. Never use it for noise: PCG is not cryptographic."""
    return np.random.default_rng(int.from_bytes(random(32), "big"))


def uniform(count: int) -> NDArray[np.float64]:
    """In (0, 1], with 53 random bits each."""
    words = np.frombuffer(randombytes_deterministic(8 * count, random(32)), np.uint64)
    return ((words >> np.uint64(11)).view(np.int64) + 1.0) * 2.0**-53


def gaussian(count: int) -> NDArray[np.float32]:
    """Standard normal, by Box and Muller's transform."""
    radius, angle = uniform(count + count % 2).astype(np.float32).reshape(2, -1)
    radius, angle = np.sqrt(-2 * np.log(radius)), np.float32(2 * np.pi) * angle
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]


def discrete_gaussian(sigma: float, count: int) -> NDArray[np.int64]:
    """Integers with probability proportional to exp(-x² / 2 sigma²).

    By rejection from a discrete Laplace, as in Canonne, Kamath and Steinke (2020), algorithm 3,
    with its coin flips made in double precision.
    """
    spread = int(sigma) + 1
    kept = np.empty(0, np.int64)
    while len(kept) < count:
        up, down, coin = uniform(3 * 2 * (count - len(kept))).reshape(3, -1)
        laplace = np.floor(-spread * np.log(up)) - np.floor(-spread * np.log(down))
        accepted = coin <= np.exp(-((abs(laplace) - sigma**2 / spread) ** 2) / (2 * sigma**2))
        kept = np.concatenate([kept, laplace[accepted].astype(np.int64)])
    return kept[:count]
