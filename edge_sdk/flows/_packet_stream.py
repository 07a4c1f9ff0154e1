"""Turns blocks of frames into batches of flows, for files and live interfaces alike."""

from collections import deque

import numpy as np

from edge_sdk.flows._flow_table import FlowTable
from edge_sdk.flows._frames import SECOND, Array, Frames, gather
from edge_sdk.flows._links import ENCRYPTED_WIFI
from edge_sdk.flows._packet_copies import PacketCopies
from edge_sdk.flows._packet_payloads import read_payloads
from edge_sdk.flows._packets import (
    TCP,
    Fragments,
    PacketParser,
    Parsed,
    address_texts,
    mac_texts,
    macs_at,
)
from edge_sdk.flows._tcp_states import ENDINGS
from edge_sdk.flows._values import PROTOCOLS
from edge_sdk.flows.batches import chunks, select, text_column
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_OPEN_FLOWS
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import Tally
from edge_sdk.text import counted

_PROTOCOL_NAMES = np.array([PROTOCOLS.get(number, str(number)) for number in range(256)], object)
_TUNNELS_NAMED = 16


class PacketStream:
    """One flow table, and all that is remembered between blocks.

    Args:
        payloads: None reads no payload. The caller names the flows from its table.

    Attributes:
        packets: Frames taken since the start.
        ready: The flows that are due, oldest first. The caller takes them.
    """

    def __init__(self, tally: Tally, payloads: PayloadReader | None) -> None:
        self.packets = 0
        self.ready: deque[Batch] = deque()
        self._tally, self._payloads = tally, payloads
        self._parser, self._copies, self._table = PacketParser(), PacketCopies(), FlowTable()
        self._fragments = Fragments("proto", "src_port", "dst_port", "query", "query_hash")
        self._tunnels: set[tuple[str, str]] = set()
        self._rows = 0

    def add(self, frames: Frames) -> None:
        parsed = self._parser.parse(frames)
        self._count(parsed, len(frames.rows["ts"]))
        packets = parsed.packets
        packets["ts"] = frames.rows["ts"][packets["frame"]]
        dst_mac = packets["dst_mac"]
        is_multicast = (dst_mac >= 0) & (gather(frames.data, dst_mac, "u1") & 1 == 1)
        is_copy = self._copies.find(packets.pop("fingerprint"), packets["ts"], is_multicast)
        self._tally.summary.duplicates += int(np.count_nonzero(is_copy))
        packets = select(packets, ~is_copy)
        for name in "src_mac", "dst_mac":
            packets[name] = macs_at(frames.data, packets[name])
        packets["query"] = text_column("", len(packets["ts"]))
        packets["query_hash"] = np.zeros_like(packets["ts"])
        if self._payloads:
            read_payloads(self._payloads, frames, packets, parsed.arp)
        if len(packets["ts"]):
            self._fragments.share(packets)
            self._queue(self._table.add(packets))

    def advance(self, now: float) -> None:
        """No packet from before this time is still to come."""
        self._queue(self._table.advance(round(now * SECOND)))

    def end_all(self) -> None:
        self._queue(self._table.end_all())

    def report(self) -> None:
        """Report what has been damaged or ended early since the last report."""
        count, self._table.evicted = self._table.evicted, 0
        if count:
            self._tally.warn(
                f"more than {MAX_OPEN_FLOWS:,} flows were open at once, "
                f"so {counted(count, 'flow')} ended early; no packet was lost"
            )
        self._tally.report()

    def _count(self, parsed: Parsed, frames: int) -> None:
        summary, unknown = self._tally.summary, parsed.unknown["kind"]
        if damaged := len(parsed.damaged):
            first = self.packets + int(parsed.damaged.min()) + 1
            self._tally.damaged(first, "its headers are cut short or malformed", damaged)
        if len(unknown):
            for kind, count in zip(*np.unique(unknown, return_counts=True), strict=True):
                cause = f"unknown EtherType {kind:#06x}"
                summary.pass_over("encrypted Wi-Fi" if kind == ENCRYPTED_WIFI else cause, count)
        if parsed.tunnels and len(self._tunnels) < _TUNNELS_NAMED:
            self._name_tunnels(parsed.tunnels)
        self.packets += frames
        summary.packets += frames
        summary.not_ip += frames - len(parsed.packets["frame"]) - damaged - len(unknown)

    def _name_tunnels(self, packets: Batch) -> None:
        """A tunnel's own packets are no flow, so a device could otherwise hide in one."""
        ends = zip(address_texts(packets, "src"), address_texts(packets, "dst"), strict=True)
        for src, dst in dict.fromkeys(ends):
            if (src, dst) not in self._tunnels and len(self._tunnels) < _TUNNELS_NAMED:
                self._tunnels.add((src, dst))
                self._tally.warn(f"has a tunnel from {src} to {dst}; read the packets inside it")

    def _queue(self, flows: Batch) -> None:
        if count := len(flows.get("ts", ())):
            rows = np.arange(self._rows, self._rows + count, dtype=np.int64)
            self._rows += count
            self.ready += chunks(_batch(flows) | {"row": rows})


def _batch(flows: Batch) -> Batch:
    batch = {
        "ts": flows["ts"] / SECOND,
        "duration": (flows["until"] - flows["ts"]) / SECOND,
        "proto": _PROTOCOL_NAMES[flows["proto"]],
        "src_ip": address_texts(flows, "src"),
        "src_port": flows["src_port"],
        "dst_ip": address_texts(flows, "dst"),
        "dst_port": flows["dst_port"],
    }
    for name in "src_packets", "dst_packets", "src_bytes", "dst_bytes":
        batch[name] = flows[name]
    for name in "src_mac", "dst_mac":
        if flows[name].any():
            batch[name] = mac_texts(flows[name])
    if any(flows["query"]):
        batch["query"] = flows["query"]
    tcp_states: Array = flows["state"] * (flows["proto"] == TCP)
    if tcp_states.any():
        batch["ended"] = ENDINGS[tcp_states]
    return batch
