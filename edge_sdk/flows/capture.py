"""Captures flows from a live Linux interface, through AF_PACKET."""

import os
import select
import socket
import struct
import time
from contextlib import AbstractContextManager, ExitStack, suppress

from edge_sdk.errors import InputError
from edge_sdk.flows._links import ETHERNET, RADIOTAP, RAW_IP
from edge_sdk.flows._packet_stream import PacketStream
from edge_sdk.flows._ring import HANDOVER_S, SOL_PACKET, Ring
from edge_sdk.flows.announcements import OnAnnouncement
from edge_sdk.flows.batches import concatenate
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.names import NameTable
from edge_sdk.flows.payloads import PAYLOAD_BYTES, PayloadReader
from edge_sdk.flows.problems import OnProblem, Tally, log_problem
from edge_sdk.flows.summary import FeedSummary
from edge_sdk.text import counted

# From Linux's headers; Python's socket module lacks them.
_ETH_P_ALL = 3
_PACKET_ADD_MEMBERSHIP, _PACKET_MR_PROMISC, _PACKET_IGNORE_OUTGOING = 1, 1, 23
_ARPHRD_LOOPBACK = 772
_LINK_TYPES = {
    1: ETHERNET,
    _ARPHRD_LOOPBACK: ETHERNET,
    803: RADIOTAP,
    **dict.fromkeys((512, 519, 65534), RAW_IP),  # PPP, cellular, tun and WireGuard
}

_HEADER_BYTES = 256
"""As much of a frame as its headers can reasonably take, with a tunnel's."""


class LiveCapture(AbstractContextManager["LiveCapture"]):
    """All of an interface's traffic, as flows. Use it from one thread.

    It only listens, in promiscuous mode. `poll` never blocks. Call it at least once a second, and
    sooner when `fileno()` is readable.

    Args:
        buffer_bytes: The size of the ring in which the kernel queues packets between polls.
        payloads: Whether to read names and announcements. If not, only headers are copied.

    Raises:
        InputError: There is no such interface, or the process lacks CAP_NET_RAW.
    """

    def __init__(
        self,
        interface: str,
        *,
        on_problem: OnProblem = log_problem,
        buffer_bytes: int = 32 << 20,
        names: NameTable | None = None,
        on_announcement: OnAnnouncement | None = None,
        payloads: bool = True,
        summary: FeedSummary | None = None,
    ) -> None:
        if not hasattr(socket, "AF_PACKET"):
            raise InputError(f"{interface}: live capture needs Linux")
        self._interface = interface
        self._tally = Tally(interface, on_problem, record="packet", place="packet", summary=summary)
        self._payloads = PayloadReader(names, on_announcement) if payloads else None
        self._stream = PacketStream(self._tally, self._payloads)
        self._down, self._drops_reported = False, 0
        with ExitStack() as stack:
            try:
                # Protocol 0 receives nothing until it is bound to the one interface.
                self._socket = stack.enter_context(
                    socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
                )
                frame_bytes = _HEADER_BYTES + PAYLOAD_BYTES * payloads
                self._ring = Ring(self._socket, buffer_bytes, frame_bytes)
                stack.callback(self._ring.close)
                self._bind()
            except PermissionError:
                message = f"{interface}: capturing needs the CAP_NET_RAW capability"
                raise InputError(message) from None
            except (OSError, ValueError) as error:
                raise InputError(f"{interface}: cannot capture: {error}") from None
            self._resources = stack.pop_all()

    @property
    def packets(self) -> int:
        """Packets received since the start."""
        return self._stream.packets

    @property
    def dropped(self) -> int:
        """Packets that the kernel could not queue, since the start."""
        return self._ring.dropped

    @property
    def busy(self) -> bool:
        """Whether packets or flows are waiting for `poll`."""
        return bool(self._stream.ready) or self._ring.has_block

    def fileno(self) -> int:
        return self._socket.fileno()

    def poll(self) -> Batch | None:
        """The flows that have ended or lasted another minute, or None if there are none yet."""
        if not self._stream.ready:
            self._check_link()
            now = time.time()
            self._read()
            # While packets are queued, only their own times may age the flows.
            if not self._ring.has_block:
                self._stream.advance(now - HANDOVER_S)
            self._report()
        return self._named(self._stream.ready.popleft()) if self._stream.ready else None

    def flush(self) -> Batch | None:
        """End every open flow and return them, for a clean stop.

        It waits about a second at most, for the kernel to hand over the last packets.
        """
        self._ring.count()
        queued, deadline = self._ring.queued, time.monotonic() + 1.5 * HANDOVER_S
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        while self._ring.read < queued and (self._ring.has_block or time.monotonic() < deadline):
            self._check_link()
            readable.poll(100)
            self._read()
        self._stream.end_all()
        self._report()
        batches = list(self._stream.ready)
        self._stream.ready.clear()
        return self._named(concatenate(batches, fill_missing=True)) if batches else None

    def close(self) -> None:
        self._resources.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _bind(self) -> None:
        self._index = socket.if_nametoindex(self._interface)
        self._socket.bind((self._interface, 0))
        hardware = self._socket.getsockname()[3]
        if hardware not in _LINK_TYPES:
            raise OSError(f"hardware type {hardware} is not Ethernet, raw IP or radiotap")
        self._link_type = _LINK_TYPES[hardware]
        if hardware == _ARPHRD_LOOPBACK:  # It shows each packet going out and coming in.
            with suppress(OSError):  # Before Linux 4.20, the second is dropped as a duplicate.
                self._socket.setsockopt(SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
        self._socket.bind((self._interface, _ETH_P_ALL))
        membership = struct.pack("iHH8s", self._index, _PACKET_MR_PROMISC, 0, b"")
        self._socket.setsockopt(SOL_PACKET, _PACKET_ADD_MEMBERSHIP, membership)

    def _check_link(self) -> None:
        """An interface that comes back up just resumes; one plugged in again is a new one."""
        if error := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._down = True
            self._tally.warn(f"is not being captured: {os.strerror(error)}")
        if self._down:
            with suppress(OSError):
                if socket.if_nametoindex(self._interface) != self._index:
                    self._bind()

    def _read(self) -> None:
        if frames := self._ring.take(self._link_type):
            self._stream.add(frames)

    def _report(self) -> None:
        if dropped := self.dropped - self._drops_reported:
            self._drops_reported = self.dropped
            self._tally.warn(f"the kernel dropped {counted(dropped, 'packet')}", dropped)
        self._stream.report()
        if self._payloads:
            self._payloads.report(self._tally)

    def _named(self, batch: Batch) -> Batch:
        return self._payloads.names.name_flows(batch) if self._payloads else batch
