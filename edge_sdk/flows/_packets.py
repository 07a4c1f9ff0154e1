"""Parses one frame's link, IP and transport headers. It never reads a payload."""

import struct
from collections.abc import Callable

from edge_sdk.flows._direction import ICMP_COUNTERPARTS

Packet = tuple[int, bytes, bytes, int, int]
"""Protocol number, sender, receiver, IP bytes, TCP flags. An end is its address, then its port."""

Link = Callable[[bytes], tuple[int, int]]
"""Gives the EtherType of what follows a frame's link header, and where that starts."""

HEADER_BYTES = 256
"""As much of a frame as its headers can reasonably take."""

_IPV4, _IPV6, _NOT_IP = 0x0800, 0x86DD, 0
_VLAN_TAGS, _MPLS, _PPPOE = (0x8100, 0x88A8, 0x9100), (0x8847, 0x8848), 0x8864
_TCP, _ICMP, _WITH_PORTS = 6, (1, 58), (17, 33, 132, 136)
_IPV6_OPTIONS, _IPV6_FRAGMENT, _IPV6_AUTHENTICATION = (0, 43, 60), 44, 51
_NO_PORTS = bytes(4)
_FRAGMENTED_KEPT = 4096

_ipv4_header = struct.Struct("!BxHHHxB2x4s4s").unpack_from
_ipv6_header = struct.Struct("!4xHBx16s16s").unpack_from
_fragment_header = struct.Struct("!BxHI").unpack_from
_tcp_header = struct.Struct("!2s2s9xB").unpack_from
_two_ports = struct.Struct("!2s2s").unpack_from

DAMAGED = (struct.error, IndexError)
"""What parsing raises for a frame that ends inside its headers, or whose IP header is wrong."""


def _ethernet(frame: bytes) -> tuple[int, int]:
    return frame[12] << 8 | frame[13], 14


def _by_version(frame: bytes, at: int = 0) -> tuple[int, int]:
    return {4: _IPV4, 6: _IPV6}.get(frame[at] >> 4, _NOT_IP), at


def _radiotap(frame: bytes) -> tuple[int, int]:
    at = frame[2] | frame[3] << 8
    kind, flags = frame[at], frame[at + 1]
    is_data, has_qos, is_encrypted = kind & 0x4C == 0x08, kind & 0x80, flags & 0x40
    if not is_data or is_encrypted:
        return _NOT_IP, 0
    at += 30 if flags & 3 == 3 else 24
    if has_qos:
        at += 6 if flags & 0x80 else 2
    # Some drivers pad the header to a multiple of four bytes.
    snap = frame.find(b"\xaa\xaa\x03\0\0\0", at, at + 8)
    return (_NOT_IP, 0) if snap < 0 else (frame[snap + 6] << 8 | frame[snap + 7], snap + 8)


ETHERNET, RAW_IP, RADIOTAP = 1, 101, 127
LINKS: dict[int, Link] = {
    ETHERNET: _ethernet,
    RADIOTAP: _radiotap,
    **dict.fromkeys((RAW_IP, 12, 14, 228, 229), _by_version),
    **dict.fromkeys((0, 108), lambda frame: _by_version(frame, 4)),  # BSD loopback
    113: lambda frame: (frame[14] << 8 | frame[15], 16),  # Linux cooked
    276: lambda frame: (frame[0] << 8 | frame[1], 20),  # Linux cooked, version 2
}
"""By pcap's link type."""


class PacketParser:
    """Remembers the ports of fragmented packets, which only the first fragment carries."""

    def __init__(self) -> None:
        self._fragmented: dict[tuple[bytes, bytes, int], Packet] = {}

    def parse(self, frame: bytes, link_type: int, wire_bytes: int) -> Packet | None:
        """None if the frame holds no IP. Raises one of `DAMAGED`."""
        kind, at = LINKS[link_type](frame)
        if kind != _IPV4:
            kind, at = _untagged(frame, kind, at)
        if kind == _IPV4:
            first, size, identity, fragment, proto, src, dst = _ipv4_header(frame, at)
            if not 0x45 <= first <= 0x4F:
                raise IndexError
            # A card that segments TCP itself leaves the length at zero.
            size = size or max(wire_bytes - at, 0)
            at += 4 * (first & 15)
            later, more = fragment & 0x1FFF, fragment & 0x2000
        elif kind == _IPV6:
            size, proto, src, dst = _ipv6_header(frame, at)
            size = size + 40 if size else max(wire_bytes - at, 40)
            proto, at, fragment, identity = _past_extensions(frame, proto, at + 40)
            later, more = fragment >> 3, fragment & 1
        else:
            return None

        flags = 0
        if later:
            if known := self._fragmented.get((src, dst, identity)):
                return known[0], known[1], known[2], size, 0
            src_port, dst_port = _two_ports(_NO_PORTS)
        elif proto == _TCP:
            src_port, dst_port, flags = _tcp_header(frame, at)
        elif proto in _WITH_PORTS:
            src_port, dst_port = _two_ports(frame, at)
        elif proto in _ICMP:
            src_port = bytes((0, frame[at]))
            dst_port = bytes((0, ICMP_COUNTERPARTS.get(frame[at], frame[at + 1])))
        else:
            src_port, dst_port = _two_ports(_NO_PORTS)
        packet = proto, src + src_port, dst + dst_port, size, flags
        if more and not later:
            if len(self._fragmented) >= _FRAGMENTED_KEPT:
                self._fragmented.clear()
            self._fragmented[src, dst, identity] = packet
        return packet


def _untagged(frame: bytes, kind: int, at: int) -> tuple[int, int]:
    while kind in _VLAN_TAGS:
        kind, at = frame[at + 2] << 8 | frame[at + 3], at + 4
    if kind in _MPLS:
        while not frame[at + 2] & 1:
            at += 4
        return _by_version(frame, at + 4)
    if kind == _PPPOE:
        return {0x21: _IPV4, 0x57: _IPV6}.get(frame[at + 6] << 8 | frame[at + 7], _NOT_IP), at + 8
    return kind, at


def _past_extensions(frame: bytes, proto: int, at: int) -> tuple[int, int, int, int]:
    """IPv6's transport protocol and its place, and any fragment header's offset field and id."""
    fragment = identity = 0
    while not fragment >> 3:
        if proto in _IPV6_OPTIONS:
            proto, at = frame[at], at + 8 * (frame[at + 1] + 1)
        elif proto == _IPV6_AUTHENTICATION:
            proto, at = frame[at], at + 4 * (frame[at + 1] + 2)
        elif proto == _IPV6_FRAGMENT:
            proto, fragment, identity = _fragment_header(frame, at)
            at += 8
        else:
            break
    return proto, at, fragment, identity
