"""A fleet of the released version, upgraded one daemon at a time as docs/upgrading.md says."""

import io
import json
import os
import re
import shutil
import sqlite3
import subprocess
import tarfile
import time
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

from bench.ward import ward_flows, write_conn_log
from edge_sdk.flows.flow import json_lines
from edge_sdk.version import VERSION
from tests.formats.daemons import Daemons, scan
from tests.gateways import ordinary

RELEASED = "0325a23"
GATEWAYS = "icu", "theatre", "imaging"
COORDINATOR = """\
[web]
port = 8470
[broker]
port = 1883
[schedule]
retry_s = 1
[training]
rounds = 2
local.steps = 120
"""
GATEWAY = """\
name = "{name}"
state = "state/{name}"
[[input]]
log = "{name}.log"
[learning]
{labelled}
own = false
[limits]
sample_flows = 24_000
heartbeat_s = 1
[fleet]
broker = "mqtt://127.0.0.1:1883"
keys = "keys/{name}"
"""


class Ward(Daemons):
    """Each scan comes from a new host, so that its incident shows that it was scored."""

    def __init__(self, folder):
        super().__init__(folder)
        self.scanned, self._hosts = {name: [] for name in GATEWAYS}, count(1)

    def write_scan(self, gateway):
        number = next(self._hosts)
        host = f"10.20.9.{number}"
        with (self.folder / f"{gateway}.log").open("a") as log:
            log.writelines(json.dumps(flow) + "\n" for flow in scan(host, time.time()))
        self.scanned[gateway].append(host)
        return host

    def cases(self, gateway):
        lists = (self.ask(gateway, "list", most=1000, answered=it) for it in (False, True))
        return {case["incident"]["host"]: case for each in lists for case in each["cases"]}

    def note_on(self, gateway, incident):
        return (self.cases(gateway)[incident["host"]].get("answer") or {}).get("note", "")

    def detects(self, gateway, host=None):
        host = host or self.write_scan(gateway)
        case = self.until(lambda: self.cases(gateway).get(host), 30)
        assert case["incident"]["action"] == "intrusion"
        return case["incident"]

    def live_everywhere(self, after=0):
        def live():
            now = self.api("status")
            number = now["releases"]["live"] or 0
            return number > after and now["online"] == 3 and not now["behind"] and number

        return self.until(live)

    def open_cases(self):
        return list(dict.fromkeys(re.findall(r"case\?case=(\d+)", self.console("/review"))))

    def shared(self):
        """The hosts of each gateway's incidents, as the coordinator has stored them."""
        with closing(sqlite3.connect(self.folder / "state/coordinator/coordinator.db")) as database:
            rows = database.execute("SELECT gateway, incident FROM shared").fetchall()
        hosts = sorted((gateway, json.loads(incident)["host"]) for gateway, incident in rows)
        return {name: [host for gateway, host in hosts if gateway == name] for name in GATEWAYS}

    def ledger(self):
        self.fedward("ledger", "export", "state/coordinator/coordinator.db", "--out", "ledger")
        return (self.folder / "ledger").read_text().splitlines()[1:]


@pytest.fixture
def released(tmp_path):
    """The environment in which `python -m edge_sdk` is the released version."""
    packages = "edge_sdk", "coordinator", "bench", "firmware_profiles"
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASED, *packages]
    archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
    if not archive:  # even in CI, which may have a shallow clone
        pytest.skip(f"no commit {RELEASED} here: clone the repository with its history")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tmp_path / "released", filter="data")
    # What installing it would record. It finds its commands through these entry points.
    (record := tmp_path / "released/fedward-0.1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: fedward\nVersion: 0.1.0\n")
    commands = "[fedward.commands]\ncoordinator = coordinator.commands\nbench = bench.commands\n"
    (record / "entry_points.txt").write_text(commands)
    return os.environ | {"PYTHONPATH": str(tmp_path / "released")}


@pytest.fixture
def ward(tmp_path, released):
    with Ward(tmp_path) as ward:
        ward.environment = released
        ward.fedward("fleet", "create", "ward")
        ward.fedward("fleet", "request", *GATEWAYS, "--share", "full")
        ward.fedward("fleet", "certify", "keys")
        (tmp_path / "labelled").mkdir()
        write_conn_log(ward_flows(1000), tmp_path / "labelled/conn.log")
        (tmp_path / "coordinator.toml").write_text(COORDINATOR)
        for name in GATEWAYS:
            # `imaging` has only its sample of traffic, which the released version stores.
            labelled = "" if name == "imaging" else 'labelled = "labelled"'
            (tmp_path / f"{name}.toml").write_text(GATEWAY.format(name=name, labelled=labelled))
            (tmp_path / f"{name}.log").touch()
        ward.start(*GATEWAYS)
        flows = json_lines(ordinary()).splitlines()[:1000]
        ward.append_flows("imaging", list(map(json.loads, flows)))
        ward.start("coordinator")
        yield ward


@pytest.mark.timeout(900)  # gateways train at the lowest priority, and a busy machine starves them
def test_a_released_fleet_is_upgraded_one_daemon_at_a_time(ward, released):
    first = ward.live_everywhere()
    assert "version" not in ward.api("status"), "this is not the released coordinator"
    ward.console("/policy/apply", rho=12, budget=7)
    ward.api("pause", {})  # or the answers would start a run
    answered, benign = ward.detects("icu"), ward.detects("theatre")
    (case,) = ward.until(ward.open_cases)
    ward.console("/review/answer", case=case, verdict="attack", note="in the console")
    ward.until(lambda: ward.note_on("icu", answered) and ward.note_on("theatre", benign))
    answer = {"verdict": "benign", "by": "Day shift", "note": "at the gateway"}
    ward.ask("theatre", "answer", id=benign["id"], answer=answer)
    for name in GATEWAYS:
        state = ward.folder / "state" / name / "fleet.json"
        ward.until(lambda state=state: json.loads(state.read_text())["terms"])

    # Steps 1 to 3: the backup, the authority and the coordinator.
    releases = [(it["number"], it["state"]) for it in ward.api("releases")]
    ward.stop("coordinator")
    ledger = ward.ledger()
    ward.environment = None
    assert set(GATEWAYS) <= set(ward.fedward("fleet", "list").split())
    ward.detects("imaging")
    ward.start("coordinator")
    assert [(it["number"], it["state"]) for it in ward.api("releases")] == releases
    assert "in the console" in ward.console(f"/review/case?case={case}")
    ward.until(lambda: "needs an upgrade" in ward.api("status")["problems"].get("protocol", ""))
    ward.until(lambda: ward.ask("icu", "status")["refused"].get("version"))

    # Step 4: the gateways.
    for name in GATEWAYS:
        for each in GATEWAYS:
            ward.detects(each)
        ward.stop(name)
        meanwhile = ward.write_scan(name)
        (output := ward.folder / f"{name}.out").unlink()
        ward.start(name)
        ward.detects(name, meanwhile)
        assert "a miss costs 12 false alarms" in output.read_text()
        ward.until(lambda name=name: ward.ask(name, "status")["fleet"] == "online")
        status = ward.ask(name, "status")
        assert (status["flows"], status["detectors"]["fleet"]) == (60, first)
        assert (status["problems"], status["lost"]) == ([], {})
        assert (ward.folder / "state" / name / "gateway.db.format-1").exists()
    ward.fedward("gateway", "status", "icu.running")

    for name, hosts in ward.scanned.items():
        assert set(hosts) <= set(ward.cases(name))
        ward.ask(name, "verify")
    assert ward.note_on("icu", answered) == "in the console"
    assert ward.note_on("theatre", benign) == "at the gateway"
    ward.until(lambda: not any(ward.ask(it, "status")["sinks"]["the fleet"] for it in GATEWAYS))
    assert ward.shared() == {name: sorted(hosts) for name, hosts in ward.scanned.items()}

    # Step 5: training.
    ward.fedward("coordinator", "train", "coordinator.running")
    ward.api("resume", {})
    second = ward.live_everywhere(after=first)
    now = ward.api("status")
    assert (now["versions"], now["problems"], now["epoch"]) == ({VERSION: 3}, {}, 1)
    for name in GATEWAYS:
        ward.detects(name)
        assert ward.ask(name, "status")["detectors"]["fleet"] >= second
    assert ward.ledger()[: len(ledger)] == ledger
    held = [f"--checkpoint=state/{name}/fleet.json" for name in GATEWAYS]
    ward.fedward("ledger", "verify", "ledger", "--authority", "keys/authority/authority.pub", *held)
    assert json.loads((ward.folder / "state/icu/fleet.json").read_text())["terms"]["rho"] == 12

    # The way back.
    ward.stop("coordinator", "icu")
    ward.fedward("fleet", "epoch")
    for database in "coordinator/coordinator.db", "icu/gateway.db":
        path = ward.folder / "state" / database
        Path(f"{path}-wal").unlink(missing_ok=True)
        Path(f"{path}.format-1").replace(path)
    ward.environment = released
    ward.start("icu")
    assert ward.note_on("icu", answered) == "in the console"
    ward.detects("icu")
    ward.start("coordinator")
    ward.until(lambda: ward.ask("icu", "status")["fleet"] == "online")
    ward.until(lambda: not ward.ask("icu", "status")["problems"], 30)
