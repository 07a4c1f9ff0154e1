"""Picks the few packets that can hold a name or an announcement, and has them read in order."""

from collections import deque

import numpy as np

from edge_sdk.flows._frames import (
    SECOND,
    Columns,
    Frames,
    changes,
    grouped,
    hashed,
    numbers,
    take,
)
from edge_sdk.flows._packets import UDP, address_texts, mac_texts, macs_at
from edge_sdk.flows.announcements import REPEAT_S
from edge_sdk.flows.payloads import PAYLOAD_BYTES, PayloadReader, worth_reading

_ARP_BYTES = 18
"""Up to the end of the sender's address."""


def read_payloads(reader: PayloadReader, frames: Frames, packets: Columns, arp: Columns) -> None:
    """Sets `query` and `query_hash` on DNS packets, so that each name asked for is a flow."""
    data = frames.data
    rows = np.flatnonzero((packets["payload"] < packets["end"]) & (packets["fragment"] <= 1))
    proto, src_port, dst_port = (packets[name][rows] for name in ("proto", "src_port", "dst_port"))
    rows = rows[
        worth_reading(proto, src_port, dst_port, numbers(data, packets["payload"][rows], ">u4"))
    ]
    claims = _claims(frames, arp) if reader.announce and len(arp["at"]) else deque()
    if len(rows):
        chosen = take(packets, rows)
        columns = (
            chosen["frame"],
            chosen["payload"],
            np.minimum(chosen["end"], chosen["payload"] + PAYLOAD_BYTES),
            chosen["ts"] / SECOND,
            chosen["proto"],
            address_texts(chosen, "src"),
            chosen["src_port"],
            address_texts(chosen, "dst"),
            chosen["dst_port"],
            mac_texts(chosen["src_mac"]),
        )
        queries = []
        for frame, start, end, ts, proto, src, src_port, dst, dst_port, mac in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            while claims and claims[0][0] < frame:
                reader.read_arp(*claims.popleft()[1:])
            query = reader.read(ts, proto, src, src_port, dst, dst_port, mac, data[start:end])
            queries.append(query if proto == UDP else "")
        packets["query"][rows] = queries
        packets["query_hash"][rows] = list(map(hash, queries))  # The hash of "" is 0.
    for _, ts, claim in claims:
        reader.read_arp(ts, claim)


def _claims(frames: Frames, arp: Columns) -> deque[tuple[int, float, bytes]]:
    """The frame, time and start of each ARP packet that is not a mere repeat of the one before."""
    arp = take(arp, arp["at"] + _ARP_BYTES <= arp["end"])
    at, ts = arp["at"], frames.rows["ts"][arp["frame"]]
    order, is_news = grouped(hashed(numbers(frames.data, at + 14, ">u4")))
    is_news |= changes(macs_at(frames.data, at + 8)[order])
    is_news |= changes(ts[order] // (REPEAT_S * SECOND // 2))
    rows = np.sort(order[is_news])
    claims = [frames.data[start : start + _ARP_BYTES] for start in at[rows].tolist()]
    return deque(
        zip(arp["frame"][rows].tolist(), (ts[rows] / SECOND).tolist(), claims, strict=True)
    )
