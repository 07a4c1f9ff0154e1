"""Writes format-1/fleet.tar.xz. Run it with the Python of commit 0325a23: see README.md."""

import json
import re
import sqlite3
import tarfile
import time
import zlib
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from daemons import Daemons, scan

from bench.ward import ward_flows, write_conn_log
from edge_sdk import Detector, read_flows
from edge_sdk.learn.traffic import select

FOLDER = Path("/tmp/ward")
ARCHIVE = Path(__file__).with_name("format-1") / "fleet.tar.xz"
THREE = "icu", "theatre", "imaging"
NEXT_WEEK = str(date.today() + timedelta(7))

COORDINATOR = """\
[web]
port = 8470
[broker]
port = 1883
[schedule]
retry_s = 1
observe_hours = {observe_hours}
[release]
approval = true
canary_from = 2
[training]
{training}
"""
GATEWAY = """\
name = "{name}"
state = "state/{name}"
[[input]]
log = "{name}.log"
[learning]
labelled = "labelled"
{learning}
[limits]
heartbeat_s = 1
{limits}
[fleet]
broker = "mqtt://127.0.0.1:1883"
keys = "keys/{name}"
{rest}
"""
PLAIN = {"learning": "own = false", "limits": "sample_flows = 0", "rest": ""}
GATEWAYS = {
    "icu": {
        "learning": "hours = 0.0005",
        "limits": "sample_flows = 2400\nlink_mb_a_month = 100_000",
        # The second sink is down, because its folder is missing.
        "rest": '[[sink]]\nfile = "icu.eve"\n[[sink]]\nfile = "siem/icu.eve"',
    },
    "theatre": PLAIN,
    "imaging": PLAIN,
    "pharmacy": PLAIN,
    "lab": PLAIN | {"rest": "epsilon = 50\nsite_epsilon = 100"},
}


def set_up(fleet):
    fleet.fedward("fleet", "create", "ward")
    fleet.fedward("fleet", "request", "icu", "--share", "pseudonymous")
    fleet.fedward("fleet", "request", "theatre", "--share", "full")
    fleet.fedward("fleet", "request", "imaging", "pharmacy", "lab", "--share", "counts")
    fleet.fedward("fleet", "certify", "keys")
    (FOLDER / "labelled").mkdir()
    write_conn_log(ward_flows(1000), FOLDER / "labelled/conn.log")
    for name, settings in GATEWAYS.items():
        (FOLDER / f"{name}.toml").write_text(GATEWAY.format(name=name, **settings))
        (FOLDER / f"{name}.log").touch()


def coordinate(fleet, training, observe_hours=24):
    text = COORDINATOR.format(training=training, observe_hours=observe_hours)
    (FOLDER / "coordinator.toml").write_text(text)
    fleet.start("coordinator")


def ordinary_flows():
    ward = ward_flows(3000, seed=1)
    benign = select(ward, ward["label"] == "benign")
    names = "ts duration proto src_ip src_port dst_ip dst_port"
    names = f"{names} src_packets src_bytes dst_packets dst_bytes".split()
    rows = zip(*(benign[name].tolist() for name in names), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def candidate(fleet):
    """Trains until a release waits for approval."""
    while True:
        last = fleet.api("releases")[0]["number"]
        fleet.api("train", {})
        fleet.until(lambda last=last: fleet.api("releases")[0]["number"] > last)
        release = fleet.api("releases")[0]
        print("release", release["number"], release["state"], release["note"], flush=True)
        if release["state"] == "waiting":
            return release["number"]


def all_have_their_release(fleet):
    fleet.until(lambda: (now := fleet.api("status"))["online"] >= 3 and not now["behind"])


def pause_after(fleet, kind):
    """In the run that is in progress or about to begin, after its next round of this kind."""
    last = fleet.api("rounds")[0]["id"]
    fleet.api("resume", {})
    fleet.until(lambda: any(it["id"] > last and it["kind"] == kind for it in fleet.api("rounds")))
    fleet.api("pause", {})
    fleet.until(lambda: fleet.api("status")["activity"] == "paused")


def spend_privacy(fleet):
    """Epoch 1: one round under site-level noise, whose candidate is refused."""
    coordinate(fleet, "rounds = 1\nsite_epsilon = 20")
    fleet.start("lab", "pharmacy", "theatre")
    fleet.until(lambda: fleet.api("releases"))
    fleet.stop("coordinator", "lab", "pharmacy")
    fleet.fedward("fleet", "revoke", "pharmacy")
    fleet.fedward("fleet", "epoch")


def make_releases(fleet):
    """Leaves one release each that is dropped, retired, halted, live and waiting."""
    coordinate(fleet, "rounds = 2\nlocal.steps = 40")
    fleet.until(lambda: fleet.api("status")["online"] >= 3)
    candidate(fleet)
    fleet.api("approve", {"number": candidate(fleet)})
    all_have_their_release(fleet)
    fleet.stop("coordinator")
    coordinate(fleet, "rounds = 4\nlocal.steps = 100")
    fleet.api("approve", {"number": candidate(fleet)})
    all_have_their_release(fleet)
    fleet.api("rollback", {})
    all_have_their_release(fleet)
    return candidate(fleet)


def observe(fleet, flows):
    count = len(fleet.api("observations"))
    fleet.stop("coordinator")
    for name in THREE:
        fleet.append_flows(name, flows)
    coordinate(fleet, "rounds = 4\nlocal.steps = 100", observe_hours=0.0001)
    fleet.until(lambda: len(fleet.api("observations")) > count)


def incident_of(fleet, host):
    cases = fleet.ask("icu", "list", most=1000)["cases"]
    return next((it["incident"]["id"] for it in cases if it["incident"]["host"] == host), None)


def answer_at_the_gateway(fleet):
    answers = {
        "10.20.9.1": {"verdict": "attack", "class": "brute force"},
        "10.20.9.2": {"verdict": "benign"},
        "10.20.9.3": {"verdict": "allow", "until": NEXT_WEEK},
    }
    for host, answer in answers.items():
        id_ = fleet.until(lambda host=host: incident_of(fleet, host))
        fleet.ask("icu", "answer", id=id_, answer=answer | {"by": "Day shift", "note": "checked"})


def answer_in_the_console(fleet):
    """The gateways are stopped, so these answers wait for them."""
    cases = list(dict.fromkeys(re.findall(r"case\?case=(\d+)", fleet.console("/review"))))
    print("cases", cases, flush=True)
    fleet.console("/review/answer", case=cases[0], verdict="attack", note="a port scan")
    fleet.console("/review/answer", case=cases[1], verdict="benign", note="a backup")
    fleet.console("/review/answer", case=cases[2], verdict="allow", until=NEXT_WEEK, note="a test")
    fleet.console("/review/answer", case=cases[3], verdict="benign")
    fleet.console("/review/undo", case=cases[3])


def personalise(fleet):
    """Starts `icu` on labelled files of its own, which call name look-ups an attack."""
    ward = ward_flows(1000)
    ward["label"] = np.where(ward["dst_port"] == 53, "beacon", ward["label"])
    (FOLDER / "icu-labelled").mkdir()
    write_conn_log(ward, FOLDER / "icu-labelled/conn.log")
    settings = FOLDER / "icu.toml"
    settings.write_text(settings.read_text().replace('"labelled"', '"icu-labelled"'))
    fleet.start("icu")
    fleet.until(lambda: "personalised" in fleet.ask("icu", "status")["detectors"], 60)


def coordinator_says(fleet):
    said = {path: fleet.api(path) for path in ("status", "observations", "ledger?limit=1000")}
    for table, key in ("rounds", "id"), ("releases", "number"):
        for row in fleet.api(table):
            said[f"{table}/{row[key]}"] = fleet.api(f"{table}/{row[key]}")
    return said


def gateway_says(fleet):
    return {
        "status": fleet.ask("icu", "status"),
        "waiting": fleet.ask("icu", "list", most=1000)["cases"],
        "answered": fleet.ask("icu", "list", most=1000, answered=True)["cases"],
    }


def bundle_says(path, habits=b""):
    detector = Detector.load(path)
    detector.restore_habits(habits)
    (batch,) = read_flows(FOLDER / "labelled/conn.log")
    verdicts = detector.score(batch)
    said = {name: getattr(verdicts, name).tolist() for name in ("classes", "actions", "novel")}
    return said | {"p": np.round(verdicts.p.astype(float), 5).tolist()}


def play(fleet):
    """Returns what the released code reported of the state that it left."""
    flows, said = ordinary_flows(), {}
    set_up(fleet)
    fleet.start("icu")
    for start in range(0, 1200, 40):  # each is one of the 24 parts of the learning period
        fleet.append_flows("icu", flows[start : start + 40])
        time.sleep(1.5)
    fleet.until(lambda: "own" in fleet.ask("icu", "status")["detectors"])
    fleet.stop("icu")
    spend_privacy(fleet)
    fleet.start("icu", "imaging")
    waiting = make_releases(fleet)

    observe(fleet, flows[1200:1350])
    later = flows[1350]["ts"]
    observe(fleet, [flow for n in (1, 2, 3, 4) for flow in scan(f"10.20.9.{n}", later + n)])
    answer_at_the_gateway(fleet)
    fleet.console("/policy/apply", rho=12, budget=7)
    fleet.stop("coordinator")
    coordinate(fleet, "rounds = 4\nlocal.steps = 100")
    said["resting"] = coordinator_says(fleet)
    with (
        closing(sqlite3.connect(FOLDER / "state/coordinator/coordinator.db")) as database,
        closing(sqlite3.connect(FOLDER / "resting.db")) as backup,
    ):
        database.backup(backup)

    fleet.api("pause", {})
    fleet.api("train", {})
    pause_after(fleet, "train")
    fleet.start("lab")  # it declines rounds that have no site-level noise
    fleet.until(lambda: fleet.api("status")["online"] == 4)
    pause_after(fleet, "train")
    fleet.stop("lab")
    fleet.until(lambda: fleet.api("status")["online"] == 3)
    fleet.api("approve", {"number": waiting})
    all_have_their_release(fleet)

    fleet.stop(*THREE)
    answer_in_the_console(fleet)
    said["paused"] = coordinator_says(fleet)
    fleet.stop("coordinator")
    personalise(fleet)
    # With the coordinator stopped, this incident is yet to be shared.
    fleet.append_flows("icu", scan("10.20.9.5", later + 100))
    fleet.stop("icu")
    fleet.start("icu")
    said["icu"] = gateway_says(fleet)
    fleet.stop("icu")
    bundles = sorted(FOLDER.glob("state/icu/*.fwb"))
    with closing(sqlite3.connect(FOLDER / "state/icu/gateway.db")) as database:
        (habits,) = database.execute("SELECT value FROM state WHERE key = 'habits'").fetchone()
    said["with habits"] = bundle_says(FOLDER / "state/icu/release.fwb", zlib.decompress(habits))
    said["bundles"] = {path.name: bundle_says(path) for path in bundles}
    return said | {"time": time.time()}


def worth_keeping(member):
    unwanted = r"\.(out|running|sock|eve)$|eve\.json$|-journal$|pharmacy(?!\.)"
    if re.search(unwanted, member.name):
        return None
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    FOLDER.mkdir()
    with Daemons(FOLDER) as daemons:
        (FOLDER / "reported.json").write_text(json.dumps(play(daemons)))
    ARCHIVE.parent.mkdir(exist_ok=True)
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        archive.add(FOLDER, ".", filter=worth_keeping)
