"""A veth pair between two new network namespaces, and paced traffic across it. It needs root."""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

DEVICE, GATEWAY, CABLE, PORT = "192.0.2.1", "192.0.2.2", "cable", 9000

_UDP_SEGMENT, _SIOCETHTOOL, _ETHTOOL_STSO = 103, 0x8946, 0x1F
_SMALL_PAYLOAD, _BURST, _SENDERS = 18, 50, 200  # The payload fills Ethernet's shortest frame.
_PAYLOAD_SHARE = 1448 / 1514  # of a full frame, with TCP's timestamps


def ip(arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments.split()], text=True)


class Veth:
    """`device` and `gateway` name the namespaces, which `stack` deletes."""

    def __init__(self, stack: ExitStack) -> None:
        self.device, self.gateway = (f"fedward-{role}-{os.getpid()}" for role in ("dev", "gw"))
        for name in self.device, self.gateway:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        self.plug_in()

    def plug_in(self) -> None:
        ip(f"-n {self.device} link add {CABLE} type veth peer name {CABLE} netns {self.gateway}")
        for name, address in (self.device, DEVICE), (self.gateway, GATEWAY):
            ip(f"-n {name} address add {address}/24 dev {CABLE}")
            ip(f"-n {name} link set {CABLE} up")

    def inside(self, name: str, work: Callable[[], T]) -> T:
        """Only a thread enters the namespace; the sockets that it makes stay there."""

        def enter() -> T:
            with Path("/run/netns", name).open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {name}")
            return work()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(enter).result()

    def carried(self) -> tuple[int, int]:
        """The packets and bytes so far, in both directions."""
        counts = json.loads(ip(f"-n {self.gateway} -s -j link show {CABLE}"))[0]["stats64"]
        received, sent = counts["rx"], counts["tx"]
        return received["packets"] + sent["packets"], received["bytes"] + sent["bytes"]

    def send_tcp(self, bits_a_second: float, seconds: float) -> None:
        """One bulk transfer, in packets of the size that they have on a wire."""
        self.inside(self.device, _turn_off_tcp_offload)
        chunk = bytes(1 << 17)
        with (
            self.inside(self.gateway, lambda: socket.create_server((GATEWAY, PORT))) as server,
            ThreadPoolExecutor(1) as pool,
            self.inside(self.device, lambda: socket.create_connection((GATEWAY, PORT))) as sender,
        ):
            pool.submit(_drain, server.accept()[0])
            rate = bits_a_second / 8 * _PAYLOAD_SHARE / len(chunk)
            _paced(lambda: sender.sendall(chunk), rate, seconds)

    def send_small(self, packets_a_second: float, seconds: float) -> None:
        """The shortest UDP packets, in 200 flows. The kernel cuts each write into a burst."""
        ip(f"-n {self.device} link set {CABLE} gso_max_segs 1")
        with ExitStack() as stack:

            def udp_socket() -> socket.socket:
                return stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))

            self.inside(self.gateway, udp_socket).bind((GATEWAY, PORT))
            senders = self.inside(self.device, lambda: [udp_socket() for _ in range(_SENDERS)])
            for sender in senders:
                sender.setsockopt(socket.IPPROTO_UDP, _UDP_SEGMENT, _SMALL_PAYLOAD)
            turns, burst = cycle(senders), bytes(_SMALL_PAYLOAD * _BURST)
            rate = packets_a_second / _BURST
            _paced(lambda: next(turns).sendto(burst, (GATEWAY, PORT)), rate, seconds)


def _turn_off_tcp_offload() -> None:
    setting = (ctypes.c_uint32 * 2)(_ETHTOOL_STSO, 0)
    with socket.socket() as any_socket:
        request = struct.pack("16sP16x", CABLE.encode(), ctypes.addressof(setting))
        fcntl.ioctl(any_socket, _SIOCETHTOOL, request)


def _drain(connection: socket.socket) -> None:
    buffer = bytearray(1 << 20)
    with connection:
        while connection.recv_into(buffer):
            pass


def _paced(send: Callable[[], object], calls_a_second: float, seconds: float) -> None:
    start = time.monotonic()
    for call in range(round(calls_a_second * seconds)):
        if (early := start + call / calls_a_second - time.monotonic()) > 0:
            time.sleep(early)
        send()
