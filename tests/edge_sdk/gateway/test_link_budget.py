from contextlib import closing

import pytest

from bench.harness.simulated_fleet import SimulatedFleet
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.link_budget import MONTH_S, LinkBudget
from edge_sdk.protocol.messages import HeartbeatStatus
from edge_sdk.protocol.tasks import Task
from edge_sdk.service.gateway_settings import MB, Limits
from edge_sdk.service.health import Health
from edge_sdk.trust.bundle_file import sign_release

LIMITS = Limits(link_mb_a_month=10)


@pytest.fixture
def store(tmp_path):
    with closing(GatewayDatabase(tmp_path, LIMITS, Health())) as opened:
        yield opened


def test_training_stops_first_and_resumes_in_a_new_month(store):
    budget, declined = LinkBudget(LIMITS, store), []
    for used_mb in (0, 7, 7.7, 8.2, 8.7, 9.2):
        budget.read(round(used_mb * MB), MONTH_S - 1)
        assert (budget.training_bytes == 0) == ("train" in budget.declines)
        declined += [kind for kind in budget.declines if kind not in declined]
    assert declined == ["census", "train", "labels", "observe", "sketch", "evaluate", "release"]
    restarted = LinkBudget(LIMITS, store)
    restarted.read(0, MONTH_S - 1)
    assert "release" in restarted.declines
    restarted.read(0, MONTH_S)
    assert not restarted.declines


@pytest.mark.parametrize("download", [40_000, 400_000])
def test_a_task_that_is_not_declined_can_be_answered_after_its_download(store, download):
    budget = LinkBudget(LIMITS, store)
    task = Task("observe", b"", bytes(download), counts_size=4000)
    used = 7_800_000
    while "observe" not in budget.declines:
        budget.read(used + download, MONTH_S - 1)
        assert budget.affords(task)
        budget.read(used := used + 10_000, MONTH_S - 1)
    budget.read(8 * MB + download, MONTH_S - 1)
    assert not budget.affords(task)


def test_heartbeats_slow_down_to_fit_the_link(store):
    assert LinkBudget(Limits(), store).heartbeat_s == 60
    assert LinkBudget(LIMITS, store).heartbeat_s > 1000


def test_what_a_gateway_declines_is_not_sent_to_it():
    fleet = SimulatedFleet({"hub": lambda task: None})
    fleet.members["hub"].status = HeartbeatStatus(declines=("train", "release"))
    fleet.wait(1)
    result = fleet.run(Task("train", b"", bytes(50_000)))
    assert result.bytes_down == 0
    assert "takes no train task" in result.left_out["hub"]
    fleet.post(fleet.server.publish(sign_release(fleet.identity, 1, b"model"), None, fleet.now))
    fleet.wait(5)
    assert not fleet.releases
    fleet.members["hub"].status = HeartbeatStatus()
    fleet.wait(5)
    assert fleet.releases
