"""Learning without labels, on the synthetic ward and on attacks written out by hand."""

import numpy as np
import pytest
from msgspec.structs import replace

from bench.data.sensors import port_scan, spoofed_flood
from bench.ward import ward_flows, write_conn_log
from edge_sdk import Costs, Detector, InputError
from edge_sdk.detect.bundle import LOGITS, Model
from edge_sdk.features.extract import Extractor
from edge_sdk.features.flow_schema import flow_schema
from edge_sdk.flows import FLOWS
from edge_sdk.flows.batches import in_time_order, select, text_column
from edge_sdk.learn.alone import learn, take_as_ordinary
from edge_sdk.learn.screening import GENERAL_DETECTOR, screen
from edge_sdk.learn.thresholds import pinned_calibration
from edge_sdk.learn.unlabelled import CLASSES, GENERATED, TrainingRows, training_rows

PUMP, INVENTORY = "10.20.1.12", "10.20.0.16"
WARD = ward_flows(12_000)
ORDINARY = select(WARD, WARD["label"] == "benign")
EARLIER = select(ORDINARY, slice(6000))


def calls(peer, port, *, every=30, packets=(3, 0), sizes=(180, 0), label="beacon"):
    ts = np.arange(ORDINARY["ts"][0], ORDINARY["ts"][-1], every)
    texts = {"src_ip": PUMP, "dst_ip": peer, "proto": "tcp", "label": label}
    numbers = {"duration": 3.0, "src_port": 40000, "dst_port": port}
    numbers |= dict(zip(("src_packets", "dst_packets"), packets, strict=True))
    numbers |= dict(zip(("src_bytes", "dst_bytes"), sizes, strict=True))
    return {
        "ts": ts,
        **{name: text_column(text, len(ts)) for name, text in texts.items()},
        **{name: np.full(len(ts), number) for name, number in numbers.items()},
    }


INFECTED = in_time_order([ORDINARY, calls("198.18.0.7", 7011)])
BEACON = INFECTED["label"] == "beacon"


def flagged(model, batch):
    return Detector(model).score(batch).actions != "benign"


@pytest.fixture(scope="module")
def model():
    return learn([EARLIER], trusted=[INVENTORY]).model


def test_later_ordinary_flows_pass_and_attacks_do_not(model):
    assert flagged(model, ORDINARY)[6000:].mean() < 0.005
    assert flagged(model, INFECTED)[BEACON].mean() > 0.95
    assert flagged(model, WARD)[WARD["label"] != "benign"].mean() > 0.85


def test_only_a_sites_baseline_holds_addresses(model):
    hosts = {*EARLIER["src_ip"], *EARLIER["dst_ip"]}
    assert {each.address for each in Detector(model).baseline.devices()} <= hosts
    assert len(list(Detector(model).baseline.devices())) > 40
    assert not any(host.encode() in replace(model, baseline=b"").encode() for host in hosts)


def test_a_detector_passes_its_baseline_to_the_next(model):
    first, second = Detector(model), Detector(replace(model, baseline=b""))
    beacon = calls("198.18.0.7", 443, every=600, packets=(9, 8), sizes=(1100, 3900))
    assert first.score(select(beacon, slice(2))).actions.tolist() == ["refer", "refer"]
    second.restore_habits(first.habits())
    assert second.score(select(beacon, slice(2, 4))).classes.tolist() == ["beacon", "beacon"]


def test_screening_makes_a_finding_of_a_beacon_that_would_be_learned_as_normal():
    earlier, later = select(INFECTED, slice(6000)), select(INFECTED, slice(6000, None))
    assert not flagged(learn([earlier], trusted=[PUMP]).model, later)[BEACON[6000:]].any()
    model, flows, (suspect,) = learn([earlier], trusted=[INVENTORY])
    verdicts = Detector(model).score(later)
    assert set(verdicts.actions[BEACON[6000:]]) == {"refer"}
    (event,) = verdicts.features.assessment.events
    assert (event.kind, event.device.address, event.detail) == ("finding", PUMP, "beacon")
    assert (suspect.host, suspect.peer, suspect.service) == (PUMP, "198.18.0.7", "tcp/7011")
    assert suspect.flows == BEACON[:6000].sum() == 6000 - flows


@pytest.mark.parametrize(
    "habit",
    [calls("10.20.0.99", 7011), calls("198.18.0.7", 8883, packets=(9, 8), sizes=(1100, 3900))],
    ids=["a retired server of the site's own", "reports to the maker"],
)
def test_screening_keeps_benign_flows_that_resemble_a_beacon(habit):
    assert screen([in_time_order([ORDINARY, habit])], trusted=[INVENTORY]).set_aside == []


def test_a_fleets_detector_screens_out_what_only_it_knows():
    shares = calls("198.18.0.7", 443, every=2, packets=(9, 8), sizes=(1100, 3900))
    answers = TrainingRows(
        Extractor(FLOWS).extract(shares).cells[::10][:200], text_column("mining", 200)
    )
    fleet = take_as_ordinary([EARLIER], answers)
    assert Detector(fleet).score(shares).classes[-1] == "mining"
    assert screen([shares], fleet=fleet).set_aside[0].looks_like == "mining"


def test_training_rows_hold_every_class_early_and_late_and_ignore_labels():
    cells, labels = training_rows([select(WARD, slice(0)), select(WARD, slice(300))])
    for part in np.array_split(labels, 2):
        assert set(part) == {"benign", *GENERATED}
    unlabelled = {name: column[:300] for name, column in WARD.items() if name != "label"}
    np.testing.assert_array_equal(training_rows([unlabelled]).cells, cells)


@pytest.mark.parametrize(
    ("rows", "highest", "first_referred"),
    [(500, -5, 2.4), (500, 2.4, 2.55), (500, 4.8, 4.95), (500, 9, 5.7), (10, 9, 4.2)],
)
def test_referral_begins_above_the_benign_rows_within_limits(rows, highest, first_referred):
    benign = rows * (abs(LOGITS - highest) < 0.08) + 5000 * (abs(LOGITS + 6) < 0.08)
    actions = Costs().decide(pinned_calibration(benign).probability(LOGITS))
    assert LOGITS[actions > 0].min() == pytest.approx(first_referred)
    assert set(actions[LOGITS > 6.5]) == {1}


def test_a_few_scattered_scores_raise_the_threshold_past_the_highest_of_them():
    def first_referred(scores):
        benign = np.bincount(abs(LOGITS - scores[:, None]).argmin(1), minlength=256)
        return LOGITS[Costs().decide(pinned_calibration(benign).probability(LOGITS)) > 0].min()

    # An exponential tail, which one row in a thousand would follow past 3.2.
    few, many = (-3.7 - np.log((np.arange(rows) + 0.5) / rows) for rows in (100, 100_000))
    assert few.max() < 2
    assert first_referred(few) == pytest.approx(first_referred(many), abs=0.4)
    assert first_referred(many) == pytest.approx(3.3, abs=0.1)


def test_traffic_that_is_all_attack_is_refused():
    with pytest.raises(InputError, match=f"looks like an attack.*{PUMP}"):
        learn([calls("198.18.0.7", 7011)])


def test_the_command_writes_a_bundle_and_shows_what_it_set_aside(fedward, tmp_path):
    log, bundle = tmp_path / "conn.log", tmp_path / "site.fwb"
    write_conn_log(INFECTED, log)
    told = fedward("learn", log, "--out", bundle, "--trust", INVENTORY).stdout
    assert f"{PUMP}: beacon, {BEACON.sum()} flows to 198.18.0.7 on tcp/7011" in told
    assert INVENTORY not in told
    assert "198.18.0.7" in fedward("detect", log, "--model", bundle).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--out", "site.fwb"], "conn.log: learning needs at least 10 ordinary flows, got 3"),
        (["--out", "conn.log"], "is a file to learn from"),
        (["--out", "absent/site.fwb"], "there is no folder absent"),
        (["--out", "site.fwb", "--trust", "pump"], "'pump' is not an IP address"),
    ],
)
def test_the_command_refuses_in_one_line(fedward, tmp_path, arguments, cause):
    write_conn_log(select(ORDINARY, slice(3)), tmp_path / "conn.log")
    (line,) = fedward("learn", "conn.log", *arguments, status=1, cwd=tmp_path).stderr.splitlines()
    assert cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["conn.log"]


def test_a_new_detector_finds_nothing_in_a_hosts_first_flows(model):
    later = select(ORDINARY, slice(6000, 7000))
    assert not flagged(model, later).any()


def test_answered_look_ups_at_500_a_second_are_a_flood(model):
    flood = calls("10.20.0.10", 53, every=1, packets=(1, 1), sizes=(70, 120))
    flood = select(flood, slice(1000)) | {"proto": text_column("udp", 1000)}
    flood["ts"] = ORDINARY["ts"][-1] + np.arange(1000) / 500
    verdicts = Detector(model).score(flood | {"duration": np.full(1000, 0.01)})
    assert set(zip(verdicts.classes[300:], verdicts.actions[300:], strict=True)) == {
        ("flood", "intrusion")
    }


@pytest.mark.parametrize("attack", [port_scan, spoofed_flood])
def test_an_attack_far_larger_than_any_staged_one_is_flagged_to_its_end(model, attack):
    verdicts = Detector(model).score(attack(16_000, ORDINARY["ts"][-1]))
    assert (verdicts.actions[1000:] == "intrusion").mean() > 0.95


@pytest.mark.parametrize(
    ("peer", "proto", "port", "packets", "sizes"),
    [
        ("10.20.0.12", "tcp", 8883, (140_000, 70_000), (2 * 10**8, 4 * 10**6)),
        ("10.20.0.10", "udp", 53, (30_000, 30_000), (2_100_000, 3_300_000)),
        ("10.20.0.10", "udp", 53, (2000, 2000), (400_000, 520_000)),
    ],
    ids=["an upload among usual calls", "a flood from one socket", "a tunnel from one socket"],
)
def test_one_large_flow_to_a_known_server_is_flagged(model, peer, proto, port, packets, sizes):
    later = select(ORDINARY, slice(6000, None))
    attack = select(calls(peer, port, packets=packets, sizes=sizes), slice(1))
    attack |= {"ts": later["ts"][-1:] + 1, "proto": text_column(proto, 1)}
    assert flagged(model, in_time_order([later, attack | {"duration": np.full(1, 60.0)}]))[-1]


def test_a_day_of_reconnections_is_no_slow_upload(model):
    storm = calls("10.20.0.12", 8883, every=1, packets=(12, 10), sizes=(2200, 5200))
    storm = select(storm, slice(1500)) | {"ts": ORDINARY["ts"][-1] + 20 * np.arange(1500)}
    assert not flagged(model, storm).any()


def test_the_shipped_screening_detector_reads_todays_inputs():
    """If this fails, run `write_general_detector`."""
    shipped = Model.decode(GENERAL_DETECTOR.read_bytes())
    assert (shipped.schema, shipped.classes) == (flow_schema(), CLASSES)
