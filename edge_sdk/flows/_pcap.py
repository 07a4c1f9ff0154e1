"""Reads the pcap and pcapng file formats."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from edge_sdk.errors import InputError
from edge_sdk.flows._flow_table import FlowTable, Frame
from edge_sdk.flows._packets import HEADER_BYTES, LINKS
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import BATCH_FLOWS, MAX_INTERFACES, MAX_PACKET_BYTES, MAX_SECONDS
from edge_sdk.flows.problems import Tally
from edge_sdk.text import counted

_PCAP_MAGICS = {
    struct.pack(f"{order}I", magic): (order, tick)
    for order in "<>"
    for magic, tick in ((0xA1B2C3D4, 1e-6), (0xA1B23C4D, 1e-9))
}
_SECTION = b"\x0a\x0d\x0d\x0a"
_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_INTERFACE, _OBSOLETE_PACKET, _SIMPLE_PACKET, _PACKET = 1, 2, 3, 6
_RESOLUTION_OPTION, _OFFSET_OPTION = 9, 14


class _DamagedCaptureError(Exception):
    """A length is wrong, so nothing after it can be found."""


def is_capture(start: bytes) -> bool:
    return start[:4] in _PCAP_MAGICS or (start[:4] == _SECTION and start[8:12] in _BYTE_ORDERS)


def read_capture(blocks: Iterable[bytes], tally: Tally) -> Iterator[Batch]:
    table = FlowTable(tally)
    container: _Pcap | _Pcapng | None = None
    rest = b""
    try:
        for block in blocks:
            container = container or (_Pcapng if block.startswith(_SECTION) else _Pcap)(tally)
            data = rest + block
            table.add(container.frames(data))
            rest = data[container.consumed :]
            while batch := table.take(BATCH_FLOWS):
                yield batch
        if rest:
            tally.warn(f"is cut off after packet {table.packets:,}; read what comes before that")
    except (_DamagedCaptureError, struct.error) as error:
        cause = error if isinstance(error, _DamagedCaptureError) else "a block is too short"
        tally.warn(f"is damaged after packet {table.packets:,} ({cause}); read what comes before")
    table.end_all()
    while batch := table.take(BATCH_FLOWS):
        yield batch
    table.report_evictions()
    if isinstance(container, _Pcapng):
        container.report_unread(table.packets)


def _unsupported(link_type: int) -> str:
    return (
        f"link type {link_type} is not supported: capture on Ethernet, raw IP, loopback, "
        "radiotap or Linux's 'any' interface"
    )


def _too_long(length: int) -> _DamagedCaptureError:
    return _DamagedCaptureError(
        f"a record claims {length:,} bytes; the limit is {MAX_PACKET_BYTES:,}"
    )


class _Pcap:
    def __init__(self, tally: Tally) -> None:
        self.consumed = 0
        self._source = tally.source
        self._format: tuple[str, float, int] | None = None

    def frames(self, data: bytes) -> Iterator[Frame]:
        """The whole records in `data`, which take up `consumed` bytes."""
        at = self.consumed = 0
        if self._format is None:
            if len(data) < 24:
                return
            order, tick = _PCAP_MAGICS[data[:4]]
            link_type = struct.unpack_from(f"{order}I", data, 20)[0] & 0xFFFF
            if link_type not in LINKS:
                raise InputError(f"{self._source}: {_unsupported(link_type)}")
            self._format, at = (order, tick, link_type), 24
        order, tick, link_type = self._format
        header, size = struct.Struct(f"{order}IIII").unpack_from, len(data)
        while (start := at + 16) <= size:
            seconds, ticks, length, wire_bytes = header(data, at)
            if length > MAX_PACKET_BYTES:
                raise _too_long(length)
            if start + length > size:
                break
            at = start + length
            frame = data[start : at if length < HEADER_BYTES else start + HEADER_BYTES]
            yield seconds + ticks * tick, link_type, frame, wire_bytes
        self.consumed = at


class _PcapngInterface(NamedTuple):
    link_type: int
    ticks_per_second: int
    offset_s: int


class _Pcapng:
    def __init__(self, tally: Tally) -> None:
        self.consumed = 0
        self._tally = tally
        self._order = "<"
        self._interfaces: list[_PcapngInterface] = []
        self._now = 0.0
        self._unread, self._unread_link = 0, 0

    def frames(self, data: bytes) -> Iterator[Frame]:
        """The packets of the whole blocks in `data`, which take up `consumed` bytes."""
        at, size = 0, len(data)
        while at + 12 <= size:
            if data.startswith(_SECTION, at):
                self._order = _BYTE_ORDERS.get(data[at + 8 : at + 12], self._order)
                self._interfaces = []
            kind, length = struct.unpack_from(self._order + "II", data, at)
            if length > MAX_PACKET_BYTES:
                raise _too_long(length)
            if length < 12 or length % 4:
                raise _DamagedCaptureError(f"a block claims {length} bytes")
            if at + length > size:
                break
            if kind == _INTERFACE:
                self._add_interface(data[at + 8 : at + length - 4])
            elif kind in (_PACKET, _SIMPLE_PACKET, _OBSOLETE_PACKET):
                body = data[at + 8 : at + min(length - 4, 28 + HEADER_BYTES)]
                if frame := self._frame(kind, body):
                    yield frame
            at += length
        self.consumed = at

    def report_unread(self, packets_read: int) -> None:
        if self._unread:
            cause = _unsupported(self._unread_link)
            if not packets_read:
                raise InputError(f"{self._tally.source}: {cause}")
            self._tally.warn(f"skipped {counted(self._unread, 'packet')}: {cause}", self._unread)

    def _frame(self, kind: int, body: bytes) -> Frame | None:
        if kind == _SIMPLE_PACKET:  # It has no time of its own.
            (wire_bytes,) = struct.unpack_from(self._order + "I", body)
            number, ticks, frame = 0, None, body[4 : 4 + wire_bytes]
        else:
            fields = self._order + ("IIIII" if kind == _PACKET else "HxxIIII")
            number, high, low, length, wire_bytes = struct.unpack_from(fields, body)
            ticks, frame = high << 32 | low, body[20 : 20 + length]
        if number >= len(self._interfaces):
            raise _DamagedCaptureError(f"a packet names interface {number}, which is not described")
        link_type, ticks_per_second, offset_s = self._interfaces[number]
        if link_type not in LINKS:
            self._unread, self._unread_link = self._unread + 1, link_type
            return None
        if ticks is not None and 0 <= (now := ticks / ticks_per_second + offset_s) <= MAX_SECONDS:
            self._now = now
        return self._now, link_type, frame, wire_bytes

    def _add_interface(self, body: bytes) -> None:
        if len(self._interfaces) == MAX_INTERFACES:
            raise _DamagedCaptureError(f"it describes more than {MAX_INTERFACES:,} interfaces")
        (link_type,) = struct.unpack_from(self._order + "H", body)
        at, ticks_per_second, offset_s = 8, 10**6, 0
        while at + 4 < len(body):
            option, length = struct.unpack_from(self._order + "HH", body, at)
            if option == _RESOLUTION_OPTION:
                ticks_per_second = (2 if body[at + 4] & 0x80 else 10) ** (body[at + 4] & 0x7F)
            elif option == _OFFSET_OPTION:
                (offset_s,) = struct.unpack_from(self._order + "q", body, at + 4)
            at += 4 + (length + 3) // 4 * 4
        self._interfaces.append(_PcapngInterface(link_type, ticks_per_second, offset_s))
