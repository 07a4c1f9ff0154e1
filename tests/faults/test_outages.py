"""Real daemons on a real mosquitto. `python -m tests.faults` runs many more scenarios."""

import shutil
import subprocess
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from edge_sdk.errors import FleetError
from tests.brokers import find
from tests.faults.probe import ObservedVector, check_sums
from tests.faults.processes import ProcessFleet
from tests.faults.runner import FaultRunner
from tests.faults.scenarios import FaultScenario

QUICK = "[schedule]\nretry_s = 0.5\n[training]\nrounds = 3\nlocal.steps = 100"


@pytest.fixture
def fleet(tmp_path, require):
    require(find("mosquitto"), "mosquitto is not installed")
    # Starting a training process for each task would take most of these tests' time.
    with ProcessFleet(tmp_path, 3, training_process=False) as made:
        yield made


def test_a_second_release_goes_live_after_kills_a_power_cut_and_a_bad_link(fleet):
    scenarios = [
        FaultScenario("gateways", "kill", "a third", "unmask", min_finished=0, duplicated=0.3),
        FaultScenario("broker", "kill", "broker", "mask", min_finished=0, lost=0.1),
        FaultScenario(
            "power",
            "cut",
            "all",
            "confirm",
            "1970",
            min_finished=0,
            expected_reason="stopped in mid-round",
        ),
    ]
    outcome = FaultRunner(fleet).run(scenarios)
    assert outcome["sums_found_true"] >= 12
    release = fleet.api("releases/2")
    assert release["state"] == "live", release["ruling"]
    assert release["time"] < 86_400
    assert [fleet.status(name)["detectors"]["fleet"] for name in fleet.gateways] == [2, 2, 2]


@pytest.mark.parametrize(("count", "update"), [(4, 0.3), (3, 0.4)])
def test_a_wrong_sum_is_detected(count, update):
    def observed(members, count, update, scale=None):
        return ObservedVector(
            1, members, np.int64(count).tobytes(), np.float32(update).tobytes(), scale
        )

    answers = [
        observed(("a",), 1, 0.1, 1),
        observed(("b",), 2, 0.2, 1),
        observed(("c",), 1, 0.1, 1),
    ]
    assert check_sums([*answers, observed(("a", "b"), 3, 0.31)], 3) == 1
    with pytest.raises(FleetError, match="round 1 had a wrong sum"):
        check_sums([*answers, observed(("a", "b"), count, update)], 3)


def test_a_full_disk_stops_rounds_with_a_reason_until_space_is_freed(fleet, require):
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    works = find("unshare") and not subprocess.run([*unshare, "true"]).returncode
    require(works, "namespaces cannot be made here")
    fleet.configure(QUICK)
    (state := fleet.settings.state).mkdir(parents=True)
    script = 'mount -t tmpfs -o size=16m none state/coordinator && exec "$@"'
    fleet.start("broker", *fleet.gateways)
    fleet.start("coordinator", before=[*unshare, "sh", "-c", script, "sh"])
    disk = Path(f"/proc/{fleet.processes['coordinator'].pid}/root{state}")
    fleet.settings = replace(fleet.settings, state=disk)
    fleet.until("the first training round", lambda: fleet.api("rounds/2"))

    with suppress(OSError):
        (disk / "ballast").write_bytes(bytes(16 << 20))
    problem = fleet.until("a problem", lambda: fleet.api("status")["problems"].get("rounds"))
    assert "coordinator.db: database or disk is full" in problem
    with closing(HTTPConnection("127.0.0.1", fleet.settings.web.port)) as web:
        web.request("GET", "/health")
        assert web.getresponse().status == 503
    (disk / "ballast").unlink()

    fleet.wait_for_release(1)
    assert not fleet.api("status")["problems"]
    rounds = fleet.api("rounds")[::-1]
    assert [each["step"] for each in rounds if each["step"]] == [1, 2, 3]
    assert all(each["state"] == "finished" or each["problem"] for each in rounds)
    fleet.check_detection(fleet.gateways)
    for path in disk.glob("coordinator.db*"):  # SQLite would resolve the path to outside the mount
        shutil.copy(path, state)
    shutil.copy(disk / "token", state)
    fleet.settings = replace(fleet.settings, state=state)
    fleet.check_ledger_and_sums()
