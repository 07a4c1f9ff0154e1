"""What a fleet's rules can and cannot do at a site."""

import zlib
from datetime import datetime, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from coordinator.releases.fleet_settings import prepare, read_request
from edge_sdk.devices.baseline import Baseline
from edge_sdk.errors import InputError
from edge_sdk.gateway.local_network import add_fleet_settings
from edge_sdk.incidents.events import SEVERITIES
from edge_sdk.incidents.fleet_rules import KEYS, unpack_rules
from edge_sdk.incidents.triage import Triage
from edge_sdk.service.health import Health
from tests.edge_sdk.devices.feeds import PUMP, SERVER, START, flow, said, watch
from tests.edge_sdk.incidents.rule_checks import rulings, site_of
from tests.edge_sdk.incidents.scripted import calls, closed, merged

A = "10.1.0.5"
NO_INTERNET = '[[forbid]]\nreason = "own"\nfrom = "local"\nto = "internet"\nseverity = "low"\n'
ALWAYS = "start = 2000-01-01T00:00:00Z\nend = 2100-01-01T00:00:00Z\n"
QUIET = {
    "allow": '[[allow]]\nreason = "fleet"\nhost = "0.0.0.0/0"\n',
    "maintenance": f'[[maintenance]]\nreason = "fleet"\nhosts = "any"\n{ALWAYS}',
}


@pytest.fixture
def joined(tmp_path):
    """The site of these settings under the fleet's, and the outcome that it reports."""

    def join(own, fleet, accept=()):
        (tmp_path / "bad.txt").write_text(f"{SERVER}\n198.51.100.0/24\nevil.example\n")
        (tmp_path / "fleet.toml").write_text(fleet)
        content = prepare(read_request(tmp_path / "fleet.toml")).content
        return add_fleet_settings(site_of(tmp_path, own), ("0" * 64, content), accept, Health())

    return join


def incidents(site, **columns):
    triage = Triage(site.rules, site=site)
    return closed(calls(5, START, gap=1, **{"dst_ip": SERVER} | columns), triage)


def packed(rules=None, lists=()):
    return zlib.compress(
        msgpack.encode({"rules": msgpack.encode(rules or {}), "blocklists": list(lists)})
    )


def test_rules_and_lists_apply_everywhere(joined):
    fleet = '[[forbid]]\nreason = "Telnet"\nports = [23]\n[[blocklist]]\nfile = "bad.txt"'
    site, outcome = joined("", fleet)
    records = [
        flow(1, A, to="10.1.0.9", port=23),
        *(flow(2, A, to=to) for to in (SERVER, "198.51.100.0", "192.0.2.1")),
        flow(3, A, to="198.18.0.2", dst_name="a.evil.example", named_by="dns"),
    ]
    assert rulings(site, records) == ["Telnet", "bad.txt", "bad.txt", "", "bad.txt"]
    assert (outcome.applied, outcome.declined) == ({"forbid": 1, "blocklist": 1}, {})
    (incident,) = incidents(site)
    assert (incident.kind, "the fleet's blocklist" in incident.reason) == ("violation", True)


@pytest.mark.parametrize("key", QUIET)
def test_a_fleet_quiets_only_a_site_that_accepts_it_and_never_its_own_rules(joined, key):
    site, outcome = joined("", QUIET[key], accept=set(KEYS) - {key})
    assert incidents(site, p=0.99)
    assert outcome.lines()[1:] == [f"{key}: declined 1 (not in `fleet.accept`)"]
    assert not incidents(joined("", QUIET[key], accept=[key])[0], p=0.99)
    assert incidents(joined(NO_INTERNET, QUIET[key], accept=[key])[0])


def test_a_fleets_rule_hides_neither_a_sites_rule_nor_a_suspected_attack(joined):
    fleet = '[[forbid]]\nreason = "all"\nfrom = "local"\n[[blocklist]]\nfile = "bad.txt"'
    assert rulings(joined(NO_INTERNET, fleet)[0], [flow(1, A)]) == ["own"]
    site, _ = joined('[[allow]]\nreason = "noisy"\nclass = "violation"', fleet)
    assert not incidents(site)
    for p in 0.5, 0.99:
        assert [it.class_ for it in incidents(site, p=p)] == ["beacon"]


@pytest.mark.parametrize(
    ("columns", "class_"),
    [({"dst_port": 6667}, "violation"), ({"dst_port": 443, "src_bytes": 10**7}, "exfiltration")],
)
def test_a_fleets_mild_rule_does_not_lower_a_severity(joined, columns, class_):
    new = calls(1, START + 7200, dst_ip="93.184.216.34", **columns)
    batch = merged(calls(24, START), new)

    def worst(fleet):
        site, _ = joined("", fleet)
        found = closed(batch, Triage(site.rules, site=site), baseline=Baseline(period_s=3600))
        return max(found, key=lambda each: SEVERITIES.index(each.severity))

    ruled = worst(NO_INTERNET)
    assert (worst("").severity, ruled.severity, ruled.class_) == ("medium", "medium", class_)


def test_maintenance_does_not_excuse_contact_with_a_host_that_the_fleet_lists(joined):
    site, _ = joined(NO_INTERNET + QUIET["maintenance"], '[[blocklist]]\nfile = "bad.txt"')
    assert rulings(site, [flow(1, A), flow(2, A, to="192.0.2.1")]) == ["own", "maintenance"]


@pytest.mark.parametrize(
    ("own", "accept", "broken"),
    [
        ("", [], ["", ""]),
        ("", ["zone"], ["fleet", ""]),
        ('[[zone]]\nname = "Pumps"\nmembers = "10.2.0.0/16"', [], ["", "fleet"]),
        ('[[zone]]\nname = "Pumps"\nmembers = "10.2.0.0/16"', ["zone"], ["", "fleet"]),
    ],
)
def test_a_rule_uses_the_sites_zone_or_else_an_accepted_one(joined, own, accept, broken):
    fleet = '[[zone]]\nname = "pumps"\nmembers = "10.1.0.0/16"\n'
    fleet += '[[forbid]]\nreason = "fleet"\nfrom = "pumps"\n'
    site, outcome = joined(own, fleet + '[[forbid]]\nreason = "Telnet"\nports = [23]', accept)
    assert rulings(site, [flow(1, A), flow(2, "10.2.0.5")]) == broken
    missing = "1 (this site has no zone or device 'pumps')"
    assert outcome.declined.get("forbid") == (None if any(broken) else missing)


def test_a_zone_cannot_change_what_a_word_of_the_site_means(joined):
    own = '[[forbid]]\nreason = "own"\nfrom = "10.1.0.0/16"'
    site, _ = joined(own, '[[zone]]\nname = "10.1.0.0/16"\nmembers = "192.0.2.1"', ["zone"])
    assert rulings(site, [flow(1, A)]) == ["own"]


@pytest.mark.parametrize(
    ("own", "accept", "stated"),
    [
        ("", [], ("", None)),
        ("", ["device"], ("Laptop", True)),
        ('[[device]]\nname = "ward"\naddress = "10.1.0.0/16"\ntype = "Pump"', KEYS, ("Pump", True)),
        (
            f'[[device]]\nname = "a"\nmac = "{PUMP}"\ngeneral_purpose = false',
            KEYS,
            ("Laptop", False),
        ),
    ],
)
def test_accepted_types_fill_in_what_the_site_leaves_open(joined, own, accept, stated):
    fleet = f'[[device]]\nmac = "{PUMP}"\ntype = "Laptop"\ngeneral_purpose = true'
    baseline = Baseline()
    joined(own, fleet, accept)[0].configure(baseline, {})
    watch([said(0, "arp", A, PUMP), flow(1, A, PUMP)], baseline)
    device = baseline.catalogue.devices.holder(A, START + 1)
    assert (device.stated.type, device.stated.general_purpose) == stated


@pytest.mark.parametrize(
    ("own", "accept", "is_local"),
    [("", [], False), ("", KEYS, True), ('home_networks = "10.0.0.0/8"', KEYS, False)],
)
def test_home_networks_apply_where_accepted_and_not_stated(joined, own, accept, is_local):
    site, _ = joined(own, 'home_networks = "0.0.0.0/0"', accept)
    assert (SERVER in site.home) == is_local


def forbid(count=1, **fields):
    return {"forbid": [{"reason": "r", "proto": "tcp"} | fields] * count}


DOUBLING = [{"name": f"z{n}", "members": [f"z{n + 1}"] * 2} for n in range(49)]
LIST = {"reason": "r", "severity": "low", "packed": {"singles": b"", "ranges": b"", "names": b""}}
CUT_SHORT = LIST | {"packed": LIST["packed"] | {"names": b"x"}}
YEAR_ONE = {"start": "0001-01-01T00:00:00", "end": datetime(2000, 1, 1, tzinfo=timezone.utc)}
HOSTILE = {
    "lists take more than 4 MB": lambda: zlib.compress(bytes(50_000_000), 1),
    "rules take more than 200 kB": lambda: packed(forbid(20_000)),
    "50 entries under `forbid`": lambda: packed(forbid(51)),
    "4 entries under `blocklist`": lambda: packed(lists=[LIST] * 5),
    "1,000 hosts and ports": lambda: packed({"zone": DOUBLING}),
    "hosts and ports": lambda: packed(forbid(ports=[1] * 1001)),
    "100 names and types": lambda: packed(forbid(to=["*a*b.example"] * 101)),
    "100 networks": lambda: packed({"device": [{"address": "10.0.0.0/8"}] * 101}),
    "member of itself": lambda: packed({"zone": [{"name": "a", "members": "A"}]}),
    "unknown field `assets`": lambda: packed({"assets": "assets.csv"}),
    "unknown field `criticality`": lambda: packed({"device": [{"id": "a", "criticality": "low"}]}),
    "length <= 256": lambda: packed({"allow": [{"reason": "r", "host": "1" + ".1" * 50_000}]}),
    "out of range": lambda: packed({"maintenance": [{"reason": "r", "hosts": "any"} | YEAR_ONE]}),
    "middle of an entry": lambda: packed(
        lists=[LIST | {"packed": LIST["packed"] | {"names": b"x"}}]
    ),
    "malformed": lambda: b"not compressed",
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_hostile_settings_are_refused_whole_and_the_sites_own_rules_stay(tmp_path, cause):
    own, health = site_of(tmp_path, NO_INTERNET), Health()
    site, outcome = add_fleet_settings(own, ("0" * 64, HOSTILE[cause]()), KEYS, health)
    assert (site, outcome.applied) == (own, {})
    assert cause in health.problems[0]


@given(st.data())
def test_damaged_settings_raise_only_input_errors(data):
    content = bytearray(zlib.decompress(packed(forbid(to=["a.example", A]), [LIST])))
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert unpack_rules(zlib.compress(content)).counts.keys() <= {"forbid", "blocklist"}
    except InputError as error:
        assert "malformed" in str(error)  # noqa: PT017
