import csv
import io
import json
import logging
import re

import msgspec
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from edge_sdk import Gateway
from edge_sdk.cli import fedward
from edge_sdk.detect.bundle import Calibration
from edge_sdk.devices.stored import encode_baseline
from edge_sdk.devices.vendors import has_registry, vendors_of
from edge_sdk.errors import InputError
from edge_sdk.text import format_utc
from tests.edge_sdk.devices.feeds import OTHER, PUMP, SERVER, START, flow, said, steady, watch
from tests.gateways import Watched, configure, until, ward_model, write_model

A, B = "10.1.0.5", "10.1.0.6"
WARD = [
    said(0, "dhcp", A, PUMP, host_name="=cmd()\x1b[2J;@SUM(A1)", vendor_class="Pump X2"),
    flow(1, A, to="10.1.0.1", port=53, proto="udp", packets=1),
    flow(2, A, port=443, dst_name="cloud.maker.example", named_by="dns"),
    said(3, "arp", B, OTHER),
    said(4, "dhcp", "", "00:11:22:00:00:03", host_name="no lease"),
    flow(5, "10.1.0.7", packets=1),
    flow(6, "198.18.0.9"),
]


def run(*arguments):
    return CliRunner().invoke(fedward, list(map(str, arguments)), catch_exceptions=False).stdout


def listed(*arguments):
    lines = map(json.loads, run("devices", *arguments, "--json").splitlines())
    return {next(iter(each["addresses"]), each["mac"]): each for each in lines}


def saved(folder, records):
    (folder / "flows.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(records))
    return folder / "flows.jsonl"


def test_every_host_is_listed_however_briefly_it_was_seen(tmp_path):
    devices = listed(saved(tmp_path, WARD))
    assert list(devices) == ["10.1.0.1", A, B, "10.1.0.7", "00:11:22:00:00:03"]
    pump = devices[A]
    assert (pump["mac"], pump["type"], pump["findings"]) == (PUMP, "Pump X2", [])
    assert pump["talks_to"] == ["10.1.0.1 udp/53", "cloud.maker.example tcp/443"]
    assert pump["last_seen"] - pump["first_seen"] == 3
    assert (devices[B]["mac"], devices[B]["state"]) == (OTHER, "brief")
    assert list(listed(tmp_path / "flows.jsonl", "--home-networks", "198.18.0.0/15")) == [
        "198.18.0.9",
        "00:11:22:00:00:03",
    ]


def test_a_devices_words_stay_text_in_a_terminal_and_a_spreadsheet(tmp_path):
    path = saved(tmp_path, WARD)
    assert "\x1b" not in run("devices", path)
    text = run("devices", path, "--csv")
    assert list(csv.DictReader(io.StringIO(text)))[1]["name"].startswith("'=cmd()")
    for separator in ",;":
        rows = csv.reader(io.StringIO(text), delimiter=separator)
        assert not [cell for row in rows for cell in row if cell.startswith(("=", "@"))]


def test_the_asset_list_names_devices(tmp_path):
    assets = f"MAC;Tag;Model;Location;Owner\r\n{OTHER.upper()};A-17;Monitor;Säle 2;Biomed\r\n"
    (tmp_path / "assets.csv").write_bytes(assets.encode("utf-16"))
    (tmp_path / "site.toml").write_text('assets = "assets.csv"')
    monitor = listed(saved(tmp_path, WARD), "--settings", tmp_path / "site.toml")[B]
    named = [monitor[key] for key in ("name", "type", "location", "owner")]
    assert named == ["A-17", "Monitor", "Säle 2", "Biomed"]


def test_a_bundles_devices_show_their_changes_and_can_be_forgotten(tmp_path):
    baseline, *_ = watch(steady(A, PUMP) + steady(B, OTHER))
    bundle = tmp_path / "site.fwb"
    write_model(bundle, replace(ward_model(), baseline=encode_baseline(baseline)))
    later = saved(tmp_path, [flow(7300, A, PUMP, port=8080)])
    (finding,) = listed(later, "--model", bundle)[A]["findings"]
    assert finding.endswith(": 203.0.113.0/24 tcp/8080")

    run("devices", "--model", bundle, "--forget", OTHER.upper(), "--relearn", A)
    devices = listed("--model", bundle)
    assert (list(devices), devices[A]["mac"], devices[A]["talks_to"]) == ([A], PUMP, [])
    assert listed(later, "--model", bundle)[A]["findings"] == []
    with pytest.raises(InputError, match="no known device"):
        run("devices", "--model", bundle, "--forget", B)


def test_a_running_gateway_lists_its_devices_and_forgets_one_for_good(tmp_path):
    settings = configure(tmp_path, f'[[device]]\nname = "pump 12"\nmac = "{PUMP}"\n')
    with Watched(settings) as gateway:
        for record in WARD:
            gateway.submit(record)
        until(lambda: gateway.status().flows == 4)
        assert listed(settings)[A]["name"] == "pump 12"
        assert "pump-x2.json" in run("devices", settings, "--mud", tmp_path / "mud")
        assert "is forgotten" in run("devices", settings, "--forget", "Pump 12")
        assert PUMP in gateway.notice("devices").message
    with Watched(settings):
        assert {A, B} & set(listed(settings)) == {B}


def test_a_gateway_follows_its_blocklist_and_outlives_a_damaged_one(tmp_path, monkeypatch):
    monkeypatch.setattr("edge_sdk.gateway.local_network._REFRESH_S", 0.02)
    settings = configure(tmp_path, '[[blocklist]]\nfile = "bad.txt"\n')
    with Watched(settings) as gateway:
        assert "no blocklist is in use" in gateway.notice("rules").message
        (tmp_path / "new.txt").write_text(SERVER)
        (tmp_path / "new.txt").rename(tmp_path / "bad.txt")
        until(lambda: not any("blocklist" in each for each in gateway.status().problems))
        (tmp_path / "new.txt").write_text("<html>")
        (tmp_path / "new.txt").rename(tmp_path / "bad.txt")
        until(lambda: any("stay as they were" in each for each in gateway.status().problems))
        gateway.submit(flow(0, A))
        incident = until(lambda: next(iter(gateway.incidents), None))
    assert (incident.severity, incident.peers) == ("high", [SERVER])
    assert 'the blocklist "bad.txt"' in incident.reason


RULES = f"""
[[device]]
name = "pump 12"
mac = "{PUMP}"

[[forbid]]
reason = "pumps stay inside"
from = "pump 12"
to = "internet"
severity = "critical"
"""


def window(begin, end):
    start, end = (format_utc(START + at, "%Y-%m-%dT%H:%M:%SZ") for at in (begin, end))
    return f'[[maintenance]]\nreason = "update"\nhosts = "{A}"\nstart = {start}\nend = {end}\n'


def detected(folder, toml, later):
    """The incidents, with a detector that finds nothing, after two hours of learned flows."""
    baseline, *_ = watch(steady(A, PUMP) + steady(B, OTHER))
    blind = replace(ward_model(), calibration=Calibration(0, -9))
    write_model(folder / "site.fwb", replace(blind, baseline=encode_baseline(baseline)))
    (folder / "site.toml").write_text(toml)
    flows = saved(folder, sorted(later, key=lambda each: each.ts))
    options = "--model", folder / "site.fwb", "--settings", folder / "site.toml"
    return run("detect", flows, *options, "--format", "text").replace("\n ", "").splitlines()


def test_a_learned_flow_that_breaks_a_rule_is_one_incident(tmp_path):
    later = steady(A, PUMP, 7200, 9000) + steady(B, OTHER, 7200, 9000)
    assert detected(tmp_path, "", later) == []
    (incident,) = detected(tmp_path, RULES, later)
    for words in "critical", "rule broken by pump 12", 'breaks the rule "pumps stay inside"':
        assert words in incident
    assert detected(tmp_path, RULES + window(7000, 9000), later) == []


@pytest.mark.parametrize(("ends", "incidents"), [(30_000, 0), (14_000, 1)])
@pytest.mark.parametrize("what", ["began to call", "went silent"])
def test_what_outlasts_a_maintenance_window_is_reported(tmp_path, what, ends, incidents):
    later = steady(B, OTHER, 7200, 20_000)
    if what == "began to call":
        later += steady(A, PUMP, 7200, 20_000, port=8080)
    found = detected(tmp_path, window(7000, ends), later)
    assert [what in each for each in found] == [True] * incidents


@pytest.mark.parametrize(
    ("peer", "named_by", "incidents"),
    [
        ("Updates.Vendor.com", "dns", 0),
        ("*.vendor.com", "dns", 0),
        ("vendor.com", "dns", 1),
        ("updates.vendor.com", "tls", 1),
    ],
)
def test_the_allow_list_takes_a_name_that_was_looked_up(tmp_path, peer, named_by, incidents):
    update = flow(7300, A, PUMP, to="192.0.2.4", dst_name="updates.vendor.com", named_by=named_by)
    allow = f'[[allow]]\nreason = "updates"\npeer = "{peer}"\n'
    assert len(detected(tmp_path, allow, [update])) == incidents


def test_detect_follows_announcements(tmp_path):
    moved = [said(7290, "arp", "10.1.0.9", PUMP), *steady("10.1.0.9", "", 7300, 7600)]
    assert detected(tmp_path, "", moved) == []
    (incident,) = detected(tmp_path, "", [flow(7280, B), said(7290, "arp", A, OTHER)])
    assert f"({A}) had its address taken over by another MAC address, {OTHER}" in incident


def test_each_takeover_of_a_device_is_described_with_its_own_mac(tmp_path):
    third = "00:11:22:00:00:03"
    claims = [said(7290, "arp", A, OTHER), said(7400, "arp", A, third), flow(7500, B)]
    (incident,) = detected(tmp_path, "", claims)
    assert re.findall(r"another MAC address, ([\w:]+)", incident) == [OTHER, third]


def test_a_gateway_reports_a_takeover_that_no_flow_follows(tmp_path, monkeypatch):
    monkeypatch.setattr("edge_sdk.gateway.detection_loop._ANNOUNCEMENTS_WAIT_S", 0)
    with Watched(configure(tmp_path)) as gateway:
        gateway.submit(said(0, "arp", A, PUMP))
        gateway.submit(said(5, "arp", A, OTHER))
        incident = until(lambda: next(iter(gateway.incidents), None))
    assert (incident.kind, incident.addresses) == ("takeover", [A])


def test_a_reload_replaces_the_rules_unless_they_are_wrong(tmp_path):
    settings = configure(tmp_path)
    plain, incidents = settings.read_text(), []
    with Gateway.from_config(settings, on_incident=incidents.append) as gateway:
        settings.write_text(plain + RULES)
        assert gateway.reload() == []
        settings.write_text(plain + RULES.replace('from = "pump 12"', 'from = "pump 13"'))
        with pytest.raises(InputError, match="did you mean 'pump 12'"):
            gateway.reload()
        gateway.submit(flow(0, A, PUMP))
    assert {(each.host, each.severity) for each in incidents} == {("pump 12", "critical")}


def test_vendors_come_from_the_smallest_block_of_the_registry(require):
    require(has_registry(), "no ieee-data")
    macs = ["00:17:88:24:76:ff", "20:85:93:b0:00:01", "02:17:88:00:00:01", ""]
    assert vendors_of(macs) == {macs[0]: "Philips Lighting BV", macs[1]: "IOG Products LLC"}


def test_two_devices_of_one_model_have_one_type(shared, caplog):
    caplog.set_level(logging.ERROR)
    folder = shared / "field/setups"
    macs = dict(line.split() for line in (folder / "macs.tsv").read_text().splitlines())

    def type_of(name):
        devices = listed(folder / f"{name}-1.pcap.gz").values()
        (device,) = (each for each in devices if each["mac"] == macs[name])
        return device["type"]

    assert type_of("EdimaxCam1") == type_of("EdimaxCam2") != type_of("EdimaxPlug1101W")
    assert type_of("WeMoSwitch") == type_of("WeMoSwitch2") != type_of("WeMoLink")
