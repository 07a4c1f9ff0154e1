"""Reads names and announcements from the few packets that hold them, and keeps nothing else."""

import struct
from collections import Counter
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.announcements import Announcement, Announcer, OnAnnouncement
from edge_sdk.flows.limits import MAX_ANNOUNCEMENTS_PER_MINUTE
from edge_sdk.flows.names import DNS_PORT, NameTable
from edge_sdk.flows.payloads import dns, neighbours, web
from edge_sdk.flows.problems import Tally
from edge_sdk.flows.submitted import LookUp
from edge_sdk.text import counted

PAYLOAD_BYTES = 2_048
"""As much of a payload as the parsers can use."""

_TCP, _UDP, _ICMPV6 = 6, 17, 58
_DHCP_SERVER, _MDNS = 67, 5353
_TLS_HANDSHAKE, _DICOM_REQUEST, _DICOM_ACCEPT = 0x16, 1, 2
_MALFORMED = (IndexError, ValueError, struct.error)


def _numbers(*starts: bytes) -> list[int]:
    return [int.from_bytes(start[:4], "big") for start in starts]


_TCP_STARTS = _numbers(*web.METHODS, b"\x0bMSH", b"MSH|", b"\x01\0\0\0", b"\x02\0\0\0")


def worth_reading(
    proto: NDArray[Any], src_port: NDArray[Any], dst_port: NDArray[Any], start: NDArray[Any]
) -> NDArray[np.bool_]:
    """Which packets to give to `PayloadReader.read`, of those that have a payload.

    Args:
        start: The payload's first four bytes, as a big-endian number.
    """
    is_dns = (src_port == DNS_PORT) | (dst_port == DNS_PORT)
    udp = is_dns | (start == _numbers(b"HTTP")[0]) | (start == _numbers(b"NOTI")[0])
    udp |= (src_port == _MDNS) | (src_port == _DHCP_SERVER) | (dst_port == _DHCP_SERVER)
    tcp = is_dns | (start >> 16 == 0x1603) | np.isin(start, _TCP_STARTS)
    icmp = (start >> 24 >= neighbours.ND_TYPES[0]) & (start >> 24 <= neighbours.ND_TYPES[-1])
    wanted: NDArray[np.bool_] = (
        ((proto == _UDP) & udp) | ((proto == _TCP) & tcp) | ((proto == _ICMPV6) & icmp)
    )
    return wanted


class NameOptions(TypedDict):
    """The keyword arguments that every reader takes."""

    names: NameTable
    on_announcement: OnAnnouncement | None
    payloads: bool


class PayloadReader:
    """Fills a name table, and passes announcements on. A malformed payload gives nothing.

    Attributes:
        names: Its `name_flows` names the flows of the packets that have been read.
        announce: None if nobody listens, and then only names are read.
    """

    def __init__(
        self, names: NameTable | None = None, on_announcement: OnAnnouncement | None = None
    ) -> None:
        self.names = names or NameTable()
        self.announce = Announcer(on_announcement) if on_announcement else None
        self._queries, self._ignored = dns.OpenQueries(), Counter[str]()

    def read(
        self,
        ts: float,
        proto: int,
        src_ip: str,
        src_port: int,
        dst_ip: str,
        dst_port: int,
        src_mac: str,
        payload: bytes,
    ) -> str:
        """Read what follows a TCP or UDP header, or a whole ICMPv6 message.

        Addresses are in canonical spelling, and `src_mac` is "" where the link has none.
        Returns the name that a DNS query or reply is about, or "".
        """
        said: list[Announcement] = []
        try:
            if proto != _ICMPV6 and (dst_port == DNS_PORT or src_port == DNS_PORT):
                return self._read_dns(ts, proto, src_ip, src_port, dst_ip, dst_port, payload)
            if proto == _TCP and payload[0] == _TLS_HANDSHAKE:
                if name := web.tls_name(payload):
                    self.names.sent(ts, src_ip, src_port, dst_ip, dst_port, name, "tls")
            elif proto == _TCP and payload.startswith(web.METHODS):
                if name := web.http_name(payload):
                    self.names.sent(ts, src_ip, src_port, dst_ip, dst_port, name, "http")
            elif self.announce:
                said = _announcements(ts, proto, src_ip, (src_port, dst_port), src_mac, payload)
        except _MALFORMED:
            return ""
        if self.announce:
            for announcement in said:
                self.announce(announcement)
        return ""

    def _read_dns(
        self,
        ts: float,
        proto: int,
        src_ip: str,
        src_port: int,
        dst_ip: str,
        dst_port: int,
        payload: bytes,
    ) -> str:
        message = payload[2:] if proto == _TCP else payload
        name, addresses = dns.look_up(message)
        if name and addresses is None and dst_port == DNS_PORT:
            self._queries.add((src_ip, src_port, dst_ip, message[:2], name))
            if proto == _TCP:  # a datagram's own flow carries the name
                self.names.sent(ts, src_ip, src_port, dst_ip, dst_port, name, "query")
        elif name and addresses is not None and src_port == DNS_PORT:
            kind = self._queries.close((dst_ip, dst_port, src_ip, message[:2], name))
            if addresses and kind == "awaited":
                self.names.looked_up(ts, dst_ip, name, addresses)
            elif addresses:
                self._ignored[kind] += 1
        return name

    def read_arp(self, ts: float, payload: bytes) -> None:
        """Read what follows the link header of an ARP packet."""
        if self.announce:
            for announcement in neighbours.arp(ts, payload):
                self.announce(announcement)

    def take(self, record: LookUp | Announcement) -> None:
        """Take a record that a program gave, as `parse_record` returned it."""
        if isinstance(record, LookUp):
            self.names.looked_up(record.ts, record.src_ip, record.name, record.addresses)
        elif self.announce:
            self.announce(record)

    def report(self, tally: Tally) -> None:
        """Say what was dropped since the last report."""
        tally.summary.pass_over("DNS answers with no query", self._ignored.pop("unasked", 0))
        tally.summary.duplicates += self._ignored.pop("repeated", 0)
        if refused := self.names.take_refused():
            tally.warn(
                f"the name table is full, so the look-ups of {counted(refused, 'new source')} "
                "were dropped; their flows may lack names"
            )
        if self.announce and (shed := self.announce.shed):
            self.announce.shed = 0
            tally.warn(
                f"left out {counted(shed, 'announcement')}, "
                f"over the limit of {MAX_ANNOUNCEMENTS_PER_MINUTE:,} a minute",
                shed,
            )


def _announcements(
    ts: float, proto: int, src_ip: str, ports: tuple[int, int], src_mac: str, payload: bytes
) -> list[Announcement]:
    from edge_sdk.flows.payloads import discovery, medical  # a log does not pay for these

    if proto == _ICMPV6:
        return neighbours.neighbour_discovery(ts, src_ip, src_mac, payload)
    if proto == _TCP:
        # These cross routers, so the frame's MAC need not be the sender's.
        is_dicom = payload[0] in (_DICOM_REQUEST, _DICOM_ACCEPT)
        return (medical.dicom if is_dicom else medical.hl7)(ts, src_ip, payload)
    if _DHCP_SERVER in ports:
        return neighbours.dhcp(ts, payload)
    if ports[0] == _MDNS:
        return discovery.mdns(ts, src_ip, payload)
    return discovery.ssdp(ts, src_ip, payload)
