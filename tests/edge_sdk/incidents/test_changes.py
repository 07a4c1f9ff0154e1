"""One cause is one incident. The baseline is real, and the detector's opinions are scripted."""

from datetime import date

import numpy as np
import pytest

from bench.data.sensors import probes, spoofed_flood
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import Standing
from edge_sdk.devices.findings import Suspect
from edge_sdk.devices.identity import DeviceEvent
from edge_sdk.devices.stored import decode_baseline, encode_baseline
from edge_sdk.flows.flow import json_lines, parse_flow
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.devices import Device
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.rulings import Ruling
from edge_sdk.incidents.triage import REPEATS, SitePolicy, Triage, TriageContext
from tests.edge_sdk.incidents.scripted import Scripted, calls, closed, merged, reports, texts
from tests.gateways import START

HOUR, DAY = 3600, 86_400
PUMPS = texts("10.20.1.1", "10.20.1.2", "10.20.1.3")
CLOUD, ELSEWHERE = "203.0.113.80", "198.51.100.9"


def learned(*more, **columns):
    """Three pumps that have not been watched for long enough to be missed."""
    baseline = Baseline()
    baseline.assess(merged(calls(12, START - 3 * DAY, 2 * HOUR, src_ip=PUMPS, **columns), *more))
    baseline.end_learning()
    return baseline


def standing(baseline, peer):
    pump = baseline.catalogue.devices.by_address[PUMPS[0]]
    return next(b.standing for b in baseline.behaviours_of(pump) if b.peer.startswith(peer[:7]))


@pytest.mark.parametrize("size", [1, 4096])
def test_a_change_is_said_once_and_its_later_flows_are_counted(size):
    triage = Triage(SitePolicy())
    batch = calls(30, START, HOUR, dst_ip=CLOUD, dst_port=443)
    (change,) = closed(batch, triage, baseline=learned(), size=size)
    assert (change.kind, change.action, change.severity) == ("change", "refer", "low")
    assert (change.flows, triage.counts.suppressed) == (25, {REPEATS: 5})
    assert change.reason.startswith(
        f"10.20.1.1 began to call {CLOUD} (no name) on tcp/443, every 60 minutes."
        " This is a first contact with the Internet. In "
    )
    assert change.reason.endswith("it had used only 10.20.0.12.")


@pytest.mark.parametrize(
    ("count", "columns", "class_"),
    [
        (1, {"src_packets": 700_000, "src_bytes": 10**9}, "exfiltration"),
        (1, {"src_packets": 200_000, "src_bytes": 8 * 10**6, "dst_packets": 0}, "flood"),
        (3, {"dst_ip": CLOUD, "src_packets": 1500, "src_bytes": 2 * 10**6}, "exfiltration"),
        (6, {"dst_ip": CLOUD}, "beacon"),
    ],
)
def test_an_evident_pattern_is_referred_though_the_detector_passes_it(count, columns, class_):
    (found,) = closed(calls(count, START, 3 * HOUR, **columns), baseline=learned())
    assert (found.class_, found.action, found.severity) == (class_, "refer", "medium")
    assert (found.p, found.cost) == (0, 2.5)


def test_a_few_times_the_usual_volume_is_no_pattern():
    assert closed(calls(1, START, src_packets=2000, src_bytes=3 * 10**6), baseline=learned()) == []


@pytest.mark.parametrize(
    ("peer", "port", "severity"),
    [(CLOUD, 443, "low"), (CLOUD, 4444, "medium"), (PUMPS[1], 80, "medium")],
)
def test_an_odd_internet_port_or_a_devices_first_caller_is_worse(peer, port, severity):
    (change,) = closed(calls(1, START, dst_ip=peer, dst_port=port), baseline=learned())
    assert (change.kind, change.severity) == ("change", severity)


def test_a_reason_names_its_device_once():
    batch = calls(2, START, dst_ip=texts(CLOUD, ELSEWHERE), dst_port=443)
    (change,) = closed(batch, baseline=learned())
    assert change.reason.startswith(
        f"10.20.1.1 began to call {CLOUD} (no name) on tcp/443. This is a first contact with the"
        f" Internet. It also began to call {ELSEWHERE} (no name) on tcp/443. In "
    )


def test_a_slow_scan_whose_first_probes_get_another_class_is_one_incident():
    probe = {"src_packets": 1, "dst_packets": 0, "dst_bytes": 0, "dst_port": 22, "p": 0.99}
    targets = texts(*(f"10.20.5.{n}" for n in range(1, 41)))
    labels = texts(*["remote access"] * 10, *["scan"] * 30)
    batch = calls(40, START, 90, dst_ip=targets, label=labels, **probe)
    (scan,) = closed(batch, baseline=learned(), size=1)
    assert (scan.class_, scan.flows, "began" in scan.reason) == ("scan", 40, False)


@pytest.mark.parametrize(("name", "severity"), [("", "medium"), ("cdn.other.example", "low")])
def test_a_bare_address_is_worse_at_a_device_that_looks_up_its_servers(name, severity):
    own = calls(3, START - 3 * DAY, 2 * HOUR, dst_ip=CLOUD, dst_port=443)
    baseline = learned(own | {"dst_name": texts(*["api.vendor.example"] * 3)}, dst_name="")
    batch = calls(1, START, HOUR, dst_ip=ELSEWHERE, dst_port=80) | {"dst_name": texts(name)}
    (change,) = closed(batch, Triage(SitePolicy()), baseline=baseline)
    assert (change.kind, change.severity) == ("change", severity)


@pytest.mark.parametrize("size", [1, 4096])
def test_a_devices_changes_within_a_day_are_one_incident(size):
    batch = calls(
        4,
        START,
        10 * HOUR,
        dst_ip=texts(*(f"{n}.1.1.1" for n in range(1, 5))),
        dst_port=[1, 2, 3, 4],
    )
    assert [len(each.changes) for each in closed(batch, baseline=learned(), size=size)] == [3, 1]


@pytest.mark.parametrize("p", [0, 0.99])
def test_the_same_change_at_several_devices_is_one_incident(p):
    batch = calls(3, START, 10 * HOUR, src_ip=PUMPS, dst_ip=CLOUD, p=p)
    (incident,) = closed(batch, baseline=learned())
    assert (incident.devices, len(incident.changes)) == (list(PUMPS), 1)


def test_a_server_that_moves_to_several_addresses_is_one_incident():
    batch = calls(3, START, HOUR, src_ip=PUMPS, dst_ip=texts("8.1.1.1", "9.1.1.1", "11.1.1.1"))
    (incident,) = closed(batch, baseline=learned(dst_ip=CLOUD))
    assert len(incident.changes) == 3


def test_an_open_change_comes_to_list_all_of_its_devices_in_few_updates():
    pumps = texts(*(f"10.20.1.{n}" for n in range(1, 25)))
    usual = calls(24 * 24, START, 12.5, src_ip=np.tile(pumps, 24))
    update = calls(24, START + 2 * HOUR, 10, src_ip=pumps, dst_ip=CLOUD, dst_port=443)
    batch = merged(usual, update, calls(1, START + 2.2 * HOUR))
    told = reports(batch, baseline=Baseline(period_s=HOUR), size=8)
    while_open = [it for it in told if it.kind == "change" and it.state != "closed"]
    assert len(while_open[-1].devices) == 24
    assert len(while_open) <= 9


def test_one_devices_suspicious_change_stays_out_of_an_update_of_many():
    update = calls(3, START, 10, src_ip=PUMPS, dst_ip=CLOUD, dst_port=443)
    odd = calls(2, START + 600, src_ip=PUMPS[0], dst_ip="9.1.1.1", dst_port=6667, p=[0, 0.99])
    later = calls(1, START + 1200, src_ip=PUMPS[0], dst_port=8080)
    found = closed(merged(update, odd, later), baseline=learned(), size=1)
    assert sorted((it.kind, it.flows) for it in found) == [("attack", 3), ("change", 3)]


@pytest.mark.parametrize("size", [1, 4096])
def test_a_six_hourly_beacon_is_one_incident_that_is_raised(size):
    baseline, p = learned(), np.array([0, 0.3, 0.99, 0, *[0.99] * 16])
    told = reports(calls(20, START, 6 * HOUR, dst_ip=CLOUD, p=p), baseline=baseline, size=size)
    assert len({each.id for each in told}) == 1
    assert [(each.state, each.severity) for each in told[:3]] == [
        ("opened", "low"),
        ("updated", "medium"),
        ("updated", "high"),
    ]
    assert (told[-1].flows, told[-1].kind) == (20, "attack")
    assert baseline.catalogue.table.rows["convicted"].sum() == 1


def test_an_attack_never_hides_in_an_incident_about_another_peer():
    change = calls(1, START, dst_ip=CLOUD, dst_port=443)
    beacon = calls(3, START + 600, dst_ip=ELSEWHERE, dst_port=443, p=0.99)
    found = {each.kind: each.peers for each in closed(merged(change, beacon), baseline=learned())}
    assert found == {"change": [CLOUD], "attack": [ELSEWHERE]}


@pytest.mark.parametrize("size", [1, 4096])
def test_a_scan_whose_first_flows_are_only_changes_is_one_incident(size):
    sweep = texts(*(f"10.20.5.{n}" for n in range(200)))
    p = np.where(np.arange(200) < 3, 0, 0.99)
    batch = probes(200, START, gap=0.5, src_ip=PUMPS[0], dst_ip=sweep, p=p)
    (scan,) = closed(batch, baseline=learned(), size=size)
    assert (scan.class_, scan.flows, scan.scope.networks) == ("scan", 200, ("10.20.5.0/24",))


def with_finding():
    infected = calls(5, START - 2 * DAY, dst_ip=CLOUD)
    baseline = learned(infected)
    examples = [parse_flow(json_lines(infected).splitlines()[0])]
    baseline.add_finding(Suspect(PUMPS[0], "a beacon", 5, 0, 0, CLOUD, 1, "tcp/8883", 1, examples))
    return baseline


def test_a_standing_finding_is_one_incident_however_long_it_goes_on():
    (finding,) = closed(calls(40, START, 3 * HOUR, dst_ip=CLOUD), baseline=with_finding())
    assert (finding.title, finding.peers) == ("standing finding on 10.20.1.1", [CLOUD])


def with_events(baseline, triage, *events):
    baseline.catalogue.devices.events += events
    return closed(calls(1, START), triage, baseline=baseline)


def test_a_takeover_is_medium_and_an_added_home_network_is_a_notice():
    baseline, triage = learned(), Triage(SitePolicy())
    pump, mac = baseline.catalogue.devices.by_address[PUMPS[1]], "02:00:00:00:06:66"
    takeover = DeviceEvent("takeover", START, pump, mac, address=pump.address)
    network = DeviceEvent("network", START, None, "198.18.0.0/24")
    (incident,) = with_events(baseline, triage, takeover, takeover, network)
    assert incident.severity == "medium"
    assert incident.reason == f"10.20.1.2 had its address taken over by another MAC address, {mac}."
    assert [each.kind for each in triage.notices] == ["home network"]

    ruling = Ruling(incident.id, Answer("benign"), incident.scope)
    triage.use(TriageContext(SitePolicy(), rulings=[ruling]))
    assert not with_events(baseline, triage, takeover)
    assert with_events(baseline, triage, takeover._replace(detail="02:00:00:00:07:77"))


def test_internet_outages_at_one_time_are_one_incident():
    servers = texts(CLOUD, ELSEWHERE)
    baseline = learned(calls(120, START - 2 * DAY, 1200, src_ip=PUMPS, dst_ip=servers))
    unanswered = {"dst_packets": 0, "dst_bytes": 0, "src_ip": PUMPS, "dst_ip": servers}
    (outage,) = closed(calls(90, START, 20, **unanswered), baseline=baseline)
    assert outage.title == "outage of 203.0.113.0/24 and 198.51.100.0/24"


@pytest.mark.parametrize(("size", "kinds"), [(44, []), (1400, ["attack"])])
def test_retries_to_a_known_server_are_no_attack_unless_they_carry_data(size, kinds):
    retries = probes(90, START, gap=1, src_ip=PUMPS[0], dst_ip="10.20.0.12", dst_port=8883)
    found = closed(retries | {"src_bytes": np.full(90, size)}, baseline=learned())
    assert [each.kind for each in found] == kinds


def test_an_allowed_change_is_reported_if_it_outlasts_its_rule():
    baseline, allow = learned(), (Rule("a trial", peer=CLOUD),)
    assert not closed(calls(2, START, dst_ip=CLOUD), baseline=baseline, allow=allow)
    assert closed(calls(1, START + 900, dst_ip=CLOUD), baseline=baseline)


def test_a_device_keeps_its_name_when_its_address_changes():
    macs = texts(*(f"02:00:00:00:00:0{n}" for n in range(3)))
    moved = calls(1, START, src_ip="10.20.1.200", src_mac=macs[0], dst_ip=CLOUD)
    visit = calls(1, START + 2 * DAY, src_ip=ELSEWHERE, dst_ip="10.20.1.200")
    named = (Device("pump 1", address=PUMPS[0]),)
    found = closed(merged(moved, visit), baseline=learned(src_mac=macs), device=named)
    assert [(each.devices, each.addresses) for each in found] == [(["pump 1"], ["10.20.1.200"])] * 2


def test_spoofed_sources_are_no_changes_of_their_targets():
    noise = spoofed_flood(600, START, dst_ip=PUMPS, p=0.0)
    noise["src_ip"] = texts(*(f"100.{n % 250}.{n // 250}.1" for n in range(600)))
    found = closed(noise, baseline=learned())
    assert [(each.host, each.flows) for each in found] == [("", 200)] * 3
    assert {each.title for each in found} == {"change at many sources"}


def answered(verdict, batch, baseline, widening=None, devices=()):
    """A triage in which the one incident of `batch` has been answered."""
    (incident,) = closed(batch, baseline=baseline, device=devices)
    scope = incident.scope.widened(widening) if widening else incident.scope
    policy, answer = SitePolicy(device=devices), Answer(verdict, until=date.today())
    triage = Triage(policy)
    triage.use(TriageContext(policy, rulings=[Ruling(incident.id, answer, scope)]))
    return triage


def test_a_benign_answer_makes_a_change_known_until_it_is_undone():
    baseline = learned()
    triage = answered("benign", calls(1, START, dst_ip=CLOUD), baseline)
    assert not closed(calls(1, START + 300, dst_ip=CLOUD), triage, baseline=baseline)
    assert standing(baseline, CLOUD) is Standing.KNOWN
    triage.use(TriageContext(SitePolicy()))
    assert triage.prepare(baseline) == 1
    assert closed(calls(1, START + 600, dst_ip=CLOUD), triage, baseline=baseline)
    assert standing(baseline, CLOUD) is Standing.NEW


def test_undoing_an_answer_restores_a_finding_even_after_a_restart():
    baseline = with_finding()
    triage = answered("benign", calls(1, START, dst_ip=CLOUD), baseline)
    assert not closed(calls(1, START + 300, dst_ip=CLOUD), triage, baseline=baseline)
    assert not baseline.findings
    baseline = decode_baseline(encode_baseline(baseline))
    triage.use(TriageContext(SitePolicy()))
    triage.prepare(baseline)
    (finding,) = closed(calls(1, START + 600, dst_ip=CLOUD), triage, baseline=baseline)
    assert finding.title == "standing finding on 10.20.1.1"
    assert list(baseline.findings.values()) == ["a beacon"]


@pytest.mark.parametrize(("gap", "is_covered"), [(30, True), (2, False)])
def test_an_early_answer_covers_a_beacons_own_rate_and_not_ten_times_that(gap, is_covered):
    baseline = learned()
    triage = answered("allow", calls(5, START, 30, src_ip=PUMPS[0], dst_ip=CLOUD), baseline)
    later = calls(3600 // gap, START + 300, gap, src_ip=PUMPS[0], dst_ip=CLOUD)
    found = closed(later, triage, baseline=baseline)
    assert any("tenfold" in each.reason for each in found) != is_covered


def test_an_attack_answer_makes_a_changes_later_flows_intrusions():
    baseline = learned()
    triage = answered("attack", calls(1, START, dst_ip=CLOUD), baseline)
    (incident,) = closed(calls(1, START + 300, dst_ip=CLOUD), triage, baseline=baseline)
    assert incident.action == "intrusion"


@pytest.mark.parametrize(
    ("later", "widening", "is_covered"),
    [
        ({}, None, True),
        ({"dst_ip": "11.1.1.1"}, None, False),
        ({"dst_port": 443}, None, False),
        ({"dst_port": 443}, "ports", True),
        ({"src_bytes": 10**6}, None, False),
        ({"src_ip": PUMPS[1]}, None, False),
        ({"src_ip": PUMPS[1]}, "type", True),
        ({"src_ip": PUMPS[2]}, "type", False),
        ({"src_ip": PUMPS[2]}, "site", True),
        ({"src_ip": PUMPS[2], "dst_ip": "11.1.1.1"}, "site", False),
    ],
)
def test_an_answer_covers_what_the_analyst_saw(later, widening, is_covered):
    baseline, seen = learned(), {"p": 0.5, "label": "brute force"}
    devices = tuple(Device(each, address=each, type="aab"[n]) for n, each in enumerate(PUMPS))
    batch = calls(2, START, dst_ip=texts(CLOUD, ELSEWHERE), **seen)
    triage = answered("allow", batch, baseline, widening, devices)
    repeat = calls(1, START + DAY, **({"dst_ip": CLOUD} | seen | later))
    assert bool(closed(repeat, triage, baseline=baseline)) != is_covered


@pytest.mark.parametrize("size", [1, 4096])
def test_an_answered_pattern_that_grows_tenfold_is_reported_again(size):
    baseline, lookup = learned(), {"src_ip": PUMPS[0], "dst_port": 53, "label": "flood"}
    triage = answered("allow", probes(1, START, **lookup), baseline)
    assert not closed(probes(20, START + 9, gap=HOUR / 2, **lookup), triage, baseline=baseline)
    (flood,) = closed(probes(500, START + DAY, **lookup), triage, baseline=baseline, size=size)
    assert flood.flows == 491
    assert "It has grown tenfold since " in flood.reason


def test_what_an_answer_does_not_cover_opens_another_incident():
    baseline, triage = learned(), Triage(SitePolicy())
    first = calls(1, START, dst_ip=CLOUD)
    ((incident, _),) = triage.take(first, Scripted(first, baseline))
    ruling = Ruling(incident.id, Answer("benign"), incident.scope)
    triage.use(TriageContext(SitePolicy(), rulings=[ruling]))
    found = closed(calls(1, START + 9, dst_ip=ELSEWHERE), triage, baseline=baseline)
    assert [each.peers for each in found] == [[CLOUD], [ELSEWHERE]]
