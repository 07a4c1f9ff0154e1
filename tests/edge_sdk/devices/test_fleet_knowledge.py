"""What a fleet knows of each type of device: the sketch, and the baseline's use of it."""

import numpy as np
import pytest

from edge_sdk.devices import sketch
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import Standing
from edge_sdk.devices.fleet_knowledge import FleetKnowledge
from edge_sdk.devices.stored import decode_baseline, encode_baseline
from edge_sdk.devices.type_facts import site_facts
from edge_sdk.flows.batches import text_column
from tests.edge_sdk.incidents.scripted import calls, closed, merged
from tests.gateways import START

HOUR, DAY, SECRET = 3600, 86_400, b"secret"
UNCOMMON = "This model is common in the fleet, and this behaviour is not."
CLOUD = {"name": "api.acme.example", "dst_ip": "203.0.113.5"}
UPDATE = {"name": "new.acme-cloud.example", "dst_ip": "192.0.2.7"}
BEACON = {"name": "cdn.other.example", "dst_ip": "198.51.100.9"}


def pump(number, start, count=24, *, name, maker="00:11:22", named_by="dns", **columns):
    texts = {"src_mac": f"{maker}:00:00:{number:02}", "dst_name": name, "named_by": named_by}
    flows = calls(count, start, 1800, **{"src_ip": f"10.20.1.{number}", "dst_port": 443} | columns)
    return flows | {column: text_column(text, count) for column, text in texts.items()}


def site(*more):
    """Three pumps, learned up to `START`."""
    baseline = Baseline()
    baseline.assess(merged(*(pump(n, START - 12 * HOUR, **CLOUD) for n in (1, 2, 3)), *more))
    baseline.end_learning()
    return baseline


def facts(baseline, own_domains=()):
    return site_facts(baseline.catalogue, baseline.clock, own_domains)


def joined(baseline, *batches):
    bits = sketch.agreed([sketch.marks_of(facts(each), SECRET) for each in batches])
    baseline.catalogue.fleet = FleetKnowledge(bits, SECRET)
    return baseline


def test_a_fact_needs_two_batches_whatever_one_of_them_adds():
    one, other = sketch.marks_of(["a", "b"], SECRET), sketch.marks_of(["a", "c"], SECRET)
    bits = sketch.agreed([100 * one, other, -other])
    assert [sketch.holds(bits, fact, SECRET) for fact in "abd"] == [True, False, False]
    assert not sketch.holds(bits, "a", b"another secret")
    assert not sketch.holds(bits[1:], "a", SECRET)
    marks_everything = np.full(sketch.WORDS, 0x01010101)
    assert sketch.agreed([one, marks_everything]) == b""


def test_a_large_fleets_chance_agreements_do_not_fill_the_sketch():
    own = ([f"{batch} {n}" for n in range(500)] for batch in range(60))
    bits = sketch.agreed([sketch.marks_of([*each, "shared"], SECRET) for each in own])
    assert sketch.holds(bits, "shared", SECRET)
    assert sum(sketch.holds(bits, f"absent {n}", SECRET) for n in range(1000)) <= 5


def test_a_site_shares_no_local_address_own_domain_or_own_port():
    start = START - 12 * HOUR
    baseline = site(
        pump(1, start, name="", dst_ip="10.20.0.12", dst_port=2575),
        pump(1, start, name="", dst_ip="10.20.0.12", dst_port=41234),
        pump(1, start, name="pacs.Hospital.example", dst_ip="192.0.2.1"),
        pump(1, start, name="nas.internal", dst_ip="192.0.3.1"),
        pump(1, start, dst_port=41235, **CLOUD),
    )
    shared = {each.removeprefix("00:11:22\n") for each in facts(baseline, ["hospital.example"])}
    assert shared == {
        *("", "names", "tcp/2575 local"),
        *(f"tcp/{port} {peer}" for port in (443, "*") for peer in ("api.acme.example", "203.0")),
    }


def test_a_beacon_from_before_learning_is_one_finding_until_it_is_accepted():
    infected = site(pump(2, START - 12 * HOUR, **BEACON))
    joined(infected, infected, site(), site())
    later = merged(*(pump(n, START, 4, **CLOUD) for n in (1, 2, 3)), pump(2, START, 4, **BEACON))
    (finding,) = closed(later, baseline=infected)
    assert (finding.kind, finding.severity, finding.sources) == ("finding", "medium", ["10.20.1.2"])
    assert "has used cdn.other.example on tcp/443" in finding.reason
    assert UNCOMMON in finding.reason

    infected.accept(np.flatnonzero(infected.catalogue.table.rows["standing"] == Standing.FINDING))
    restarted = joined(decode_baseline(encode_baseline(infected)), site(), site())
    assert closed(pump(2, START + 2 * HOUR, 1, **BEACON), baseline=restarted) == []


@pytest.mark.parametrize(
    "flows",
    [
        pump(2, START - 12 * HOUR, 3, **BEACON),
        pump(4, START - 12 * HOUR, **BEACON),
        pump(4, START - 12 * HOUR, maker="00:99:99", **BEACON),
    ],
    ids=["seldom", "another product with the same prefix", "an unknown type"],
)
def test_what_is_no_finding(flows):
    baseline = joined(site(flows), site(), site())
    baseline.assess(pump(1, START, 1, **CLOUD))
    assert not baseline.findings


@pytest.mark.parametrize("knows", [True, False])
@pytest.mark.parametrize(
    ("attack", "standing"),
    [
        (BEACON, Standing.NEW),
        (CLOUD | {"dst_ip": "198.51.100.9", "named_by": "tls"}, Standing.NEW),
        (CLOUD | {"src_bytes": 50_000_000}, Standing.OUTSIDE),
    ],
    ids=["beacon", "forged name", "upload"],
)
def test_a_new_device_is_judged_from_its_first_minute(attack, standing, knows):
    baseline = joined(site(), *[site()] * (1 + knows))
    first = baseline.assess(pump(9, START, 1, **CLOUD))
    assert (first.standing[0], first.measured.expected[0]) == (Standing.UNJUDGED, knows)
    (judged,) = baseline.assess(pump(9, START + 30, 1, **attack)).standing
    assert judged == (standing if knows else Standing.UNJUDGED)


def test_what_a_new_device_did_before_it_showed_its_type_is_judged_afterwards():
    baseline = joined(site(), site(), site())
    flows = [pump(9, START + 60 * n, 1, **each) for n, each in enumerate([BEACON, CLOUD, BEACON])]
    standings = [baseline.assess(each).standing[0] for each in flows]
    assert standings == [Standing.UNJUDGED, Standing.UNJUDGED, Standing.NEW]


def test_a_beacon_that_ended_before_a_new_device_showed_its_type_is_still_reported():
    baseline = joined(site(), site(), site())
    baseline.assess(pump(9, START, 12, **BEACON))
    (finding,) = closed(pump(9, START + 7 * HOUR, 2, **CLOUD), baseline=baseline)
    assert (finding.kind, finding.severity) == ("finding", "medium")
    assert "has used cdn.other.example on tcp/443" in finding.reason


def test_a_common_change_is_lowered_but_a_convicted_one_is_not():
    def incident(peer, p):
        updated = site()
        updated.assess(pump(1, START, 1, **UPDATE))
        flows = merged(*(pump(n, START, 1, p=p, **peer) for n in (1, 2, 3)))
        (only,) = closed(flows, baseline=joined(site(), updated, updated))
        return only.action, only.severity, UNCOMMON in only.reason

    assert incident(UPDATE, 0.0) == ("refer", "info", False)
    assert incident(BEACON, 0.0) == ("refer", "low", True)
    assert incident(UPDATE, 0.99) == ("intrusion", "high", False)
