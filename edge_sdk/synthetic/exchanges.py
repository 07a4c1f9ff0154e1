"""Made-up flows that add up as real ones do: the packets, bytes and time of an exchange.

Generated attacks and synthetic ordinary traffic both come from here, so that a detector cannot
tell them apart by a quirk of arithmetic.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.batches import text_column
from edge_sdk.flows.layout import Batch

Range = tuple[float, float]
"""Lowest and highest value. Each episode draws its own from between them."""

_SEGMENT_BYTES = 1448
_SYN_BYTES = (40, 44, 48, 52, 60, 60, 60, 64)  # from a bare raw-socket SYN to every TCP option
_ROUND_TRIP_SECONDS = (2e-4, 0.4)


class Exchange(NamedTuple):
    """What passes between two hosts in one flow.

    Attributes:
        proto: `tcp`, `udp` or `icmp`.
        sent: Payload bytes of a request.
        received: Payload bytes of a reply.
        turns: Requests in a flow. TCP sends them only once it has connected.
        pause: Seconds between two requests.
        answered: The share of flows that the peer serves.
        refused: The share of the other TCP flows that meet a reset rather than silence.
        tries: SYNs sent before giving up.
        variation: How much one flow's sizes differ from the next one's, as a standard
            deviation of their logarithm.
        speed: Bytes a second that the path carries.
    """

    proto: str
    sent: Range = (0, 0)
    received: Range = (0, 0)
    turns: Range = (1, 1)
    pause: Range = (0, 0)
    answered: Range = (1, 1)
    refused: Range = (0, 0)
    tries: Range = (1, 1)
    variation: Range = (0, 0)
    speed: Range = (1e5, 1e8)


class Episodes:
    """Runs of like flows, laid end to end. Every method returns one value a flow."""

    def __init__(self, sizes: NDArray[np.int64], rng: np.random.Generator) -> None:
        self._sizes = sizes.astype(np.intp)  # a 32-bit processor repeats by nothing wider
        self._rng = rng
        self.flows = int(sizes.sum())
        self.step = np.arange(self.flows) - self.each(np.cumsum(sizes) - sizes)
        """Each flow's place in its episode, from 0."""

    def each(self, values: NDArray[Any]) -> NDArray[Any]:
        """Give each episode's value to all of its flows."""
        return np.repeat(values, self._sizes)

    def pick(self, choices: Sequence[float] | NDArray[Any]) -> NDArray[Any]:
        return self.each(self._rng.choice(choices, len(self._sizes)))

    def uniform(self, between: Range) -> NDArray[Any]:
        return self.each(self._rng.uniform(*between, len(self._sizes)))

    def scale(self, between: Range) -> NDArray[Any]:
        """Draw so that each order of magnitude is as likely as the next."""
        low, high = between
        if low == high:
            return np.full(self.flows, float(low))
        return self.each(np.exp(self._rng.uniform(np.log(low), np.log(high), len(self._sizes))))

    def chance(self, between: Range) -> NDArray[np.bool_]:
        """Toss a coin for each flow. A range past 0 or 1 makes some episodes all one way."""
        return self._rng.random(self.flows) < self.uniform(between)


def exchanges(
    exchange: Exchange,
    episodes: Episodes,
    rng: np.random.Generator,
    *,
    dst_port: NDArray[Any],
    ipv6: NDArray[np.bool_] | bool = False,
) -> Batch:
    """Play out an exchange once for each flow: every column but time and addresses."""
    variation = episodes.uniform(exchange.variation)

    def varied(between: Range) -> NDArray[Any]:
        return np.asarray(np.rint(episodes.scale(between) * rng.lognormal(0, variation)))

    turns = np.maximum(varied(exchange.turns), 1)
    sent, received = varied(exchange.sent), varied(exchange.received)
    answered = episodes.chance(exchange.answered)
    round_trip = episodes.scale(_ROUND_TRIP_SECONDS) * rng.lognormal(0, 0.25, episodes.flows)

    out, back = turns * np.ceil(sent / _SEGMENT_BYTES), turns * np.ceil(received / _SEGMENT_BYTES)
    talking = (turns - 1) * episodes.scale(exchange.pause)
    transfer = turns * (sent + received) / episodes.scale(exchange.speed)

    unserved: tuple[NDArray[Any], ...]
    if exchange.proto == "tcp":
        syn = episodes.pick(_SYN_BYTES)
        header = np.where(syn >= 60, 52, 40)  # a long SYN has asked for timestamps
        # Opening and closing, the data, and an acknowledgement for every second segment.
        carries_data = out + back > 0
        src_packets = np.where(carries_data, 4, episodes.pick((2, 3, 4))) + out + back // 2
        dst_packets = np.where(src_packets > 3, 3, 1) + back + out // 2
        served = (
            src_packets,
            dst_packets,
            syn + (src_packets - 1) * header + turns * sent,
            np.maximum(syn, 44) + (dst_packets - 1) * header + turns * received,
            talking + transfer + round_trip * (1 + carries_data * (turns + 1)),
        )
        reset = episodes.chance(exchange.refused)
        tries = np.where(reset, 1, varied(exchange.tries).clip(1, 7))
        backoff = episodes.pick((0.5, 1, 1, 1, 3)) * (2 ** (tries - 1) - 1)
        waited = backoff * rng.uniform(1, 1.05, episodes.flows) + reset * round_trip
        unserved = (tries, reset, tries * syn, reset * 40, waited)
    else:
        out = np.maximum(out, turns)
        src_bytes = out * 28 + turns * sent
        talking += (out > 1) * transfer
        served = (out, back, src_bytes, back * 28 + turns * received, talking + round_trip)
        nothing = np.zeros(episodes.flows)
        unserved = (out, nothing, src_bytes, nothing, talking)

    src_packets, dst_packets, src_bytes, dst_bytes, duration = (
        np.where(answered, *outcomes) for outcomes in zip(served, unserved, strict=True)
    )
    src_port = rng.integers(32768, 61000, episodes.flows)
    if exchange.proto == "icmp":  # its ports are the types of an echo and its reply, or else a code
        src_port[:] = np.where(ipv6, 128, 8)
        dst_port = np.where((dst_port == 0) & ipv6, 129, dst_port)
    longer_header = 20 * ipv6
    return {
        "duration": duration.round(6),
        "proto": text_column(exchange.proto, episodes.flows),
        "src_port": src_port.astype(np.int64),
        "dst_port": dst_port.astype(np.int64),
        "src_packets": src_packets.astype(np.int64),
        "dst_packets": dst_packets.astype(np.int64),
        "src_bytes": (src_bytes + src_packets * longer_header).astype(np.int64),
        "dst_bytes": (dst_bytes + dst_packets * longer_header).astype(np.int64),
    }
