"""A keyed sketch of facts: each site marks its own, and a release keeps those that batches share.

A fact is a short text. It sets a few cells, chosen by a hash under the gateways' common secret.
"""

from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

SKETCH = "sketch"
"""The kind of task that sums the sites' marks."""

_CELLS, _CELLS_OF_A_FACT = 1 << 16, 3
WORDS = _CELLS // 4
"""Counts are summed in 32 bits. Each holds four cells, since no group has 128 members."""

MIN_BATCHES = 2
# With this share of the cells set, one fact in 500 that nobody marked seems to be there.
_MOST_FILLED = 1 / 8
_MOST_MARKED = 1 / 2  # by one batch; past it, the batch would second every other's marks


def marks_of(facts: Iterable[str], secret: bytes) -> NDArray[np.int32]:
    """One gateway's vector. A cell is 1 however many of its devices share the fact."""
    cells = np.zeros(_CELLS, np.uint8)
    cells[[cell for fact in facts for cell in _cells_of(fact, secret)]] = 1
    return cells.view("<i4")


def agreed(sums: Sequence[NDArray[np.int64]]) -> bytes:
    """A bit for each cell that several batches marked, or nothing if there is no such cell.

    A masked poisoner can add any number, so a batch has one vote for a cell. Where a large fleet
    would fill the sketch by chance, more votes are needed.
    """
    marked = [each.astype("<i4").view(np.uint8) > 0 for each in sums]
    votes = sum((each for each in marked if each.mean() <= _MOST_MARKED), np.zeros(_CELLS, int))
    least = MIN_BATCHES
    while (votes >= least).mean() > _MOST_FILLED:
        least += 1
    return np.packbits(votes >= least).tobytes() if votes.max() >= least else b""


def is_plausible(bits: bytes) -> bool:
    """Whether `agreed` could have returned this. In a full sketch, everything would be common."""
    filled = int.from_bytes(bits, "big").bit_count() / _CELLS
    return bool(bits) and filled <= _MOST_FILLED


def holds(bits: bytes, fact: str, secret: bytes) -> bool:
    """Whether a result of `agreed` has the fact."""
    if len(bits) != _CELLS // 8:
        return False
    return all(bits[cell // 8] & 128 >> cell % 8 for cell in _cells_of(fact, secret))


def _cells_of(fact: str, secret: bytes) -> list[int]:
    text, size = fact.encode(errors="replace"), 2 * _CELLS_OF_A_FACT
    digest = blake2b(text, digest_size=size, key=secret, person=b"fedward sketch").digest()
    return [int.from_bytes(digest[n : n + 2], "big") for n in range(0, size, 2)]
