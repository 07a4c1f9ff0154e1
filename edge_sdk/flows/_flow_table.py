"""Assembles packets into flows in bounded memory, with Zeek's time-outs and directions."""

import math
import socket
from collections.abc import Iterable
from itertools import islice

from edge_sdk.flows._direction import SERVER_PORTS, sent_by_server
from edge_sdk.flows._packets import DAMAGED, ETHERNET, PacketParser
from edge_sdk.flows._values import PROTOCOLS
from edge_sdk.flows.flow import Flow, stack_flows
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_OPEN_FLOWS
from edge_sdk.flows.problems import Tally
from edge_sdk.text import counted

Frame = tuple[float, int, bytes, int]
"""Its time, its link type, its first bytes and its length on the wire."""

_REPORT_EVERY_S = 60
_TCP_IDLE_S, _IDLE_S, _DNS_IDLE_S = 300, 60, 10
_TCP_ENDED_S = 5
"""For a connection that is closed, reset or never answered."""

_TCP, _UDP = 6, 17
_FIN, _SYN, _RST, _ACK = 0x01, 0x02, 0x04, 0x10
_FIN_SYN_RST = _FIN | _SYN | _RST
_BROADCAST = b"\xff" * 4
_PROTOCOL_BYTES = [bytes([number]) for number in range(256)]

# What a TCP connection is waiting for; every other flow is always _OPEN.
_OPEN, _ANSWER, _PROOF_OF_ROLE, _SRC_FIN, _DST_FIN, _NOTHING = range(6)


class _OpenFlow:
    """A flow in progress. Its counts cover the time since it was last reported."""

    __slots__ = (
        "awaits", "dst", "dst_bytes", "dst_packets", "end", "idle_s", "last", "macs", "proto",
        "report_at", "src", "src_bytes", "src_packets", "start",
    )  # fmt: skip

    def __init__(self, now: float, proto: int, src: bytes, dst: bytes, flags: int, macs: bytes):
        self.proto, self.src, self.dst, self.macs = proto, src, dst, macs
        self.src_packets = self.dst_packets = self.src_bytes = self.dst_bytes = 0
        self.start = self.end = self.last = now
        self.report_at = now + _REPORT_EVERY_S
        self.awaits = _OPEN
        self.idle_s = _TCP_IDLE_S if proto == _TCP else _IDLE_S
        src_port, dst_port = _port(src), _port(dst)
        if proto == _UDP:
            if 53 in (src_port, dst_port):
                self.idle_s = _DNS_IDLE_S
            if sent_by_server("udp", src_port, dst_port) and dst[:-2] != _BROADCAST:
                self.reverse()
        elif proto == _TCP:
            if flags & (_SYN | _ACK) == _SYN:
                self.awaits, self.idle_s, self.report_at = _ANSWER, _TCP_ENDED_S, now + _TCP_ENDED_S
            elif flags & _SYN:
                self.awaits, self.idle_s = _PROOF_OF_ROLE, _TCP_ENDED_S
            elif sent_by_server("tcp", src_port, dst_port) or (
                src_port in SERVER_PORTS["tcp"] and src_port < dst_port
            ):
                self.reverse()

    def is_established(self) -> bool:
        reported = self.report_at == math.inf
        return self.awaits == _OPEN and (reported or bool(self.src_packets and self.dst_packets))

    def reverse(self) -> None:
        self.src, self.dst = self.dst, self.src
        self.src_packets, self.dst_packets = self.dst_packets, self.src_packets
        self.src_bytes, self.dst_bytes = self.dst_bytes, self.src_bytes
        self.macs = self.macs[6:] + self.macs[:6]

    def follow_tcp(self, flags: int, *, from_src: bool) -> None:
        if flags & _RST:
            self.awaits, self.idle_s = _NOTHING, _TCP_ENDED_S
        elif self.awaits in (_ANSWER, _PROOF_OF_ROLE):
            if not from_src or not flags & _SYN:
                # A lone SYN-ACK may be a scan; one that an ACK follows came from a server.
                if self.awaits == _PROOF_OF_ROLE and flags & (_SYN | _ACK) == _ACK:
                    self.reverse()
                self.awaits, self.idle_s = _OPEN, _TCP_IDLE_S
                self.report_at = self.start + _REPORT_EVERY_S
        elif flags & _FIN:
            if self.awaits == _OPEN:
                self.awaits = _DST_FIN if from_src else _SRC_FIN
            elif self.awaits == (_SRC_FIN if from_src else _DST_FIN):
                self.awaits, self.idle_s = _NOTHING, _TCP_ENDED_S

    def report(self) -> Flow:
        family = socket.AF_INET if len(self.src) == 6 else socket.AF_INET6
        flow = Flow(
            ts=round(self.start, 6),
            duration=round(max(self.end - self.start, 0.0), 6),
            proto=PROTOCOLS.get(self.proto) or str(self.proto),
            src_ip=socket.inet_ntop(family, self.src[:-2]),
            src_port=_port(self.src),
            dst_ip=socket.inet_ntop(family, self.dst[:-2]),
            dst_port=_port(self.dst),
            src_packets=self.src_packets,
            dst_packets=self.dst_packets,
            src_bytes=self.src_bytes,
            dst_bytes=self.dst_bytes,
            src_mac=self.macs[6:].hex(":") if any(self.macs[6:]) else "",
        )
        self.src_packets = self.dst_packets = self.src_bytes = self.dst_bytes = 0
        self.report_at = math.inf
        return flow


class FlowTable:
    """Takes frames and the time. A flow is reported when it ends, and every minute until then."""

    def __init__(self, tally: Tally) -> None:
        self.packets = 0
        self._tally = tally
        self._parser = PacketParser()
        self._open: dict[bytes, _OpenFlow] = {}
        self._ready: list[Flow] = []
        self._swept = -math.inf
        self._rows = 0
        self._evicted = 0

    def add(self, frames: Iterable[Frame]) -> None:
        parse, flows = self._parser.parse, self._open
        for now, link_type, frame, wire_bytes in frames:
            self.packets += 1
            if not -_IDLE_S < now - self._swept < 1:
                self.advance(now)
            try:
                packet = parse(frame, link_type, wire_bytes)
            except DAMAGED:
                self._tally.damaged(self.packets, "its headers are cut short or malformed")
                continue
            if packet is None:
                continue
            proto, src, dst, size, flags = packet
            key = (src + dst if src < dst else dst + src) + _PROTOCOL_BYTES[proto]
            flow = flows.get(key)
            if flow is None or (flow.awaits == _NOTHING and flags & (_SYN | _ACK) == _SYN):
                macs = frame[:12] if link_type == ETHERNET else b""
                flow = self._begin(key, _OpenFlow(now, proto, src, dst, flags, macs))
            elif flow.report_at == math.inf:
                flow.start, flow.report_at = now, now + _REPORT_EVERY_S
            if from_src := src == flow.src:
                flow.src_packets += 1
                flow.src_bytes += size
            else:
                flow.dst_packets += 1
                flow.dst_bytes += size
            flow.last = now
            # As in Zeek, the acknowledgement of the last FIN does not add to the duration.
            if flow.awaits != _NOTHING:
                flow.end = now
                if flow.awaits or flags & _FIN_SYN_RST:
                    flow.follow_tcp(flags, from_src=from_src)

    def advance(self, now: float) -> None:
        """Advance the clock. Time-outs are checked once per second."""
        if now <= self._swept - _IDLE_S:  # The clock was set back, or two captures were joined.
            self.end_all()
        elif now < self._swept + 1:
            return
        self._swept = now
        due = [
            (key, flow)
            for key, flow in self._open.items()
            if flow.report_at <= now or flow.last + flow.idle_s <= now
        ]
        for key, flow in due:
            if flow.last + flow.idle_s <= now:
                self._end(key)
            else:
                self._ready.append(flow.report())

    def end_all(self) -> None:
        for key in list(self._open):
            self._end(key)

    def take(self, most: int) -> Batch | None:
        """Up to `most` of the flows that are ready."""
        flows, self._ready = self._ready[:most], self._ready[most:]
        self._rows += len(flows)
        return stack_flows(flows, range(self._rows - len(flows), self._rows)) if flows else None

    def report_evictions(self) -> None:
        if count := self._evicted:
            self._evicted = 0
            self._tally.warn(
                f"more than {MAX_OPEN_FLOWS:,} flows were open at once, "
                f"so {counted(count, 'flow')} ended early; no packet was lost"
            )

    def _begin(self, key: bytes, flow: _OpenFlow) -> _OpenFlow:
        if key in self._open:
            self._end(key)
        elif len(self._open) >= MAX_OPEN_FLOWS:
            # Unanswered flows go first, so that a flood does not cut real connections in two.
            oldest = sorted(self._open, key=lambda key: self._open[key].is_established())
            for old in islice(oldest, MAX_OPEN_FLOWS // 8):
                self._end(old)
                self._evicted += 1
        self._open[key] = flow
        return flow

    def _end(self, key: bytes) -> None:
        flow = self._open.pop(key)
        if flow.src_packets or flow.dst_packets:
            self._ready.append(flow.report())


def _port(end: bytes) -> int:
    return end[-2] << 8 | end[-1]
