"""The review queue and `fedward review`, on a running gateway."""

import json
from datetime import date

import numpy as np
import pytest
from click.testing import CliRunner
from msgspec import json as wire
from msgspec.structs import replace

from bench.data.sensors import probes, spoofed_flood
from edge_sdk.cli.review import command
from edge_sdk.devices.baseline import Baseline
from edge_sdk.flows.batches import chunks
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.devices import Device
from edge_sdk.incidents.reporter import IncidentWithRows
from edge_sdk.incidents.triage import SitePolicy, Triage
from tests.edge_sdk.incidents.scripted import Scripted, calls, closed, merged, texts
from tests.gateways import START, Watched, configure, until

DAY = 86_400
CELLS = np.zeros((1, 2), np.uint16)


def review(*arguments, status=0, **options):
    result = CliRunner().invoke(command, list(map(str, arguments)), **options)
    assert result.exit_code == status, result.output
    return result


def store(gateway, incidents):
    for incident in incidents:
        gateway._review_queue.add(IncidentWithRows(incident, CELLS))


def listed(settings, *options):
    lines = review(settings, "--json", *options).stdout.splitlines()
    return [json.loads(line)["incident"]["host"] for line in lines]


def three_incidents():
    return closed(
        merged(
            calls(3, START, src_ip="10.0.0.1", device="Pump", dst_ip="203.0.113.1", p=0.99),
            calls(3, START + DAY, src_ip="10.0.0.2", dst_ip="203.0.113.2", p=0.5),
            calls(3, START + DAY, src_ip="10.0.0.3", p=0.2, label="exfiltration"),
        )
    )


def test_review_filters_and_answers_many_at_once(tmp_path):
    with Watched(settings := configure(tmp_path)) as gateway:
        store(gateway, incidents := three_incidents())
        for options, hosts in [
            ((), ["Pump", "10.0.0.2", "10.0.0.3"]),
            (("--device", "pump"), ["Pump"]),
            (("--device", "203.0.113.2"), ["10.0.0.2"]),
            (("--class", "Beacon"), ["Pump", "10.0.0.2"]),
            (("--severity", "medium"), ["Pump"]),
            (("--since", "2026-05-29", "--class", "beacon"), ["10.0.0.2"]),
            (("--before", "2026-05-29T12:00Z"), ["Pump"]),
            (("--since", "1h"), []),
        ]:
            assert listed(settings, *options) == hosts

        scope = (
            "flows from 10.0.0.2 to 203.0.113.2 on port 8883, below 120 flows and 192 kB per hour"
        )
        assert f"An answer would cover {scope}." in review(settings).stdout
        declined = review(settings, "benign", "--class", "beacon", input="n", status=1)
        assert scope in declined.stderr
        assert not listed(settings, "--answered")
        review(settings, "benign", "--class", "beacon", "--yes")
        assert listed(settings) == ["10.0.0.3"]
        review(settings, *(each.id for each in incidents if each.p > 0.3), "undo")
        assert len(listed(settings)) == 3

        assert "either by" in review(settings, "benign", status=2).stderr
        unset = "benign", "--severity", "low", "--device", "", "--yes"
        assert "cannot be empty" in review(settings, *unset, status=2).stderr
        answer = settings, incidents[0].id, "benign", "--widen"
        assert "type is not known" in str(review(*answer, "type", status=1).exception)
        assert "The answer covers flows from every device to" in review(*answer, "site").stdout


def test_referrals_over_the_budget_come_last_and_stay_listed(tmp_path):
    referrals = [replace(three_incidents()[1], id=f"{n:012x}", cost=9 - n) for n in range(3)]
    older = replace(referrals[0], id="f" * 12, first=START - DAY, cost=1)
    with Watched(configure(tmp_path, "referrals_a_day = 2")) as gateway:
        store(gateway, [*referrals, older])
        cases = gateway.ask("list")["cases"]
    found = [(case["incident"]["cost"], case["over_budget"]) for case in cases]
    assert found == [(9, False), (8, False), (1, False), (7, True)]


@pytest.mark.parametrize("name", ["3.12.4", "1.2.840.1", "0.0.0.0/0"])
def test_a_first_release_answer_is_literal_and_covers_its_own_peers_only(tmp_path, name):
    def attack(start, **columns):
        return probes(60, start, **({"device": name, "dst_ip": "203.0.113.1"} | columns))

    with Watched(settings := configure(tmp_path)) as gateway:
        gateway.feed(attack(START))
    incident = gateway.incidents[-1]
    classes = dict.fromkeys(("scan", "flood", "beacon"), 20)
    stored = replace(incident, scope=None, peers=["203.0.113.1", "203.0.113.2"], classes=classes)
    answer = Answer("benign", until=date.today())
    with Watched(settings) as gateway:
        row = incident.id, START, wire.encode(answer), wire.encode(stored), b""
        gateway._database.save({"answers": row})
    with Watched(settings) as gateway:
        gateway.feed(attack(START + 900))
        assert sum(gateway.status().suppressed.values()) == incident.flows
        gateway.feed(attack(START + 990, dst_ip="198.51.100.3"))
        gateway.feed(attack(START + 999, device="", src_ip="10.20.9.10"))
        until(lambda: {name, "10.20.9.10"} == {each.host for each in gateway.incidents})
        gateway.ask("answer", id=gateway.incidents[0].id, answer={"verdict": "benign"})


def spoofed(count, gap):
    noise = spoofed_flood(count, START, p=0.999, dst_port=np.arange(count) % 1000)
    targets = texts("10.20.1.1", *(f"10.20.3.{n}" for n in range(200)))
    return noise | {"ts": START + gap * np.arange(count), "dst_ip": np.resize(targets, count)}


def busy_devices(count):
    devices = texts(*(f"10.30.{n // 250}.{n % 250}" for n in range(count)))
    return calls(2 * count, START, 0.1, src_ip=devices, dst_ip="203.0.113.80", dst_port=443, p=1.0)


NOISE = {
    "a spoofed flood": lambda: spoofed(12_000, 1e-3),
    "a probe per second": lambda: spoofed(5000, 1),
    "a probe per hour for a month": lambda: spoofed(720, 3600),
    "a scan from the same address": lambda: probes(
        3000, START + 600, gap=0.5, src_ip="10.20.1.1", dst_port=443, p=1.0,
        dst_ip=texts(*(f"10.21.{n // 250}.{n % 250}" for n in range(3000))),
    ),
    "more busy devices than the table holds": lambda: busy_devices(600),
}  # fmt: skip


@pytest.mark.parametrize("noise", NOISE)
def test_a_critical_devices_beacon_has_its_own_incident_and_is_first_in_review(tmp_path, noise):
    beacon = calls(6, START + 5, dst_ip="203.0.113.80", dst_port=443, p=0.99)
    triage = Triage(
        SitePolicy(device=(Device("pump", address="10.20.1.1", criticality="critical"),))
    )
    batch, baseline = merged(NOISE[noise](), beacon), Baseline()
    with Watched(configure(tmp_path)) as gateway:
        for part in chunks(batch, 1000):
            gateway._publish_incidents(triage.take(part, Scripted(part, baseline)))
        gateway._publish_incidents([*triage.elapse(30 * DAY), *triage.close_all()])
        first, *others = (case["incident"] for case in gateway.ask("list", most=1000)["cases"])
    assert (first["class"], first["devices"], first["flows"]) == ("beacon", ["pump"], 6)
    assert sum(each["flows"] for each in others) == len(batch["ts"]) - 6
    assert len(others) == 600 if "busy" in noise else len(others) <= 25
