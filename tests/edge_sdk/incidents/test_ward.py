"""From flows to worded incidents on a learned synthetic ward, with a real detector."""

from functools import cache

import numpy as np
import pytest

from bench.data.sensors import port_scan, probes
from bench.ward import DEVICE_NAMES, WARD_BUNDLE, ward_flows
from edge_sdk import Detector
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.stored import decode_baseline, encode_baseline
from edge_sdk.flows.batches import chunks, select
from edge_sdk.incidents.devices import Device
from tests.edge_sdk.incidents.scripted import calls, closed, merged, texts

PUMP, MONITOR, DESK = "10.20.1.12", "10.20.2.12", "10.20.4.11"
DNS, BROKER, RECORDS = "10.20.0.10", "10.20.0.12", "10.20.0.13"
DEVICES = tuple(Device(name, address=address) for address, name in DEVICE_NAMES.items())


@cache
def ward():
    """A stored baseline of some hours, the next hour's flows, and when those begin."""
    flows = ward_flows(40_000)
    flows = select(flows, (flows["label"] == "benign") & (flows["dst_ip"] != "203.0.113.40"))
    now = flows["ts"][-1] - 3600
    baseline = Baseline()
    for batch in chunks(select(flows, flows["ts"] < now)):
        baseline.assess(batch)
    baseline.end_learning()
    return encode_baseline(baseline), select(flows, flows["ts"] >= now), now


def incidents(*batches):
    ensemble = Ensemble({"model": Detector.load(WARD_BUNDLE)}, decode_baseline(ward()[0]))
    return closed(merged(*batches), opinions=ensemble.score, size=500, device=DEVICES)


@pytest.fixture
def hour():
    return {name: column.copy() for name, column in ward()[1].items()}


@pytest.fixture
def now():
    return ward()[2]


def test_an_ordinary_hour_is_quiet(hour):
    assert incidents(hour) == []


def test_a_broker_that_refuses_its_pumps_is_one_outage(hour, now):
    down = (hour["dst_ip"] == BROKER) & (hour["ts"] > now + 600) & (hour["ts"] < now + 1500)
    refused = {"dst_ip": BROKER, "dst_port": 8883, "dst_packets": 1, "dst_bytes": 40}
    retries = [
        probes(90, now + 600 + n / 3, gap=10, src_ip=f"10.20.1.{10 + n}", src_bytes=60, **refused)
        for n in range(24)
    ]
    (outage,) = incidents(select(hour, ~down), *retries)
    assert (outage.title, outage.action) == (f"outage of {BROKER}", "refer")
    assert outage.reason.startswith(f"{BROKER} stopped answering on tcp/8883 at ")


def test_a_server_that_moves_is_one_incident(hour, now):
    moved = (hour["dst_ip"] == RECORDS) & (hour["dst_port"] == 2575) & (hour["ts"] > now + 600)
    hour["dst_ip"][moved] = "10.20.0.77"
    (move,) = incidents(hour)
    assert "and 10 more began to call 10.20.0.77 on tcp/2575" in move.reason
    assert move.action == "refer"


def test_a_new_pump_a_laptop_a_visit_and_a_silence_are_four_different_incidents(hour, now):
    pump = select(hour, hour["src_ip"] == PUMP)
    pump["src_ip"][:] = "10.20.1.99"
    laptop = calls(2, now + 100, src_ip="10.20.7.7", dst_ip="10.20.0.14", dst_port=8080)
    visit = calls(1, now + 900, src_ip=DESK, dst_ip="10.20.1.20", dst_port=443)
    others = select(hour, (hour["src_ip"] != MONITOR) | (hour["ts"] < now + 300))
    found = {each.host: each for each in incidents(others, pump, laptop, visit)}
    assert set(found) == {"10.20.1.99", "10.20.7.7", "desk 2", "monitor 3"}
    assert found["10.20.1.99"].title == "arrival of 10.20.1.99"
    assert BROKER in found["10.20.1.99"].reason
    assert "began to call 10.20.0.14 on tcp/8080" in found["10.20.7.7"].reason
    assert "began to call infusion pump 11 (10.20.1.20) on tcp/443" in found["desk 2"].reason
    assert found["monitor 3"].reason.startswith(f"monitor 3 ({MONITOR}) went silent at ")
    assert found["monitor 3"].severity == "low"


def test_a_silent_subnet_is_one_incident(hour, now):
    is_monitor = np.char.startswith(hour["src_ip"].astype(str), "10.20.2.")
    (silence,) = incidents(select(hour, ~is_monitor | (hour["ts"] < now + 300)))
    assert (silence.kind, len(silence.scope.events)) == ("silent", 12)
    assert "They are all in 10.20.2.0/24" in silence.reason


def test_remote_desktop_from_the_internet_and_file_sharing_between_pumps_are_high(hour, now):
    rdp = calls(1, now + 60, src_ip="198.51.100.7", dst_ip=MONITOR, dst_port=3389, duration=900.0)
    rdp |= {"src_packets": np.array([9000]), "dst_packets": np.array([12_000])}
    rdp |= {"src_bytes": np.array([900_000]), "dst_bytes": np.array([9_000_000])}
    sizes = {"src_packets": 300, "dst_packets": 200, "src_bytes": 260_000, "dst_bytes": 30_000}
    smb = calls(1, now + 99, src_ip=PUMP, dst_ip="10.20.1.22", dst_port=445, duration=12.0, **sizes)
    found = {each.devices[0]: each for each in incidents(hour, rdp, smb)}
    assert {name: each.severity for name, each in found.items()} == {
        "monitor 3": "high",
        "infusion pump 3": "high",
    }
    assert found["monitor 3"].title == (
        f"remote access from 198.51.100.7 to monitor 3 ({MONITOR}) on tcp/3389"
    )
    assert "accepted a first inbound connection from 198.51.100.7" in found["monitor 3"].reason


def test_a_flood_names_its_main_victim_and_port(hour, now):
    lookup = {"proto": "udp", "src_ip": PUMP, "dst_port": 53, "dst_packets": 1, "dst_bytes": 150}
    flood = probes(3000, now + 60, gap=0.002, dst_ip=DNS, src_bytes=70, **lookup)
    (incident,) = incidents(hour, flood)
    assert incident.title == f"flood from infusion pump 3 to {DNS} on udp/53"
    assert "usually" not in incident.reason


def test_a_beacon_does_not_hide_in_its_devices_scan(hour, now):
    sweep = texts(*(f"10.21.{n // 250}.{n % 250}" for n in range(1800)))
    scan = probes(1800, now, gap=1, src_ip=PUMP, dst_ip=sweep, dst_port=443)
    beacon = calls(6, now + 50, src_ip=PUMP, dst_ip="203.0.113.80", dst_port=443)
    first, second = sorted(incidents(hour, scan, beacon), key=lambda each: -each.importance)
    assert (first.class_, first.peers, second.class_) == ("beacon", ["203.0.113.80"], "scan")


def test_many_new_devices_at_once_are_one_incident_and_each_scan_is_another(hour, now):
    delivery = texts(*(f"10.30.0.{n}" for n in range(1, 41)))
    scans = [port_scan(200, now + 2000, src_ip=each, dst_ip=RECORDS) for each in delivery[:2]]
    found = incidents(hour, calls(40, now, 10, src_ip=delivery), *scans)
    assert sorted((each.class_, len(each.devices)) for each in found) == [
        ("new device", 40),
        ("scan", 1),
        ("scan", 1),
    ]


def test_a_beacon_is_one_incident_that_says_what_the_device_used_before(hour, now):
    beacon = calls(11, now + 60, src_ip=PUMP, dst_ip="203.0.113.80", dst_port=443)
    (incident,) = incidents(hour, beacon)
    assert (incident.class_, incident.action) == ("beacon", "intrusion")
    assert (
        f"infusion pump 3 ({PUMP}) began to call 203.0.113.80 (no name) on tcp/443,"
        " every 5 minutes. This is a first contact with the Internet."
    ) in incident.changes
    assert " hours it had used only " in incident.reason


def test_a_sweep_that_takes_hours_is_one_incident(now):
    targets = texts(*(f"10.20.9.{n}" for n in range(1, 121)))
    sweep = probes(120, now, gap=120, src_ip=PUMP, dst_ip=targets, dst_port=9100)
    assert [each.class_ for each in incidents(sweep) if each.kind == "attack"] == ["scan"]
