"""Finds the frames in the pcap and pcapng file formats."""

import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from edge_sdk.errors import InputError
from edge_sdk.flows._file_types import BYTE_ORDERS, PCAP_MAGICS, SECTION
from edge_sdk.flows._frames import PADDING, SECOND, Array, Frames, gather
from edge_sdk.flows._links import LINKS
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import (
    BLOCK_BYTES,
    CAPTURE_BLOCK_BYTES,
    MAX_INTERFACES,
    MAX_PACKET_BYTES,
    MAX_SECONDS,
)
from edge_sdk.flows.problems import Tally
from edge_sdk.text import counted

_INTERFACE, _OBSOLETE_PACKET, _SIMPLE_PACKET, _PACKET = 1, 2, 3, 6
_SHORTEST_BLOCKS = {_INTERFACE: 20, _OBSOLETE_PACKET: 32, _SIMPLE_PACKET: 16, _PACKET: 32}
_RESOLUTION_OPTION, _OFFSET_OPTION = 9, 14
_SECTION = int.from_bytes(SECTION, "big")  # the same in either byte order
_BLOCK_START: dict[str, Callable[[bytes, int], tuple[int, ...]]] = {
    order: struct.Struct(f"{order}II").unpack_from for order in "<>"
}


def frames_in(blocks: Iterable[bytes], tally: Tally) -> Iterator[Frames]:
    """One capture file's frames, in file order."""
    file: _Pcap | _Pcapng | None = None
    rest, packets = b"", 0
    for pieces in _gathered(blocks):
        file = file or (_Pcapng() if pieces[0].startswith(SECTION) else _Pcap(tally.source))
        data = b"".join([rest, *pieces, PADDING])
        size = len(data) - len(PADDING)
        rows, consumed = file.frames(data, size)
        rest = data[consumed:size]
        if count := len(rows.get("at", ())):
            packets += count
            yield Frames(data, rows)
        if file.damage:
            tally.warn(
                f"is damaged after packet {packets:,} ({file.damage}); read what comes before"
            )
            break
    else:
        if rest:
            tally.warn(f"is cut off after packet {packets:,}; read what comes before that")
    if isinstance(file, _Pcapng) and file.unread:
        cause = _unsupported(file.unread_link)
        if not packets:
            raise InputError(f"{tally.source}: {cause}")
        tally.warn(f"skipped {counted(file.unread, 'packet')}: {cause}", file.unread)


def _gathered(blocks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Several blocks at a time, to spread numpy's cost per call. A short one is a pipe's pause."""
    pieces: list[bytes] = []
    for block in chain(blocks, [b""]):
        pieces.append(block)
        if len(block) < BLOCK_BYTES or len(pieces) * BLOCK_BYTES >= CAPTURE_BLOCK_BYTES:
            if any(pieces):
                yield pieces
            pieces = []


def _walk(at: int, end_of: Callable[[int], int]) -> tuple[Array, int]:
    """Where the records from `at` on start, and where the last one ends.

    Args:
        end_of: Where the record at a place ends, or 0 to stop.
    """
    starts = []
    while end := end_of(at):
        starts.append(at)
        at = end
    return np.array(starts, np.int64), at


def _words(data: bytes, at: Array, order: str, count: int) -> Array:
    """The first `count` 32-bit fields of each record, one row per field."""
    words = gather(data, at, f"V{4 * count}").view(f"{order}u4")
    return words.reshape(-1, count).T.astype(np.int64, order="C")


def _unsupported(link_type: int) -> str:
    return (
        f"link type {link_type} is not supported: capture on Ethernet, raw IP, loopback, "
        "radiotap or Linux's 'any' interface"
    )


def _too_long(length: int) -> str:
    return f"a record claims {length:,} bytes; the limit is {MAX_PACKET_BYTES:,}"


class _Pcap:
    """`damage` says why nothing more can be found, if a length is wrong."""

    def __init__(self, source: str) -> None:
        self.damage = ""
        self._source = source
        self._format: tuple[str, int, int] | None = None

    def frames(self, data: bytes, size: int) -> tuple[Batch, int]:
        """The whole records in the first `size` bytes, and how many bytes they take."""
        at = 0
        if self._format is None:
            if size < 24:
                return {}, 0
            order, ticks_per_microsecond = PCAP_MAGICS[data[:4]]
            link_type = struct.unpack_from(f"{order}I", data, 20)[0] & 0xFFFF
            if link_type not in LINKS:
                raise InputError(f"{self._source}: {_unsupported(link_type)}")
            self._format, at = (order, ticks_per_microsecond, link_type), 24
        order, ticks_per_microsecond, link_type = self._format
        length_at: Callable[[bytes, int], tuple[int, ...]] = struct.Struct(
            f"{order}8xI"
        ).unpack_from

        def end_of(start: int) -> int:
            (length,) = length_at(data, start)
            if length > MAX_PACKET_BYTES and start + 16 <= size:
                self.damage = _too_long(length)
                return 0
            return end if (end := start + 16 + length) <= size else 0

        starts, at = _walk(at, end_of)
        seconds, ticks, lengths, wire_bytes = _words(data, starts, order, 4)
        return {
            "ts": seconds * SECOND + (ticks + ticks_per_microsecond // 2) // ticks_per_microsecond,
            "link": np.full(len(starts), link_type, np.uint16),
            "at": starts + 16,
            "end": starts + 16 + lengths,
            "wire_bytes": wire_bytes,
        }, at


class _PcapngInterface(NamedTuple):
    link_type: int
    ticks_per_second: int
    offset_s: int


class _Pcapng:
    """Like `_Pcap`. `unread` counts the packets of link types such as `unread_link`."""

    def __init__(self) -> None:
        self.damage = ""
        self.unread = self.unread_link = 0
        self._order = "<"
        self._interfaces: list[_PcapngInterface] = []
        self._time = 0

    def frames(self, data: bytes, size: int) -> tuple[Batch, int]:
        at, sections = 0, []
        while at + 12 <= size and not self.damage:
            section = at
            if data.startswith(SECTION, at):
                self._order = BYTE_ORDERS.get(data[at + 8 : at + 12], self._order)
                self._interfaces = []
            starts, at = _walk(at, partial(self._end_of, data, size, section))
            if rows := self._packets(data, starts):
                sections.append(rows)
            if at == section or not data.startswith(SECTION, at):
                break
        return concatenate(sections) if sections else {}, at

    def _end_of(self, data: bytes, size: int, section: int, at: int) -> int:
        kind, length = _BLOCK_START[self._order](data, at)
        if at + 12 > size or (kind == _SECTION and at > section):
            return 0
        if length > MAX_PACKET_BYTES:
            self.damage = _too_long(length)
        elif length < _SHORTEST_BLOCKS.get(kind, 12) or length % 4:
            self.damage = f"a block claims {length} bytes"
        elif at + length > size:
            return 0
        elif kind == _INTERFACE:
            self._add_interface(data[at + 8 : at + length - 4])
        return 0 if self.damage else at + length

    def _packets(self, data: bytes, starts: Array) -> Batch:
        kind, block_bytes, number, high, low, length, wire_bytes = _words(
            data, starts, self._order, 7
        )
        is_simple, is_obsolete = kind == _SIMPLE_PACKET, kind == _OBSOLETE_PACKET
        length[is_simple] = wire_bytes[is_simple] = number[is_simple]
        number[is_simple] = 0
        number[is_obsolete] = gather(data, starts[is_obsolete] + 8, f"{self._order}u2")
        is_packet = is_simple | is_obsolete | (kind == _PACKET)
        if len(wrong := np.flatnonzero(is_packet & (number >= len(self._interfaces)))):
            self.damage = f"a packet names interface {number[wrong[0]]}, which is not described"
            is_packet[wrong[0] :] = False
        if not is_packet.any():
            return {}
        link, ticks_per_second, offset_s = (
            np.array(column, dtype)[number * is_packet]
            for column, dtype in zip(
                zip(*self._interfaces, strict=True), (np.uint16, np.uint64, np.float64), strict=True
            )
        )
        seconds, ticks = np.divmod((high << 32 | low).view(np.uint64), ticks_per_second)
        seconds = seconds + offset_s
        # A simple packet has no time, so it takes that of the packet before.
        timed = is_packet & ~is_simple & (seconds >= 0) & (seconds <= MAX_SECONDS)
        microseconds = np.rint(ticks / ticks_per_second * SECOND).astype(np.int64)
        times = np.append(self._time, (seconds * timed).astype(np.int64) * SECOND + microseconds)
        ts = times[np.maximum.accumulate(np.arange(1, len(times)) * timed)]
        self._time = int(ts[-1])

        if (unread := is_packet & ~np.isin(link, list(LINKS))).any():
            self.unread += int(unread.sum())
            self.unread_link = int(link[unread][-1])
        at = starts + np.where(is_simple, 12, 28)
        end = np.minimum(at + length, starts + block_bytes - 4)
        rows = {"ts": ts, "link": link, "at": at, "end": end, "wire_bytes": wire_bytes}
        return select(rows, is_packet & ~unread)

    def _add_interface(self, body: bytes) -> None:
        if len(self._interfaces) == MAX_INTERFACES:
            self.damage = f"it describes more than {MAX_INTERFACES:,} interfaces"
            return
        (link_type,) = struct.unpack_from(self._order + "H", body)
        at, ticks_per_second, offset_s = 8, SECOND, 0
        while at + 4 < len(body):
            option, length = struct.unpack_from(self._order + "HH", body, at)
            if option == _RESOLUTION_OPTION:
                ticks_per_second = (2 if body[at + 4] & 0x80 else 10) ** (body[at + 4] & 0x7F)
            elif option == _OFFSET_OPTION and at + 12 <= len(body):
                (offset_s,) = struct.unpack_from(self._order + "q", body, at + 4)
            at += 4 + (length + 3) // 4 * 4
        self._interfaces.append(_PcapngInterface(link_type, min(ticks_per_second, 2**63), offset_s))
