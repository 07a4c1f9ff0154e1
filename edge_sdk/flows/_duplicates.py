"""Leaves out flows that were recorded twice, by two sensors or in two copies of a log."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.batches import select
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import REMEMBERED_FLOWS
from edge_sdk.flows.repeats import map_texts
from edge_sdk.flows.summary import FeedSummary

_NUMBERS = "src_port", "dst_port", "src_packets", "dst_packets", "src_bytes", "dst_bytes"
_TEXTS = "proto", "src_ip", "dst_ip", "device", "query"
_MULTIPLIER = np.int64(0x2545F4914F6CDD1D)
_HASH_BITS = 52


class Duplicates:
    """Two records are one flow if they have the same ends and counts, and start in one time slot.

    Args:
        slot_s, offset_s: The length of the slots, and where the first begins. The default
            is exact, because a real flood can have several like flows in a millisecond.
    """

    def __init__(self, summary: FeedSummary, slot_s: float = 1e-6, offset_s: float = 0) -> None:
        self._summary, self._slot_s, self._offset_s = summary, slot_s, offset_s
        # Sorted hashes. The older half is forgotten when the newer is full.
        self._newer = self._older = np.zeros(0, np.int64)

    def remove(self, batch: Batch) -> Batch:
        hashes = self._hashes(batch)
        ordered = np.sort(hashes)
        seen = _among(ordered, self._newer) | _among(ordered, self._older)
        if seen.any() or (ordered[1:] == ordered[:-1]).any():
            _, first = np.unique(ordered, return_index=True)
            first = first[~seen[first]]
            kept = np.sort(hashes.argsort(kind="stable")[first])
            self._summary.duplicates += len(hashes) - len(kept)
            batch, ordered = select(batch, kept), ordered[first]
        if len(self._newer) >= REMEMBERED_FLOWS:
            self._older, self._newer = self._newer, ordered
        else:
            self._newer = np.sort(np.concatenate([self._newer, ordered]), kind="stable")
        return batch

    def _hashes(self, batch: Batch) -> NDArray[np.int64]:
        # Through microseconds, so that two spellings of one time fall in one slot.
        microseconds = np.rint((batch["ts"] - self._offset_s) * 1e6).astype(np.int64)
        slots: NDArray[np.int64] = microseconds // (slot_us := round(self._slot_s * 1e6))
        hashes, seconds = slots.copy(), slots * slot_us >> 20
        columns = [batch[name] for name in _NUMBERS]
        if self._slot_s < 1:  # Some tools give times in whole minutes, but exact durations.
            columns.append(np.rint(batch["duration"] * 1e6).astype(np.int64))
        for name in _TEXTS:
            if name in batch:
                columns.append(map_texts(hash, batch[name], np.int64))
            else:
                columns.append(np.zeros_like(hashes))  # the hash of ""
        for column in columns:
            hashes *= _MULTIPLIER
            hashes ^= hashes >> 29
            hashes += column
        # With about the second in their top bits, a batch's hashes sort together, and so are
        # searched for and merged several times faster.
        hashes = (hashes * _MULTIPLIER >> 64 - _HASH_BITS) & (1 << _HASH_BITS) - 1
        hashes |= seconds << _HASH_BITS
        return hashes


def _among(values: NDArray[Any], ordered: NDArray[Any]) -> NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(len(values), bool)
    found: NDArray[np.bool_] = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return found
