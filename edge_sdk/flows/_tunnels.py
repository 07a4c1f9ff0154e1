"""Finds the frames inside the tunnels that carry a mirror port's traffic."""

import numpy as np

from edge_sdk.flows._frames import Array, gather, numbers
from edge_sdk.flows._links import BY_VERSION, INNER_ETHERNET, IPV4, IPV6, NOT_IP
from edge_sdk.flows.layout import Batch

_UDP, _GRE = 17, 47
_VXLAN, _LINUX_VXLAN, _GENEVE, _TZSP = 4789, 8472, 6081, 37008
_ERSPAN, _ERSPAN_III = 0x88BE, 0x22EB
_TZSP_PADDING, _TZSP_END, _MAX_TZSP_TAGS = 0, 1, 32


def in_tunnels(data: bytes, packets: Batch) -> tuple[Array, Array, Array]:
    """The rows that are a tunnel's packets, the EtherType of what each holds, and its place."""
    proto, port = packets["proto"], packets["dst_port"]
    by_port = (port == _VXLAN) | (port == _LINUX_VXLAN) | (port == _GENEVE) | (port == _TZSP)
    is_gre = (proto == _GRE) & (packets["fragment"] <= 1)
    rows = np.flatnonzero(is_gre | ((proto == _UDP) & by_port))
    kind, at, port = np.full_like(rows, NOT_IP), packets["payload"][rows], port[rows]
    if len(rows):
        for read, chosen in (
            (_gre, is_gre[rows]),
            (_vxlan, (port == _VXLAN) | (port == _LINUX_VXLAN)),
            (_geneve, port == _GENEVE),
            (_tzsp, port == _TZSP),
        ):
            if chosen.any():
                kind[chosen], at[chosen] = read(data, at[chosen])
    known = (kind == INNER_ETHERNET) | (kind == IPV4) | (kind == IPV6) | (kind == BY_VERSION)
    return rows[known], kind[known], at[known]


def _vxlan(data: bytes, at: Array) -> tuple[Array, Array]:
    has_network_id = gather(data, at, "u1") & 0x08
    return np.where(has_network_id, INNER_ETHERNET, NOT_IP), at + 8


def _geneve(data: bytes, at: Array) -> tuple[Array, Array]:
    version, option_words = np.divmod(numbers(data, at, "u1"), 64)
    return np.where(version, NOT_IP, numbers(data, at + 2)), at + 8 + 4 * option_words


def _gre(data: bytes, at: Array) -> tuple[Array, Array]:
    flags, kind = numbers(data, at), numbers(data, at + 2)
    checksum, key, sequence = (flags >> bit & 1 for bit in (15, 13, 12))
    at = at + 4 * (1 + checksum + key + sequence)
    # ERSPAN I has no sequence number and no header. III may have a subheader, and may hold IP.
    last = numbers(data, at + 10)
    at += np.select([kind == _ERSPAN, kind == _ERSPAN_III], [8 * sequence, 12 + 8 * (last & 1)])
    holds_ip = (kind == _ERSPAN_III) & (last >> 10 & 31 == 2)
    kind[(kind == _ERSPAN) | (kind == _ERSPAN_III)] = INNER_ETHERNET
    kind[holds_ip] = BY_VERSION
    routed_or_other_version = flags & 0x4007
    return np.where(routed_or_other_version, NOT_IP, kind), at


def _tzsp(data: bytes, at: Array) -> tuple[Array, Array]:
    # Version 1, a received or a sent packet, on Ethernet.
    is_ethernet = numbers(data, at, ">u4") & ~0x10000 == 0x01000001
    at = at + 4
    for _ in range(_MAX_TZSP_TAGS):
        tag = gather(data, at, "u1")
        if (ended := tag == _TZSP_END).all():
            break
        at += np.select([ended, tag == _TZSP_PADDING], [0, 1], 2 + numbers(data, at + 1, "u1"))
    return np.where(is_ethernet & ended, INNER_ETHERNET, NOT_IP), at + 1
