"""Parses the messages that tie an address to a MAC: ARP, neighbour discovery and DHCP."""

import socket
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network

from edge_sdk.flows.announcements import Announcement, device_text, mud_url

ND_TYPES = _ROUTER_SOLICIT, _ROUTER_ADVERT, _SOLICIT, _ADVERT = 133, 134, 135, 136

_ARP_FOR_IPV4 = b"\x08\x00\x06\x04"
_ND_OPTIONS_AT = {_ROUTER_SOLICIT: 8, _ROUTER_ADVERT: 16, _SOLICIT: 24, _ADVERT: 24}
_SOURCE_MAC, _TARGET_MAC, _PREFIX, _ON_LINK = 1, 2, 3, 0x80
_MAX_PREFIXES = 4

_DHCP_COOKIE, _DHCP_OPTIONS_AT = b"\x63\x82\x53\x63", 240
_FROM_CLIENT, _ACK = 1, b"\x05"
_PAD, _MASK, _HOST_NAME, _MESSAGE_TYPE, _ASKED_FOR, _VENDOR_CLASS = 0, 1, 12, 53, 55, 60
_MUD_URL, _END = 161, 255
_MAX_ASKED_FOR = 24


def arp(ts: float, payload: bytes) -> list[Announcement]:
    """The sender's claim. A probe, sent from no address, claims nothing."""
    if len(payload) < 18 or payload[2:6] != _ARP_FOR_IPV4:
        return []
    mac, address = _mac(payload[8:14]), _ipv4(payload[14:18])
    return [Announcement(ts, "arp", address, mac)] if mac and address else []


def neighbour_discovery(ts: float, src_ip: str, src_mac: str, message: bytes) -> list[Announcement]:
    """RFC 4861. A router advertisement gives one announcement for each on-link prefix."""
    kind = message[0]
    if kind not in ND_TYPES or src_ip == "::":
        return []
    address = socket.inet_ntop(socket.AF_INET6, message[8:24]) if kind == _ADVERT else src_ip
    mac, networks, at = src_mac, [], _ND_OPTIONS_AT[kind]
    while at + 8 <= len(message) and message[at + 1]:
        option = message[at : at + 8 * message[at + 1]]
        if option[0] == (_TARGET_MAC if kind == _ADVERT else _SOURCE_MAC) and len(option) == 8:
            mac = _mac(option[2:])
        elif option[0] == _PREFIX and kind == _ROUTER_ADVERT and option[3] & _ON_LINK:
            networks.append(str(IPv6Network((option[16:32], option[2]), strict=False)))
        at += len(option)
    if not mac:
        return []
    return [Announcement(ts, "nd", address, mac, each) for each in networks[:_MAX_PREFIXES] or [""]]


def dhcp(ts: float, message: bytes) -> list[Announcement]:
    """What a client says, or the lease that a server confirms (RFC 2131 and 2132)."""
    mac = _mac(message[28:34]) if message[2] == 6 else ""
    if not mac or message[_DHCP_OPTIONS_AT - 4 : _DHCP_OPTIONS_AT] != _DHCP_COOKIE:
        return []
    options = _dhcp_options(message)
    if message[0] == _FROM_CLIENT:
        return [
            Announcement(
                ts,
                "dhcp",
                _ipv4(message[12:16]),
                mac,
                host_name=device_text(options.get(_HOST_NAME, b"")),
                vendor_class=device_text(options.get(_VENDOR_CLASS, b"")),
                dhcp_options=",".join(map(str, options.get(_ASKED_FOR, b"")[:_MAX_ASKED_FOR])),
                mud_url=mud_url(options.get(_MUD_URL, b"").decode("ascii", "replace")),
            )
        ]
    address = _ipv4(message[16:20])
    if options.get(_MESSAGE_TYPE) != _ACK or not address:
        return []
    return [
        Announcement(ts, "dhcp", address, mac, leased_network(address, _ipv4(options.get(_MASK))))
    ]


@lru_cache(256)
def leased_network(address: str, mask: str) -> str:
    try:
        return str(IPv4Network(f"{address}/{mask}", strict=False))
    except ValueError:
        return ""


def _dhcp_options(message: bytes) -> dict[int, bytes]:
    options: dict[int, bytes] = {}
    at = _DHCP_OPTIONS_AT
    while at + 1 < len(message) and message[at] != _END:
        if message[at] == _PAD:
            at += 1
            continue
        code, start, at = message[at], at + 2, at + 2 + message[at + 1]
        if at <= len(message):
            # A long value is split over several options (RFC 3396).
            options[code] = options.get(code, b"") + message[start:at]
    return options


@lru_cache(1024)
def _mac(packed: bytes) -> str:
    """Empty unless it can be one device's own."""
    return packed.hex(":") if len(packed) == 6 and any(packed) and not packed[0] & 1 else ""


@lru_cache(1024)
def _ipv4(packed: bytes | None) -> str:
    return socket.inet_ntoa(packed) if packed and len(packed) == 4 and any(packed) else ""
