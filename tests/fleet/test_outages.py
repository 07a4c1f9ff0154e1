"""Real daemons on a real mosquitto. `fedward bench outages` kills each party at every stage."""

import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
from msgspec.structs import replace

from bench.outages import survive_kills
from bench.processes import ProcessFleet
from tests.brokers import find

QUICK = "[schedule]\nretry_s = 0.5\n[training]\nrounds = 3\nlocal.steps = 100"


@pytest.fixture
def fleet(tmp_path, require):
    require(find("mosquitto"), "mosquitto is not installed")
    with ProcessFleet(tmp_path, 3) as made:
        yield made


def test_kill_9_of_the_coordinator_the_broker_and_a_third_of_the_gateways(fleet):
    kills = [("coordinator", "unmask"), ("broker", "mask"), ("gateways", "confirm")]
    outcome = survive_kills(fleet, kills)
    assert outcome["steps"] == [1, 2, 3, 4]
    assert outcome["second_candidate"] == "live"
    assert "the coordinator stopped in mid-round" in outcome["unfinished"]
    assert all(outcome["unfinished"])


def test_a_full_disk_stops_rounds_says_why_and_they_go_on_once_there_is_room(fleet, require):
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
    fleet.check_record()


def cut_the_power(database, scratch, tear):
    """Leave the files as if a commit that empties the ledger had not been synced."""
    log = Path(f"{database}-wal")
    synced = log.read_bytes()
    shutil.copy(database, scratch)
    shutil.copy(log, f"{scratch}-wal")
    with closing(sqlite3.connect(scratch)) as copy:
        copy.execute("PRAGMA wal_autocheckpoint = 0")
        with copy:
            copy.execute("DELETE FROM ledger")
        written = Path(f"{scratch}-wal").read_bytes()
    assert written != synced
    log.write_bytes(tear(written))
    Path(f"{database}-shm").write_bytes(bytes(range(256)) * 128)


def test_power_cuts_that_tear_a_commit_and_set_the_clocks_to_1970(fleet, monkeypatch):
    fleet.configure(QUICK)
    fleet.start("broker", "coordinator", *fleet.gateways)
    tears = {3: lambda log: log[:-1000], 5: lambda log: log[:-4096] + b"\xff" * 4096}
    # The clock is emulated: each Python process that starts from now on reads it from 0.
    (fleet.folder / "sitecustomize.py").write_text(
        "import time\nbegan = time.monotonic()\ntime.time = lambda: time.monotonic() - began\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(fleet.folder))
    for number, tear in tears.items():
        fleet.until(f"round {number}", lambda number=number: fleet.api(f"rounds/{number}"))
        parties = list(fleet.processes)
        fleet.kill(*parties)
        cut_the_power(fleet.settings.database, fleet.folder / f"scratch{number}", tear)
        fleet.start(*parties)
    fleet.wait_for_release(1)
    release = fleet.api("releases/1")
    assert (release["state"], release["time"] < 86_400) == ("live", True)
    assert [each["step"] for each in fleet.api("rounds") if each["step"]] == [3, 2, 1]
    fleet.check_detection(fleet.gateways)
    fleet.check_record()
