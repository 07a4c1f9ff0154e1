from functools import cache

import numpy as np
import pytest

from bench.data.sensors import port_scan, spoofed_flood
from bench.ward import WARD_BUNDLE, ward_flows, write_conn_log
from edge_sdk.errors import InputError
from edge_sdk.flows import Feed, FeedSummary
from edge_sdk.flows.batches import chunks, in_time_order, select
from edge_sdk.flows.feed import FAULTS, FeedHealth
from tests.edge_sdk.flows.samples import ZEEK_HEADER

BLANKED = [
    ("one direction", ["src_packets", "src_bytes"]),
    ("one direction", ["dst_packets", "dst_bytes"]),
    ("no times", ["ts", "duration"]),
    ("no packet counts", ["src_packets", "dst_packets"]),
]


@cache
def ordinary():
    ward = ward_flows(4000, seed=1)
    return select(ward, ward["label"] == "benign")


def without(names):
    return ordinary() | {name: np.zeros_like(ordinary()[name]) for name in names}


def checked(*batches, size=100):
    health = FeedHealth(FeedSummary())
    sound = [health.check(part) for batch in batches for part in chunks(batch, size)]
    return health.summary, sum(len(part["ts"]) for part in sound)


@pytest.mark.parametrize(("fault", "names"), BLANKED)
def test_detect_says_a_sensors_fault_once_and_raises_no_incident(fedward, tmp_path, fault, names):
    write_conn_log(without(names), log := tmp_path / "conn.log")
    result = fedward("detect", log, log, "--model", WARD_BUNDLE)
    assert result.stderr.count(FAULTS[fault]) == 1
    assert result.stdout == ""


def test_learn_names_the_fault(fedward, tmp_path):
    write_conn_log(without(["dst_packets", "dst_bytes"]), log := tmp_path / "conn.log")
    result = fedward("learn", log, "--out", tmp_path / "site.fwb", status=1)
    assert result.stderr.count(FAULTS["one direction"]) == 1


@pytest.mark.parametrize(("fault", "names"), BLANKED)
def test_a_fault_may_begin_and_end_in_mid_stream(fault, names):
    faulty = without(names)
    if "ts" not in names:
        faulty["ts"] = faulty["ts"] + np.ptp(faulty["ts"])
    assert list(checked(ordinary(), faulty)[0].faults) == [fault]
    assert not checked(faulty, ordinary())[0].faults


@pytest.mark.parametrize(
    "counts",
    [
        {"src_packets": 9, "src_bytes": 5000},
        {"src_packets": 0, "src_bytes": 0, "dst_packets": 1, "dst_bytes": 44},
        {"src_packets": 0, "src_bytes": 0},
    ],
    ids=["data without a handshake", "replies", "bad checksums"],
)
def test_an_attacker_cannot_make_a_sound_feed_look_faulty(counts):
    start, span = ordinary()["ts"][0], np.ptp(ordinary()["ts"])
    forged = spoofed_flood(20_000, start, **counts)
    forged |= {"ts": start + np.linspace(0, span, 20_000), "dst_ip": forged["src_ip"][::-1]}
    summary, scored = checked(in_time_order([ordinary(), forged]))
    assert (summary.faults, scored) == ({}, summary.flows)


def test_attacks_alone_are_not_a_fault():
    one_source = port_scan(2000, 1.7e9, gap=1, src_packets=9, src_bytes=5000)
    slow_flood = spoofed_flood(2000, 1.7e9) | {"ts": one_source["ts"]}
    for attack in one_source, port_scan(2000, 1.7e9, gap=1), slow_flood:
        summary, scored = checked(attack)
        assert (summary.faults, scored) == ({}, 2000)


@pytest.mark.parametrize("names", [["src_packets", "src_bytes"], ["dst_packets", "dst_bytes"]])
def test_one_direction_is_found_in_a_feed_of_one_device(names):
    faulty = without(names)
    faulty["src_ip"] = np.full_like(faulty["src_ip"], "10.0.0.5")
    assert list(checked(faulty)[0].faults) == ["one direction"]


def test_a_scan_is_still_scored_when_replies_are_missing():
    faulty = without(["dst_packets", "dst_bytes"])
    scan = port_scan(500, faulty["ts"][-1])
    assert checked(faulty, scan)[1] == checked(faulty)[1] + 500


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("replies-only.json", "one direction"),
        ("no-times.csv", "no times"),
        ("asa-no-packets.csv", "no packet counts"),
    ],
)
def test_known_faulty_feeds(shared, name, fault):
    problems = []
    assert not list(Feed(problems.append).read(shared / "faults/inputs" / name))
    assert [problem.message for problem in problems] == [FAULTS[fault]]


def test_a_real_flood_with_bad_checksums_is_scored_whole(shared):
    feed = Feed()
    log = shared / "data/iot-23/CTU-IoT-Malware-Capture-34-1.conn.log.labeled.gz"
    assert sum(len(batch["ts"]) for batch in feed.read(log)) == 23_145
    assert not feed.summary.faults


def test_reading_nothing_is_an_error_but_one_empty_log_is_not(saved, tmp_path):
    empty = saved(ZEEK_HEADER)
    with pytest.raises(InputError, match="holds no flows"):
        list(Feed().read_all([empty]))
    write_conn_log(port_scan(5, 1.7e9), tmp_path / "scan.log")
    feed = Feed()
    list(feed.read_all([empty, tmp_path / "scan.log"]))
    assert str(feed.summary) == "5 flows, 0% answered, 0% named, 0 duplicates"
