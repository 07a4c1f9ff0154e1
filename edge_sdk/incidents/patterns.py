"""Finds the flows whose measures alone call for a referral, whatever the detector says.

Each limit lies well inside what detectors are trained to flag. But a small network can pass a flow
that is unlike all its training rows, and no such gap may hide a gigabyte.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.addresses import Scope
from edge_sdk.devices.baseline import Assessment
from edge_sdk.devices.behaviours import Naming, Standing, is_unusual
from edge_sdk.devices.measures import HOUR
from edge_sdk.devices.services import ALWAYS_REGULAR
from edge_sdk.flows.layout import Batch

_TIMES_ENVELOPE = 12
_UPLOAD_BYTES = 5_000_000
_PART_BYTES = 10_000  # smaller flows are the device's usual ones, beside the upload
_DATA_PACKET_BYTES = 300
_FLOOD_PACKETS, _FLOOD_RATE = 20_000, 2000  # a camera's one-way stream is slower
_CALLS, _REGULAR_SPREAD = 6, 0.4
# Without a name, regular calls may be a known server at a new address, unless they are this rare.
_SHORTEST_PERIOD_S, _SHORTEST_UNNAMED_PERIOD_S, _LONGEST_PERIOD_S = 200, 2 * HOUR, 18 * HOUR


class Pattern(NamedTuple):
    class_: str
    remark: str
    rows: NDArray[np.intp]


def find_patterns(batch: Batch, assessment: Assessment) -> list[Pattern]:
    """The patterns that the batch has, each with its rows."""
    return _against_baseline(batch, assessment) + _one_way_floods(batch, assessment)


def _one_way_floods(batch: Batch, assessment: Assessment) -> list[Pattern]:
    """These need no baseline, so they also guard a device that is still being learned."""
    (rows,) = (batch["src_packets"] >= _FLOOD_PACKETS).nonzero()
    if not len(rows):
        return []
    is_fast = batch["src_packets"][rows] >= _FLOOD_RATE * batch["duration"][rows]
    to_internet = assessment.measured.rows["direction"][rows] == Scope.INTERNET
    rows = rows[is_fast & to_internet & (batch["dst_packets"][rows] == 0)]
    rows = rows[~assessment.familiar[rows]]
    remark = f"It sent over {_FLOOD_RATE:,} packets a second to the Internet, and got no answer."
    return [Pattern("flood", remark, rows)] if len(rows) else []


def _against_baseline(batch: Batch, assessment: Assessment) -> list[Pattern]:
    (rows,) = is_unusual(assessment.standing).nonzero()
    if not len(rows):
        return []
    measured, standing = assessment.measured, assessment.standing[rows]
    sent, packets, answers = (batch[n][rows] for n in ("src_bytes", "src_packets", "dst_packets"))
    naming, kind, direction = (measured.rows[n][rows] for n in ("naming", "kind", "direction"))
    to_internet, is_part = direction == Scope.INTERNET, sent >= _PART_BYTES

    excess = (standing == Standing.OUTSIDE) & is_part
    excess &= measured["sent_over_envelope"][rows] >= _TIMES_ENVELOPE
    delivered = (sent >= _DATA_PACKET_BYTES * packets) & (answers > 0)
    upload = (standing == Standing.NEW) & to_internet & is_part
    upload &= measured["sent_total"][rows] >= _UPLOAD_BYTES

    period = measured["period"][rows]
    shortest = np.where(naming == Naming.NOT_NEEDED, _SHORTEST_UNNAMED_PERIOD_S, _SHORTEST_PERIOD_S)
    beacon = to_internet & (measured["calls"][rows] >= _CALLS) & ~np.isin(kind, ALWAYS_REGULAR)
    beacon &= (period >= shortest) & (period < _LONGEST_PERIOD_S)
    beacon &= measured["irregularity"][rows] < _REGULAR_SPREAD

    over = f"It sent over {_TIMES_ENVELOPE} times its learned limit."
    large = f"It sent over {_UPLOAD_BYTES / 1e6:.0f} MB to a new Internet peer."
    found = (
        Pattern("beacon", "It calls a new Internet peer at regular times.", rows[beacon]),
        Pattern("exfiltration", over, rows[excess & delivered]),
        Pattern("flood", over, rows[excess & ~delivered]),
        Pattern("exfiltration", large, rows[upload]),
    )
    return [each for each in found if len(each.rows)]
