"""Follows TCP connections through a table of states, much as Zeek does."""

from functools import cache
from itertools import accumulate, product
from operator import getitem
from typing import Any

import numpy as np

from edge_sdk.flows._frames import SECOND, Array

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10

# A state is a phase, plus the side that sent the SYN or the first FIN. Other protocols stay OPEN.
OPEN, SYN_SENT, SYN_ACK_SENT, HALF_CLOSED, CLOSED, RESET, REFUSED = range(2, 16, 2)
PHASE = 0x0E
NEW = 0x10
"""Added to the state after a connection's first packet."""

IDLE, ENDED_IDLE = 300 * SECOND, 5 * SECOND
"""The second is for a connection that is closed, reset or never answered."""

ENDINGS = np.array(
    ["", "open", "unanswered", "unanswered", "open", "closed", "reset", "refused"], object
).repeat(2)
"""A flow's `ended`, by state."""

_SHORT_GAP, _LONG_GAP, _TIMED_OUT, _RESUMED = range(4)


def follow(flags: Array, side: Array, gap: Array, resumed: Array) -> Array:
    """The state after each packet, for packets that are grouped by their two ends.

    Args:
        side: Which of the two ends sent it, 0 or 1.
        gap: The time since the packet before, and at least `IDLE` for a group's first.
        resumed: Where it is not 0, the row is no packet but a connection in this state.
    """
    pause = (gap >= ENDED_IDLE).view(np.uint8) + (gap >= IDLE)
    symbols = pause << 5 | side.view(np.uint8) << 4 | (flags & ACK) >> 1 | flags & 7
    symbols = np.where(resumed, _RESUMED << 5 | resumed, symbols).astype(np.uint8)
    # Each state depends on the one before, so this cannot be an array operation. It runs in C.
    visited = accumulate(symbols.tobytes(), getitem, initial=_start())
    return np.frombuffer(bytes([state[-1] for state in visited]), np.uint8)[1:]


@cache
def _start() -> Any:
    """A state is a list of the states that each symbol leads to, and then its own number."""
    states: list[list[Any]] = [[] for _ in range(2 * NEW)]
    for number, state in enumerate(states):
        for pause, side, ack, others in product(range(_RESUMED), (0, 1), (0, ACK), range(8)):
            state.append(states[_after(number & ~NEW, pause, side, ack | others)])
        state += [*states[NEW:], number]
    return states[0]


def _after(state: int, pause: int, side: int, flags: int) -> int:
    phase, same_side = state & PHASE, state & 1 == side
    is_syn = flags & (SYN | ACK) == SYN
    if (
        pause == _TIMED_OUT
        or (pause == _LONG_GAP and phase not in (OPEN, HALF_CLOSED))
        or (is_syn and phase >= CLOSED)
    ):
        if flags & SYN and not flags & RST:
            return NEW | (SYN_SENT if is_syn else SYN_ACK_SENT) | side
        return NEW | _after(OPEN, _SHORT_GAP, side, flags)
    if phase >= CLOSED:
        return state
    if flags & RST:
        return REFUSED if phase == SYN_SENT and not same_side else RESET
    if phase in (SYN_SENT, SYN_ACK_SENT):
        return state if same_side and flags & SYN else OPEN
    if flags & FIN and phase == OPEN:
        return HALF_CLOSED | side
    return CLOSED if flags & FIN and not same_side else state
