"""A block of captured frames, and the array operations that its readers share."""

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.layout import Batch

Array = NDArray[Any]

SECOND = 1_000_000
"""Packet times are whole microseconds since 1970."""

PADDING = bytes(64)
"""Follows the last frame, so that a header of fixed size can be read wherever a frame ends."""

# A secret seed keeps a sender from making two flows hash alike. No output depends on it.
_SEED = np.frombuffer(os.urandom(8), np.uint64)[0]
_MULTIPLIER, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


class Frames(NamedTuple):
    """Frames that lie in `data`, which ends in `PADDING`.

    Attributes:
        rows: For each frame, its time `ts`, pcap's `link` type, where it starts (`at`), where
            its captured bytes `end`, and its `wire_bytes`.
    """

    data: bytes
    rows: Batch


def gather(data: bytes, at: Array, dtype: "str | np.dtype[Any]") -> Array:
    """The value at each place, aligned or not. A place past the end gives the last value."""
    size = np.dtype(dtype).itemsize
    places = len(data) - size + 1
    # numpy copies plain bytes much faster than it copies the fields of a record.
    plain = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    values: Array = np.ndarray(places, plain, data, strides=(1,))[np.minimum(at, places - 1)]
    return values.view(dtype)


def numbers(data: bytes, at: Array, dtype: str = ">u2") -> Array:
    return gather(data, at, dtype).astype(np.int64)


def hashed(*columns: Array) -> Array:
    """A 64-bit hash of each row of these 64-bit columns."""
    mixed = np.full(len(columns[0]), _SEED)
    for column in columns:
        mixed ^= column.view(np.uint64)
        mixed *= _MULTIPLIER
        mixed ^= mixed >> _HALF
    mixed *= _MULTIPLIER
    return mixed


def grouped(hashes: Array) -> tuple[Array, Array]:
    """A stable order that puts equal hashes together, and where each group starts in it."""
    order = hashes.argsort(kind="stable")
    return order, changes(hashes[order])


def changes(values: Array) -> Array:
    """Whether each value differs from the one before. The first does."""
    different = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=different[1:])
    return different


def previous(values: Array) -> Array:
    """The value before each one. The first is its own."""
    return np.concatenate([values[:1], values[:-1]])


def followed(following: Array) -> Array:
    """The indices that are reached from 0, where `following` leads from each to a later one."""
    reached, at, count, next_after = [], 0, len(following), following.data
    while at < count:
        reached.append(at)
        at = next_after[at]
    return np.array(reached, np.intp)


def lookup_table(values: dict[int, int], size: int = 1 << 16, dtype: type = np.uint8) -> Array:
    table: Array = np.zeros(size, dtype)
    table[list(values)] = list(values.values())
    return table
