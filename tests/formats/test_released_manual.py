"""Programs that follow the manual of commit 0325a23 still run.

The examples in capitals are that manual's own text. Do not edit them to follow a change.
"""

import inspect
import json
import pkgutil
import subprocess
import sys

import numpy as np
import pytest

import edge_sdk
from edge_sdk import BundleError, Costs, Detector, FedwardError, Gateway, InputError, read_flows
from edge_sdk.flows import LogFollower, Problem, parse_flow, to_batch
from edge_sdk.learn import alone, screening, thresholds, unlabelled

EMBEDDING = """
from edge_sdk import Gateway

with Gateway.from_config("gateway.toml", on_incident=print) as gateway:
    gateway.submit(flow)  # a dict or a JSON line, as `fedward flows` prints them
"""
SCORING = """
from edge_sdk import Detector, read_flows

detector = Detector.load("model.fwb")
for batch in read_flows("conn.log"):
    verdicts = detector.score(batch)  # arrays: p, classes, actions, novel
    for row in verdicts.flagged[:3]:
        print(verdicts.classes[row], detector.explain(verdicts, row).top[0])
"""
HABITS = """
stored = detector.habits()
detector.restore_habits(stored)
"""
PERSONALISING = """
from edge_sdk.learn.personal import personalise

if own := personalise(release, cells, labels):
    print(own.cost_before, own.cost_after)  # own.model is the copy
"""
MASKED_SUM = """
import numpy as np

from bench.fleet import local_fleet
from edge_sdk.protocol.tasks import Contribution, Task

sites = [lambda task, n=n: Contribution(counts=np.array([n])) for n in (3, 4, 5)]
with local_fleet(sites) as fleet:
    result = fleet.rounds.run(Task("count", b"", counts_size=1), fleet.names)
assert result.groups[0].counts[0] == 12
"""
WARD_TRAFFIC = """
from bench.ward import ward_flows, write_conn_log
from edge_sdk.learn.traffic import select
for seed, name in enumerate(["icu", "theatre", "imaging"]):
    ward = ward_flows(5000, seed)
    write_conn_log(select(ward, ward["label"] == "benign"), f"{name}.log")
"""
EMBED_PY = """
import sys
import time

from edge_sdk import Gateway

with Gateway.from_config(sys.argv[1], on_incident=print) as gateway:
    for port in range(1, 501):
        gateway.submit(
            {
                "ts": time.time(),
                "duration": 0,
                "proto": "tcp",
                "src_ip": "10.20.1.12",
                "src_port": 40_000,
                "dst_ip": "10.20.0.13",
                "dst_port": port,
                "src_packets": 1,
                "src_bytes": 44,
                "dst_packets": 0,
                "dst_bytes": 0,
            }
        )
        time.sleep(0.001)
"""
GATEWAY_TOML = """
state = "state"      # the one folder that it writes to; under systemd, leave this line out
model = "model.fwb"  # from `fedward learn` or `fedward simulate`; without one, it learns its own

[[device]]
name = "infusion pump 12"
address = "10.20.1.12"
criticality = "critical"

[[allow]]
reason = "the hourly inventory sweep"
host = "10.20.0.16"
class = "scan"
"""

flow = {"ts": 1.78e9, "duration": 0.1, "proto": "tcp", "src_ip": "10.20.1.12", "src_port": 40_000}
flow |= {"dst_ip": "10.20.0.13", "dst_port": 443, "src_packets": 5, "src_bytes": 700}
flow |= {"dst_packets": 4, "dst_bytes": 2000, "src_mac": "02:00:00:00:00:01", "device": "pump"}


@pytest.fixture(autouse=True)
def folder(ward, tmp_path, monkeypatch):
    """The files that the examples name."""
    (ward / "state/icu/last-good.fwb").rename(tmp_path / "model.fwb")
    (ward / "labelled/conn.log").rename(tmp_path / "conn.log")
    (tmp_path / "gateway.toml").write_text(GATEWAY_TOML)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(example, **names):
    exec(example, names)
    return names


@pytest.mark.parametrize("given", [flow, json.dumps(flow)], ids=["dict", "JSON line"])
def test_embedding(given, folder):
    run(EMBEDDING, flow=given)
    assert "the gateway has stopped" in (folder / "state/eve.json").read_text()


def test_the_example_program_prints_its_incident():
    command = [sys.executable, "-c", EMBED_PY, "gateway.toml"]
    assert "infusion pump 12" in subprocess.check_output(command, text=True)


def test_what_the_manual_says_of_submit():
    notices = []
    with Gateway.from_config("gateway.toml", on_notice=notices.append) as gateway:
        assert gateway.submit(flow) is True
        with pytest.raises(InputError):
            gateway.submit(flow | {"dst_port": "many"})
    assert notices


def test_scoring_and_habits(capsys):
    names = run(SCORING + HABITS)
    assert len(capsys.readouterr().out.splitlines()) == 3
    assert b"10.20.1.10" in names["stored"]
    for column in "p", "classes", "actions", "novel":
        assert getattr(names["verdicts"], column).shape == (1000,)


def test_the_options_and_errors_of_scoring():
    usual = Detector.load("model.fwb", costs=Costs(miss=5, false_alarm=1, referral=0.25))
    wary = Detector.load("model.fwb", costs=Costs(miss=500, false_alarm=1, referral=0.25))
    (batch,) = read_flows("conn.log", usual.layout)
    assert len(wary.score(batch).flagged) > len(usual.score(batch).flagged)
    with pytest.raises(BundleError):
        Detector.load("model.fwb", authority=bytes(32))
    assert issubclass(BundleError, FedwardError)
    assert issubclass(InputError, FedwardError)


def test_reading_and_following(folder):
    (log := folder / "flows.log").write_text(f"{json.dumps(flow)}\n{{broken\n{json.dumps(flow)}\n")
    problems = []
    (batch,) = read_flows(log, on_problem=problems.append)
    assert len(batch["ts"]) == 2
    assert [type(each) for each in problems] == [Problem]

    first = LogFollower(log, None)
    assert len(first.poll()["ts"]) == 2
    second = LogFollower(log, first.position)
    assert second.poll() is None
    first.close()
    second.close()
    assert (
        to_batch([parse_flow(flow), parse_flow(json.dumps(flow))])["dst_port"].tolist() == [443] * 2
    )


def test_a_masked_sum():
    assert run(MASKED_SUM)["result"].left_out == {}


def test_the_first_fleets_traffic():
    run(WARD_TRAFFIC)
    assert sum(len(batch["ts"]) for batch in read_flows("imaging.log")) == 4000


def test_learning_with_no_labels_and_personalising(capsys):
    (batch,) = read_flows("conn.log")
    runs, suspects = screening.screen([batch], fleet=None, trusted=["10.20.0.16"])
    assert 0 < sum(len(each["ts"]) for each in runs) < 1000
    assert suspects
    cells, labels = unlabelled.training_rows(runs)
    assert len(cells) == len(labels)
    assert {"benign", "scan"} <= set(labels)
    learned = alone.learn(runs, labelled=None, fleet=None, trusted=["10.20.0.16"])
    assert isinstance(learned.set_aside, list)

    # To this site, scans are ordinary, so a copy that knows that must cost less.
    labels = np.where(labels == "scan", "benign", labels)
    own = run(PERSONALISING, release=learned.model, cells=cells, labels=labels)["own"]
    before, after = map(float, capsys.readouterr().out.split())
    assert after < before
    assert own.model != learned.model


def test_a_pinned_calibration():
    benign = np.bincount(np.arange(-60, -40).astype(np.int8).view(np.uint8), minlength=256) * 500
    assert thresholds.pinned_calibration(benign).probability(np.array([-20.0])) < 0.05


def test_the_names_that_edge_sdk_exported():
    names = "BundleError Costs Detector Explanation FedwardError Gateway Incident InputError"
    for name in f"{names} Notice Reason Verdicts read_flows".split():
        assert name in edge_sdk.__all__
        assert callable(getattr(edge_sdk, name))


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("bench.evaluation.studies.evaluate", "executor"),
        ("edge_sdk.flows.LiveCapture", "interface"),
        ("edge_sdk.protocol.member.Member", "identity"),
    ],
)
def test_names_that_the_manual_gives_with_no_example(name, parameter):
    assert parameter in inspect.signature(pkgutil.resolve_name(name)).parameters
