"""Shamir's secret sharing (CACM 22(11), 1979) of 32 bytes. Share i is the value at x = i + 1."""

from collections.abc import Iterable, Sequence
from math import prod

from nacl.utils import random

PRIME = 2**256 + 297
SHARE_BYTES = 33
_DRAW_BYTES = 48  # 128 spare bits make the bias of reducing a draw negligible


def split(secret: bytes, *, count: int, threshold: int) -> list[bytes]:
    """Make `count` shares. Any `threshold` of them give the secret, and fewer reveal nothing."""
    draws = [random(_DRAW_BYTES) for _ in range(threshold - 1)]
    coefficients = [int.from_bytes(each, "big") % PRIME for each in (*draws, secret)]
    shares = []
    for x in range(1, count + 1):
        y = 0
        for coefficient in coefficients:
            y = y * x + coefficient
        shares.append((y % PRIME).to_bytes(SHARE_BYTES, "big"))
    return shares


class Combiner:
    """Reconstructs secrets by Lagrange interpolation, from the shares at fixed indexes."""

    def __init__(self, indexes: Sequence[int]) -> None:
        points = [index + 1 for index in indexes]
        self._weights = [
            prod(other for other in points if other != x)
            * pow(prod(other - x for other in points if other != x), -1, PRIME)
            % PRIME
            for x in points
        ]

    def combine(self, shares: Iterable[bytes]) -> bytes:
        """Take shares in the order of the indexes. Wrong shares give a wrong secret: check it."""
        terms = zip(self._weights, shares, strict=True)
        secret = sum(weight * int.from_bytes(share, "big") for weight, share in terms) % PRIME
        return secret.to_bytes(SHARE_BYTES, "big")[1:]
