"""Picks the few packets that can hold a name or an announcement, and has them read in order."""

from collections import deque

import numpy as np

from edge_sdk.flows._frames import (
    SECOND,
    Array,
    Frames,
    changes,
    followed,
    grouped,
    hashed,
    numbers,
    previous,
)
from edge_sdk.flows._packets import UDP, address_texts, mac_texts, macs_at
from edge_sdk.flows.announcements import REPEAT_S
from edge_sdk.flows.batches import select
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.payloads import PAYLOAD_BYTES, PayloadReader, worth_reading

_REPEAT = (REPEAT_S + 1) * SECOND
_ARP_BYTES = 18
"""Up to the end of the sender's address."""

_Claims = deque[tuple[int, float, bytes]]


def read_payloads(reader: PayloadReader, frames: Frames, packets: Batch, arp: Batch) -> None:
    """Sets `query` and `query_hash` on DNS packets, so that each name asked for is a flow."""
    data = frames.data
    rows = np.flatnonzero((packets["payload"] < packets["end"]) & (packets["fragment"] <= 1))
    proto, src_port, dst_port = (packets[name][rows] for name in ("proto", "src_port", "dst_port"))
    start = numbers(data, packets["payload"][rows], ">u4")
    rows = rows[worth_reading(proto, src_port, dst_port, start)]
    claims = _claims(frames, arp) if reader.announce and len(arp["at"]) else deque()
    if len(rows):
        names = _read(reader, select(packets, rows), _payloads(data, packets, rows), claims)
        packets["query"][rows] = np.array(names, object)
        packets["query_hash"][rows] = list(map(hash, names))  # The hash of "" is 0.
    for _, ts, claim in claims:
        reader.read_arp(ts, claim)


def _payloads(data: bytes, packets: Batch, rows: Array) -> list[bytes]:
    starts = packets["payload"][rows]
    ends = np.minimum(packets["end"][rows], starts + PAYLOAD_BYTES)
    return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _read(
    reader: PayloadReader, packets: Batch, payloads: list[bytes], claims: _Claims
) -> list[str]:
    """Read the packets, and the ARP claims among them. Returns each DNS datagram's name."""
    columns = (
        packets["frame"],
        packets["ts"] / SECOND,
        packets["proto"],
        address_texts(packets, "src"),
        packets["src_port"],
        address_texts(packets, "dst"),
        packets["dst_port"],
        mac_texts(packets["src_mac"]),
    )
    names = []
    for frame, ts, proto, src, src_port, dst, dst_port, mac, payload in zip(
        *(column.tolist() for column in columns), payloads, strict=True
    ):
        while claims and claims[0][0] < frame:
            reader.read_arp(*claims.popleft()[1:])
        name = reader.read(ts, proto, src, src_port, dst, dst_port, mac, payload)
        names.append(name if proto == UDP else "")
    return names


def _claims(frames: Frames, arp: Batch) -> _Claims:
    """The frame, time and start of each ARP packet that would not be dropped as a repeat."""
    arp = select(arp, arp["at"] + _ARP_BYTES <= arp["end"])
    at, ts = arp["at"], frames.rows["ts"][arp["frame"]]
    order, is_news = grouped(hashed(numbers(frames.data, at + 14, ">u4")))
    is_news |= changes(macs_at(frames.data, at + 8)[order])
    steps = ts[order] - previous(ts[order])
    line = np.where(is_news | (steps < -SECOND), _REPEAT, steps.clip(0, _REPEAT)).cumsum()
    rows = np.sort(order[followed(line.searchsorted(line + _REPEAT))])
    claims = [frames.data[start : start + _ARP_BYTES] for start in at[rows].tolist()]
    places, times = arp["frame"][rows].tolist(), (ts[rows] / SECOND).tolist()
    return deque(zip(places, times, claims, strict=True))
