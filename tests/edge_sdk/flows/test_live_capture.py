"""Real captures, across a veth pair between two network namespaces that each test makes."""

import ctypes
import os
import select
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from edge_sdk.errors import InputError
from edge_sdk.flows import LiveCapture
from tests.edge_sdk.flows.samples import pick, rows_of

DEVICE, GATEWAY = "192.0.2.1", "192.0.2.2"


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


class Ward:
    def __init__(self, stack):
        self.stack = stack
        self.device, self.gateway = (f"fedward-{role}-{os.getpid()}" for role in ("dev", "gw"))
        for name in self.device, self.gateway:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        self.problems = []
        self.plug_in()

    def plug_in(self):
        ip(f"-n {self.device} link add cable type veth peer name cable netns {self.gateway}")
        for name, address in (self.device, DEVICE), (self.gateway, GATEWAY):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")

    def inside(self, name, work):
        """Only a thread enters the namespace; the sockets that it makes stay there."""

        def enter():
            with Path("/run/netns", name).open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return work()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(enter).result()

    def capture(self, interface="cable", **options):
        def start():
            return LiveCapture(interface, on_problem=self.problems.append, **options)

        return self.stack.enter_context(self.inside(self.gateway, start))

    def send(self, count, to=GATEWAY, name=None):
        def work():
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                for _ in range(count):
                    sender.sendto(bytes(1000), (to, 9000))

        self.inside(name or self.device, work)

    def listen(self):
        def work():
            listener = socket.socket(type=socket.SOCK_DGRAM)
            listener.bind(("", 9000))
            listener.settimeout(20)
            return listener

        return self.stack.enter_context(self.inside(self.gateway, work))


@pytest.fixture
def ward(require):
    require(os.geteuid() == 0 and shutil.which("ip"), "network namespaces need root and iproute2")
    with ExitStack() as stack:
        yield Ward(stack)


def udp_flows(capture):
    return [row for row in rows_of(filter(None, [capture.flush()])) if row["proto"] == "udp"]


def test_a_port_scan_comes_out_as_flows_with_no_further_traffic(ward):
    capture = ward.capture()

    def scan():
        for port in range(1, 101):
            with socket.socket() as probe:
                probe.connect_ex((GATEWAY, port))

    started = time.time()
    ward.inside(ward.device, scan)
    flows = []
    while len(flows) < 100 and time.time() < started + 30:
        select.select([capture], [], [], 0.2)
        flows += [row for row in rows_of(filter(None, [capture.poll()])) if row["proto"] == "tcp"]
    assert sorted(pick(flows, "src_ip dst_port src_packets dst_packets dst_bytes")) == [
        (DEVICE, port, 1, 1, 40) for port in range(1, 101)
    ]
    assert all(started <= flow["ts"] <= time.time() and flow["src_mac"] for flow in flows)
    assert (capture.dropped, ward.problems) == (0, [])


def test_what_the_kernel_drops_is_counted(ward):
    listener = ward.listen()
    ward.send(1)
    listener.recv(1)
    capture = ward.capture(buffer_bytes=20_000)
    ward.send(500)
    assert capture.poll() is None
    (flow,) = udp_flows(capture)
    assert flow["src_bytes"] == 1028 * flow["src_packets"]
    # The interfaces' own IPv6 chatter may be among the dropped.
    assert 0 < 500 - flow["src_packets"] <= capture.dropped < 520
    assert [problem.lost for problem in ward.problems] == [capture.dropped]


def test_loopback_packets_count_once(ward):
    ip(f"-n {ward.gateway} link set lo up")
    capture, listener = ward.capture("lo"), ward.listen()
    ward.send(1, "127.0.0.1", ward.gateway)
    listener.recv(1)
    assert pick(udp_flows(capture), "src_packets src_bytes") == [(1, 1028)]


def test_an_interface_that_is_unplugged_is_reported_and_found_again(ward):
    capture, listener = ward.capture(), ward.listen()
    ip(f"-n {ward.gateway} link delete cable")
    ward.inside(ward.gateway, capture.poll)
    assert "is not being captured" in str(*ward.problems)
    ward.plug_in()
    ward.inside(ward.gateway, capture.poll)
    ward.send(1)
    listener.recv(1)
    assert pick(udp_flows(capture), "src_ip src_packets") == [(DEVICE, 1)]


def test_a_missing_interface_is_refused(ward):
    with pytest.raises(InputError, match="absent0: cannot capture"):
        ward.capture("absent0")
