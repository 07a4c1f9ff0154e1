"""A real gateway, driven through any sequence of traffic, answers, reloads and failures."""

import random
import shutil
import time
from dataclasses import dataclass
from functools import partial

import pytest

from bench.data.sensors import port_scan, spoofed_flood
from edge_sdk import InputError
from edge_sdk.flows.flow import json_lines
from edge_sdk.gateway import audit_log, database, detection_loop, event_delivery
from tests.gateways import START, Watched, configure, make_writable, until

YEAR_S = 365 * 86_400
STORE_MB = 0.4
HOSTS = [f"10.0.0.{number}" for number in range(1, 5)]
WARD = [f"10.5.0.{number}" for number in range(1, 21)]
SETTINGS = f"""
[[input]]
log = "flows.json"
[learning]
own = false
[limits]
store_mb = {STORE_MB}
sample_flows = 240
[[device]]
name = "pump"
address = "{HOSTS[0]}"
criticality = "critical"
""" + "".join(f'[[device]]\nname = "{each}"\naddress = "{each}"\n' for each in [*HOSTS[1:], *WARD])


@dataclass
class Attack:
    """Flows that the detector flags. Their times tell them from every other attack's."""

    source: str
    start: float
    flows: int
    is_logged: bool
    may_be_allowed: bool
    may_be_in_gap: bool = False


class DrivenGateway:
    def __init__(self, folder, rng):
        self.folder, self.rng, self.clock_offset_s = folder, rng, 0
        self.log = self.folder / "flows.json"
        self.log.touch()
        self.attacks, self.answers, self.notices = [], {}, []
        self.allowed_host = None
        self.saved = 0  # the attacks before this one are known to be on the disk
        configure(self.folder, SETTINGS)
        self.start()

    def start(self):
        self.gateway = Watched(self.folder / "gateway.toml").__enter__()
        self.is_writable = True

    def stop(self):
        """Within one run, every flagged flow is in exactly one closed incident."""
        counts = self.gateway._detection.triage.counts
        self.gateway.__exit__()
        closed = [it for it in self.gateway.incidents if it.state == "closed"]
        opened = {it.id for it in self.gateway.incidents if it.state == "opened"}
        assert sum(it.flows for it in closed if it.id in opened) >= counts.flagged

    def cases(self, answered):
        return self.gateway.ask("list", answered=answered, most=1000)["cases"]

    def read_log(self):
        """Returns once the log has been read and scored, or is waiting for the disk."""
        gateway = self.gateway
        follower = gateway._detection.sources[0]._follower
        for _ in range(2):  # the step that is under way may have missed the new lines
            began = gateway._detection.stepped_at
            gateway._detection.thread.wake()
            until(lambda: gateway._detection.stepped_at > began)  # noqa: B023
        until(
            lambda: (
                (gateway._database.is_behind and not self.is_writable)
                or not (follower.backlog_bytes or gateway._detection.sources[0].busy)
            )
        )

    def send(self, make_flows, source, is_logged):
        start = START + 2000 * len(self.attacks)
        flows = make_flows(start)
        answered = any(
            source in sources and verdict == "benign" for sources, verdict in self.answers.values()
        )
        may_be_allowed = answered or source == self.allowed_host
        self.attacks.append(Attack(source, start, len(flows["ts"]), is_logged, may_be_allowed))
        if is_logged:
            with self.log.open("ab") as file:
                file.write(json_lines(flows))
        else:
            self.gateway.feed(flows)

    def allow_unsaved_log_flows(self, sources):
        """A log's flows meet the rules of the time at which they are read, or read again."""
        for attack in self.attacks[self.saved :]:
            attack.may_be_allowed |= attack.is_logged and attack.source in sources

    def scan(self):
        host, is_logged = self.rng.choice(HOSTS), self.rng.random() < 0.5
        self.send(partial(port_scan, 40, src_ip=host), host, is_logged)
        self.read_log()

    def scans_from_many_devices(self):
        self.read_log()
        for host in WARD:
            self.send(partial(port_scan, 40, src_ip=host), host, False)

    def noise(self):
        self.read_log()
        for _ in range(self.rng.randint(1, 4)):
            first = 60 * len(self.attacks)
            self.send(partial(spoofed_flood, 60, first_source=first), "", False)

    def answer(self):
        cases = [it for it in self.cases(False) if it["incident"]["host"] in ("pump", *HOSTS)]
        if not cases:
            return
        incident = self.rng.choice(cases)["incident"]
        verdict = self.rng.choice(["benign", "attack"])
        request = {"id": incident["id"], "answer": {"verdict": verdict}}
        if self.is_writable:
            self.gateway.ask("answer", **request)
            self.answers[incident["id"]] = incident["sources"], verdict
            self.allow_unsaved_log_flows(incident["sources"])
        else:
            with pytest.raises(InputError, match="cannot be written"):
                self.gateway.ask("answer", **request)

    def undo(self):
        if not self.answers:
            return
        id_ = self.rng.choice(list(self.answers))
        if self.is_writable:
            self.gateway.ask("undo", id=id_)
            del self.answers[id_]
        else:
            with pytest.raises(InputError, match="cannot be written"):
                self.gateway.ask("undo", id=id_)

    def reload(self):
        host, is_valid = self.rng.choice(HOSTS), self.rng.random() < 0.7
        path = self.folder / "gateway.toml"
        before = path.read_text()
        more = f'[[allow]]\nreason = "a sweep"\nhost = "{host}"\n[[sink]]\nfile = "{host}.json"'
        configure(self.folder, SETTINGS + more + ("" if is_valid else "\nnonsense"))
        if is_valid:
            assert self.gateway.reload() == []
            self.allowed_host = host
            self.allow_unsaved_log_flows([host])
        else:
            with pytest.raises(InputError):
                self.gateway.reload()
            path.write_text(before)

    def fill_or_free_the_disk(self):
        self.is_writable = not self.is_writable
        make_writable(self.gateway, self.is_writable)

    def step_the_clock(self):
        self.clock_offset_s = self.rng.choice([-YEAR_S, 0, YEAR_S, YEAR_S])

    def kill(self):
        """The gateway starts again from what is on the disk at this moment."""
        state, copy = self.folder / "state", self.folder / "copy"
        self.read_log()
        if self.is_writable:
            self.save()
        with self.gateway._database._disk:
            shutil.copytree(state, copy, ignore=shutil.ignore_patterns("*.sock", "eve.json*"))
        self.stop()
        self.notices += self.gateway.notices
        shutil.rmtree(state)
        copy.rename(state)
        for attack in self.attacks[self.saved :]:
            attack.may_be_in_gap |= not attack.is_logged
        self.start()
        self.gateway.notice("gap")

    def save(self):
        until(lambda: self.gateway._database.commit() and not self.gateway._database.is_behind)
        self.read_log()
        assert self.gateway._database.commit()
        self.saved = len(self.attacks)

    def every_acknowledged_answer_is_there_and_the_log_verifies(self):
        stored = {it["incident"]["id"]: it["answer"]["verdict"] for it in self.cases(True)}
        assert stored == {id_: verdict for id_, (_, verdict) in self.answers.items()}
        assert self.gateway.ask("verify")["first"] == 0 or self.has_been_pruned()

    def has_been_pruned(self):
        return until(lambda: any(it.kind == "pruned" for it in self.notices + self.gateway.notices))

    def stop_and_account_for_every_attack(self):
        make_writable(self.gateway, True)
        self.is_writable = True
        self.save()
        incidents = [it["incident"] for it in self.cases(False) + self.cases(True)]
        self.stop()
        size = sum(file.stat().st_size for file in (self.folder / "state").iterdir())
        assert size <= STORE_MB * 1e6

        def is_accounted_for(attack):
            is_stored = any(
                it["first"] <= attack.start + 1 and it["last"] >= attack.start for it in incidents
            )
            return is_stored or attack.may_be_allowed or attack.may_be_in_gap

        missing = [attack for attack in self.attacks if not is_accounted_for(attack)]
        notices = self.notices + self.gateway.notices
        counted = sum(it.count for it in notices if it.kind in ("store full", "unsaved"))
        # The detector lets an attack's first few flows pass.
        assert sum(attack.flows - 10 for attack in missing) <= counted, missing


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_lost_in_silence(tmp_path, monkeypatch, seed):
    for module in database, audit_log:
        monkeypatch.setattr(module, "MAX_UNSAVED", 16)
    monkeypatch.setattr(event_delivery, "_SAVE_RETRY_S", 0.02)
    monkeypatch.setattr(detection_loop, "_POLL_S", 0.01)
    ward, real_time = DrivenGateway(tmp_path, rng := random.Random(seed)), time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + ward.clock_offset_s)
    # Every seed takes each step several times, in an order of its own.
    steps = [ward.scan, ward.answer] * 2 + [ward.noise, ward.scans_from_many_devices, ward.undo]
    steps += [ward.reload, ward.fill_or_free_the_disk, ward.step_the_clock, ward.kill]
    try:
        for step in rng.sample(steps * 4, 4 * len(steps)):
            print(step.__name__)  # shown if the test fails
            step()
            ward.every_acknowledged_answer_is_there_and_the_log_verifies()
        ward.stop_and_account_for_every_attack()
    finally:
        ward.gateway.__exit__()
