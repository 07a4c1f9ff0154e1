from datetime import datetime, timezone

import pytest

from edge_sdk.devices.baseline import Baseline
from edge_sdk.errors import InputError
from tests.edge_sdk.devices.feeds import OTHER, PUMP, SERVER, START, flow, said, steady, watch
from tests.edge_sdk.incidents.rule_checks import rulings, site_of

A, B, BROKER = "10.1.0.5", "10.1.0.6", "10.9.0.2"
PUMPS = """
[[device]]
name = "pump 1"
mac = "00-11-22-00-00-01"
type = "Pump X2"

[[zone]]
name = "pumps"
members = ["type:pump*", "10.1.7.0/24"]

[[forbid]]
reason = "isolated"
from = "Pumps"
to = ["internet", "pumps"]
except = ["*.vendor.example", "type:service laptop"]
"""


@pytest.mark.parametrize(
    ("record", "broken"),
    [
        (flow(9, A, PUMP), "isolated"),
        (flow(9, B), "isolated"),  # by its own word
        (flow(9, "10.1.7.7"), "isolated"),
        (flow(9, A, PUMP, to=B), "isolated"),
        (flow(9, A, PUMP, to=BROKER), ""),
        (flow(9, BROKER, to=A), ""),
        (flow(9, "10.1.0.99"), ""),
        (flow(9, A, PUMP, to="224.0.0.251", port=5353, proto="udp"), ""),
        (flow(9, A, PUMP, to=B, src_port=3, port=3, proto="icmp"), ""),
        (flow(9, A, PUMP, src_port=5353, port=4444, proto="udp"), "isolated"),
        (flow(9, A, PUMP, dst_name="fw.vendor.example", named_by="dns"), ""),
        (flow(9, A, PUMP, dst_name="fw.vendor.example", named_by="tls"), "isolated"),
        (flow(9, A, PUMP, dst_name="fw.vendor.example.org", named_by="dns"), "isolated"),
    ],
)
def test_zones_and_types_say_what_a_device_may_not_do(tmp_path, record, broken):
    known = [said(0, "arp", A, PUMP), said(0, "dhcp", B, OTHER, vendor_class="Pump Y")]
    assert rulings(site_of(tmp_path, PUMPS), [*known, record]) == [broken]


def test_a_familiar_flow_breaks_a_rule_every_time(tmp_path):
    assert set(rulings(site_of(tmp_path, PUMPS), steady(A, PUMP))) == {"isolated"}


@pytest.mark.parametrize(
    "trick",
    [
        said(5, "mdns", B, model="Service Laptop"),
        said(5, "dhcp", B, OTHER, vendor_class="Service Laptop"),
        said(5, "dhcp", "203.0.113.1", "00:11:22:00:00:03", network="203.0.113.0/24"),
        said(5, "arp", SERVER, OTHER),
    ],
)
def test_nothing_that_a_device_says_relaxes_a_rule(tmp_path, trick):
    records = [said(0, "dhcp", B, OTHER, vendor_class="Pump Y"), trick, flow(9, B, OTHER)]
    assert rulings(site_of(tmp_path, PUMPS), records) == ["isolated"]


def test_a_rule_may_name_ports_and_the_worst_one_counts(tmp_path):
    rules = (
        '[[forbid]]\nreason = "no inbound"\nfrom = "internet"\nseverity = "Low"\n'
        '[[forbid]]\nreason = "no telnet"\nproto = "TCP"\nports = [23, 2323]\n'
    )
    records = [
        flow(1, SERVER, to=A, port=23),
        flow(2, SERVER, to=A, port=80),
        flow(3, A, port=23, proto="udp"),
        flow(4, A, port=443),
        flow(400, SERVER, to=A, src_port=443, port=50000),  # a late part of the last one
    ]
    assert rulings(site_of(tmp_path, rules), records) == ["no telnet", "no inbound", "", "", ""]


def test_maintenance_excuses_its_hosts_for_its_time_but_never_a_listed_address(tmp_path):
    (tmp_path / "bad.txt").write_text("192.0.2.1\nevil.example\n")
    start, end = (datetime.fromtimestamp(START + at, timezone.utc).isoformat() for at in (10, 20))
    window = f'[[maintenance]]\nreason = "update"\nhosts = "pump 1"\nstart = {start}\nend = {end}\n'
    site = site_of(tmp_path, f'{PUMPS}{window}[blocklist]\nfile = "bad.txt"\n')
    expected = [
        (flow(9, A, PUMP), "isolated"),
        (flow(10, A, PUMP), "maintenance"),
        (flow(11, BROKER, to=A), "maintenance"),
        (flow(12, "10.1.7.7"), "isolated"),
        (flow(13, A, PUMP, to="192.0.2.1"), "bad.txt"),
        (flow(14, A, PUMP, to=BROKER, port=53, proto="udp", query="c2.evil.example"), "bad.txt"),
        (flow(15, "192.0.2.1", to=B), "bad.txt"),
        (flow(16, B, dst_name="evil.example", named_by="tls"), "bad.txt"),
        (flow(20, A, PUMP), "isolated"),
    ]
    records, broken = zip(*expected, strict=True)
    assert rulings(site, records) == list(broken)


def test_stated_home_networks_are_the_only_ones(tmp_path):
    baseline = Baseline()
    site_of(tmp_path, 'home_networks = ["198.18.0.0/15"]').configure(baseline, {})
    records = [said(0, "arp", "192.0.2.7", OTHER), flow(1, "198.19.0.4"), flow(2, A)]
    _, events, _ = watch(records, baseline)
    assert (events, [each.address for each in baseline.devices()]) == ([], ["198.19.0.4"])


@pytest.mark.parametrize("learned_first", [False, True])
@pytest.mark.parametrize(("stated", "domains"), [("false", 40), ("true", 2)])
def test_the_operator_overrules_general_purpose(tmp_path, stated, domains, learned_first):
    site = site_of(tmp_path, f'[device]\nname = "x"\naddress = "{A}"\ngeneral_purpose = {stated}')
    records = [flow(n, A, dst_name=f"site{n}.example", named_by="dns") for n in range(domains)]
    baseline = watch(records)[0] if learned_first else Baseline()
    site.configure(baseline, {})
    (device,) = watch(records, baseline)[0].devices()
    assert device.general_purpose == (stated == "true")
    assert len(baseline.behaviours_of(device)) == (0 if stated == "true" else domains)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (PUMPS.replace('"Pumps"', '"pumsp"'), "did you mean 'pumps'"),
        ('[forbid]\nreason = "x"\nfrom = "Acme X2"', 'write "type:acme x2"'),
        ('[forbid]\nreason = "x"\nto = "10.1.0.300"', "is no zone, device, address"),
        ('[forbid]\nreason = "x"', "would forbid every flow"),
        ('[forbid]\nreason = "x"\nproto = "tpc"', "there is no protocol 'tpc'"),
        ('[zone]\nname = "a"\nmembers = "a"', "member of itself"),
        ('[zone]\nname = "Internet"\nmembers = "any"', "cannot name a zone"),
        ('home_networks = ["10.1.0.0/33"]', "is not an IP network"),
        ('[maintenance]\nreason = "x"\nhosts = "any"\nstart = 2027-01-01T02:00:00', "needs `end`"),
    ],
)
def test_a_rule_that_could_never_match_is_refused(tmp_path, toml, message):
    with pytest.raises(InputError, match=message):
        site_of(tmp_path, toml)
