"""What the pages say about releases, and what their controls do."""

import re
import time

import numpy as np
import pytest
from msgspec.structs import replace

from bench.data import history
from coordinator.review.cases import Answer
from coordinator.store.records import Observation, ScheduleState, TrackRecord, TrainingRun
from edge_sdk.detect.bundle import LOGITS
from tests.gateways import until


def offer(service, number):
    live = service.database.release("live")
    candidate = replace(live, number=number, model_of=number, state="waiting", holds_next=False)
    with service.rollout.lock, service.database.change() as changes:
        service.rollout.offer(changes, candidate, service.database.model(live))


def test_quality_is_counted_from_test_flows_heartbeats_and_answers(service, client):
    evaluation = service.database.release("live").evaluation
    benign, attack = np.array(evaluation.outputs)
    flagged = evaluation.calibration.probability(LOGITS) > 0.25 / 5
    until(lambda: service.monitor.record.release == 2)
    text = client.words("/")
    assert f"flagged {attack[flagged].sum():,} of {attack.sum():,} attack flows" in text
    assert f"{benign[flagged].sum() / benign.sum():.2%} of {benign.sum():,} benign" in text
    assert "generated theirs" in text
    assert "per device-day Too early" in text

    for case, verdict in (1, "attack"), (2, "attack"), (3, "benign"):
        service.cases.answer(case, Answer(verdict, "Night shift"))

    def shows(since, words):
        service.monitor.record = TrackRecord(2, since, incidents=12, device_seconds=40 * 86_400)
        return re.search(words, client.words("/training"))

    until(lambda: shows(0, "in service 2 .* At most 0.25 12 incidents in 40 .* called 1 benign"))
    until(lambda: shows(time.time() + 1, "in service 0 .* At most 0.3 "))


def test_after_a_rollback_the_pages_describe_what_is_live(fresh, client):
    history.add_training(fresh, rounds=160, releases=2, observations=3)
    assert "Run 2 It made release 2 (live)" in client.words("/training")
    client.act("/training/roll-back", number=1)
    assert "Run 1 It made release 1 (retired), release 3 (live)" in client.words("/training")
    assert "Run 2 It made release 2 (retired)" in client.words("/training?run=2")
    assert re.search("Live release 3 .* the model of release 1", client.words("/"))
    assert "Release 3 has not been observed yet" in (text := client.words("/drift"))
    assert "Finding Steady" not in text
    assert re.search(
        "past observation, of release 2 .* Steady", client.words("/drift?observation=3")
    )


def test_a_rollback_says_what_it_drops_and_holds_the_next_release(service, client):
    client.act("/training/pause", on=True)
    offer(service, 3)
    service.database.save(TrainingRun(7, "the operator asked for it"))
    asked = client.words("/training/confirm?action=roll-back&number=1")
    assert re.search("Release 3, which is waiting, is dropped.* Run 7 .* waits for approval", asked)
    assert service.database.release("live").number == 2

    client.act("/training/roll-back", number=1)
    client.act("/training/pause", on=False)
    offer(service, 5)
    service.rollout.tick(0)
    assert service.database.release("live").number == 4
    assert "Release 5 waits for approval" in client.words("/")
    client.act("/training/approve", number=5)
    offer(service, 6)
    service.rollout.tick(0)
    assert service.database.release("live").number == 6


@pytest.mark.parametrize(
    ("approval", "paused", "query", "warns"),
    [
        (True, False, "action=approval&on=false", True),
        (False, True, "action=pause&on=false", True),
        (True, True, "action=pause&on=false", False),
    ],
)
def test_a_control_warns_if_it_would_ship_a_candidate(
    service, client, approval, paused, query, warns
):
    service.policy.require_approval(approval)
    service.policy.pause(paused)
    offer(service, 3)
    assert ("Release 3 ships at once" in client.words(f"/training/confirm?{query}")) == warns


def test_a_run_that_is_asked_for_during_another_is_shown(service, client):
    service.database.save(TrainingRun(7, "new gateways: 2"))
    assert "A second run will follow" in client.words("/training/confirm?action=start")
    text = client.act("/training/start")
    assert re.search("Run 7 is in progress .* Another run has been asked for", text)
    assert "Train again" not in text


def test_drift_calls_for_training_only_until_a_run_has_followed(service, client):
    (last,) = service.database.latest(Observation)
    assert "Finding Steady" in client.words("/drift")
    moved = replace(last.drift, features=last.drift.features | {"gap": 0.5}, moved=["gap"])
    with service.database.change() as changes:
        changes.observation(replace(last, id=last.id + 1, drift=moved))
        changes.set(ScheduleState(drift=moved))
    assert "It calls for training" in (text := client.words("/drift"))
    assert "Shift Time since host's last flow moved 50.0%" in text
    service.database.save(ScheduleState(answered=["gap"]))
    assert "A run has followed" in (text := client.words("/drift"))
    assert "calls for" not in text
