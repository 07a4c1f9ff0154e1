"""Starts, kills and queries real daemons and a real mosquitto, all on loopback."""

import getpass
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO, Any, TypeVar

from msgspec import json

from bench.data.sensors import port_scan
from bench.ward import ward_flows, write_conn_log
from coordinator.settings import load_settings
from coordinator.web import client
from edge_sdk.errors import FedwardError, FleetError
from edge_sdk.flows.flow import json_lines
from edge_sdk.service import control_client
from tests.brokers import find, free_ports
from tests.faults import probe
from tests.faults.probe import TRAIN_IN_DAEMON, ObservedVector, check_sums

T = TypeVar("T")

FLEET = "bench"
_FEDWARD = str(Path(sys.executable).with_name("fedward"))
_GATEWAY = """name = "{name}"
state = "state/{name}"
[[input]]
log = "{name}.log"
[learning]
own = false
labelled = "labelled/{name}"
[fleet]
broker = "{broker}"
keys = "keys/{name}"
[limits]
heartbeat_s = 1
"""


class ProcessFleet:
    """Nothing runs until `start`. Parties are "broker", "coordinator" and the `gateways`.

    Each logs to NAME.out in `folder`. Without `training_process`, gateways train in the daemon.
    """

    def __init__(self, folder: Path, gateways: int, *, training_process: bool = True) -> None:
        if not training_process:
            (folder / TRAIN_IN_DAEMON).touch()
        self.folder, self.port = folder, free_ports(1)[0]
        self.gateways = [f"site{n}" for n in range(gateways)]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._scans: Iterator[int] = count()
        self._observations: list[ObservedVector] = []
        self.fedward("fleet", "create", FLEET)
        self.fedward("fleet", "request", *self.gateways)
        self.fedward("fleet", "certify", "keys")
        for seed, name in enumerate(self.gateways):
            (folder / f"{name}.log").touch()
            (folder / "labelled" / name).mkdir(parents=True)
            write_conn_log(ward_flows(3000, seed), folder / "labelled" / name / "conn.log")
        (folder / "mosquitto.conf").write_text(
            f"user {getpass.getuser()}\nlistener {self.port} 127.0.0.1\n"
            "allow_anonymous true\nset_tcp_nodelay true\n"
        )

    def __enter__(self) -> "ProcessFleet":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill(*self.processes)

    def configure(self, more: str, *, port: int | None = None) -> None:
        """Write all settings, with `more` in the coordinator's. A `port` replaces the broker's."""
        path = self.folder / "coordinator.toml"
        broker = f"mqtt://127.0.0.1:{port or self.port}"
        for name in self.gateways:
            (self.folder / f"{name}.toml").write_text(_GATEWAY.format(name=name, broker=broker))
        path.write_text(f'{more}\n[web]\nport = {free_ports(1)[0]}\n[broker]\nurl = "{broker}"\n')
        self.settings = load_settings(path)

    def start(self, *names: str, before: Sequence[str] = ()) -> None:
        for name in names:
            if name == "broker":
                command = [mosquitto(), "-c", "mosquitto.conf"]
            else:
                (self.folder / f"{name}.behaviour").touch()
                role = "gateway" if name in self.gateways else name
                command = [sys.executable, probe.__file__, role, f"{name}.toml"]
            with (self.folder / f"{name}.out").open("ab") as out:
                process = self.processes[name] = subprocess.Popen(
                    [*before, *command], cwd=self.folder, stdout=subprocess.PIPE, stderr=out
                )
            threading.Thread(
                target=self._read_observations, args=[process.stdout], daemon=True
            ).start()

    def _read_observations(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                if line.endswith(b"\n"):  # else it was cut short by a kill
                    self._observations.append(json.decode(line, type=ObservedVector))

    def kill(self, *names: str) -> None:
        """Send SIGKILL, and wait for each process to end."""
        processes = [self.processes.pop(name) for name in names]
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()

    def fedward(self, *arguments: str) -> str:
        done = subprocess.run(
            [_FEDWARD, *arguments], cwd=self.folder, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise FleetError(done.stderr.strip())
        return done.stdout

    def api(self, path: str, method: str = "GET") -> Any:
        return client.ask(self.settings, method, path)

    def status(self, gateway: str) -> Any:
        return control_client.ask(self.folder / "state" / gateway / "gateway.sock", "status")

    def until(self, what: str, condition: Callable[[], T], timeout_s: float = 300) -> T:
        """Wait for a true value. A daemon that does not answer yet is asked again."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            with suppress(FedwardError, OSError):
                if outcome := condition():
                    return outcome
            for name, process in list(self.processes.items()):
                if process.poll() is not None and name in self.processes:
                    raise FleetError(f"{name} ended: {self.output_of(name)[-500:]}")
            time.sleep(0.1)
        raise FleetError(f"timed out waiting for {what}: {self.output_of('coordinator')[-500:]}")

    def output_of(self, name: str) -> str:
        return (self.folder / f"{name}.out").read_text(errors="replace")

    def wait_for_release(self, number: int) -> None:
        """Wait for the gate's decision, and until every gateway runs the live release."""
        self.until(f"release {number}", lambda: self.api(f"releases/{number}"), 900)

        def all_have_it() -> bool:
            now = self.api("status")
            settled = not (now["behind"] or now["releases"]["waiting"])
            return bool(settled and now["online"] == now["enrolled"])

        self.until("the gateways to install it", all_have_it)

    def check_detection(self, gateways: Sequence[str]) -> None:
        """Raises `FleetError` unless a new scan in each gateway's log becomes an incident."""
        number = next(self._scans)
        scan = json_lines(port_scan(100, 1.78e9 + 86_400 * number))
        for name in gateways:
            self._check_one(name, scan)

    def _check_one(self, name: str, scan: bytes) -> None:
        before = self.until(f"{name} to start", lambda: self.status(name))["incidents"]
        with (self.folder / f"{name}.log").open("ab") as log:
            log.write(scan)
        self.until(f"{name} to detect", lambda: self.status(name)["incidents"] > before, 60)

    def check_ledger_and_sums(self) -> int:
        """How many sums were compared with their members' answers.

        Raises:
            FleetError: A sum was wrong, or the ledger contradicts a gateway's checkpoint.
        """
        for name in self.gateways:  # before the export, or a checkpoint could be ahead of it
            shutil.copy(self.folder / "state" / name / "fleet.json", self.folder / f"{name}.json")
        self.fedward("ledger", "export", str(self.settings.database), "--out", "ledger.jsonl")
        checkpoints = (f"--checkpoint={name}.json" for name in self.gateways)
        self.fedward("ledger", "verify", "ledger.jsonl", *checkpoints)
        return check_sums(self._observations, len(self.gateways))


def mosquitto() -> str:
    if found := find("mosquitto"):
        return found
    raise FleetError("this needs mosquitto, which is not installed")
