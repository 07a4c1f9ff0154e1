from datetime import date

import numpy as np
import pytest
from msgspec.structs import replace

from bench.data.sensors import port_scan, probes, spoofed_flood
from edge_sdk import Detector
from edge_sdk.detect.bundle import Calibration
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.flows.batches import in_time_order
from edge_sdk.incidents.devices import Device, read_leases
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.triage import SitePolicy, Triage, TriageContext
from tests.edge_sdk.incidents.scripted import Scripted, calls, closed, merged, reports, texts
from tests.gateways import START, ward_model

PUMP = "aa:bb:cc:00:00:01"


@pytest.mark.parametrize("size", [1, 7, 4096])
@pytest.mark.parametrize("attack", [port_scan, spoofed_flood])
def test_an_attack_is_one_incident_however_it_is_batched(attack, size):
    panel = Ensemble({"model": Detector(ward_model())})
    (incident,) = closed(attack(600, START), size=size, opinions=panel.score)
    assert incident.action == "intrusion"
    assert incident.flows > 590
    assert incident.host == ("10.20.9.9" if attack is port_scan else "")
    assert incident.peers == ["10.20.0.13"]


def test_it_opens_on_the_first_flow_and_is_reported_a_few_times_within_its_budget():
    Scripted.explained = 0
    told = reports(port_scan(3000, START), size=1)
    assert [(each.state, each.flows) for each in told] == [
        ("opened", 1),
        ("updated", 10),
        ("updated", 100),
        ("updated", 1000),
        ("closed", 3000),
    ]
    assert len({each.id for each in told}) == 1
    assert Scripted.explained == 3
    assert told[-1].reason == (
        "10.20.9.9 opened 3,000 flagged flows to 10.20.0.13 on over 1,000 ports, within 3 seconds."
        " New port on 15 of the last 16 flows."
    )


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(("gap", "incidents"), [(599, 1), (601, 5)])
def test_it_closes_after_ten_quiet_minutes(gap, incidents, size):
    assert len(closed(probes(5, START, gap=gap, dst_port=np.arange(5)), size=size)) == incidents


def test_a_pattern_that_is_flagged_only_now_and_then_is_one_incident():
    assert len(closed(calls(200, START, 60, p=np.where(np.arange(200) % 60 == 9, 0.99, 0)))) == 1


def test_it_closes_when_time_passes_with_no_flow_at_all():
    triage, batch = Triage(SitePolicy(), live=True), probes(5, START)
    triage.take(batch, Scripted(batch))
    assert not triage.elapse(599)
    assert [finding.incident.state for finding in triage.elapse(2)] == ["closed"]


def test_a_file_from_an_earlier_day_keeps_its_incidents_apart():
    triage = Triage(SitePolicy())
    triage.take(later := probes(1, START + 1e6), Scripted(later))
    assert len(closed(probes(3, START, gap=700, dst_port=[1, 2, 3]), triage)) == 4


@pytest.mark.parametrize("size", [1, 4096])
def test_hosts_and_classes_stay_apart_but_a_wavering_class_does_not(size):
    batch = merged(
        *[
            port_scan(100, START, label=texts("flood", *["scan"] * 49)),
            calls(20, START + 60, 3, src_ip="10.20.9.9", label="brute force", dst_port=22, p=0.99),
            probes(20, START, gap=3, src_ip="10.20.9.8", dst_ip="10.0.0.1", dst_port=9999),
        ]
    )
    found = {(each.host, each.class_, each.flows) for each in closed(batch, size=size)}
    assert found == {
        ("10.20.9.9", "scan", 100),
        ("10.20.9.9", "brute force", 20),
        ("10.20.9.8", "scan", 20),
    }


def test_two_unknown_sources_that_scan_one_server_are_two_incidents():
    batch = port_scan(200, START, src_ip=texts("10.0.0.1", "10.0.0.2"))
    assert [(each.host, each.flows) for each in closed(batch)] == [
        ("10.0.0.1", 100),
        ("10.0.0.2", 100),
    ]


def test_a_flood_does_not_absorb_a_known_source_that_attacks_the_same_server():
    talk = probes(1, START - 5, src_packets=5, dst_packets=5, p=0.0)
    parts = [
        talk,
        spoofed_flood(500, START, p=0.99),
        probes(1, START + 0.01, label="flood", p=0.99),
    ]
    found = {each.host: each.flows for each in closed(in_time_order(parts))}
    assert found == {"": 500, "10.20.9.9": 1}


@pytest.mark.parametrize("size", [50, 4096])
def test_noise_from_unknown_sources_is_a_few_incidents_and_no_flow_is_lost(size):
    batch = spoofed_flood(3000, START, dst_port=np.arange(3000))
    batch["dst_ip"] = batch["src_ip"][::-1]
    incidents = closed(batch, size=size)
    assert len(incidents) == 9
    assert sum(each.flows for each in incidents) == 3000
    (noise,) = (each for each in incidents if each.kind == "noise")
    assert (noise.host, noise.severity) == ("", "medium")


def test_a_flood_does_not_hide_in_the_noise():
    noise = spoofed_flood(50, START)
    noise |= {"dst_ip": noise["src_ip"][::-1]}
    incidents = closed(merged(noise, spoofed_flood(900, START + 900, first_source=50)), size=200)
    assert [each.flows > 700 for each in incidents if each.peers == ["10.20.0.13"]] == [True]


def test_a_full_table_closes_the_least_important_and_says_so():
    devices = texts(*(f"10.20.1.{n}" for n in range(1, 41)))
    beacons = calls(80, START + 9, 1, src_ip=devices, dst_ip="203.0.113.9", p=0.5)
    targets = texts(*(f"10.9.0.{n}" for n in range(5)))
    strangers = probes(
        5, START, gap=1, src_ip=targets, dst_ip=targets[::-1], p=np.arange(5, 10) / 10
    )
    triage = Triage(SitePolicy(), most_open=2)
    told = reports(merged(strangers, beacons), triage)
    early = [each.p for each in told if each.state == "closed"][:3]
    assert (early, [(n.kind, n.count) for n in triage.notices]) == (
        [0.5, 0.6, 0.7],
        [("incident limit", 3)],
    )
    own = [(each.host, each.flows) for each in told if each.state == "closed"]
    assert {(device, 2) for device in devices} <= set(own)


@pytest.mark.parametrize("size", [1, 4096])
@pytest.mark.parametrize("answered", [True, False])
def test_a_scan_and_a_beacon_from_one_host_are_two_incidents(size, answered):
    sweep = texts(*(f"10.20.5.{n}" for n in range(200)))
    replies = {} if answered else {"dst_packets": 0, "dst_bytes": 0}
    beacon = calls(6, START + 5, 30, dst_ip="203.0.113.80", dst_port=443, p=0.99, **replies)
    scan = probes(200, START, gap=1, src_ip="10.20.1.1", dst_ip=sweep, dst_port=443)
    found = {each.class_: each for each in closed(merged(scan, beacon), size=size)}
    assert (set(found), found["beacon"].peers) == ({"scan", "beacon"}, ["203.0.113.80"])
    assert found["scan"].target.endswith(" hosts on tcp/443")


def test_referrals_past_the_budget_are_counted_and_otherwise_unchanged():
    p = np.array([0.1, 0.1, 0.1, 0.5])
    days = [
        probes(4, START + start, gap=700, p=p, dst_port=port + np.arange(4))
        for start, port in ((0, 1), (90_000, 5))
    ]
    triage = Triage(SitePolicy(referrals_a_day=2))
    found = [(each.action, each.severity) for each in closed(in_time_order(days), triage, size=1)]
    assert found == [("refer", "low")] * 8
    assert triage.counts.referrals_over_budget == 4


def test_a_referral_that_turns_into_an_alert_gives_its_place_back():
    batch = merged(probes(2, START, p=[0.1, 0.99]), probes(1, START + 700, p=0.1))
    triage = Triage(SitePolicy(referrals_a_day=1))
    told = [(each.state, each.action) for each in reports(batch, triage, size=1)]
    assert told[:2] == [("opened", "refer"), ("updated", "intrusion")]
    assert (told[-1], triage.counts.referrals_over_budget) == (("closed", "refer"), 0)


def test_one_flow_with_a_wrong_time_does_not_merge_the_incidents_after_it():
    batch = probes(5, START, gap=700, dst_port=np.arange(5))
    batch["ts"][1] = 4.1e9
    assert len(closed(batch)) == 4


def test_an_alert_with_an_unfaithful_explanation_is_referred_until_one_is_faithful():
    assert closed(probes(50, START, faithful=False), size=1)[0].action == "refer"
    assert closed(probes(50, START, faithful=np.arange(50) > 0), size=1)[0].action == "intrusion"


def test_a_budget_of_one_explanation_does_not_keep_an_attack_a_referral():
    batch = probes(200, START, p=np.where(np.arange(200) < 150, 0.3, 0.99))
    (incident,) = closed(batch, Triage(SitePolicy(), explanations=1), size=1)
    assert (incident.action, [each.p for each in incident.examples]) == ("intrusion", [0.99])


def test_the_faithfulness_floor_is_the_bundles():
    panel = Ensemble({"model": Detector(replace(ward_model(), faithfulness_floor=1.0))})
    assert closed(port_scan(100, START), opinions=panel.score)[0].action == "refer"


def test_a_floor_from_generated_attacks_holds_back_no_labelled_class():
    model = replace(ward_model(), faithfulness_floor=1.0, generated=("beacon",))
    ensemble = Ensemble({"model": Detector(model)})
    assert closed(port_scan(100, START), opinions=ensemble.score)[0].action == "intrusion"


def test_a_novel_flow_is_referred_and_never_an_alert():
    batch = probes(500, START, p=0.001, novel=True)
    (incident,) = closed(batch)
    assert (incident.action, incident.novel) == ("refer", True)
    assert incident.title.startswith("suspicious traffic from 10.20.9.9")


def test_the_entropy_gate_refers_the_least_certain_share():
    batch = probes(1000, START, p=np.geomspace(1e-8, 0.04, 1000))
    assert not closed(batch)
    (incident,) = closed(batch, coverage=0.9)
    assert incident.action == "refer"
    assert 90 <= incident.flows <= 100


@pytest.mark.parametrize("address", ["10.20.9.9", "10.20.0.13", "10.20.9.0/24"])
def test_criticality_at_either_end_sets_the_cost_of_a_miss(address):
    batch = probes(3, START, p=0.02)
    assert not closed(batch, device=(Device("kiosk", address="10.1.1.1", criticality="critical"),))
    (incident,) = closed(batch, device=(Device("pump", address=address, criticality="critical"),))
    assert (incident.action, incident.cost) == ("refer", 1.0)


@pytest.mark.parametrize(
    ("parts", "covers"),
    [
        ({"host": "10.20.9.9"}, True),
        ({"host": "10.20.0.0/16", "port": 80, "class_": "scan"}, True),
        ({"host": "AA-BB-CC-00-00-01", "peer": "10.20.0.13"}, True),
        ({"host": "pump"}, True),
        ({"host": "10.20.9.9", "until": date.today()}, True),
        ({"host": "10.20.9.9", "until": date(2020, 1, 1)}, False),
        ({"host": "10.20.9.9", "port": 81}, False),
        ({"host": "10.20.9.9", "class_": "flood"}, False),
        ({"host": "::/0"}, False),
        ({"peer": "10.20.9.9"}, False),
    ],
)
def test_the_allow_list_suppresses_and_counts(parts, covers):
    triage = Triage(SitePolicy(device=(Device("pump", mac=PUMP),), allow=(Rule("why", **parts),)))
    assert bool(closed(probes(9, START, src_mac=PUMP), triage)) != covers
    assert triage.counts.suppressed == ({"why": 9} if covers else {})


@pytest.mark.parametrize(
    ("column", "host"), [("src_mac", PUMP), ("device", "serial 7"), ("", PUMP)]
)
def test_a_new_address_does_not_change_who_a_device_is(column, host):
    addresses = texts("10.0.0.1", "10.0.0.2")
    batch = probes(2, START, gap=300, src_ip=addresses, **({column: host} if column else {}))
    triage = Triage(SitePolicy())
    if not column:
        triage.use(TriageContext(SitePolicy(), leases=dict.fromkeys(addresses, PUMP)))
    (incident,) = closed(batch, triage)
    assert (incident.host, incident.sources) == (host, list(addresses))


def test_hosts_behind_a_router_are_not_taken_for_one_device():
    addresses = texts("10.0.0.1", "10.0.0.2", "10.0.0.3")
    batch = probes(3, START, gap=60, src_ip=addresses, src_mac=PUMP)
    assert [each.host for each in closed(batch)] == list(addresses)


@pytest.mark.parametrize(
    "text",
    [
        f"1780000000 {PUMP} 10.0.0.7 pump *\n",
        f"address,hwaddr,client_id\n10.0.0.7,aa:bb:cc:00:00:09,,\n10.0.0.7,{PUMP.upper()},,\n",
        f'"hwaddr"; "expire"; "address"\r"{PUMP}"; "1780000000"; "10.0.0.7"\r',
        f"lease 10.0.0.6 {{\n}}\nlease 10.0.0.7 {{\n  ends never;\n  hardware ethernet {PUMP};\n}}",
    ],
)
def test_leases_are_read(text):
    assert read_leases(text) == {"10.0.0.7": PUMP}


def test_of_two_detectors_the_higher_p_counts():
    blind = Detector(replace(ward_model(), calibration=Calibration(0, -9)))
    alone = closed(port_scan(99, START), opinions=Ensemble({"own": Detector(ward_model())}).score)
    assert not closed(port_scan(99, START), opinions=Ensemble({"fleet": blind}).score)
    for pair in (blind, Detector(ward_model())), (Detector(ward_model()), blind):
        panel = Ensemble(dict(zip(("fleet", "own"), pair, strict=True)))
        assert closed(port_scan(99, START), opinions=panel.score) == alone
