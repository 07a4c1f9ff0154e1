"""Finds the packets that a mirror port or a bridge shows more than once."""

import numpy as np

from edge_sdk.flows._frames import SECOND, Array, grouped, previous

_WINDOW = SECOND // 100
"""Far below TCP's shortest retransmission time-out, and above a busy bridge's delay."""

_MAX_COPIES = 4
"""A packet that comes in and goes out at two mirrored ports. More are a flood, and count."""

_REMEMBERED = 4096


class PacketCopies:
    def __init__(self) -> None:
        self._fingerprints: Array = np.zeros(0, np.uint64)
        self._times: Array = np.zeros(0, np.int64)
        self._copies_unicast = False

    def find(self, fingerprints: Array, times: Array, is_multicast: Array) -> Array:
        """Which packets are copies of an earlier one, in this block or the ones before.

        Senders and redundant links repeat broadcasts on purpose, so those are copies only once
        the feed has shown a unicast packet twice.
        """
        earlier = len(self._times)
        fingerprints = np.concatenate([self._fingerprints, fingerprints])
        times = np.concatenate([self._times, times])
        order, first = grouped(fingerprints)
        in_order = times[order]
        first |= np.abs(in_order - previous(in_order)) > _WINDOW
        index = np.arange(len(order))
        copy_number = index - np.maximum.accumulate(index * first)
        is_copy = np.empty(len(order), bool)
        is_copy[order] = ~first & (copy_number < _MAX_COPIES)
        self._fingerprints = fingerprints[-_REMEMBERED:].copy()
        self._times = times[-_REMEMBERED:].copy()
        is_copy = is_copy[earlier:]
        if not self._copies_unicast:
            is_copy &= np.logical_or.accumulate(is_copy & ~is_multicast)
            self._copies_unicast = bool(is_copy.any())
        return is_copy
