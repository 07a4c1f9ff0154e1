import pytest
from msgspec.structs import replace

from coordinator.scheduling.triggers import next_run
from coordinator.settings import Schedule
from coordinator.store.records import Controls, ScheduleState
from coordinator.training.drift import Drift

DAY, NOW = 86_400, 1.8e9
TWENTY = {f"g{n}": 100 for n in range(20)}
RESTING = ScheduleState(runs=1, ended_at=NOW, trained_at=NOW, trained=TWENTY)


def drift(*moved):
    return replace(RESTING, drift=Drift({}, 0, 0, 0, 0, list(moved)))


@pytest.mark.parametrize(
    ("state", "flows", "days", "expected"),
    [
        (RESTING, TWENTY, 365, None),
        (RESTING, TWENTY | {"g0": 200}, 6, None),
        (RESTING, TWENTY | {"g0": 200}, 8, ("the gateways have new traffic", False)),
        (RESTING, TWENTY | {"g0": 200}, -NOW / DAY, ("the gateways have new traffic", False)),
        (RESTING, TWENTY | {"x": 0}, 1, None),
        (RESTING, TWENTY | dict.fromkeys("xyz", 0), 1, ("new gateways: 3", False)),
        (drift("duration"), TWENTY, 0.1, None),
        (drift("duration", "the scores"), TWENTY, 1, ("drift in duration, the scores", False)),
        (drift("the scores"), TWENTY, 1, ("drift in the scores", True)),
    ],
)
def test_only_a_change_starts_a_run_in_a_resting_fleet(state, flows, days, expected):
    run = next_run(state, Controls(), flows, {}, Schedule(), has_model=True, now=NOW + days * DAY)
    assert (run and (run.reason, run.recalibrates)) == expected


@pytest.mark.parametrize(
    ("labels", "days", "expected"),
    [
        ({"g0": 7, "g1": 9}, 1, "batches with new labels: 1"),
        ({"g0": 7, "g1": 9}, 0.1, None),
        ({"g0": 7, "g1": 8, "g2": 1}, 1, None),
    ],
)
def test_new_labels_at_one_gateway_start_a_run_after_the_rest(labels, days, expected):
    state, now = replace(RESTING, labels={"g0": 7, "g1": 8}), NOW + days * DAY
    run = next_run(state, Controls(), TWENTY, labels, Schedule(), has_model=True, now=now)
    assert (run and run.reason) == expected
