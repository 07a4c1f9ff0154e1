import re
import tracemalloc
from collections import Counter

import pytest

from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.description import Description
from edge_sdk.devices.stored import decode_baseline, encode_baseline
from edge_sdk.flows import Feed
from tests.edge_sdk.devices.feeds import OTHER, PUMP, ROUTER, flow, said, steady, watch

A, B, C = "10.1.0.5", "10.1.0.6", "10.1.0.7"
any_batches = pytest.mark.parametrize("size", [1, 5, 4096])


def kinds(events):
    return [each.kind for each in events]


def at(baseline, address):
    return baseline.catalogue.devices.by_address[address]


@any_batches
@pytest.mark.parametrize(
    ("on_flows", "source"), [(PUMP, None), ("", "dhcp"), ("", "arp"), (PUMP, "arp")]
)
def test_a_device_keeps_its_baseline_at_a_new_address(on_flows, source, size):
    records = steady(A, on_flows) + steady(B, on_flows, 7300, 9000)
    if source:
        records += [said(-1, source, A, PUMP), said(7290, source, B, PUMP)]
    baseline, events, changes = watch(records, size=size)
    assert (events, changes) == ([], 0)
    assert (at(baseline, B).mac, at(baseline, B).addresses) == (PUMP, [A, B])


def test_with_no_macs_a_new_address_is_a_new_device():
    _, events, _ = watch(steady(A) + steady(B, "", 7300, 9000))
    assert kinds(events) == ["new device"]


@any_batches
@pytest.mark.parametrize("macs", [("", ""), (PUMP, OTHER), (ROUTER, ROUTER)])
def test_a_lease_handed_on_is_a_new_device_and_no_takeover(macs, size):
    records = [said(-1, "dhcp", A, PUMP), *steady(A, macs[0]), said(7200, "dhcp", A, OTHER)]
    baseline, events, changes = watch(records + steady(A, macs[1], 7210, 9000), size=size)
    assert (kinds(events), changes) == (["new device"], 0)
    assert at(baseline, A).mac == OTHER
    assert baseline.catalogue.devices.by_hardware[PUMP].addresses == []


@any_batches
def test_a_request_for_a_lease_shows_among_flows_alone_that_it_was_handed_on(size):
    request = flow(9000, "0.0.0.0", OTHER, to="255.255.255.255", port=67, proto="udp")
    records = [*steady(A, PUMP), request, *steady(A, OTHER, 9005, 9500)]
    assert kinds(watch(records, size=size)[1]) == ["new device"]


@pytest.mark.parametrize("mac", ["", PUMP])
def test_a_flow_that_outlasts_a_lease_belongs_to_the_former_holder(mac):
    records = [said(-1, "dhcp", A, PUMP), *steady(A, mac), said(7200, "dhcp", A, OTHER)]
    baseline, *_ = watch([*records, flow(7210, A, mac and OTHER, port=80)])
    _, events, changes = watch([flow(7100, A, mac, port=22), flow(7300, A, port=22)], baseline)
    assert (events, changes) == ([], 1)
    ports = {
        device.mac: {each.behaviour.port for each in baseline.behaviours_of(device)}
        for device in baseline.devices()
    }
    assert (ports[PUMP], ports[OTHER]) == ({2575, 22}, {80, 22})
    assert at(baseline, A).mac == OTHER


@any_batches
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("by", ["arp", "flows"])
def test_a_takeover_is_one_event_and_the_victim_keeps_its_address(by, known, size):
    records = [said(-1, "arp", A, PUMP), *steady(A, PUMP, 0, 9000)]
    records += steady(B, OTHER, 0, 9000) if known else []
    for second in range(7205, 7800, 20):
        if by == "arp":
            records += [said(second, "arp", A, OTHER), said(second + 5, "arp", A, PUMP)]
        else:
            records.append(flow(second, A, OTHER))
    baseline, (event,), changes = watch(records, size=size)
    assert (event.kind, event.address, event.detail, changes) == ("takeover", A, OTHER, 0)
    assert event.device is at(baseline, A)
    assert event.device.mac == PUMP


def test_a_new_mac_at_a_known_address_is_judged_by_the_old_baseline():
    intruder = steady(A, OTHER, 9000, 9500, port=22)
    _, events, changes = watch(steady(A, PUMP) + intruder)
    assert (kinds(events), changes) == (["takeover"], 1)


def test_replaced_hardware_is_known_by_its_own_mac_after_a_day():
    later = [said(second, "arp", A, OTHER) for second in range(7300, 100_000, 3000)]
    baseline, events, _ = watch([*steady(A, PUMP), *later, flow(100_000, A, OTHER)])
    assert (kinds(events), at(baseline, A).mac) == (["takeover"], OTHER)


def test_poisoning_the_routers_address_is_a_takeover():
    records = [*steady(A, PUMP, dst_mac=ROUTER)]
    records += [said(second, "arp", "10.1.0.1", ROUTER) for second in range(1, 7000, 900)]
    _, (event,), _ = watch([*records, said(7000, "arp", "10.1.0.1", OTHER)])
    assert (event.kind, event.address, event.detail) == ("takeover", "10.1.0.1", OTHER)


@any_batches
@pytest.mark.parametrize("shown_by", ["quick turns", "slow turns", "the Internet", "proxy ARP"])
def test_a_routers_mac_is_no_identity(shown_by, size):
    hosts = [A, B, C]
    if shown_by == "proxy ARP":
        hosts = [f"10.1.0.{n}" for n in range(5, 20)]
        records = [said(n, "arp", host, ROUTER) for n, host in enumerate(hosts)]
        records += [flow(60, host, ROUTER) for host in hosts]
    elif shown_by == "the Internet":
        records = [flow(-5, "10.1.0.99", PUMP, dst_mac=ROUTER)]
        records += [flow(1000 * n, host, ROUTER) for n, host in enumerate(hosts)]
    else:
        gap = 10 if shown_by == "quick turns" else 700
        records = [flow(gap * n, hosts[n % 3], ROUTER) for n in range(12)]
    baseline, events, _ = watch(records, size=size)
    assert "takeover" not in kinds(events)
    assert len({at(baseline, host) for host in hosts}) == len(hosts)
    assert ROUTER not in baseline.catalogue.devices.by_hardware


def test_a_lease_file_identifies_devices_behind_a_router():
    baseline, *_ = watch([])
    attribution = baseline.catalogue.attribution
    attribution.use_leases({A: PUMP})
    watch(steady(A), baseline)
    attribution.use_leases({A: OTHER, B: PUMP})
    _, events, changes = watch(steady(B, "", 7200, 7500) + steady(A, "", 7300, 7500), baseline)
    assert (kinds(events), changes) == (["new device"], 0)
    assert (at(baseline, A).mac, at(baseline, B).mac) == (OTHER, PUMP)


def test_a_late_lease_names_the_device_that_has_the_baseline():
    request = said(7000, "dhcp", "", PUMP, vendor_class="Acme Pump")
    records = [*steady(A, "", 0, 9000), request, said(7001, "dhcp", A, PUMP)]
    baseline, events, changes = watch(records)
    assert (events, changes, at(baseline, A).type) == ([], 0, "Acme Pump")


def test_on_link_networks_become_home_networks_once_and_within_reason():
    records = [
        said(0, "dhcp", "198.18.4.9", PUMP, network="198.18.4.0/22"),
        said(1, "arp", "198.18.5.1", ROUTER),
        said(2, "arp", "192.0.2.7", OTHER),
        said(3, "dhcp", A, "00:11:22:00:00:03", network="0.0.0.0/1"),
        flow(4, "198.18.4.9"),
    ]
    baseline, events, _ = watch(records)
    assert [each.detail for each in events] == ["198.18.4.0/22", "192.0.2.0/24"]
    assert at(baseline, "198.18.4.9").mac == PUMP


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Pump X2 SN: A1234", "Pump X2 SN: B77"),
        ("Pump-000001", "Pump-000002"),
        ("Pump X2 (20260012345)", "Pump X2 (20260054321)"),
        (f"Pump X2 {PUMP}", f"Pump X2 {OTHER}"),
    ],
)
def test_a_type_holds_no_serial_number(first, second):
    types = {
        Description().after(said(0, "mdns", A, model=model, host_name=mac), mac).types(mac)[0]
        for model, mac in ((first, PUMP), (second, OTHER))
    }
    assert types in ({"Pump X2"}, {"Pump"})


def test_a_device_cannot_shed_a_type_and_a_claimant_cannot_give_it_one():
    records = [
        said(0, "dhcp", A, PUMP, vendor_class="Acme Pump"),
        said(0, "arp", A, PUMP),
        said(1, "dhcp", A, PUMP, vendor_class="Laptop"),
        *(said(2, "mdns", A, model=f"Laptop {n}") for n in range(9)),
        said(3, "mdns", A, OTHER, mud_url="https://other.example/mud"),
        flow(4, A),
    ]
    baseline, *_ = watch(records)
    types = baseline.catalogue.devices.types_of(at(baseline, A))
    assert types == [*(f"Laptop {n}" for n in range(4)), "Acme Pump", "00:11:22"]


def test_identities_and_descriptions_are_stored():
    records = [
        said(0, "dhcp", A, PUMP, host_name="pump-7", vendor_class="Acme Pump"),
        said(1, "arp", C, OTHER),
        *steady(A, PUMP, 2, dst_mac=ROUTER),
    ]
    baseline = decode_baseline(encode_baseline(watch(records)[0]))
    assert (at(baseline, A).type, at(baseline, A).description.host_name) == ("Acme Pump", "pump-7")
    assert at(baseline, C).mac == OTHER
    later = [said(7300, "arp", B, PUMP), flow(7301, B, PUMP)]
    later += [said(7302, "arp", B, ROUTER), flow(7303, B, PUMP)]
    _, events, changes = watch(later, baseline)
    assert (kinds(events), changes) == (["takeover"], 0)


@pytest.mark.parametrize("kind", ["leases", "requests", "one address"])
def test_a_flood_of_macs_leaves_memory_flat_and_evicts_no_device(kind, monkeypatch):
    monkeypatch.setattr("edge_sdk.devices.catalogue._MAX_UNCONFIRMED", 128)
    monkeypatch.setattr("edge_sdk.devices.identity._REMEMBERED", 128)
    baseline, *_ = watch(steady(A, PUMP))
    sizes, events = [], []
    tracemalloc.start()
    for wave in range(6):
        records = [flow(7200 + wave + 0.9, A, PUMP)]
        for n in range(400 * wave, 400 * wave + 400):
            mac = f"02:00:00:00:{n >> 8:02x}:{n & 255:02x}"
            address = {"leases": f"10.2.{n >> 8}.{n & 255}", "requests": "", "one address": A}[kind]
            source = "arp" if kind == "one address" else "dhcp"
            records.append(said(7200 + wave, source, address, mac, host_name=mac))
        events += watch(records, baseline)[1]
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] < 1.2 * sizes[2]
    assert kinds(events) == (["takeover"] if kind == "one address" else [])
    assert at(baseline, A).mac == PUMP


def test_duplicate_addresses_in_a_real_capture_are_one_event_each(shared):
    baseline, events = Baseline(), []
    feed = Feed(lambda _: None, on_announcement=baseline.observe)
    for batch in feed.read(shared / "field/westermo/right.pcap.gz"):
        events += baseline.assess(batch).events
    baseline.observer.catch_up(baseline.clock)
    taken = [each.address for each in events + baseline.catalogue.devices.events if each.address]
    log = (shared / "field/westermo/events.txt").read_text()
    duplicated = Counter(re.findall(r"DUPLICATION-START.* given ip (\S+)", log))
    # One's owner had not yet been seen, and one switch relayed another host's packets.
    assert duplicated - Counter(taken) == {"198.18.134.3": 1}
    assert Counter(taken) - duplicated == {"198.18.134.99": 1}
