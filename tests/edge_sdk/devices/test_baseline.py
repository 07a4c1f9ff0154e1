"""The baseline alone, on synthetic flows."""

from itertools import pairwise

import numpy as np
import pytest

from bench.ward import ward_flows
from edge_sdk import InputError
from edge_sdk.devices.baseline import NEW_FOR_S, Baseline
from edge_sdk.devices.behaviours import Naming, Novelty, Standing
from edge_sdk.devices.identity import Stated
from edge_sdk.devices.stored import decode_baseline, encode_baseline
from edge_sdk.flows.batches import chunks, concatenate, in_time_order, select, text_column

START, HOUR, DAY = 1.78e9, 3600, 86_400
PUMP, BROKER = "10.0.0.5", "10.0.1.1"


def calls(peer, port=443, *, at=0, every=60, count=1, src=PUMP, proto="tcp", **more):
    values = {"src_ip": src, "dst_ip": peer, "proto": proto, "dst_name": "", "named_by": ""}
    values |= {"src_port": 40_000, "dst_port": port, "src_packets": 9, "dst_packets": 8}
    values |= {"src_bytes": 1200, "dst_bytes": 900, "duration": 0.5, "query": ""} | more
    kinds = {
        name: object if isinstance(np.ravel(it)[0], str) else None for name, it in values.items()
    }
    batch = {name: np.resize(np.array(it, kinds[name]), count) for name, it in values.items()}
    return batch | {"ts": START + at + every * np.arange(count, dtype=float)}


def telemetry(at, seconds, **more):
    return calls(BROKER, 8883, at=at, count=int(seconds // 60), **more)


def learned(*parts):
    baseline = Baseline()
    baseline.assess(in_time_order([telemetry(0, DAY + HOUR), *parts]))
    return decode_baseline(encode_baseline(baseline))


def later(baseline, *parts):
    flows = in_time_order(parts)
    return baseline.assess(flows | {"ts": flows["ts"] + DAY + HOUR})


def standings(baseline, *parts):
    return [Standing(each).name for each in later(baseline, *parts).standing]


def test_a_device_is_judged_only_after_its_own_learning_period():
    baseline = learned()
    assert standings(baseline, calls(BROKER, 8883), calls("10.0.1.2", at=1)) == ["KNOWN", "NEW"]
    assessment = later(baseline, calls("93.184.216.34", at=60, src="10.0.0.6"))
    assert assessment.standing.tolist() == [Standing.UNJUDGED]
    assert [(it.kind, it.device.address) for it in assessment.events] == [
        ("new device", "10.0.0.6")
    ]


def test_a_restart_does_not_hide_a_slow_upload():
    steady, restarted = learned(), learned()
    for hour in range(10):
        upload = calls(BROKER, 8883, at=hour * HOUR, src_bytes=900_000)
        restarted = decode_baseline(encode_baseline(restarted))
        assert (found := standings(restarted, upload)) == standings(steady, upload)
    assert found == ["OUTSIDE"]


def test_a_change_is_reported_once_and_stays_new_for_thirty_days():
    baseline = learned()
    first = later(baseline, calls("93.184.216.34", count=3))
    assert first.changed.tolist() == [True, False, False]
    assert baseline.describe(first.slots[0]).novelty is Novelty.FIRST_INTERNET
    baseline = decode_baseline(encode_baseline(baseline))
    intrusion = later(baseline, calls("93.184.216.34", at=200), calls("151.101.1.1", at=201))
    assert (intrusion.changed.tolist(), intrusion.measured["calls"][0]) == ([False, True], 4)
    baseline.convict(intrusion.slots[1:])

    later(baseline, telemetry(300, NEW_FOR_S + 2 * HOUR))
    both = calls(["93.184.216.34", "151.101.1.1"], at=NEW_FOR_S + 3 * HOUR, count=2)
    assert standings(baseline, both) == ["KNOWN", "NEW"]


def test_nobody_widens_an_envelope_by_creeping_up_to_it():
    baseline = learned()
    for day in range(12):
        size = int(1200 * 1.5**day)
        last = later(baseline, telemetry(day * DAY, DAY, src_bytes=size)).standing[-1]
    assert last == Standing.OUTSIDE


def test_a_long_connection_is_not_a_burst():
    assert standings(learned(), calls(BROKER, 8883, src_bytes=10**7, duration=20.0 * DAY)) == [
        "KNOWN"
    ]
    assert standings(learned(), calls(BROKER, 8883, src_bytes=10**7)) == ["OUTSIDE"]


@pytest.mark.parametrize(
    ("known", "name", "standing"),
    [
        (["0.mqtt.vendor.example"], "2.mqtt.vendor.example", "KNOWN"),
        (["api.vendor.example"], "files.vendor.example", "NEW"),
        (["api.vendor.example", "log.vendor.example"], "files.vendor.example", "ROAMING"),
        (["a.iot.amazonaws.com", "b.s3.amazonaws.com"], "c.s3.amazonaws.com", "NEW"),
        (["vendor.co.uk", "clock.co.uk"], "intruder.co.uk", "NEW"),
    ],
)
def test_a_name_is_generalised_only_as_far_as_the_traffic_demands(known, name, standing):
    baseline = learned(calls("52.1.1.1", count=len(known), dst_name=known))
    assert standings(baseline, calls("54.2.2.2", dst_name=name)) == [standing]


def test_a_named_server_may_move_but_its_name_cannot_be_borrowed():
    name = "api.vendor.example"
    baseline = learned(calls("52.1.1.1", dst_name=name, named_by="dns"))
    moved = calls("54.2.2.2", dst_name=name, named_by="dns")
    missed_look_up = calls("54.2.2.9", at=1)
    assert standings(baseline, moved, missed_look_up) == ["KNOWN", "KNOWN"]
    forged = later(baseline, calls("93.184.216.34", at=2, dst_name=name, named_by="tls"))
    assert forged.standing.tolist() == [Standing.NEW]
    assert baseline.describe(forged.slots[0]).naming is Naming.FORGED


def test_roaming_covers_its_service_and_sizes_and_no_login():
    relays = [f"{first}.1.1.1" for first in range(50, 55)]
    baseline = learned(*(calls(relays, port, count=5) for port in (443, 22)))
    flows = [calls("60.1.1.1"), calls("61.1.1.1", at=1, src_bytes=10**7)]
    flows += [calls("62.1.1.1", 80, at=2), calls("63.1.1.1", 22, at=3), calls("10.0.1.9", at=4)]
    assert standings(baseline, *flows) == ["ROAMING", "NEW", "NEW", "NEW", "NEW"]
    sweep = calls([f"70.{n}.1.1" for n in range(200)], at=2 * DAY, every=0.1, count=200)
    assert standings(baseline, sweep)[-1] == "OUTSIDE"


def test_a_service_that_moves_within_one_provider_roams_only_there():
    baseline = learned(calls(["52.1.1.1", "52.1.2.1", "53.1.1.1", "53.1.2.1"], count=4))
    assert standings(baseline, calls(["52.1.9.1", "54.1.1.1"], count=2)) == ["ROAMING", "NEW"]


def test_servers_that_never_answered_excuse_no_download():
    dead = calls(["52.1.1.1", "53.1.1.1", "54.1.1.1"], 80, count=3, dst_packets=0, dst_bytes=0)
    downloads = calls(["52.1.1.1", "55.1.1.1"], 80, at=60, count=2, dst_bytes=60_000)
    assert standings(learned(dead), select(dead, slice(1)), downloads) == ["KNOWN", "NEW", "NEW"]


@pytest.mark.parametrize(("stated", "standing"), [("pump", "UNJUDGED"), ("", "NEW")])
def test_a_server_accepts_a_new_client_of_a_type_that_it_serves(stated, standing):
    baseline = learned()
    later(baseline, calls("93.184.216.34", src="10.0.0.6"))
    for address in PUMP, "10.0.0.6":
        baseline.catalogue.devices.by_address[address].stated = Stated(stated)
    assert standings(baseline, calls(BROKER, 8883, at=1, src="10.0.0.6")) == [standing]


def test_late_packets_and_upkeep_are_no_change_but_a_first_inbound_connection_is():
    baseline = learned(calls("52.1.1.1"))
    late = calls(PUMP, 40_000, src="52.1.1.1", src_port=443)
    upkeep = [
        calls("224.0.0.251", 5353, proto="udp"),
        calls(PUMP, 3, src="52.9.9.9", proto="icmp", src_port=3),
    ]
    assert standings(baseline, late, *upkeep) == ["KNOWN"] * 3
    inbound = later(baseline, calls(PUMP, 3389, at=9, src="52.1.1.1"))
    assert baseline.describe(inbound.slots[0]).novelty is Novelty.FIRST_INBOUND


@pytest.mark.parametrize(
    "disguise",
    [
        {"proto": "udp", "port": 123, "src_bytes": 9000},
        {"proto": "udp", "port": 67},
        {"proto": "udp", "port": 4444, "src_port": 5353},
        {"proto": "udp", "port": 40_000, "src_port": 1900},
        {"proto": "icmp", "port": 0, "src_port": 0},
        {"proto": "tcp", "port": 53},
    ],
)
def test_the_ports_of_housekeeping_hide_no_new_internet_peer(disguise):
    time = {"proto": "udp", "port": 123, "src_bytes": 76, "src_packets": 1}
    baseline = learned(calls("52.1.1.1", **time))
    flows = calls("60.1.1.1", **time), calls("61.1.1.1", at=1, **disguise)
    assert standings(baseline, *flows) == ["KNOWN", "NEW"]


def test_a_resolver_that_only_answered_during_learning_is_no_new_device():
    short = {"proto": "udp", "src_packets": 1, "dst_packets": 1}
    lost = calls("10.0.0.2", 53, **short | {"dst_packets": 0, "dst_bytes": 0})
    baseline = learned(calls("10.0.0.1", 53, **short), lost)
    own = calls("52.1.1.1", count=2, src=["10.0.0.1", "10.0.0.2"])
    assert [it.device.address for it in later(baseline, own).events] == ["10.0.0.2"]


def test_a_broadcast_may_have_another_port_after_a_restart():
    everyone = {"peer": "255.255.255.255", "proto": "udp"}
    baseline = learned(calls(port=46_416, **everyone))
    flows = calls(port=42_949, **everyone), calls(port=69, at=1, **everyone)
    assert standings(baseline, *flows) == ["ROAMING", "NEW"]


@pytest.mark.parametrize(
    ("name", "naming"), [("", Naming.NOT_NEEDED), ("api.vendor.example", Naming.UNNAMED)]
)
def test_a_bare_address_is_suspicious_only_in_a_feed_that_has_names(name, naming):
    baseline = learned(calls("52.1.1.1", dst_name="api.vendor.example", named_by="dns"))
    slots = later(baseline, calls("52.1.1.1", dst_name=name), calls("60.1.1.1", at=1)).slots
    assert baseline.describe(slots[1]).naming is naming


def test_an_old_connections_end_and_a_try_across_a_nat_are_no_change():
    media = calls(
        [f"{n}.1.1.1" for n in range(50, 55)], range(20_000, 20_005), count=5, proto="udp"
    )
    baseline = learned(calls("52.1.1.1", dst_name="api.vendor.example"), media)
    end = calls("60.1.1.1", src_packets=1, dst_packets=2)
    across = calls("172.16.9.9", 30_000, at=1, proto="udp")
    neighbour = calls("10.9.9.9", 30_000, at=2, proto="udp")
    assert standings(baseline, end, across, neighbour) == ["KNOWN", "ROAMING", "NEW"]


def test_a_workstations_browsing_is_neither_judged_nor_stored():
    names = [f"www.site{n}.example" for n in range(100)]
    baseline = Baseline()
    browsing = calls([f"52.{n}.1.1" for n in range(100)], count=100, dst_name=names)
    baseline.assess(in_time_order([telemetry(0, DAY + HOUR), browsing]))
    flows = calls("60.1.1.1", dst_name="news.example"), calls("10.0.1.2", at=1)
    assert standings(baseline, *flows) == ["UNJUDGED", "NEW"]
    restored = decode_baseline(encode_baseline(baseline))
    (profile,) = (it for d, it in restored.catalogue.profiles.items() if d.address == PUMP)
    assert "example" not in repr(profile)
    assert "52." not in repr(profile)


def test_silence_is_reported_once_but_not_while_the_feed_is_down():
    other = {"src": "10.0.0.6"}
    baseline = learned(telemetry(0, DAY + HOUR, **other))
    both = telemetry(3 * DAY, HOUR), telemetry(3 * DAY, HOUR, **other)
    assert later(baseline, *both).events == []
    alone = telemetry(3 * DAY + HOUR, 5 * HOUR, **other)
    events = [it for part in chunks(alone, 50) for it in later(baseline, part).events]
    assert [(it.kind, it.device.address) for it in events] == [("silent", PUMP)]


def test_clients_that_retry_make_one_outage_of_their_server():
    pumps = [f"10.0.0.{n}" for n in range(5, 9)]
    baseline = learned(*(telemetry(0, DAY + HOUR, src=pump) for pump in pumps[1:]))
    refused = {"src_packets": 1, "dst_packets": 1, "src_bytes": 60, "dst_bytes": 40}
    events = later(baseline, *(telemetry(0, 900, src=pump, **refused) for pump in pumps)).events
    assert [(it.kind, it.detail) for it in events] == [("outage", BROKER)]


def test_one_wrong_time_ends_no_learning_period():
    flows = telemetry(0, HOUR)
    flows["ts"][[0, 20, 40]] = 0, 4.1e9, 0
    baseline = Baseline()
    assert set(baseline.assess(flows).standing) == {Standing.UNJUDGED}
    assert baseline.clock < 1.5 * HOUR


def test_a_scan_and_spoofed_sources_evict_nothing_that_was_learned():
    baseline, count = learned(), 12_000
    addresses = [f"10.9.{n // 250}.{n % 250 + 1}" for n in range(count)]
    probe = {"every": 0.001, "count": count, "src_packets": 1, "dst_packets": 0}
    for flows in calls(addresses, 23, **probe), calls(BROKER, 80, at=20, src=addresses, **probe):
        for part in chunks(flows, 2000):
            later(baseline, part)
    assert standings(baseline, calls(BROKER, 8883, at=60)) == ["KNOWN"]
    assert len(baseline.catalogue.table) < 9000
    assert baseline.catalogue.forgotten + baseline.catalogue.forgotten_hosts > count


@pytest.fixture(scope="module")
def ward():
    flows = ward_flows(6000)
    return select(flows, flows["label"] == "benign")


def measured(flows, cuts=(), period_s=1200):
    baseline = Baseline(period_s=period_s)
    parts = (select(flows, slice(*ends)) for ends in pairwise([0, *cuts, None]))
    return np.hstack([baseline.assess(part).measured.values for part in parts])


def test_measures_do_not_depend_on_how_the_stream_is_cut(ward):
    cuts = [*range(1, 200), 900, 900, 3000]
    kept = slice(None, -1)  # sources that are not yet confirmed are counted batch by batch
    np.testing.assert_allclose(measured(ward, cuts)[kept], measured(ward)[kept], 1e-3, 2e-3)


def test_a_device_is_judged_as_if_it_were_alone(ward):
    crowd = [
        ward
        | {"src_ip": np.array([ip.replace("10.20.", f"10.{n}.") for ip in ward["src_ip"]], object)}
        for n in range(21, 41)
    ]
    tagged = [each | {"label": text_column("crowd", len(ward["ts"]))} for each in crowd]
    everyone = concatenate([ward, *tagged])
    everyone = select(everyone, everyone["ts"].argsort(kind="stable"))
    own = everyone["label"] != "crowd"
    among, alone = measured(everyone, period_s=DAY)[:-1, own], measured(ward, period_s=DAY)[:-1]
    np.testing.assert_allclose(among, alone, 1e-3, 2e-3)


@pytest.mark.parametrize(
    "damage", [lambda it: it[:-9], lambda it: b"\x81\xa7version\x03", bytes.upper]
)
def test_a_damaged_or_newer_baseline_is_refused(damage):
    with pytest.raises(InputError, match="stored baseline"):
        decode_baseline(damage(encode_baseline(learned())))
