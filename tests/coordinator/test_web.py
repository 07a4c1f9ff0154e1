import os
import re
import signal
import socket
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import pytest

from coordinator.settings import load_settings
from coordinator.web import api_routes
from coordinator.web.app import serving
from edge_sdk.errors import InputError
from edge_sdk.protocol.messages import HeartbeatStatus
from tests.coordinator.services import Fleet
from tests.gateways import FEDWARD


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("web")) as fleet:
        fleet.start().join().all_run(1)
        yield fleet


def fetch(fleet, method, path, body=None, token=None):
    web, token = fleet.service.settings.web, fleet.service.token if token is None else token
    with closing(HTTPConnection(web.host, web.port)) as connection:
        connection.request(method, path, body, {"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize("token", ["", "wrong", "é"])
def test_everything_but_health_needs_the_token(fleet, token):
    assert fetch(fleet, "GET", "/health", token=token) == (200, '{"healthy":true}')
    paths = {(it.method, it.path.replace("{number}", "1")) for it in api_routes.routes}
    for method, path in paths - {("GET", "/health")} | {("GET", "/metrics")}:
        assert fetch(fleet, method, path, token=token)[0] == 401
    assert not fleet.get("status")["paused"]
    assert fleet.service.settings.token_file.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("GET", "/api/rounds?limit=0", None, 400, "limit"),
        ("GET", "/api/rounds/x", None, 400, "number"),
        ("GET", f"/api/rounds/{10**19}", None, 400, "number"),
        ("GET", "/api/releases/9", None, 404, "no record of release 9"),
        ("POST", "/api/approve", b'{"number": 1}', 409, "not waiting for approval"),
        ("POST", "/api/rollback", b'{"numbr": 1}', 400, "numbr"),
        ("POST", "/api/pause", b'{"\xff": 1}', 400, "error"),
        ("POST", "/api/pause", b" " * 100_000, 413, "size"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_an_error_that_names_the_cause(fleet, method, path, body, status, cause):
    answer = fetch(fleet, method, path, body)
    assert answer[0] == status
    assert cause in answer[1]


def test_lists_are_paged_newest_first(fleet):
    assert [each["id"] for each in fleet.get("rounds?limit=2&before=5")] == [4, 3]


def test_metrics_agree_with_the_api(fleet):
    fleet.gateways["a"].participant.report(HeartbeatStatus(inference_us=2.5, flows=7))
    fleet.until(lambda: fleet.get("gateways")[0]["status"]["flows"] == 7)
    lines = fetch(fleet, "GET", "/metrics")[1].splitlines()
    samples = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    assert all(re.fullmatch(r'\w+(\{(\w+="[^"]*",?)+})?', name) for name in samples)
    step = next(each for each in fleet.get("rounds") if each["step"])
    part = fleet.get(f"rounds/{fleet.get('rounds')[0]['id']}")["gateways"]["a"]
    expected = {
        'release{state="live"}': 1,
        'rounds_total{kind="train",state="finished"}': 4,
        'round_bytes_up{kind="train"}': step["bytes_up"],
        'round_stage_seconds{kind="train",stage="mask"}': step["stage_seconds"]["mask"],
        'gateway_release{gateway="a"}': 1,
        'gateway_inference_seconds{gateway="a"}': 2.5e-6,
        'gateway_bytes_down_total{gateway="a"}': fleet.get("gateways")[0]["bytes_down"],
        'gateway_stage_seconds{gateway="a",stage="share"}': part["stage_seconds"]["share"],
    }
    assert {name: float(samples[f"fedward_{name}"]) for name in expected} == expected


def test_metrics_keep_their_names_and_types(fleet):
    text = fetch(fleet, "GET", "/metrics")[1]
    types = dict(re.findall(r"^# TYPE fedward_(\w+) (\w+)$", text, re.M))
    counters = """refused_messages rounds gateway_flows gateway_incidents gateway_bytes_up
        gateway_bytes_down"""
    gauges = """paused problems ledger_entries release round_seconds round_participants
        round_bytes_up round_bytes_down round_stage_seconds gateway_online gateway_silent
        gateway_problem gateway_release gateway_inference_seconds gateway_stage_seconds"""
    expected = {f"{name}_total": "counter" for name in counters.split()}
    assert types.items() >= (expected | dict.fromkeys(gauges.split(), "gauge")).items()


def test_a_port_in_use_gets_one_clear_line(fleet):
    with pytest.raises(InputError, match=r"cannot listen on 127.0.0.1"), serving(fleet.service):
        pass


def test_an_empty_file_means_loopback_and_folders_beside_it(tmp_path, fedward):
    (path := tmp_path / "coordinator.toml").touch()
    settings = load_settings(path)
    assert (settings.web.listen, settings.broker.listen) == ("127.0.0.1", "127.0.0.1")
    assert settings.keys == tmp_path / "keys/coordinator"
    assert "no coordinator has run here" in fedward("coordinator", "status", path, status=1).stderr
    path.write_text("[Schedule]\nrest-hour = 1")
    with pytest.raises(InputError, match=r"schedule: .* did you mean `rest_hours`"):
        load_settings(path)


def test_ctrl_c_stops_the_daemon_and_its_broker_cleanly(tmp_path):
    with Fleet(tmp_path) as fleet:
        ports = fleet.start().service.settings.web.port, fleet.service.settings.broker.port
    command = [FEDWARD, "coordinator", fleet.toml]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as it:
        try:
            assert any("serving" in line for line in it.stderr)
            os.killpg(it.pid, signal.SIGINT)
            assert (it.wait(60), it.stderr.read()) == (0, "")
        finally:
            it.kill()
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()
