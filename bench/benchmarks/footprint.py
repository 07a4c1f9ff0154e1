"""Measure a gateway's memory, latency, flash writes and link usage.

Memory and latency are measured while the gateway trains. If it exceeds the profile's memory, it is
killed and the command fails. The traffic is synthetic. The day of flash writes and the month on a
metered link are simulated.
"""

import os
import random
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import msgspec
import numpy as np

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks.pipeline import daemon, flood, learn_model
from bench.fleet import local_fleet
from bench.harness.memory_limit import MemoryLimit, megabytes, with_children
from bench.harness.replay import replaying
from bench.harness.simulated_fleet import Packet, SimulatedFleet
from bench.ward import WARD_BUNDLE, ward_flows, ward_hours, write_conn_log
from coordinator.pki.enrolment import certificate_file, write_request
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from edge_sdk import Detector
from edge_sdk.cli.firmware import chosen_profile
from edge_sdk.devices import sketch
from edge_sdk.flows import FLOWS
from edge_sdk.flows.batches import chunks
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.link_budget import MONTH_S, LinkBudget
from edge_sdk.incidents.triage import DAY_S
from edge_sdk.learn.queries import Census
from edge_sdk.learn.unlabelled import CLASSES
from edge_sdk.models.networks import network_for
from edge_sdk.mqtt.connection import CONNECTION_BYTES, MESSAGE_BYTES, charge, keepalive_s
from edge_sdk.protocol.messages import LABELS, HeartbeatStatus
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.service import key_files
from edge_sdk.service.gateway_settings import MB, Limits
from edge_sdk.service.health import Health
from edge_sdk.trust.bundle_file import sign_release

_PARTS = ("training", "flash", "link")
_SCORING_TASKS = ("evaluate", "evaluate", "observe")


@benchmark("footprint", __doc__)
@click.option("--profile", default="pi-zero-2w", metavar="NAME", help="The profile to test.")
@click.option("--only", multiple=True, type=click.Choice(_PARTS), help="Run only these parts.")
def command(profile: str, only: tuple[str, ...]) -> Results:
    chosen = chosen_profile(profile)
    limits = msgspec.convert(chosen.limits, Limits)
    measures: dict[str, Callable[[Path], Results]] = {
        "training": lambda folder: while_training(
            folder, profile, rounds=15, memory_mb=chosen.memory_mb
        ),
        "flash": lambda folder: quiet_day(folder, profile),
        "link": lambda folder: metered_month(folder, limits),
    }
    results = {}
    for part in only or _PARTS:
        # The system's temporary folder may be in memory, where writes are not counted.
        with TemporaryDirectory(dir=".") as folder:
            results[part] = measures[part](Path(folder).resolve())
    return results


def _zeros(task: Task) -> Contribution:
    return Contribution(
        np.zeros(task.counts_size, np.int64), np.zeros(task.update_size, np.float32)
    )


def while_training(folder: Path, profile: str, *, rounds: int, memory_mb: float) -> Results:
    """A real daemon's memory and incident latency, before and during training in a fleet.

    The other two gateways answer with zeros, so that they use little CPU. No round can
    finish without the daemon's answer.

    Raises:
        FedwardError: The daemon and its training process exceeded `memory_mb`, and were killed.
    """
    with ThreadPoolExecutor(1) as pool, local_fleet([_zeros] * 2) as fleet:
        _, request = write_request("timed", folder / "keys")
        issued = certificate_file(fleet.authority, fleet.authority.certify(request, "gateway"))
        key_files.write(folder / "keys/timed.certificate", issued)
        (folder / "labelled").mkdir()
        write_conn_log(ward_flows(12_000), folder / "labelled/conn.log")
        model = Detector.load(WARD_BUNDLE).scorer.model
        (folder / "model.fwb").write_bytes(sign_release(fleet.identity, 1, model.encode()))
        (settings := folder / "gateway.toml").write_text(
            f'profile = "{profile}"\nstate = "state"\nmodel = "model.fwb"\n'
            '[learning]\nlabelled = "labelled"\n'
            f'[fleet]\nbroker = "{fleet.broker}"\nkeys = "keys"\n[limits]\nlink_mb_a_month = 1e6\n'
        )

        federation = Federation(fleet.rounds.run, Plan(rounds=rounds))
        names = [*fleet.names, "timed"]
        with MemoryLimit(memory_mb) as limit, daemon(settings, limit.launcher) as (pid, _):
            limit.watch(pid)
            fleet.rounds.wait_for_gateways(["timed"])
            _wait_until_idle(pid)
            idle_mb = megabytes(pid, "VmRSS")
            latencies = _latencies(folder / "state/gateway.sock")
            before = [next(latencies) for _ in range(1000)]
            training, during = pool.submit(federation.train_weights, names, FLOWS, CLASSES), []
            while not training.done():
                during.append(next(latencies))
            training.result()
    idle, busy = (float(np.quantile(each, 0.99)) for each in (before, during))
    return {
        "99th_percentile_ms_before": idle,
        "99th_percentile_ms_during": busy,
        "ratio": busy / idle,
        "idle_mb_in_a_fleet": idle_mb,
        "peak_mb_with_training": limit.peak_mb,
        "limit_mb": memory_mb,
        "enforced_by": limit.enforcer,
    }


def _wait_until_idle(pid: int) -> None:
    """A gateway with labelled files first personalises its release, in a child process."""
    busy_at = time.monotonic()
    while time.monotonic() - busy_at < 2:
        time.sleep(0.05)
        if len(with_children(pid)) > 1:
            busy_at = time.monotonic()


def _latencies(path: Path) -> Iterator[float]:
    """Milliseconds from a flow on the socket to the explained incident that it opens."""
    with socket.socket(socket.AF_UNIX) as control:
        control.settimeout(30)
        control.connect(str(path))
        lines = control.makefile("rb")
        control.sendall(b'{"command": "subscribe"}\n')
        for trial in range(1 << 30):
            flow = flood(trial)
            flow["ts"] -= 1e9  # or a slow run would reach times in the future, which are corrected
            start = time.perf_counter()
            control.sendall(msgspec.json.encode(flow) + b"\n")
            next(line for line in lines if b'"opened"' in line)
            yield 1000 * (time.perf_counter() - start)
            time.sleep(0.01)


def quiet_day(folder: Path, profile: str) -> dict[str, float]:
    """Bytes written to disk for a day of benign flows, on a simulated clock."""
    (folder / "gateway.toml").write_text(
        f'profile = "{profile}"\nstate = "state"\nmodel = "model.fwb"\n[learning]\nown = false\n'
    )
    learn_model(folder / "model.fwb")
    with replaying(folder / "gateway.toml") as replay:
        before = _bytes_written()
        for hour in islice(ward_hours(), 24):
            replay.play(chunks(hour, 64))  # about a minute each, so that periodic jobs are on time
        status = replay.gateway.status()
    return {
        "flows": status.flows,
        "incidents": status.incidents,
        "written_mb": (_bytes_written() - before) / MB,
    }


def _bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().partition("write_bytes:")[2].split()[0])


def metered_month(folder: Path, limits: Limits) -> dict[str, float]:
    """Link usage of the real state machines over a month on a simulated clock.

    The fleet trains, releases and observes every day. The link loses a tenth of the messages,
    and its connection once a day.
    """
    model = Detector.load(WARD_BUNDLE).scorer.model
    size, rng = network_for(model.schema, len(model.classes)).size, random.Random(0)
    census = Census(layout=FLOWS, classes=CLASSES, max_rows=1, seed=0)
    scoring = [Task(kind, b"", model.encode(), counts_size=1500) for kind in _SCORING_TASKS]
    day = [
        Task("census", b"", counts_size=census.size),
        *[Task("train", bytes(2000), os.urandom(2 * size), size, 1, 7)] * Plan().rounds,
        *scoring,
        Task(sketch.SKETCH, b"", counts_size=sketch.WORDS),
        *[Task(LABELS, b"", counts_size=1)] * 4,
    ]
    used, answered = 0.0, 0

    def report() -> None:
        budget.read(round(used), fleet.now)
        fleet.members["metered"].status = HeartbeatStatus(declines=budget.declines)

    def work(task: Task) -> Contribution | None:
        nonlocal answered
        report()
        answered += budget.affords(task)
        return _zeros(task) if budget.affords(task) else None

    def carry(packet: Packet) -> list[tuple[float, bytes]]:
        nonlocal used
        metered = "metered" in packet[:2]
        used += metered * charge(packet.wire)
        return [] if metered and rng.random() < 0.1 else [(0.1, packet.wire)]

    fleet = SimulatedFleet(
        {"metered": work, "b": _zeros, "c": _zeros}, heartbeat_s=limits.heartbeat_s
    )
    fleet.carry = carry
    with closing(GatewayDatabase(folder, limits, Health())) as store:
        budget = LinkBudget(limits, store)
        for number in range(1, MONTH_S // DAY_S + 1):
            used += CONNECTION_BYTES + DAY_S / keepalive_s(limits.heartbeat_s / 2) * MESSAGE_BYTES
            fleet.tick_s = 0.5
            for task in day:
                if (
                    task.kind
                    not in fleet.server.sessions.presence("metered", fleet.now).status.declines
                ):
                    fleet.run(task)
            bundle = sign_release(fleet.identity, number, model.encode())
            fleet.post(fleet.server.publish(bundle, None, fleet.now))
            fleet.tick_s = 5
            fleet.wait(number * DAY_S - 10 - fleet.now)
            report()
    current = fleet.releases.get("metered") == bundle
    return {"link_mb": used / MB, "tasks_answered": answered, "holds_the_last_release": current}
