"""Parses the IP and transport headers of a block of frames. It reads no application's data."""

import socket
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from edge_sdk.flows._direction import icmp_dst_ports
from edge_sdk.flows._frames import Array, Frames, gather, hashed, lookup_table, numbers
from edge_sdk.flows._links import ARP, IPV4, IPV6, LONGEST_LLC, past_link_headers, strip_tags
from edge_sdk.flows._tunnels import in_tunnels
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.repeats import without_repeats

TCP, UDP = 6, 17
IPV4_HIGH = -1
"""An address is two 64-bit halves. This high half marks the low one as IPv4."""

_ICMP, _WITH_PORTS = (1, 58), (TCP, UDP, 33, 132, 136)
_IPV6_OPTIONS, _IPV6_FRAGMENT, _IPV6_AUTHENTICATION = (0, 43, 60), 44, 51
_MAX_EXTENSIONS, _MAX_TUNNELS, _FRAGMENTED_KEPT = 12, 3, 4096

_IPV4_HEADER = np.dtype([
    ("first", "u1"), ("service", "u1"), ("size", ">u2"), ("identity", ">u2"), ("fragment", ">u2"),
    ("ttl", "u1"), ("proto", "u1"), ("checksum", ">u2"), ("src", ">u4"), ("dst", ">u4"),
])  # fmt: skip
_IPV6_HEADER = np.dtype([
    ("first", ">u4"), ("size", ">u2"), ("proto", "u1"), ("ttl", "u1"),
    ("src_high", ">i8"), ("src_low", ">i8"), ("dst_high", ">i8"), ("dst_low", ">i8"),
])  # fmt: skip

_HEAD_BYTES = 24
"""The start of a transport header. It holds the checksum, which stands for the payload."""
_HEAD_MASKS = np.tril(np.full((_HEAD_BYTES + 1, _HEAD_BYTES), 255, np.uint8), -1).view(np.int64)

_NEEDED_BYTES = lookup_table(
    dict.fromkeys(_ICMP, 2) | dict.fromkeys(_WITH_PORTS, 4) | {TCP: 14}, 256
)
_IS_EXTENSION = np.isin(range(256), (*_IPV6_OPTIONS, _IPV6_FRAGMENT, _IPV6_AUTHENTICATION))

# Protocols that never carry IP, so passing them over loses no flow.
_NEVER_IP = (
    *range(LONGEST_LLC + 1),
    0x0842, 0x22F0, 0x6002, 0x8035, 0x8808, 0x8809, 0x8863, 0x887B, 0x888E, 0x8892, 0x8899,
    0x88A4, 0x88AB, 0x88B8, 0x88BA, 0x88CC, 0x88E1, 0x88E3, 0x88F7, 0x88FB, 0x8902, 0x890D,
    0x8912, 0x893A, 0x9000,
)  # fmt: skip


class Parsed(NamedTuple):
    """A block's frames, by what they hold. `frame` is an index into the block.

    Attributes:
        packets: The IP packets, in order. `fragment` is twice a fragment's offset, plus one if
            more follow. `payload` and `end` are places, as are the MACs (-1 if absent).
            `fingerprint` is equal for copies of one packet, even across a router.
        arp: Each ARP packet's `frame`, and its place, `at`.
        damaged: The frames that end inside their headers, or whose IP header is wrong.
        unknown: The EtherType of each frame that may hold IP, but cannot be read.
        tunnels: The outer packets that were replaced by what they hold.
    """

    packets: Batch
    arp: Batch
    damaged: Array
    unknown: Batch
    tunnels: Batch


class Fragments:
    """Copies some columns from a datagram's first fragment, which alone has ports, to the rest."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self._first: dict[int, Sequence[Any]] = {}

    def share(self, packets: Batch) -> None:
        rows = np.flatnonzero(packets["fragment"])
        columns = [packets[name] for name in self._names]
        datagrams, fragments = (packets[name][rows].tolist() for name in ("datagram", "fragment"))
        for row, datagram, fragment in zip(rows.tolist(), datagrams, fragments, strict=True):
            if fragment == 1:
                if len(self._first) >= _FRAGMENTED_KEPT:
                    self._first.clear()
                self._first[datagram] = [column[row] for column in columns]
            else:
                for column, value in zip(columns, self._first.get(datagram, ()), strict=False):
                    column[row] = value


class PacketParser:
    def __init__(self) -> None:
        self._tunnel_fragments = Fragments("unwrapped")

    def parse(self, frames: Frames) -> Parsed:
        rows = frames.rows
        links = past_link_headers(frames.data, rows["link"], rows["at"])
        links |= {
            "frame": np.arange(len(rows["at"])),
            "end": rows["end"],
            "wire_end": rows["at"] + rows["wire_bytes"],
        }
        return self._parse(frames.data, links, _MAX_TUNNELS)

    def _parse(self, data: bytes, links: Batch, tunnels_left: int) -> Parsed:
        outer = _parse_layer(data, links)
        packets = outer.packets
        rows, kind, at = in_tunnels(data, packets)
        packets["unwrapped"] = unwrapped = np.zeros(len(packets["frame"]), bool)
        inner = None
        if len(rows) and tunnels_left:
            inside = {name: packets[name][rows] for name in ("frame", "end")}
            inside |= {"kind": kind, "at": at, "wire_end": inside["end"]}
            inside |= {name: np.full_like(at, -1) for name in ("src_mac", "dst_mac")}
            inner = self._parse(data, inside, tunnels_left - 1)
            # What only looks like a tunnel stays a flow, so that a flood of its port is seen.
            unread = np.concatenate([inner.damaged, inner.unknown["frame"]])
            unwrapped[rows] = ~np.isin(inside["frame"], unread)
        self._tunnel_fragments.share(packets)
        del packets["unwrapped"]
        if not unwrapped.any():
            return outer
        tunnels, packets = select(packets, unwrapped), select(packets, ~unwrapped)
        if inner is None:
            return outer._replace(packets=packets, tunnels=tunnels)
        packets, arp = _in_order(packets, inner.packets), _in_order(outer.arp, inner.arp)
        return outer._replace(packets=packets, arp=arp, tunnels=tunnels)


def _in_order(*parts: Batch) -> Batch:
    joined = concatenate(parts)
    return select(joined, joined["frame"].argsort(kind="stable"))


def _parse_layer(data: bytes, links: Batch) -> Parsed:
    strip_tags(data, links)
    kind = links["kind"]
    is_ipv4, is_ipv6, is_arp = kind == IPV4, kind == IPV6, kind == ARP
    packets = _ipv4(data, select(links, is_ipv4))
    if is_ipv6.any():
        packets = _in_order(packets, _ipv6(data, select(links, is_ipv6)))
    whole = packets.pop("whole") & _add_transport(data, packets)

    arp = select({name: links[name] for name in ("frame", "at", "end")}, is_arp)
    others = select(links, ~(is_ipv4 | is_ipv6 | is_arp))
    cut = others["at"] > others["end"]
    damaged = np.concatenate([packets["frame"][~whole], others["frame"][cut]])
    unknown = select(others, ~cut & ~np.isin(others["kind"], _NEVER_IP))
    return Parsed(select(packets, whole), arp, damaged, unknown, {})


def _ipv4(data: bytes, links: Batch) -> Batch:
    start = links["at"]
    header = gather(data, start, _IPV4_HEADER)
    first, size, fragment = (
        header[name].astype(np.int64) for name in ("first", "size", "fragment")
    )
    # A card that segments TCP itself leaves the length at zero.
    size = np.where(size, size, links["wire_end"] - start)
    at = start + 4 * (first & 15)
    return {name: links[name] for name in ("frame", "src_mac", "dst_mac")} | {
        "whole": (first >= 0x45) & (first <= 0x4F) & (start + size >= at),
        "at": at,
        "end": np.minimum(links["end"], start + size),
        "size": size,
        "proto": header["proto"].astype(np.int64),
        "identity": header["identity"].astype(np.int64),
        "fragment": (fragment & 0x1FFF) << 1 | fragment >> 13 & 1,
        "src_high": np.full_like(at, IPV4_HIGH),
        "src_low": header["src"].astype(np.int64),
        "dst_high": np.full_like(at, IPV4_HIGH),
        "dst_low": header["dst"].astype(np.int64),
    }


def _ipv6(data: bytes, links: Batch) -> Batch:
    start = links["at"]
    header = gather(data, start, _IPV6_HEADER)
    names = "size", "proto", "src_high", "src_low", "dst_high", "dst_low"
    packets = {name: header[name].astype(np.int64) for name in names}
    proto, at = packets["proto"], start + 40
    # The length is zero under segmentation offload, and in a jumbogram.
    size = np.where(packets["size"], packets["size"] + 40, links["wire_end"] - start)
    fragment, identity = np.zeros_like(at), np.zeros_like(at)
    for _ in range(_MAX_EXTENSIONS):
        rows = np.flatnonzero(_IS_EXTENSION[proto] & (fragment <= 1))
        if not len(rows):
            break
        kind, here = proto[rows], at[rows]
        is_fragment = kind == _IPV6_FRAGMENT
        offset = numbers(data, here[is_fragment] + 2)
        fragment[rows[is_fragment]] = offset >> 3 << 1 | offset & 1
        identity[rows[is_fragment]] = numbers(data, here[is_fragment] + 4, ">u4")
        proto[rows], length = np.divmod(numbers(data, here), 256)
        at[rows] += 8 + length * np.select([is_fragment, kind == _IPV6_AUTHENTICATION], [0, 4], 8)
    return packets | {name: links[name] for name in ("frame", "src_mac", "dst_mac")} | {
        "whole": header["first"] >> 28 == 6,
        "at": at,
        "end": np.minimum(links["end"], start + size),
        "size": size,
        "identity": identity,
        "fragment": fragment,
    }  # fmt: skip


def _add_transport(data: bytes, packets: Batch) -> Array:
    """Add the columns that come from transport headers. Returns which headers are whole."""
    at, proto = packets.pop("at"), packets["proto"]
    room = packets["end"] - at
    head = gather(data, at, f"V{_HEAD_BYTES}").view(np.int64).reshape(-1, _HEAD_BYTES // 8)
    head &= _HEAD_MASKS.take(room.astype(np.intp, copy=False), axis=0, mode="clip")
    octets, ports = head.view(np.uint8), head.view(">u2")
    needed = _NEEDED_BYTES[proto] * (packets["fragment"] <= 1)
    has_ports, is_tcp = needed >= 4, needed == _NEEDED_BYTES[TCP]
    src_port, dst_port = (ports[:, end].astype(np.int64) * has_ports for end in (0, 1))
    icmp = np.flatnonzero(needed == _NEEDED_BYTES[_ICMP[0]])
    src_port[icmp] = octets[icmp, 0]
    dst_port[icmp] = icmp_dst_ports(octets[icmp, 0], octets[icmp, 1])

    addresses = (packets[name] for name in ("src_high", "src_low", "dst_high", "dst_low"))
    datagram = hashed(*addresses, packets.pop("identity"))
    shape = packets["size"] << 24 | packets["fragment"] << 8 | proto
    packets |= {
        "src_port": src_port,
        "dst_port": dst_port,
        "flags": octets[:, 13] * is_tcp,
        "payload": at + np.where(is_tcp, octets[:, 12] >> 4 << 2, (proto == UDP) * np.uint8(8)),
        "datagram": datagram,
        "fingerprint": hashed(datagram, shape, *head.T),
    }
    whole: Array = room >= needed
    return whole


def macs_at(data: bytes, places: Array) -> Array:
    """Each MAC as a number, or 0."""
    macs: Array = (numbers(data, places, ">i8") >> 16 & (1 << 48) - 1) * (places >= 0)
    return macs


def address_texts(packets: Batch, end: str) -> Array:
    return _texts(_address_text, packets[f"{end}_high"], packets[f"{end}_low"])


def mac_texts(macs: Array) -> Array:
    return _texts(_mac_text, macs)


def _texts(spell: Any, *columns: Array) -> Array:
    """Each row's text, with about one call of `spell` for each distinct row."""
    kept, places = without_repeats(*columns)
    distinct = map(spell, *(column[kept].tolist() for column in columns))
    texts: Array = np.fromiter(distinct, object, len(kept))[places]
    return texts


@lru_cache(4096)
def _address_text(high: int, low: int) -> str:
    if high == IPV4_HIGH and 0 <= low < 1 << 32:
        return socket.inet_ntoa(low.to_bytes(4, "big"))
    return socket.inet_ntop(socket.AF_INET6, np.array([high, low], ">i8").tobytes())


def _mac_text(mac: int) -> str:
    return mac.to_bytes(6, "big").hex(":") if mac else ""
