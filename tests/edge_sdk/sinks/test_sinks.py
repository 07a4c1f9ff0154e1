import json
import re
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager

import pytest
from msgspec.structs import replace

from bench.data.sensors import port_scan
from edge_sdk import Detector, Notice
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.flows import Flow
from edge_sdk.incidents.triage import SitePolicy, Triage
from edge_sdk.sinks.formats import FORMATS, Event, cef, community_id, eve, ocsf, text
from edge_sdk.sinks.outlets import FileOutlet, Sink, SyslogOutlet
from tests.gateways import START, Watched, configure, lines_of, until, ward_model

HOSTILE = 'a|b=c\\d\n<1>1 "e"\r\x1b[2J\u2028\0 src=6.6.6.6'


@pytest.fixture(scope="module")
def event():
    batch = port_scan(100, START)
    opinions = Ensemble({"model": Detector(ward_model())}).score(batch)
    return Event(START + 0.25, "icu", Triage(SitePolicy()).take(batch, opinions)[0].incident)


@pytest.mark.parametrize(
    ("proto", "ends", "expected"),
    [  # From the baseline of Corelight's specification.
        ("tcp", ("128.232.110.120", 34855, "66.35.250.204", 80), "1:LQU9qZlK+B5F3KDmev6m5PMibrg="),
        ("tcp", ("66.35.250.204", 80, "128.232.110.120", 34855), "1:LQU9qZlK+B5F3KDmev6m5PMibrg="),
        ("udp", ("192.168.1.52", 54585, "8.8.8.8", 53), "1:d/FP5EW3wiY1vCndhwleRRKHowQ="),
        ("icmp", ("192.168.0.89", 8, "192.168.0.1", 0), "1:X0snYXpgwiv9TZtqg64sgzUn6Dk="),
        ("icmp", ("192.168.0.1", 0, "192.168.0.89", 8), "1:X0snYXpgwiv9TZtqg64sgzUn6Dk="),
    ],
)
def test_community_id(proto, ends, expected):
    assert community_id(Flow(0, 0, proto, *ends, 1, 1, 1, 1)) == expected


def test_eve_has_what_siems_need(event):
    line = json.loads(eve(event))
    assert line["timestamp"] == "2026-05-28T20:26:40.250000+0000"
    assert (line["event_type"], line["proto"], line["dest_ip"]) == ("alert", "TCP", "10.20.0.13")
    assert line["community_id"] == community_id(event.about.examples[0].flow)
    assert line["alert"]["category"] == "Detection of a Network Scan"
    assert (line["alert"]["severity"], line["alert"]["action"]) == (1, "allowed")
    assert 1_000_000 <= line["alert"]["signature_id"] < 2_000_000


def test_a_gateway_problem_is_an_alert_and_a_routine_notice_is_not():
    for severity, kind in ("medium", "alert"), ("info", "fedward"):
        assert json.loads(eve(Event(0, "icu", Notice("k", "m", severity))))["event_type"] == kind


def test_ocsf_has_its_required_fields(event):
    finding = json.loads(ocsf(replace(event, about=replace(event.about, state="closed"))))
    numbers = [finding[key] for key in ("class_uid", "category_uid", "activity_id", "type_uid")]
    assert numbers == [2004, 2, 3, 200_403]
    assert (finding["time"], finding["severity_id"]) == (1_780_000_000_250, 4)
    assert finding["finding_info"]["uid"] == event.about.id
    assert finding["finding_info"]["title"] == "scan from 10.20.9.9 to 10.20.0.13"
    assert finding["metadata"]["product"]["vendor_name"] == "fedward"


def test_text_from_the_network_stays_text(event):
    hostile = replace(event, about=replace(event.about, host=HOSTILE, class_=HOSTILE))
    for render in FORMATS.values():
        assert not re.search(rb"[\x00-\x1f]", render(hostile))
    assert len(text(hostile).decode().splitlines()) == 2
    assert str(hostile.about).isprintable()
    assert json.loads(eve(hostile))["fedward"]["host"] == HOSTILE

    *header, extension = re.match(
        r"((?:\\.|[^|\\])*)\|" * 7 + "(.*)", cef(hostile).decode()
    ).groups()
    assert header[6] == "8"
    pairs = re.findall(r"(\w+)=((?:\\.|[^=\\])*?)(?= \w+=|$)", extension)
    assert [value for key, value in pairs if key == "src"] == ["10.20.9.9"]
    assert dict(pairs)["shost"].startswith(r"a|b\=c\\d\n<1>1")


def test_a_file_is_bounded_and_survives_a_torn_line(event, tmp_path):
    (path := tmp_path / "eve.json").write_text('{"torn')
    outlet = FileOutlet(path, "eve", most_bytes=5000)
    outlet.write([event])
    assert path.read_bytes().splitlines() == [b'{"torn', eve(event)]
    for _ in range(50):
        outlet.write([event])
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2 * (5000 + len(eve(event)))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def rsyslog(require, tmp_path):
    """Its port, the file of what it has parsed, and a way to run it."""
    program = shutil.which("rsyslogd") or shutil.which("rsyslogd", path="/usr/sbin")
    require(program, "rsyslog is not installed")
    port, log, fields = (
        free_port(),
        tmp_path / "parsed.json",
        "pri-text hostname app-name msgid msg",
    )
    parsed = ",".join(f'\\"{field}\\":\\"%{field}:::json%\\"' for field in fields.split())
    (tmp_path / "rsyslog.conf").write_text(f"""
        module(load="imudp") module(load="imtcp")
        input(type="imudp" address="127.0.0.1" port="{port}" ruleset="r")
        input(type="imtcp" address="127.0.0.1" port="{port}" ruleset="r")
        template(name="t" type="string" string="{{{parsed},\\"at\\":%timereported:::date-unixtimestamp%}}\\n")
        ruleset(name="r") {{ action(type="omfile" file="{log}" template="t") }}
    """)  # noqa: E501

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    @contextmanager
    def running():
        command = [program, "-n", "-iNONE", "-f", tmp_path / "rsyslog.conf"]
        with subprocess.Popen(command) as server:
            try:
                until(listens)
                yield
            finally:
                server.kill()

    return port, log, running


def test_rsyslog_parses_each_field(event, rsyslog):
    port, log, running = rsyslog
    hostile = replace(event, about=replace(event.about, host=HOSTILE))
    with running():
        for scheme in "tcp", "udp":
            with closing(SyslogOutlet(Sink(syslog=f"{scheme}://127.0.0.1:{port}"))) as outlet:
                outlet.write([hostile])
        until(lambda: len(lines_of(log)) >= 2)
    expected = {"pri-text": "local0.err", "hostname": "icu", "app-name": "fedward"}
    expected |= {"msgid": "incident", "msg": cef(hostile).decode(), "at": int(START)}
    assert lines_of(log) == [expected, expected]


def test_a_sink_that_was_down_gets_its_incidents_later_even_after_a_restart(rsyslog, tmp_path):
    port, log, running = rsyslog
    settings = configure(tmp_path, f'[[sink]]\nsyslog = "tcp://127.0.0.1:{port}"\nformat = "eve"')

    def incidents():
        events = [json.loads(line["msg"])["fedward"] for line in lines_of(log)]
        return [(each["id"], each["state"]) for each in events if each["type"] == "incident"]

    with Watched(settings) as first:
        first.feed(port_scan(100, START))
        assert "is down" in first.notice("sink down").message
    with Watched(settings) as second:
        second.notice("sink down")
        with running():
            until(lambda: incidents() == [(each.id, each.state) for each in first.incidents])
            until(lambda: not second.status().problems)
    assert first.incidents


def test_tls_checks_the_servers_certificate(event, require, tmp_path):
    require(shutil.which("openssl"), "openssl is not installed")
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=siem -keyout key -out crt -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "crt", tmp_path / "key")
    received = []

    def serve():
        with pytest.raises(ssl.SSLError):
            listener.accept()
        with listener.accept()[0] as client:
            received.append(client.recv(65_536))
            client.recv(1)

    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as listener:
        (server := threading.Thread(target=serve, daemon=True)).start()
        url = f"tls://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(ssl.SSLCertVerificationError):
            SyslogOutlet(Sink(syslog=url)).write([event])
        with closing(SyslogOutlet(Sink(syslog=url, ca_file=tmp_path / "crt"))) as outlet:
            outlet.write([event])
        server.join(30)
    length, _, message = received[0].partition(b" ")
    assert int(length) == len(message)
    assert message.endswith(cef(event))
