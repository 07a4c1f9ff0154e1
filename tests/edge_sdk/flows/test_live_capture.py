"""Real captures, across a veth pair between two network namespaces that each test makes."""

import os
import select
import shutil
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from bench.harness.veth import DEVICE, GATEWAY, Veth, ip
from edge_sdk.errors import InputError
from edge_sdk.flows import LiveCapture
from edge_sdk.gateway.detection_loop import DetectionLoop
from edge_sdk.gateway.lifecycle import Gateway
from tests.edge_sdk.flows.messages import dns_query, dns_response
from tests.edge_sdk.flows.samples import pick, rows_of
from tests.gateways import configure, until


class Ward(Veth):
    def __init__(self, stack):
        super().__init__(stack)
        self.stack, self.problems = stack, []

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


@pytest.mark.parametrize("payloads", [True, False])
def test_a_live_flow_is_named_and_its_device_announced(ward, payloads):
    def ask():
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.bind((DEVICE, 5000))
            client.sendto(dns_query("hub.example"), (GATEWAY, 53))

    def answer():
        with socket.socket(type=socket.SOCK_DGRAM) as resolver:
            resolver.bind((GATEWAY, 53))
            resolver.sendto(dns_response("hub.example", GATEWAY), (DEVICE, 5000))

    said, listener = [], ward.listen()
    capture = ward.capture(on_announcement=said.append, payloads=payloads)
    ward.inside(ward.device, ask)
    ward.inside(ward.gateway, answer)
    ward.send(1)
    listener.recv(1)
    (flow,) = (row for row in udp_flows(capture) if row["dst_port"] == 9000)
    assert flow.get("dst_name") == ("hub.example" if payloads else None)
    assert (("arp", DEVICE) in {(each.source, each.address) for each in said}) == payloads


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


def test_names_and_announcements_are_read_unless_payloads_are_off(ward):
    said = []
    captures = ward.capture(on_announcement=said.append), ward.capture(payloads=False)
    with ward.inside(ward.gateway, lambda: socket.create_server((GATEWAY, 9000))) as server:
        with ward.inside(ward.device, lambda: socket.create_connection((GATEWAY, 9000))) as client:
            client.sendall(b"GET /" + b"x" * 600 + b" HTTP/1.1\r\nHost: pumps.example\r\n\r\n")
        server.accept()[0].close()
    names = [
        [row.get("dst_name") for row in rows_of([capture.flush()]) if row["proto"] == "tcp"]
        for capture in captures
    ]
    assert names == [["pumps.example"], [None]]
    assert ("arp", DEVICE) in [(each.source, each.address) for each in said]


def test_a_gateway_wakes_for_packets_and_calls_loss_a_problem(ward, tmp_path, monkeypatch):
    # With no timer to wake it, detection moves only when the ring's socket is readable.
    monkeypatch.setattr("edge_sdk.gateway.detection_loop._POLL_S", 3600)
    settings = configure(tmp_path, '[[input]]\ninterface = "cable"\n[limits]\ncapture_mb = 1')
    held, step = threading.Lock(), DetectionLoop.step

    def step_unless_held(loop):
        with held:
            return step(loop)

    monkeypatch.setattr(DetectionLoop, "step", step_unless_held)
    gateway = Gateway.from_config(settings)
    ward.inside(ward.gateway, gateway.__enter__)
    ward.stack.callback(gateway.__exit__, None, None, None)
    ward.listen()
    ward.send(100)
    until(lambda: gateway.status().feeds["cable"].packets >= 100)
    assert not gateway.status().problems
    with held:
        ward.send(3000)
    until(lambda: ward.send(1) or gateway.status().problems)
    assert "have been lost" in gateway.status().problems[0]
    assert gateway.status().lost["input"] > 1000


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
