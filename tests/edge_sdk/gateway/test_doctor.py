import re
import shutil
import socket

import pytest

from bench.ward import WARD_BUNDLE, ward_flows, write_conn_log
from coordinator.fleet.embedded_broker import embedded_broker
from edge_sdk import Gateway
from edge_sdk.detect import runtime
from edge_sdk.errors import BundleError
from edge_sdk.flows.batches import in_time_order, select
from edge_sdk.gateway import doctor
from edge_sdk.gateway.doctor import run_checks
from edge_sdk.service.key_files import load_identity
from edge_sdk.trust.bundle_file import open_release, sign_release
from tests.brokers import find, free_ports, mosquitto
from tests.commands import fleet, run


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

    def check(broker, status):
        path = tmp_path / "gateway.toml"
        path.write_text(f'state = "state"\n[fleet]\nbroker = "{broker}"\nkeys = "keys/icu"')
        return outcomes(fedward("doctor", path, status=status))["broker"]

    with embedded_broker() as broker:
        assert check(broker, status=0) == "ok"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert check(f"mqtt://127.0.0.1:{deaf.getsockname()[1]}", status=1) == "FAIL"


def test_a_missing_ca_and_a_stale_login_get_their_own_advice(require, tmp_path, monkeypatch):
    require(find("mosquitto") and find("openssl"), "mosquitto or openssl is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(doctor, "_BROKER_S", 1)
    (port,) = free_ports(1)
    fleet("create", "ward")
    fleet("mosquitto", "127.0.0.1", "--port", port)

    def advice():
        return {it.subject: it.advice for it in run_checks(tmp_path / "gateway.toml")}["broker"]

    with mosquitto(tmp_path / "broker", port):
        fleet("invite", "icu")
        run("gateway", "join", "icu.invite")
        assert "reload it" in advice()
        (tmp_path / "keys/broker-ca.crt").unlink()
        assert "broker-ca.crt" in advice()


def test_a_lone_gateway_can_demand_a_signer_for_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fleet("create", "ward")
    path = tmp_path / "gateway.toml"
    path.write_text('state = "state"\nmodel = "model.fwb"\nmodel_authority = "keys/authority"')
    shutil.copy(WARD_BUNDLE, "model.fwb")
    with pytest.raises(BundleError, match="not signed by a coordinator"), Gateway.from_config(path):
        pass
    assert [it.subject for it in run_checks(path) if it.advice] == ["detector"]
    signer = load_identity(tmp_path / "keys/coordinator", "coordinator")
    payload = open_release(WARD_BUNDLE.read_bytes()).payload
    (tmp_path / "model.fwb").write_bytes(sign_release(signer, 7, payload))
    with Gateway.from_config(path):
        status = run("gateway", "status", path)
    assert re.search(r"^detectors +release 7$", status, re.M)
    assert re.search(r"eve.json: \d events? waiting", status)


def test_each_input_is_sampled(settings):
    def check(flows):
        write_conn_log(flows, settings.parent / "conn.log")
        (result,) = (each for each in run_checks(settings) if each.subject == "input")
        return result

    flows = select(ward_flows(1000), slice(900))
    answered = (flows["dst_packets"] > 0).mean()
    sound = check(in_time_order([flows, select(flows, slice(7))]))
    assert sound.found.endswith(f"900 flows, {answered:.0%} answered, 0% named, 7 duplicates")
    assert not sound.advice
    assert "one direction only" in check(flows | {"dst_packets": 0 * flows["dst_packets"]}).advice
    (settings.parent / "conn.log").write_text('{"event_type":"alert"}\n')
    (fault,) = (each for each in run_checks(settings) if each.advice)
    assert "'alert' events (1)" in fault.found
