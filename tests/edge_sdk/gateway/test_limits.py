"""A gateway at its limits of clients, queues, nesting and size."""

import gc
import gzip
import json
import socket
import weakref
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from bench.data.sensors import port_scan, probes
from edge_sdk import BundleError, Detector, Gateway, InputError, Notice, read_flows
from edge_sdk.flows.flow import json_lines
from edge_sdk.gateway import control_socket
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Forwarder
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Authority
from tests.gateways import START, Watched, configure, until


def connect(gateway, stack):
    client = stack.enter_context(socket.socket(socket.AF_UNIX))
    client.settimeout(60)
    client.connect(str(gateway.settings.socket_path))
    return client


def test_idle_clients_do_not_hide_a_running_gateway(tmp_path, monkeypatch):
    monkeypatch.setattr(control_socket, "_BRIEF_S", 60)
    with Watched(configure(tmp_path)) as gateway, ExitStack() as stack:
        for _ in range(20):
            connect(gateway, stack)
        assert gateway.ask("status")["name"] == "icu"
        with pytest.raises(InputError, match="already has 16 clients"):
            gateway.ask("subscribe")
        for _ in range(20):
            connect(gateway, stack)
        with pytest.raises(InputError, match="already has 16 clients"):
            gateway.ask("status")


def test_flows_that_the_socket_reads_while_the_gateway_stops_are_scored(tmp_path, monkeypatch):
    def send_and_stop(server):
        client.sendall(json_lines(port_scan(50, START)))
        stop(server)

    stop = control_socket.ControlSocket._stop
    monkeypatch.setattr(control_socket.ControlSocket, "_stop", send_and_stop)
    with ExitStack() as stack, Watched(configure(tmp_path)) as gateway:
        client = connect(gateway, stack)
        gateway.ask("status")  # by then, the earlier connection has been accepted
    assert sum(each.flows for each in gateway.incidents if each.state == "closed") == 50


@pytest.mark.parametrize("rest", [b"[" * 30_000 + b"]" * 30_000 + b"}", b"'"], ids=["deep", "torn"])
def test_a_request_that_cannot_be_read_gets_a_reply(tmp_path, rest):
    with Watched(configure(tmp_path)) as gateway, ExitStack() as stack:
        client = connect(gateway, stack)
        client.sendall(b'{"command": "show", "id": ' + rest + b"\n")
        assert "not a request" in json.loads(client.recv(4096))["message"]


def test_a_full_queue_still_takes_the_flows_of_known_and_then_of_costly_devices(tmp_path):
    devices = '[[device]]\nname = "desk"\naddress = "10.0.0.1"\n'
    devices += '[[device]]\nname = "pump"\naddress = "10.0.0.2"\ncriticality = "critical"\n'
    with Watched(configure(tmp_path, f"{devices}[limits]\nqueue_flows = 8")) as gateway:
        with gateway._database.atomic:  # detection stops at its next batch
            gateway.feed(probes(1, START))
            taken = [
                sum(map(gateway.submit, json_lines(probes(20, START, src_ip=source)).split()))
                for source in ("100.64.0.1", "10.0.0.1", "10.0.0.2")
            ]
        assert taken == [8, 2, 2]
        assert "faster than they could be scored (48 lost" in gateway.status().problems[0]


def test_a_slow_reader_misses_the_least_important_events(tmp_path):
    with Watched(configure(tmp_path)) as gateway:
        gateway.feed(port_scan(50, START))
    known = replace(gateway.incidents[0], unknown_source=False)
    cheap, noise = replace(known, cost=1), replace(known, cost=50, unknown_source=True)
    problem, received = Notice("disk", "it is full"), []
    forwarder = Forwarder("callback", received.append, health := Health())
    for event in cheap, problem, *[noise] * 2000, *[known] * 1022:
        forwarder.send(event)
    with forwarder:
        until(lambda: len(received) == 1024)
    assert received == [cheap, problem, *[known] * 1022]
    assert health.lost == {"slow reader": 2000}


def test_a_stopped_gateway_is_freed_without_the_garbage_collector(tmp_path):
    settings = configure(tmp_path, '[[input]]\nlog = "conn.log"')
    gc.disable()
    try:
        with Gateway.from_config(settings, on_incident=lambda _: None) as gateway:
            gateway.submit(json_lines(probes(1, START)))
            parts = gateway, gateway._detection, gateway._models.ensemble, gateway._database
            references = list(map(weakref.ref, parts))
        del gateway, parts
        assert [each() for each in references] == [None] * 4
    finally:
        gc.enable()


def test_a_deeply_nested_bundle_is_refused():
    payload = b"\x81\xa1x" + b"\x91" * 200_000 + b"\xc0"
    with pytest.raises(BundleError):
        Detector.from_bytes(sign_release(Authority.create("site").enrol("site"), 1, payload))


@pytest.mark.parametrize("line", [b"\n", b" \r\n"])
def test_a_gzip_of_empty_lines_is_refused(tmp_path, line):
    flows = json_lines(probes(3, START))
    (path := tmp_path / "flows.json.gz").write_bytes(gzip.compress(flows + line * 8_000_000))
    with pytest.raises(InputError, match="too short to be records"):
        list(read_flows(path))
