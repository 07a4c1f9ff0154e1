"""Captures flows from a live Linux interface, through AF_PACKET."""

import socket
import struct
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress

from edge_sdk.errors import InputError
from edge_sdk.flows._flow_table import FlowTable, Frame
from edge_sdk.flows._packets import ETHERNET, HEADER_BYTES, RADIOTAP, RAW_IP
from edge_sdk.flows.announcements import OnAnnouncement
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import BATCH_FLOWS, MAX_OPEN_FLOWS
from edge_sdk.flows.names import NameTable
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import OnProblem, Tally, log_problem
from edge_sdk.text import counted

# From Linux's headers; Python's socket module lacks them.
_ETH_P_ALL = 3
_SOL_PACKET, _PACKET_ADD_MEMBERSHIP, _PACKET_STATISTICS, _PACKET_MR_PROMISC = 263, 1, 6, 1
_SO_RCVBUFFORCE, _SO_TIMESTAMPNS = 33, 35
_ARPHRD_LOOPBACK = 772
_LINK_TYPES = {
    1: ETHERNET,
    _ARPHRD_LOOPBACK: ETHERNET,
    803: RADIOTAP,
    **dict.fromkeys((512, 519, 65534), RAW_IP),  # PPP, cellular, tun and WireGuard
}
_TIMESPEC = struct.Struct("@ll")

_PACKETS_PER_POLL = 4_096


class LiveCapture(AbstractContextManager["LiveCapture"]):
    """All of an interface's traffic, as flows. No call blocks. Use it from one thread.

    It only listens, in promiscuous mode, and copies only headers. Call `poll` at least once a
    second, and sooner when `fileno()` is readable.

    Args:
        buffer_bytes: How much the kernel may queue between polls. Without CAP_NET_ADMIN,
            net.core.rmem_max caps it.
        names, on_announcement, payloads: As for `read_flows`.

    Attributes:
        dropped: Packets that the kernel could not queue, since the start.

    Raises:
        InputError: There is no such interface, or the process lacks CAP_NET_RAW.
    """

    def __init__(
        self,
        interface: str,
        *,
        on_problem: OnProblem = log_problem,
        buffer_bytes: int = 4 << 20,
        names: NameTable | None = None,
        on_announcement: OnAnnouncement | None = None,
        payloads: bool = True,
    ) -> None:
        if not hasattr(socket, "AF_PACKET"):
            raise InputError(f"{interface}: live capture needs Linux")
        self.dropped = 0
        self._interface = interface
        self._buffer_bytes = buffer_bytes
        self._tally = Tally(interface, on_problem, record="packet", place="packet")
        self._table = FlowTable(self._tally)
        self._payloads = PayloadReader(names, on_announcement) if payloads else None
        self._down = False
        self._drained = True
        try:
            # Protocol 0 receives nothing until it is bound to the one interface.
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        except PermissionError:
            raise InputError(f"{interface}: capturing needs the CAP_NET_RAW capability") from None
        try:
            self._set_up()
            self._bind()
        except (OSError, ValueError) as error:
            self._socket.close()
            raise InputError(f"{interface}: cannot capture: {error}") from None

    @property
    def packets(self) -> int:
        """Packets received since the start."""
        return self._table.packets

    def fileno(self) -> int:
        return self._socket.fileno()

    def poll(self) -> Batch | None:
        """The flows that have ended or lasted another minute, or None if there are none yet."""
        if batch := self._table.take(BATCH_FLOWS):
            return batch
        if self._down:
            self._rebind()
        self._table.add(self._frames())
        # While packets are queued, only their own times may age the flows.
        if self._drained:
            self._table.advance(time.time())
        statistics = self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8)
        if dropped := struct.unpack("II", statistics)[1]:
            self.dropped += dropped
            self._tally.warn(f"the kernel dropped {counted(dropped, 'packet')}", dropped)
        self._table.report_evictions()
        self._tally.report()
        return self._table.take(BATCH_FLOWS)

    def flush(self) -> Batch | None:
        """End every open flow and return them, for a clean stop."""
        self._table.add(self._frames())
        self._table.end_all()
        return self._table.take(3 * MAX_OPEN_FLOWS)

    def close(self) -> None:
        self._socket.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_up(self) -> None:
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, self._buffer_bytes)
        except PermissionError:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self._buffer_bytes)

    def _bind(self) -> None:
        self._index = socket.if_nametoindex(self._interface)
        self._socket.bind((self._interface, _ETH_P_ALL))
        self._hardware = self._socket.getsockname()[3]
        if self._hardware not in _LINK_TYPES:
            raise OSError(f"hardware type {self._hardware} is not Ethernet, raw IP or radiotap")
        membership = struct.pack("iHH8s", self._index, _PACKET_MR_PROMISC, 0, b"")
        self._socket.setsockopt(_SOL_PACKET, _PACKET_ADD_MEMBERSHIP, membership)

    def _rebind(self) -> None:
        """An interface that comes back up just resumes; one plugged in again is a new one."""
        with suppress(OSError):
            if socket.if_nametoindex(self._interface) != self._index:
                self._bind()

    def _frames(self) -> Iterator[Frame]:
        buffer = bytearray(HEADER_BYTES)
        receive, buffers, room = self._socket.recvmsg_into, [buffer], socket.CMSG_SPACE(16)
        link_type = _LINK_TYPES.get(self._hardware, RAW_IP)
        self._drained = False
        for _ in range(_PACKETS_PER_POLL):
            try:
                wire_bytes, ancillary, _, sender = receive(buffers, room, socket.MSG_TRUNC)
            except OSError as error:
                if not isinstance(error, BlockingIOError):
                    self._down = True
                    self._tally.warn(f"is not being captured: {error.strerror}")
                self._drained = True
                return
            # Loopback shows each packet twice, going out and coming in.
            if self._hardware != _ARPHRD_LOOPBACK or sender[2] != socket.PACKET_OUTGOING:
                seconds, nanoseconds = _TIMESPEC.unpack(ancillary[0][2])
                yield (
                    seconds + nanoseconds * 1e-9,
                    link_type,
                    bytes(buffer[:wire_bytes]),
                    wire_bytes,
                )
