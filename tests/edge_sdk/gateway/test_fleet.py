"""Whole gateways with a real coordinator's rounds, broker and keys."""

import os
import resource
from contextlib import ExitStack
from pathlib import Path

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from bench.data.sensors import port_scan
from bench.fleet import LocalRounds
from bench.ward import ward_flows, write_conn_log
from coordinator.fleet.embedded_broker import embedded_broker
from coordinator.pki.enrolment import certificate_file, write_request
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from edge_sdk import FedwardError
from edge_sdk.detect.bundle import Calibration
from edge_sdk.devices import sketch
from edge_sdk.flows import FLOWS
from edge_sdk.flows.batches import in_time_order, select
from edge_sdk.gateway import membership
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.learn.queries import Census, Train
from edge_sdk.learn.unlabelled import CLASSES
from edge_sdk.models.networks import network_for
from edge_sdk.privacy.accountant import Accountant
from edge_sdk.protocol.messages import LABELS, Terms
from edge_sdk.protocol.tasks import Task
from edge_sdk.service import key_files
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Authority
from tests.edge_sdk.devices.test_fleet_knowledge import BEACON, CLOUD, UNCOMMON, pump
from tests.gateways import START, Watched, configure, ordinary, query, until, ward_model

CENSUS = Census(layout=FLOWS, classes=CLASSES, max_rows=100_000, seed=0)
LABELLED = '[learning]\nlabelled = "labelled"'


@pytest.fixture(scope="module")
def broker():
    with embedded_broker() as running:
        yield running


class Fleet:
    def __init__(self, folder, broker):
        self.folder, self.broker = folder, broker
        self.authority = Authority.create(f"fleet-{os.urandom(4).hex()}")
        self.coordinator = self.authority.enrol("coordinator", "coordinator")
        self.running = ExitStack()

    def start_afresh(self):
        """Start the coordinator, with an empty ledger."""
        self.running.close()
        self.rounds = self.running.enter_context(LocalRounds(self.coordinator, self.broker))

    def gateway(self, name, fleet="", more="", limits=""):
        """Its keys and state last from one call to the next."""
        keys = self.folder / name / "keys"
        if not keys.exists():
            issued = self.authority.certify(write_request(name, keys)[1])
            key_files.write(keys / f"{name}.certificate", certificate_file(self.authority, issued))
            (labelled := keys.with_name("labelled")).mkdir()
            write_conn_log(ward_flows(1000, seed=ord(name[0])), labelled / "conn.log")
        text = f'{more}\n[fleet]\nbroker = "{self.broker}"\nkeys = "keys"\n{fleet}'
        text += f"\n[limits]\nheartbeat_s = 1\n{limits}"
        return Watched(configure(keys.parent, text, model=False))

    def release(self, number, model=None):
        """Returns the gateways that did not take it."""
        self.rounds.publish(
            sign_release(self.coordinator, number, (model or ward_model()).encode())
        )
        return self.rounds.wait_for_release(list(self.rounds.gateways()))


@pytest.fixture
def fleet(tmp_path, broker):
    fleet = Fleet(tmp_path, broker)
    with fleet.running:
        fleet.start_afresh()
        yield fleet


def census(gateway, question=CENSUS):
    task = Task("census", msgpack.encode(question), counts_size=question.size)
    answer = gateway._membership._work(task)
    return answer and question.unpack(answer.counts)["classes"]


def test_gateways_train_with_labels_or_none_then_take_the_release_and_are_observed(fleet):
    names = ["a", "b", "c"]
    with ExitStack() as stack:
        a, b, c = (
            stack.enter_context(fleet.gateway(name, more=more, limits="sample_flows = 24000"))
            for name, more in zip(names, [LABELLED, LABELLED, ""], strict=True)
        )
        assert "no detector" in c.status().problems[0]
        c.feed(ordinary())
        until(lambda: c._detection.sample.runs_taken)
        assert not fleet.rounds.wait_for_gateways(names)
        federation = Federation(fleet.rounds.run, Plan(rounds=1))
        training = federation.begin(names, FLOWS, CLASSES)
        before = training.weights.copy()
        assert federation.train(names, training).answer.gateways == 3
        assert (training.weights != before).any()

        assert not fleet.release(1)
        for gateway in a, b, c:
            gateway.feed(port_scan(200, START))
        assert until(lambda: c.incidents)[0].host == "10.20.9.9"
        assert federation.observe(names, ward_model())["actions"].sum() >= 600
        with pytest.raises(FedwardError):  # no flow is observed twice
            federation.observe(names, ward_model())
        status = until(lambda: (it := fleet.rounds.gateways()["a"].status).incidents and it)
        assert (status.flows, status.problem) == (200, "")
        assert status.inference_us > 0
        assert a.status().fleet == "online"


def test_a_release_is_tried_before_the_swap_and_the_last_good_one_is_kept(fleet, tmp_path):
    with fleet.gateway("a") as gateway:
        assert not fleet.rounds.wait_for_gateways(["a"])
        assert not fleet.release(1)
        gateway.feed(ordinary())
        until(lambda: gateway._detection.sample.runs_taken)
        assert fleet.release(2, replace(ward_model(), calibration=Calibration(0, 9))) == ["a"]
        assert "100% of this site's ordinary flows" in gateway.notice("release refused").message
        assert fleet.release(3, replace(ward_model(), graph=b"no graph")) == ["a"]
        assert gateway.status().detectors == {"fleet": 1}
        assert not fleet.release(4)

    with fleet.gateway("a", "pin = 1") as gateway:
        assert gateway.status().detectors == {"fleet": 1}
        assert not fleet.rounds.wait_for_gateways(["a"])
        assert fleet.release(5) == ["a"]
        assert "pinned" in gateway.notice("release refused").message

    for name in "release.fwb", "fleet.json", "gateway.db":
        (tmp_path / "a/state" / name).write_bytes(b"\xff" * 5000)
    with fleet.gateway("a") as gateway:
        status = gateway.status()
        assert (status.detectors, status.fleet, len(status.problems)) == (
            {"fleet": 1},
            "offline",
            3,
        )
        gateway.feed(port_scan(100, START))
        until(lambda: gateway.incidents)


def test_a_pinned_gateway_reports_a_lost_ledger_and_keeps_its_model_in_the_next_epoch(fleet):
    with fleet.gateway("a", "pin = 1") as gateway:
        assert not fleet.rounds.wait_for_gateways(["a"])
        assert not fleet.release(1)
        status = fleet.rounds.gateways()["a"].status
        assert (status.problem, status.declines) == ("", ("trial",))
        assert fleet.release(2) == ["a"]
        assert gateway.notice("release refused").severity == "info"
        gateway._membership._report()
        assert not gateway.status().problems
        digest = gateway._models.release_digest

        fleet.start_afresh()
        until(lambda: any("rewrote its ledger" in each.message for each in gateway.notices))

        fleet.coordinator = fleet.authority.enrol("coordinator", "coordinator")
        fleet.start_afresh()
        assert not fleet.rounds.wait_for_gateways(["a"])
        assert fleet.release(1) == ["a"]
        assert gateway._models.release_digest == digest


def test_a_revoked_gateway_reports_that_the_coordinator_does_not_answer(fleet, monkeypatch):
    monkeypatch.setattr(membership, "_GRACE_S", 0)
    gateway = fleet.gateway("a")
    fleet.authority.revoke(fleet.authority.issued[-1])
    fleet.rounds.revoke(fleet.authority.revocations)
    with gateway:
        until(lambda: any("does not answer" in each for each in gateway.status().problems))


def test_a_batchs_labels_sum_outlasts_a_restart_follows_the_files_and_ignores_epsilon(fleet):
    def labels():
        assert not fleet.rounds.wait_for_gateways(["a", "b"])
        (group,) = fleet.rounds.run(Task(LABELS, b"", counts_size=1), ["a", "b"]).groups
        return group.counts[0]

    with fleet.gateway("b", "epsilon = 2\nmin_cohort = 2", more=LABELLED):
        with fleet.gateway("a", "min_cohort = 2", more=LABELLED):
            first = labels()
        with fleet.gateway("a", "min_cohort = 2", more=LABELLED):
            (fleet.folder / "b/labelled/conn.log").unlink()
            assert labels() == first != 0
            (fleet.folder / "a/labelled/conn.log").unlink()
            assert labels() != first


@pytest.mark.parametrize(
    ("own", "action"),
    [("", "refer"), ("[costs]\nmiss = 5", None)],
)
def test_the_fleets_terms_change_verdicts_unless_the_site_has_its_own(fleet, own, action):
    """A `p` of .02 passes at the default costs, and is worth an analyst's time at the fleet's."""
    with fleet.gateway("a", more=own) as gateway:
        assert not fleet.rounds.wait_for_gateways(["a"])
        fleet.release(1, replace(ward_model(), calibration=Calibration(0, -3.9), novelty=None))
        gateway.feed(port_scan(50, START))
        assert not gateway.status().flagged
        fleet.rounds.registry.set_terms(Terms(100, 0))
        gateway.notice("terms")
        gateway.feed(port_scan(50, START + 1))
        assert gateway.status().flows == 100
    assert {each.action for each in gateway.incidents} == {action} - {None}


def test_new_terms_leave_an_incident_open(fleet):
    with fleet.gateway("a") as gateway:
        assert not fleet.rounds.wait_for_gateways(["a"])
        fleet.release(1)
        gateway.feed(port_scan(200, START))
        until(lambda: gateway.incidents)
        fleet.rounds.registry.set_terms(Terms(100, 0))
        gateway.notice("terms")
        gateway.feed(port_scan(200, START + 1))
    (closed,) = [each for each in gateway.incidents if each.state == "closed"]
    assert closed.flows > 200
    assert closed.cost == pytest.approx(100 * closed.p, abs=0.01)


def test_an_analysts_answer_becomes_training_rows_until_it_is_undone(fleet):
    with fleet.gateway("a", more=LABELLED) as gateway:
        assert not fleet.rounds.wait_for_gateways(["a"])
        fleet.release(1)
        gateway.feed(port_scan(200, START))
        id_ = until(lambda: gateway.incidents)[0].id
        before = gateway._trainer.labels_mark()
        gateway.ask("answer", id=id_, answer={"verdict": "attack", "class": "worm"})
        assert gateway._trainer.labels_mark() != before
        assert census(gateway)[CLASSES.index("other")] > 0
        gateway.ask("undo", id=id_)
        assert census(gateway)[CLASSES.index("other")] == 0


def test_each_new_release_is_personalised_at_once(fleet):
    with fleet.gateway("a", more=LABELLED) as gateway:
        assert not fleet.rounds.wait_for_gateways(["a"])
        flows = ward_flows(8000, seed=5)
        flows["label"][flows["label"] == "scan"] = "benign"
        write_conn_log(flows, fleet.folder / "a/labelled/conn.log")
        for number in 1, 2:
            assert not fleet.release(number)
            until(lambda n=number: gateway.status().detectors == {"personalised": n})
    assert len(list(fleet.folder.glob("a/state/personal*"))) == 1


def test_damaged_state_does_not_reset_privacy_spending(fleet, tmp_path):
    question = replace(CENSUS, privacy_share=0.5)
    with fleet.gateway("a", "epsilon = 10", LABELLED) as gateway:
        assert census(gateway, question).sum() > 700
    (tmp_path / "a/state/gateway.db").unlink()
    with fleet.gateway("a", "epsilon = 10", LABELLED) as gateway:
        assert abs(census(gateway, question).sum()) < 300  # noise alone


@pytest.mark.parametrize("lost", [False, True])
def test_site_epsilon_is_spent_once_whatever_becomes_of_the_state(fleet, tmp_path, lost):
    question = Train(
        **{name: getattr(CENSUS, name) for name in CENSUS.__struct_fields__},
        schema=ward_model().schema,
        local=LocalTraining(steps=1),
        class_weights=(1.0,) * len(CLASSES),
        reference_rows=1000,
    )
    size = network_for(question.schema, len(CLASSES)).size
    task = Task("train", msgpack.encode(question), bytes(2 * size), size, 1, question.size)
    noise = Accountant(1).multiplier(1, steps=2)
    with fleet.gateway("a", "site_epsilon = 1", LABELLED) as gateway:
        assert gateway._membership._work(replace(task, noise=noise))
    if lost:
        (tmp_path / "a/state/gateway.db").write_bytes(b"\xff" * 5000)
    with fleet.gateway("a", "site_epsilon = 1", LABELLED) as gateway:
        assert lost or gateway._membership._work(replace(task, noise=noise))
        with pytest.raises(FedwardError, match="past its site_epsilon"):
            gateway._membership._work(replace(task, noise=noise))


def test_with_epsilon_an_unlabelled_gateway_answers_whatever_it_holds(fleet):
    with fleet.gateway("a", "epsilon = 10") as gateway:
        assert (census(gateway)[:6] > 300).all()


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ("trains = false", "does not train"),
        ("link_mb_a_month = 0.1", "link budget is nearly used up"),
        ("training_mb = 16", "the gateway's own log says why"),
    ],
)
def test_a_gateway_keeps_to_its_limits(fleet, limits, message):
    with fleet.gateway("a", more=LABELLED, limits=limits) as gateway:
        with pytest.raises(FedwardError, match=message):
            census(gateway)
        assert ("training_mb is 16" in str(gateway.status().problems)) == ("16" in limits)


def test_with_too_few_rows_it_declines(fleet):
    with fleet.gateway("a", "min_rows = 2000", LABELLED) as gateway:
        assert census(gateway) is None


def test_with_no_broker_in_reach_it_detects(fleet):
    with fleet.gateway("a"):
        assert not fleet.rounds.wait_for_gateways(["a"])
        fleet.release(1)
    fleet.broker = "mqtt://127.0.0.1:1"
    with fleet.gateway("a") as gateway:
        gateway.feed(port_scan(100, START))
        until(lambda: gateway.incidents)
        assert gateway.status().fleet == "offline"


def test_a_lone_gateway_learns_its_own_detector_in_a_low_priority_process(tmp_path):
    flows = select(ordinary(), slice(1800))
    scan = port_scan(100, flows["ts"][900], src_ip="10.20.1.11")
    infected = in_time_order([{name: part[name] for name in flows} for part in (flows, scan)])
    with Watched(configure(tmp_path, model=False)) as gateway:
        gateway.feed(infected)
    watched_s = query(tmp_path, "SELECT value FROM state WHERE key = 'watched'")[0][0]

    settings = configure(tmp_path, f"[learning]\nhours = {watched_s / 3601}", model=False)
    with Watched(settings) as gateway:
        child = until(lambda: gateway._trainer._process).pid
        cap = gateway.settings.limits.training_mb << 20
        until(lambda: resource.prlimit(child, resource.RLIMIT_DATA)[0] == cap)
        assert os.getpriority(os.PRIO_PROCESS, child) == 19
        until(lambda: gateway.status().detectors, 600)
        assert not Path(f"/proc/{child}").exists()
        assert "10.20.1.11: scan, 100 flows" in gateway.notice("set aside").message
    with Watched(settings) as gateway:
        assert (gateway.status().detectors, gateway.status().problems) == ({"own": 1}, [])
        gateway.feed(port_scan(100, START))
        until(lambda: any(each.action == "intrusion" for each in gateway.incidents))


@pytest.mark.parametrize(
    ("setting", "is_on"),
    [("device_types = true", True), ("", False), ("device_types = true\nepsilon = 1", False)],
)
def test_device_types_are_shared_and_used_only_by_choice(fleet, setting, is_on):
    with fleet.gateway("a", setting, more="[learning]\nhours = 1\nown = false") as gateway:
        gateway.feed(pump(1, START, **CLOUD))
        assert not fleet.rounds.wait_for_gateways(["a"])
        marks = gateway._membership._work(Task(sketch.SKETCH, b"", counts_size=sketch.WORDS)).counts
        assert (len(marks), marks.any()) == (sketch.WORDS, is_on)

        assert not fleet.release(1, replace(ward_model(), device_types=sketch.agreed([marks] * 2)))
        gateway.feed(pump(1, START + 12 * 3600, 1, **BEACON))
        reason = until(lambda: [it for it in gateway.incidents if it.changes])[0].reason
        assert (UNCOMMON in reason) == is_on


def test_a_full_sketch_makes_nothing_common(fleet, caplog):
    with fleet.gateway("a", "device_types = true", more="[learning]\nhours = 1\nown = false") as it:
        it.feed(pump(1, START, **CLOUD))
        assert not fleet.rounds.wait_for_gateways(["a"])
        assert not fleet.release(1, replace(ward_model(), device_types=b"\xff" * 8192))
        it.feed(pump(1, START + 12 * 3600, 1, **BEACON))
        assert "other sites" not in until(lambda: [e for e in it.incidents if e.changes])[0].reason
        assert "it is too full" in caplog.text
