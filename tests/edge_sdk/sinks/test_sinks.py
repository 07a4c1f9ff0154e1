import json
import re

import pytest
from msgspec.structs import replace

from bench.data.sensors import port_scan
from edge_sdk import Notice
from edge_sdk.detect.reasons import Reason
from edge_sdk.flows import Flow
from edge_sdk.flows.flow import json_lines
from edge_sdk.sinks.formats import FORMATS, Event, cef, community_id, eve, ocsf, text
from edge_sdk.sinks.outlets import Outlet
from edge_sdk.sinks.settings import Sink
from tests.gateways import START, write_model

HOSTILE = 'a|b=c\\d\n<1>1 "e"\r\x1b[2J\u2028\0 src=6.6.6.6'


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
    assert finding["finding_info"]["title"] == "scan from 10.20.9.9 to 10.20.0.13 on 100 ports"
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
    outlet = Outlet(Sink(path), most_bytes=5000)
    outlet.write([event])
    assert path.read_bytes().splitlines() == [b'{"torn', eve(event)]
    outlet.write([event] * 50)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2 * 5000


def test_icmp_without_a_reply_type_keeps_its_direction():
    # Computed with Corelight's `communityid` package, 1.5.0.
    for code, expected in {
        8: "1:qLS3G9qAYNcAlrVc56LD3Yv0kec=",
        10: "1:HOCKS+N+9MXlN/xbFAYEs8OhAlw=",
        13: "1:aMSPckqiwBaASevsfe7jy+zGgmo=",
        15: "1:qMYDUryyLnrIZKAQNgl7Ok8krxA=",
    }.items():
        assert (
            community_id(Flow(0, 0, "icmp", "10.0.0.9", 3, "10.0.0.1", code, 1, 1, 1, 1))
            == expected
        )


def test_ocsf_names_the_affected_device_and_alerts_on_an_incidents_first_report(event):
    closed = replace(event, about=replace(event.about, state="closed"))
    findings = [json.loads(ocsf(it)) for it in (event, closed, replace(closed, is_first=True))]
    assert [(it["activity_id"], it["is_alert"]) for it in findings] == [
        (1, True),
        (3, False),
        (1, True),
    ]
    assert findings[0]["device"] == {"type_id": 0, "name": "10.20.9.9", "ip": "10.20.9.9"}
    assert findings[0]["start_time"] == round(1000 * event.about.first) < findings[0]["end_time"]
    assert findings[0]["metadata"]["loggers"] == [{"name": "icu"}]


def test_detect_prints_findings_that_alert(tmp_path, fedward):
    (flows := tmp_path / "flows.json").write_bytes(json_lines(port_scan(100, START)))
    model = write_model(tmp_path / "model.fwb")
    finding = json.loads(fedward("detect", flows, "--model", model, "--format", "ocsf").stdout)
    assert (finding["activity_id"], finding["is_alert"]) == (1, True)


def test_each_field_has_one_type(event):
    top = [Reason("proto", "udp", "tcp", 1.0), Reason("dst_port", 23, None, 1.0)]
    about = replace(event.about, examples=[replace(event.about.examples[0], top=top)])
    for render, key in (eve, "fedward"), (ocsf, "unmapped"):
        words, number = json.loads(render(replace(event, about=about)))[key]["examples"][0]["top"]
        assert (words["value"], words["value_text"], words["usual_text"]) == (None, "udp", "tcp")
        assert (repr(number["value"]), number["usual"]) == ("23.0", None)


def test_an_event_that_cannot_be_formatted_costs_only_itself(event, tmp_path):
    outlet = Outlet(Sink(tmp_path / "eve.json"), most_bytes=10**6)
    (cause,) = outlet.write([replace(event, time=1e300), event])
    assert "cannot be formatted" in cause
    assert (tmp_path / "eve.json").read_bytes() == eve(event) + b"\n"
