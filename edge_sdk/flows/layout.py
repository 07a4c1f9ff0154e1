"""Defines a batch, and the layout that says which of a file's columns a detector reads."""

from typing import Any

import msgspec
from numpy.typing import NDArray

Batch = dict[str, NDArray[Any]]
"""Named columns of one length. Text is an object array of `str`; a missing number is NaN."""

BENIGN = "benign"
"""The `label` of a benign row. Any other non-empty label names a class of attack."""


class Layout(msgspec.Struct, frozen=True):
    """The columns that a detector reads. A bundle stores its own.

    Attributes:
        name: `flows` for canonical flows, else a known data set, else `table`.
        numbers: Columns of quantities.
        categories: Columns of text.
        ports: Columns of service ports, which are read both as a quantity and as a name.
        ordered: Whether rows are known to come in time order.
        host: The text column that keys each row's context; without one, all rows share it.
        context: The numbers whose recent history is a feature too. Needs `ordered`.
    """

    name: str
    numbers: tuple[str, ...]
    categories: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
    ordered: bool = False
    host: str | None = None
    context: tuple[str, ...] = ()


FLOWS = Layout(
    name="flows",
    numbers=("duration", "src_packets", "dst_packets", "src_bytes", "dst_bytes"),
    categories=("proto",),
    ordered=True,
    host="src_ip",
)
"""Canonical flows. Their times, addresses, names and ports are never features themselves: they
are measured against the device's baseline, so that a detector works at any site."""

FLOWS_1 = msgspec.structs.replace(FLOWS, ports=("dst_port",))
"""Canonical flows as the bundles of version 0.1 read them: with the port, and with no baseline."""
