"""Finds a batch's repeated rows, so that slow steps run once per distinct row.

Traffic repeats itself: a thousand flows name a few dozen hosts, and a handful of protocols.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

FEW = 256
"""With no more rows than this, looking for repeats costs more than it saves."""

HASH_MULTIPLIER = 0x9E3779B97F4A7C15
"""2**64 over the golden ratio. Stored row fingerprints depend on it."""
_MULTIPLIER = np.array([HASH_MULTIPLIER], np.uint64)  # an array, so that narrow keys are widened


def without_repeats(*columns: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Some rows, and each row's place among them: `column[kept][places]` equals `column`.

    It neither sorts nor reads a text, and so may keep a repeat. Readers give equal texts as one
    object, and only that counts as equal here.
    """
    count = len(columns[0])
    keys = [column if column.dtype.kind in "fiu" else _addresses(column) for column in columns]
    first, *others = (key.view(f"u{key.itemsize}") for key in keys)
    mixed = first * _MULTIPLIER
    for key in others:
        mixed += key
        mixed *= _MULTIPLIER
    bits = count.bit_length() + 1
    mixed >>= np.uint64(64 - bits)
    buckets = mixed.view(np.int64).astype(np.intp, copy=False)

    # Each hash bucket keeps one row, which represents the bucket's rows that equal it.
    rows, table = np.arange(count), np.empty(1 << bits, np.intp)
    table[buckets] = rows
    equal_to = table.take(buckets)
    for key in keys:
        if np.count_nonzero(differs := key.take(equal_to) != key):
            np.copyto(equal_to, rows, where=differs)
    (kept,) = (equal_to == rows).nonzero()
    rows[kept] = np.arange(len(kept))
    return kept, rows.take(equal_to)


def map_texts(function: Callable[[Any], int], texts: NDArray[Any], dtype: type) -> NDArray[Any]:
    """`function` of each text, called about once for each distinct one."""
    if len(texts) <= FEW:
        return np.fromiter(map(function, texts.tolist()), dtype, len(texts))
    addresses = _addresses(texts)
    (others,) = (addresses != addresses[0]).nonzero()
    if len(others) > len(texts) // 4:
        kept, places = without_repeats(addresses)
        return np.fromiter(map(function, texts.take(kept).tolist()), dtype, len(kept)).take(places)
    # Many columns are empty in most rows.
    results: NDArray[Any] = np.empty(len(texts), dtype)
    results.fill(function(texts.item(0)))
    if len(others):
        results[others] = map_texts(function, texts.take(others), dtype)
    return results


def _addresses(texts: NDArray[Any]) -> NDArray[np.uintp]:
    # An array of objects holds pointers to them.
    return np.frombuffer(texts.astype(object, copy=False).tobytes(), np.uintp)
