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

from bench.timings.device import WARD_BUNDLE
from bench.ward import ward_flows, write_conn_log
from edge_sdk import Detector
from edge_sdk.detect.bundle import LOGIT_STEP

MAIN = "from edge_sdk.cli import main; main()"


@pytest.fixture
def other(require, tmp_path):
    python = shlex.split(os.environ.get("OTHER_PYTHON", ""))
    require(python, "OTHER_PYTHON names no second Python")

    def run(*arguments):
        command = [*python, "-c", MAIN, *map(str, arguments)]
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
    assert any("usually" in line for line in lines)
