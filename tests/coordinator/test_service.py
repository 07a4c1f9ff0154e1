import os
import shutil
import signal
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from coordinator import service
from coordinator.pki.enrolment import CertificateAuthority
from coordinator.store.records import Observation
from coordinator.training.drift import Drift
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import Costs
from edge_sdk.devices import sketch
from edge_sdk.errors import InputError
from edge_sdk.features.extract import columns_of
from edge_sdk.flows import FLOWS
from edge_sdk.learn.thresholds import calibration_from
from edge_sdk.mqtt import reconnection
from edge_sdk.protocol.messages import STAGES, HeartbeatStatus
from edge_sdk.protocol.tasks import Contribution
from tests.brokers import wait_until
from tests.coordinator.services import THREE, Fleet, rows

CANARIES = "[release]\ncanary_from = 4\ncanary_share = 0.3\ncanary_hours = {hours}"


@pytest.fixture
def new(tmp_path):
    with Fleet(tmp_path) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("trained")) as fleet:
        fleet.start().join().all_run(1)
    return fleet.folder


@pytest.fixture
def fleet(trained, tmp_path):
    """Stopped, after its first release."""
    with Fleet(shutil.copytree(trained, tmp_path / "copy")) as fleet:
        yield fleet


def test_a_restarted_coordinator_trains_only_for_a_reason_and_leaves_no_thread(fleet):
    before = set(threading.enumerate())
    fleet.start(schedule="rest_hours = 1e-6").join().all_run(1)
    fleet.until(lambda: fleet.get("status")["activity"] == "resting: release 1 passed the gate")
    kinds = [each["kind"] for each in fleet.get("rounds")[::-1]]
    assert kinds == ["census", *["train"] * 4, "evaluate", "evaluate"]
    parts = fleet.get("rounds/2")["gateways"]
    assert list(parts["a"]["stage_seconds"]) == list(STAGES)
    assert sum(part["bytes_up"] for part in parts.values()) == fleet.get("rounds/2")["bytes_up"] > 0

    entries = [each["entry"] for each in fleet.get("ledger")[::-1]]
    sent = [it["model_sha256"] for it in entries if it.get("kind") == "train"]
    assert [it["sha256"] for it in entries if it["type"] == "weights"] == sent[1:]

    fleet.join("d")
    fleet.until(lambda: len(fleet.get("releases")) == 2)
    assert fleet.get("releases/2")["origin"] == "trained: new gateways: 1"

    a = fleet.gateways["a"].participant
    assert fleet.service.scheduler.state.labels == {"a b c": 0}
    fleet.gateways["a"].labels_mark = 8
    fleet.until(lambda: len(fleet.get("releases")) == 3)
    assert fleet.get("releases/3")["origin"] == "trained: batches with new labels: 1"

    fleet.service.policy.set_costs_and_budget(Costs(miss=1, false_alarm=2), 7)
    terms = fleet.until(lambda: a.terms)
    assert (terms.rho, terms.referrals_a_day) == (1, 7)
    fleet.close()
    assert set(threading.enumerate()) <= before


def test_a_worse_candidate_is_refused_with_the_reason(fleet):
    fleet.start(rounds=1, more="local.rate = 1e-6").join().post("train")
    fleet.until(lambda: len(fleet.get("releases")) == 2)
    candidate = fleet.get("releases/2")
    assert candidate["state"] == "refused"
    assert "its expected cost is" in candidate["note"]
    fleet.all_run(1)


def test_generated_attacks_pin_the_calibration_and_still_pass_the_gate(new, trained):
    new.start().join(generated=True).all_run(1)
    model = Model.decode(new.gateways["a"].releases[0].payload)
    assert model.calibration == calibration_from()
    with Fleet(trained) as labelled:
        evaluation = labelled.start().get("releases/1")["evaluation"]
    assert evaluation["calibration"]["bias"] != model.calibration.bias


def test_no_rows_and_nan_updates_end_in_stated_reasons_and_others_take_over(new):
    new.start().join(min_rows=10**6)
    problem = new.until(lambda: new.get("status")["problems"].get("rounds"))
    assert "it has nothing to give to this task" in problem
    first = new.get("rounds/1")
    assert first["state"] == "failed"
    assert first["problem"].startswith("declined: it has nothing to give")

    honest = type(new.gateways["a"])(new, "a").answer

    def nan(task):
        counts, update = (answer := honest(task)).counts, answer.update
        return Contribution(counts, None if update is None else update * np.nan)

    for name in THREE:
        new.gateways[name].answer = nan if name == "a" else honest
    new.until(lambda: "NaN" in new.get("status")["problems"].get("rounds", ""))
    new.join("def").all_run(1)
    step = next(each for each in new.get("rounds") if each["step"] == 1)
    assert step["participants"] == 3
    partners = {each["name"]: each["partners"] for each in new.get("gateways")}
    assert (partners["a"], partners["d"]) == (["b", "c"], ["e", "f"])


def test_status_names_a_silent_gateway_even_after_a_restart_and_why_the_fleet_waits(fleet, fedward):
    fleet.start().join()
    fleet.gateways["b"].running.close()
    fleet.until(lambda: fleet.get("status")["silent"] == ["b"])
    said = fedward("coordinator", "status", fleet.toml, status=1).stdout
    assert "silent    b\n" in said
    assert "waiting for gateways: 2 of 3 are ready" in said

    heard = fleet.service.presence.members["b"].last_heard.time
    fleet.start()
    assert "silent    b\n" in fedward("coordinator", "status", fleet.toml, status=1).stdout
    assert fleet.service.presence.members["b"].last_heard.time == pytest.approx(heard, abs=30)
    fleet.join("b").until(lambda: not fleet.get("status")["silent"])


def test_the_operator_pauses_approves_and_rolls_back(fleet, fedward):
    def command(name, *arguments, **options):
        return fedward("coordinator", name, fleet.toml, *arguments, **options)

    fleet.start(more="[release]\napproval = true").join().all_run(1)
    with pytest.raises(InputError, match="no earlier model"):
        fleet.post("rollback")
    command("pause")
    assert "once you resume" in command("train").stdout
    fleet.offer()
    fleet.until(lambda: fleet.get("status")["activity"] == "paused")
    assert fleet.get("status")["releases"] == {"live": 1, "canary": None, "waiting": 2}
    assert "release 2 is\n" in command("approve", 3, status=1).stderr
    assert command("approve", 2).stdout == "Release 2 is live.\n"
    fleet.all_run(2)
    assert command("rollback").stdout == "Release 3 is live: rolled back to release 1.\n"
    fleet.all_run(3)
    first, second, third = (each.payload for each in fleet.gateways["a"].releases)
    assert first == third != second
    assert fleet.get("status")["run"] is None
    assert "the next release needs approval" in command("status").stdout

    command("resume")
    fleet.until(lambda: len(fleet.get("releases")) == 4)
    changes = [each["entry"].get("change") for each in fleet.get("ledger")]
    assert {"paused", "release 2 was approved", "rolled back to release 1"} <= set(changes)
    assert fleet.get("status")["releases"]["live"] == 3


def test_a_run_is_shortened_or_waits_for_a_link_budget_that_it_cannot_do_without(fleet):
    fleet.start(rounds=80, steps=5).join().all_run(1)

    def spare(size):
        fleet.gateways["a"].participant.report(HeartbeatStatus(training_bytes=size))
        fleet.until(lambda: fleet.get("gateways")[0]["status"]["training_bytes"] == size)

    spare(500_000)
    fleet.post("train")
    fleet.until(lambda: "waits for the gateways' link budgets" in fleet.get("status")["activity"])
    spare(1_600_000)
    assert "allow 20 rounds" in fleet.until(lambda: fleet.get("status")["run"])["reason"]
    fleet.until(lambda: fleet.get("releases")[0]["number"] == 2)
    assert max(each["step"] or 0 for each in fleet.get("rounds")) == 20
    assert not fleet.get("status")["problems"]


def test_a_run_whose_link_budget_ends_in_its_second_half_goes_to_the_gate(fleet):
    fleet.start(rounds=4, steps=5).join().all_run(1)
    gateway = fleet.gateways["a"]
    answer, trained = gateway.answer, []

    def spend(task):
        trained.append(task.kind)
        if trained.count("train") == 2:
            gateway.participant.report(HeartbeatStatus(training_bytes=0))
            fleet.until(lambda: fleet.get("gateways")[0]["status"]["training_bytes"] == 0)
        return answer(task)

    gateway.answer = spend
    fleet.post("train")
    fleet.until(lambda: fleet.get("releases")[0]["number"] == 2)
    assert trained.count("train") == 2


def test_status_does_not_wait_for_a_gateway_with_no_budget_for_the_release(fleet, fedward):
    fleet.start().join().all_run(1)
    fleet.gateways["a"].participant.report(HeartbeatStatus(declines=("release",)))
    fleet.until(lambda: fleet.get("gateways")[0]["status"]["declines"])
    fleet.offer()
    fleet.until(lambda: [it["release"][1] for it in fleet.get("gateways")] == [1, 2, 2])
    assert "2 (live)" in fedward("coordinator", "status", fleet.toml, "--wait", timeout=60).stdout


def test_a_release_that_passes_its_trial_goes_to_the_whole_fleet(fleet):
    fleet.start(more=CANARIES.format(hours=2 / 3600)).join("abcdef").all_run(1)
    fleet.offer()
    fleet.all_run(2)
    trial = fleet.get("releases/2")["trial"]
    assert len(trial["canaries"]) == 2
    assert trial["watched_s"] >= 2


def test_a_jump_in_incidents_halts_a_canary_even_across_a_restart(fleet):
    half = CANARIES.format(hours=1).replace("0.3", "0.5")
    fleet.start(more=half).join("abcdef").all_run(1)
    fleet.offer()
    canaries = fleet.until(lambda: fleet.get("releases/2")["trial"])["canaries"]
    fleet.start(more=half)
    fleet.until(lambda: (now := fleet.get("status"))["online"] == 6 and not now["behind"])
    meant = {name: [1, 2 if name in canaries else 1] for name in "abcdef"}
    assert {it["name"]: it["meant"] for it in fleet.get("gateways")} == meant
    for name in canaries:  # two bursts are within chance, and a third is not
        fleet.gateways[name].participant.report(HeartbeatStatus(incidents=50))
    fleet.all_run(3)
    assert "its canaries raised 150 incidents" in fleet.get("releases/2")["note"]
    for name, gateway in fleet.gateways.items():
        assert [it.number for it in gateway.releases] == ([1, 2, 3] if name in canaries else [1, 3])
        assert gateway.releases[-1].payload == gateway.releases[0].payload


def test_drift_names_the_feature_that_moved_and_starts_training(fleet):
    def traffic(number, change=lambda cells: cells):
        for name in THREE:
            cells, labels = rows(ord(name) + 100 * number)
            fleet.gateways[name].unobserved.add(change(cells[labels == "benign"]))
        fleet.post("pause")  # until all three have been heard, or some would not be asked
        for gateway in fleet.gateways.values():
            gateway.participant.report(HeartbeatStatus(flows=number))
        fleet.until(lambda: {it["status"]["flows"] for it in fleet.get("gateways")} == {number})
        fleet.post("resume")
        return fleet.until(lambda: fleet.service.database.find(Observation, number))

    def longer(cells):
        column = [each.name for each in columns_of(FLOWS)].index("duration")
        cells[:, column] = cells[:, column].max()
        return cells

    fleet.start(schedule="rest_hours = 1e-6\nobserve_hours = 1e-6").join().all_run(1)
    assert traffic(1).drift is None
    assert "duration" not in traffic(2).drift.moved
    assert traffic(3, longer).drift.moved[0] == "duration"
    fleet.until(lambda: any("drift in duration" in it["origin"] for it in fleet.get("releases")))


def test_drift_in_the_scores_alone_recalibrates_without_training(fleet):
    fleet.start(schedule="rest_hours = 1e-6").join().all_run(1)
    state = fleet.service.scheduler.state
    state.drift = Drift({}, 0.1, 0, 0, 0, ["the scores"])
    with fleet.service.database.change() as changes:
        changes.set(state)
    fleet.all_run(2)
    assert fleet.get("releases/2")["origin"] == "recalibrated: drift in the scores"
    assert [each["kind"] for each in fleet.get("rounds") if each["run"] == 2] == ["evaluate"] * 2


def test_after_a_restore_from_backup_a_new_epoch_releases_the_last_model_again(fleet, trained):
    fleet.start().join().all_run(1)
    fleet.offer()
    fleet.all_run(2)
    fleet.coordinator.close()
    shutil.rmtree(fleet.folder / "state")
    shutil.copytree(trained / "state", fleet.folder / "state")
    fleet.start()
    now = fleet.until(lambda: (it := fleet.get("status"))["troubled"] == list(THREE) and it)
    assert "3 of the gateways saw another history" in now["problems"]["ledger"]

    CertificateAuthority.load(fleet.folder / "keys/authority").open_epoch(
        fleet.folder / "keys/coordinator"
    )
    fleet.start().all_run(2, epoch=2)
    releases = fleet.gateways["a"].releases
    assert releases[-1].payload == releases[0].payload


def test_other_users_cannot_read_the_database(new):
    files = list(new.start().service.settings.state.glob("coordinator.db*"))
    assert {path.stat().st_mode & 0o077 for path in files} == {0}


def test_a_revocation_list_is_taken_from_the_key_folder(fleet):
    fleet.start().join()
    ca = CertificateAuthority.load(fleet.folder / "keys/authority")
    ca.revoke(["c"])
    ca.write_revocations(fleet.folder / "keys/coordinator")
    fleet.until(lambda: fleet.get("status")["refused"].get("revoked"))
    fleet.until(lambda: fleet.get("status")["enrolled"] == 2)


def test_an_embedded_broker_that_dies_is_started_again_once(fleet, monkeypatch, caplog):
    def children():
        tasks = Path("/proc/self/task").glob("*/children")
        return {int(pid) for path in tasks for pid in path.read_text().split()}

    others = children()
    fleet.start().join().all_run(1)
    (broker,) = children() - others
    monkeypatch.setattr(service, "_BROKER_GRACE_S", 0.2)
    monkeypatch.setattr(reconnection, "_FIRST_WAIT_S", 0.8)  # as after several failed attempts
    os.kill(broker, signal.SIGKILL)
    wait_until(lambda: "broker" in fleet.get("status")["problems"])
    fleet.offer()
    fleet.all_run(2)
    assert caplog.text.count("is started again") == 1


def test_state_that_is_in_use_too_new_or_damaged_gets_one_clear_line(fleet):
    path = fleet.start().service.settings.database
    with Fleet(fleet.folder) as twin, pytest.raises(InputError, match="a coordinator is running"):
        twin.start()
    fleet.coordinator.close()
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match=r"has format 3 .* upgrade fedward"):
        fleet.start()
    path.write_bytes(b"\xff" * 8192)
    with pytest.raises(InputError, match="restore a backup"):
        fleet.start()


def test_a_release_carries_what_two_batches_marked(new):
    new.start(rounds=4).post("pause")
    new.join("abcdef")
    for name, gateway in new.gateways.items():
        gateway.facts = ["everywhere", name]
    new.post("resume")
    new.all_run(1)
    bits = Model.decode(new.gateways["a"].releases[0].payload).device_types
    assert [it for it in ("everywhere", *"abcdef") if sketch.holds(bits, it, b"")] == ["everywhere"]
