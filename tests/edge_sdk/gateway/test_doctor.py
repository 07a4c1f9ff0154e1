import socket

import pytest

from bench.ward import WARD_BUNDLE, ward_flows, write_conn_log
from coordinator.fleet.embedded_broker import embedded_broker
from edge_sdk.detect import runtime
from edge_sdk.gateway.doctor import run_checks


def outcomes(result):
    lines = [line.split() for line in result.stdout.splitlines() if not line.startswith(" ")]
    return {subject: outcome for outcome, subject, *_ in lines}


@pytest.fixture
def settings(tmp_path):
    write_conn_log(ward_flows(1000), tmp_path / "conn.log")
    path = tmp_path / "gateway.toml"
    path.write_text(f'state = "state"\nmodel = "{WARD_BUNDLE}"\n[[input]]\nlog = "conn.log"\n')
    return path


def test_a_correct_set_up_passes(fedward, settings):
    found = outcomes(fedward("doctor", settings))
    assert set(found.values()) == {"ok"}
    assert found.keys() >= {"runtime", "keys", "input", "broker", "disk"}


def test_each_fault_is_named_with_its_remedy(fedward, settings):
    (settings.parent / "conn.log").write_text("not,a,flow,log\n1,2,3,4\n")
    (settings.parent / "state").touch()
    settings.write_text(
        f'{settings.read_text()}[fleet]\nbroker = "mqtt://127.0.0.1"\nkeys = "keys"'
    )
    result = fedward("doctor", settings, status=1)
    failed = {subject for subject, outcome in outcomes(result).items() if outcome == "FAIL"}
    assert failed == {"detector", "keys", "input", "broker", "disk"}
    assert result.stdout.count("To fix it") == 5
    assert result.stdout.count("no private.key") == 1


@pytest.mark.parametrize(
    ("lines", "subject", "cause"),
    [
        ('socket = "absent/gateway.sock"', "output", "absent is not a folder"),
        ('[[sink]]\nfile = "absent/eve.json"', "output", "absent is not a folder"),
        ('[[sink]]\nfile = "."', "output", "is a folder"),
        ('[[sink]]\nsyslog = "tls://127.0.0.1"\nca_file = "absent"', "output", "absent: No such"),
        ('[[input]]\nlog = "absent"', "input", "absent: No such"),
        ('leases = "absent"', "input", "absent: No such"),
        ('[learning]\nlabelled = "absent"', "input", "absent: No such"),
    ],
)
def test_every_path_is_checked(tmp_path, lines, subject, cause):
    (tmp_path / "gateway.toml").write_text(f'state = "state"\n{lines}')
    (fault,) = (each for each in run_checks(tmp_path / "gateway.toml") if each.advice)
    assert fault.subject == subject
    assert cause in fault.found


def test_a_runtime_that_cannot_learn_needs_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "CAN_BUILD", False)
    (tmp_path / "gateway.toml").write_text('state = "state"')
    (fault,) = (each for each in run_checks(tmp_path / "gateway.toml") if each.advice)
    assert fault.subject == "detector"


def test_the_check_connects_to_the_broker(fedward, tmp_path):
    fedward("fleet", "create", "ward", cwd=tmp_path)
    fedward("fleet", "request", "icu", cwd=tmp_path)
    fedward("fleet", "certify", "keys", cwd=tmp_path)

    def doctor(broker, status):
        path = tmp_path / "gateway.toml"
        path.write_text(f'state = "state"\n[fleet]\nbroker = "{broker}"\nkeys = "keys/icu"')
        return outcomes(fedward("doctor", path, status=status))["broker"]

    with embedded_broker() as broker:
        assert doctor(broker, status=0) == "ok"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert doctor(f"mqtt://127.0.0.1:{deaf.getsockname()[1]}", status=1) == "FAIL"
