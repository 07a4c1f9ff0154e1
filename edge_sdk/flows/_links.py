"""Finds what follows the link headers, tags and labels of a block of frames."""

from collections.abc import Callable

import numpy as np

from edge_sdk.flows._frames import Array, gather, lookup_table, numbers
from edge_sdk.flows.layout import Batch

IPV4, IPV6, ARP = 0x0800, 0x86DD, 0x0806
INNER_ETHERNET = 0x6558
LONGEST_LLC = 1500
"""An EtherType up to here is the length of an 802.2 frame, such as spanning tree's."""

NOT_IP = 0
BY_VERSION, ENCRYPTED_WIFI = 0x05FE, 0x05FF
"""Neither is a length or an EtherType. The first stands for IP of either version."""

_MPLS, _PPPOE = (0x8847, 0x8848), 0x8864
_SNAP = 0xAAAA03000000
_MAX_LAYERS = 16

# The bytes from the end of one EtherType to the end of the next.
_TAG_BYTES = lookup_table({
    0x8100: 4, 0x88A8: 4, 0x9100: 4, 0x9200: 4,  # VLAN
    0x8926: 6,  # VN-Tag
    0x893F: 8,  # 802.1BR
    0x8909: 8,  # Cisco TrustSec
    0x892F: 6,  # HSR
    INNER_ETHERNET: 14,
    0x8903: 16,  # FabricPath
    0x88E7: 18,  # 802.1ah
})  # fmt: skip
_ETHERNET_BYTES = 14
_VERSIONS = lookup_table({4: IPV4, 6: IPV6}, 16, np.int64)


def _ethernet(data: bytes, at: Array) -> Batch:
    return {"kind": numbers(data, at + 12), "at": at + 14, "src_mac": at + 6, "dst_mac": at}


def _without_macs(kind: Array, at: Array) -> Batch:
    return {
        "kind": kind,
        "at": at,
        "src_mac": np.full_like(at, -1),
        "dst_mac": np.full_like(at, -1),
    }


def _raw_ip(data: bytes, at: Array) -> Batch:
    return _without_macs(np.full_like(at, BY_VERSION), at)


def _cooked(data: bytes, at: Array, kind_at: int, mac_at: int, size: int) -> Batch:
    """Linux's header has the sender's address, after that address's length."""
    has_mac = gather(data, at + (mac_at - 1), "u1") == 6
    links = _without_macs(numbers(data, at + kind_at), at + size)
    return links | {"src_mac": np.where(has_mac, at + mac_at, -1)}


def _radiotap(data: bytes, at: Array) -> Batch:
    at = at + numbers(data, at + 2, "<u2")
    frame_type, flags = gather(data, at, "u1"), gather(data, at + 1, "u1")
    at += np.where(flags & 3 == 3, 30, 24)
    at += np.where(frame_type & 0x80, np.where(flags & 0x80, 6, 2), 0)  # quality of service
    # Some drivers pad the header to a multiple of four bytes.
    at += np.where(_is_snap(data, at), 0, 2)
    kind = np.where(_is_snap(data, at), numbers(data, at + 6), NOT_IP)
    kind = np.where(flags & 0x40, ENCRYPTED_WIFI, kind)
    return _without_macs(np.where(frame_type & 0x4C == 0x08, kind, NOT_IP), at + 8)


def _is_snap(data: bytes, at: Array) -> Array:
    found: Array = gather(data, at, ">u8") >> np.uint64(16) == np.uint64(_SNAP)
    return found


ETHERNET, RAW_IP, RADIOTAP = 1, 101, 127
LINKS: dict[int, Callable[[bytes, Array], Batch]] = {
    ETHERNET: _ethernet,
    RADIOTAP: _radiotap,
    **dict.fromkeys((RAW_IP, 12, 14, 228, 229), _raw_ip),
    **dict.fromkeys((0, 108), lambda data, at: _raw_ip(data, at + 4)),  # BSD loopback
    113: lambda data, at: _cooked(data, at, 14, 6, 16),
    276: lambda data, at: _cooked(data, at, 0, 12, 20),
}
"""By pcap's link type."""


def past_link_headers(data: bytes, link: Array, at: Array) -> Batch:
    """The EtherType (`kind`) of what follows, where it is (`at`), and where each MAC is, or -1."""
    links = _raw_ip(data, at.copy())
    for link_type in np.unique(link).tolist():
        rows = np.flatnonzero(link == link_type)
        for name, column in LINKS[link_type](data, at[rows]).items():
            links[name][rows] = column
    return links


def strip_tags(data: bytes, frames: Batch) -> None:
    """Move `kind`, `at` and the MACs' places on to the innermost layer that is not IP."""
    kinds = frames["kind"]
    rows = np.flatnonzero((kinds != IPV4) & (kinds != ARP) & (kinds != IPV6))
    for _ in range(_MAX_LAYERS):
        if not len(rows):
            break
        kind, at = kinds[rows], frames["at"][rows]
        size = _TAG_BYTES[kind].astype(np.int64)
        new_ends = size >= _ETHERNET_BYTES
        frames["dst_mac"][rows[new_ends]] = macs = (at + size)[new_ends] - _ETHERNET_BYTES
        frames["src_mac"][rows[new_ends]] = macs + 6
        size[(kind > NOT_IP) & (kind <= LONGEST_LLC) & _is_snap(data, at)] = 8
        inner = np.where(size, numbers(data, at + size - 2), kind)

        is_label = (kind == _MPLS[0]) | (kind == _MPLS[1])
        size[is_label] = 4
        inner[is_label & (gather(data, at + 2, "u1") & 1 == 1)] = BY_VERSION
        is_ppp = kind == _PPPOE
        size[is_ppp] = 8
        ppp = numbers(data, at[is_ppp] + 6)
        inner[is_ppp] = np.where((ppp == 0x21) | (ppp == 0x57), BY_VERSION, NOT_IP)

        at += size
        is_ip = inner == BY_VERSION
        inner[is_ip] = _VERSIONS[gather(data, at[is_ip], "u1") >> 4]
        kinds[rows], frames["at"][rows] = inner, at
        rows = rows[(size > 0) & (inner != IPV4) & (inner != IPV6)]
