"""What well-known ports are for. These facts hold at every site."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.addresses import Scope

ServiceKind = Literal[
    "other",
    "names",
    "time",
    "web",
    "messaging",
    "medical",
    "login",
    "file sharing",
    "database",
    "management",
    "ping",
    "upkeep",
]
SERVICE_KINDS: tuple[ServiceKind, ...] = get_args(ServiceKind)

_TCP: dict[ServiceKind, tuple[int, ...]] = {
    "names": (53, 853),
    "web": (80, 443, 8000, 8080, 8443, 3128),
    "messaging": (25, 465, 587, 993, 1883, 8883, 5222, 5223, 5228, 5671, 5672),
    "medical": (104, 2575, 2762, 11112),
    "login": (21, 22, 23, 135, 512, 513, 514, 2222, 2323, 3389, 5555, 5900, 5985, 5986),
    "file sharing": (139, 445, 2049),
    "database": (1433, 1521, 3306, 5432, 6379, 27017),
}
_UDP: dict[ServiceKind, tuple[int, ...]] = {
    "names": (53,),
    "time": (123,),
    "web": (443,),
    "messaging": (5683, 5684),
    "login": (3389,),
    "management": (69, 161, 162, 514, 623),
}
_KINDS = {
    (proto, port): kind
    for proto, table in (("tcp", _TCP), ("udp", _UDP))
    for kind, ports in table.items()
    for port in ports
}

ADMINISTRATION: frozenset[ServiceKind] = frozenset(("login", "file sharing", "database"))
ALWAYS_REGULAR = [SERVICE_KINDS.index(kind) for kind in ("names", "time", "ping")]
"""The kinds that every device calls on a timer, as indexes."""

_DHCP = frozenset((67, 68, 546, 547))
# NetBIOS, SSDP, WS-Discovery, mDNS and LLMNR.
_DISCOVERY = frozenset((137, 138, 1900, 3702, 5353, 5355))
# An ICMP flow's source port is its type.
_ECHOES, _ECHO_REPLIES = frozenset((8, 128)), frozenset((0, 129))
_GROUP_PROTOCOLS = frozenset(("icmp", "igmp"))
_ICMP_NOTICES = frozenset((0, 1, 2, 3, 4, 5, 11, 12, *range(129, 138), 143))
_LONGEST_TIME_REQUEST = 200  # bytes at the IP layer; a plain one has 76, and a signed one 100


def kind_of(proto: str, port: int) -> ServiceKind:
    return "ping" if proto == "icmp" else _KINDS.get((proto, port), "other")


def is_unassigned(proto: str, port: int) -> bool:
    """Whether a client's operating system, or a media session, may have picked the port."""
    return port >= 1024 and (proto, port) not in _KINDS and port not in _DISCOVERY


def have_meaning(ports: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which ports may not be `is_unassigned`, whatever the protocol."""
    return (ports < 1024) | np.isin(ports, [*_DISCOVERY, *(port for _, port in _KINDS)])


def is_media(proto: str, src_port: int, dst_port: int) -> bool:
    """Whether it has the form of a peer-to-peer audio or video session."""
    return proto == "udp" and is_unassigned(proto, src_port) and is_unassigned(proto, dst_port)


def asks_the_time(proto: str, port: int, sent_bytes: int, sent_packets: int) -> bool:
    """Firewalls let the time port through, so malware sends other things there."""
    is_short = sent_bytes <= _LONGEST_TIME_REQUEST * max(sent_packets, 1)
    return is_short and kind_of(proto, port) == "time"


def is_upkeep(proto: str, src_port: int, dst_port: int, to: Scope) -> bool:
    """Whether any network stack may send this, at a restart or when a peer has gone."""
    to_group = to is Scope.GROUP
    if to is Scope.INTERNET:
        # A sender chooses its ports, and replies to a forged search are how floods are amplified.
        if proto == "udp":
            return src_port in _DHCP and dst_port in _DHCP
        if src_port in _ECHO_REPLIES:
            return False
    if proto == "udp":
        if dst_port in _DHCP or (to_group and dst_port in _DISCOVERY):
            return True
        return src_port in _DISCOVERY and is_unassigned(proto, dst_port)  # a reply to a search
    if proto == "icmp" and src_port in _ECHOES:
        return False
    return (to_group and proto in _GROUP_PROTOCOLS) or (
        proto == "icmp" and src_port in _ICMP_NOTICES
    )
