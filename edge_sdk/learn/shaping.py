"""Traffic shaping: the delay, padding and extra packets that an attacker can add to its flows."""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.features.encoder import Encoder
from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import VALUES, Cells, number_cells
from edge_sdk.flows.layout import Layout
from edge_sdk.models.compact import Floats
from edge_sdk.models.networks import Network

_HEADER_BYTES = 40
# Training draws seconds, bytes and packets log-uniformly between these, and often leaves one out.
_LEAST, _MOST, _UNUSED_SHARE = (0.5, 16, 1), (120, 8192, 64), 0.35
_TRIES = 4


class _Sender(NamedTuple):
    """The columns that a sender can raise. It cannot lower them, or change the receiver's."""

    duration: str
    payload: str | None = None
    packets: str | None = None
    on_the_wire: str | None = None
    per_packet: str | None = None


# Other tables hold rates and spreads, which cannot be recomputed from a row.
_SENDERS = {
    "flows": _Sender("duration", None, "src_packets", "src_bytes", "src_packet_bytes"),
    "ton-iot": _Sender("duration", "src_bytes", "src_pkts", "src_ip_bytes"),
    "kdd": _Sender("duration", "src_bytes"),
}


class Shaper:
    """Changes a row's own columns. Those that describe its host's recent flows stay as they are."""

    def __init__(self, layout: Layout) -> None:
        names = [name for name, kind in columns_of(layout) if kind == "number"]
        self._columns = [
            names.index(name) if name in names else None for name in _SENDERS.get(layout.name, ())
        ]

    @property
    def applies(self) -> bool:
        """Whether it is known which of the layout's columns a sender controls."""
        return any(column is not None for column in self._columns)

    def shaped(self, cells: Cells, numbers: NDArray[np.float64], amounts: NDArray[Any]) -> Cells:
        """The rows with seconds, bytes and packets added.

        Args:
            numbers: (columns, rows): the values of the cells.
            amounts: Those three, for all rows or for each.
        """
        seconds, padding, packets = amounts
        added = seconds, padding, packets, padding + _HEADER_BYTES * packets
        *raised, per_packet = self._columns
        values = {
            column: numbers[column] + amount
            for column, amount in zip(raised, added, strict=True)
            if column is not None
        }
        if per_packet is not None:
            *_, count, size = values.values()
            values[per_packet] = size / np.maximum(count, 1)
        result = cells.copy()
        for column, value in values.items():
            result[:, column] = number_cells(value)
        return result

    def disguised(
        self,
        network: Network,
        weights: Floats,
        encoder: Encoder,
        attacks: Cells,
        rng: np.random.Generator,
    ) -> Cells:
        """Each attack with the one of a few random shapes that makes it look most benign."""
        copies = np.tile(attacks, (_TRIES, 1))
        amounts = np.exp(rng.uniform(np.log(_LEAST), np.log(_MOST), (len(copies), 3)))
        amounts[:, 1:] = amounts[:, 1:].round()
        amounts *= rng.random(amounts.shape) > _UNUSED_SHARE
        tries = self.shaped(copies, VALUES.take(copies.T, mode="clip"), amounts.T)
        blocks = map(encoder.encode, np.split(tries, _TRIES))
        odds = np.array([network.logits(weights, block)[:, 0] for block in blocks])
        best: Cells = tries[odds.argmin(0) * len(attacks) + np.arange(len(attacks))]
        return best
