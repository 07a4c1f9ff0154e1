"""The base install on another Python, runtime or processor gives the same actions.

OTHER_PYTHON is the command that starts it. `make test` sets up Python 3.10 with tflite-runtime
and numpy 1 for this, and `.ci/arm` an emulated ARM.
"""

import json
import os
import shlex
import subprocess

import numpy as np
import pytest

from bench.ward import WARD_BUNDLE, ward_flows, write_conn_log
from edge_sdk import Detector
from edge_sdk.detect.bundle import LOGIT_STEP

MAIN = "from edge_sdk.cli import main; main()"
TRAIN = """
import sys
import numpy as np
from msgspec import msgpack
from bench.ward import ward_flows
from bench.harness.simulated_fleet import SimulatedFleet
from edge_sdk import Detector
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.models.networks import network_for
from edge_sdk.learn.queries import Train
from edge_sdk.learn.site import Site
from edge_sdk.learn.unlabelled import CLASSES, training_rows
from edge_sdk.protocol.tasks import Task

schema = Detector.load(sys.argv[1]).scorer.model.schema
cells, labels = training_rows([ward_flows(1000)])
site = Site(schema.layout, cells, labels)
sizes = np.array([(labels == name).sum() for name in CLASSES]).clip(len(labels) / 100)
class_weights = (sizes / sizes.mean()) ** -0.5
weights = network_for(schema, len(CLASSES)).initial(np.random.default_rng(0))
query = Train(
    layout=schema.layout, classes=CLASSES, max_rows=256, seed=0, schema=schema,
    local=LocalTraining(steps=10), class_weights=tuple(class_weights.tolist()),
    reference_rows=len(labels),
)
fleet = SimulatedFleet(dict.fromkeys("abc", site.work))
for _ in range(4):
    model, settings = weights.astype("<f2").tobytes(), msgpack.encode(query)
    (group,) = fleet.run(Task("train", settings, model, len(weights), 0.05, query.size)).groups
    weights += group.update / 3
    print(query.unpack(group.counts)["loss"])
"""


@pytest.fixture
def other(require, tmp_path):
    python = shlex.split(os.environ.get("OTHER_PYTHON", ""))
    require(python, "OTHER_PYTHON names no second Python")

    def run(*arguments, program=MAIN):
        command = [*python, "-c", program, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    return run


@pytest.fixture
def log(tmp_path):
    write_conn_log(ward_flows(3000, seed=7), tmp_path / "conn.log")
    return tmp_path / "conn.log"


def test_actions_differ_only_within_an_output_step_of_a_threshold(fedward, other, log):
    here, there = (
        list(map(json.loads, run("score", log, "--model", WARD_BUNDLE).stdout.splitlines()))
        for run in (fedward, other)
    )
    assert len(here) == len(there) == 3000
    assert {line["action"] for line in here} == {"benign", "intrusion", "refer"}
    step = LOGIT_STEP * Detector.load(WARD_BUNDLE).scorer.model.calibration.slope
    thresholds = np.log([0.05 / 0.95, 0.75 / 0.25])
    for ours, theirs in zip(here, there, strict=True):
        if ours["action"] != theirs["action"]:
            assert abs(np.log(ours["p"] / (1 - ours["p"])) - thresholds).min() <= step


def test_it_explains_incidents(other, log):
    lines = other("detect", log, "--model", WARD_BUNDLE).stdout.splitlines()
    assert any(json.loads(line)["fedward"]["examples"][0]["top"] for line in lines)


def test_it_trains_through_masked_rounds(other):
    before, *_, after = map(int, other(WARD_BUNDLE, program=TRAIN).stdout.split())
    assert after < 0.9 * before
