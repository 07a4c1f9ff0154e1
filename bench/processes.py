"""A fleet of real daemons on a real mosquitto, all on loopback, for breaking on purpose."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from bench.sensors import port_scan
from bench.ward import ward_flows, write_conn_log
from coordinator.settings import load_settings
from coordinator.web import client
from edge_sdk.daemon import door
from edge_sdk.errors import FedwardError, FleetError
from edge_sdk.flows.flow import json_lines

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
broker = "mqtt://127.0.0.1:{port}"
keys = "keys/{name}"
[limits]
heartbeat_s = 1
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class ProcessFleet:
    """Nothing runs until `start`. Parties are "broker", "coordinator" and the `gateways`.

    Each writes what it says to NAME.out in `folder`.
    """

    def __init__(self, folder: Path, gateways: int) -> None:
        self.folder, self.port = folder, free_port()
        self.gateways = [f"site{n}" for n in range(gateways)]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._scans: Iterator[int] = count()
        self.fedward("fleet", "create", FLEET)
        self.fedward("fleet", "request", *self.gateways)
        self.fedward("fleet", "certify", "keys")
        for seed, name in enumerate(self.gateways):
            (folder / f"{name}.toml").write_text(_GATEWAY.format(name=name, port=self.port))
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
        """Write the coordinator's settings. It reaches the broker at `port`, if that is given."""
        path = self.folder / "coordinator.toml"
        broker = f"mqtt://127.0.0.1:{port or self.port}"
        path.write_text(f'{more}\n[web]\nport = {free_port()}\n[broker]\nurl = "{broker}"\n')
        self.settings = load_settings(path)

    def start(self, *names: str, before: Sequence[str] = ()) -> None:
        for name in names:
            if name == "broker":
                command = [mosquitto(), "-c", "mosquitto.conf"]
            else:
                command = [_FEDWARD, "gateway" if name in self.gateways else name, f"{name}.toml"]
            with (self.folder / f"{name}.out").open("ab") as out:
                self.processes[name] = subprocess.Popen(
                    [*before, *command], cwd=self.folder, stdout=out, stderr=out
                )

    def kill(self, *names: str) -> None:
        """With SIGKILL."""
        with ExitStack() as stack:
            for name in names:
                stack.enter_context(self.processes.pop(name)).kill()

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
        return door.ask(self.folder / "state" / gateway / "gateway.sock", "status")

    def until(self, what: str, condition: Callable[[], T], timeout_s: float = 300) -> T:
        """Wait for a true value. A daemon that does not answer yet is asked again."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            with suppress(FedwardError, OSError):
                if outcome := condition():
                    return outcome
            for name, process in list(self.processes.items()):
                if process.poll() is not None and name in self.processes:
                    raise FleetError(f"{name} ended: {self.said(name)[-500:]}")
            time.sleep(0.1)
        raise FleetError(f"waited in vain for {what}: {self.said('coordinator')[-500:]}")

    def said(self, name: str) -> str:
        return (self.folder / f"{name}.out").read_text(errors="replace")

    def wait_for_release(self, number: int) -> None:
        """Until that candidate is judged, and every gateway runs whichever release is live."""
        self.until(f"release {number}", lambda: self.api(f"releases/{number}"), 900)

        def all_have_it() -> bool:
            now = self.api("status")
            settled = not (now["behind"] or now["releases"]["waiting"])
            return bool(settled and now["online"] == len(self.gateways))

        self.until("the gateways to install it", all_have_it)

    def check_detection(self, gateways: Sequence[str]) -> None:
        """Raises `FleetError` unless a new scan in each one's log becomes an incident."""
        number = next(self._scans)
        scan = json_lines(port_scan(100, 1.78e9 + 86_400 * number))
        for name in gateways:
            self._check_one(name, scan)

    def _check_one(self, name: str, scan: bytes) -> None:
        before = self.until(f"{name} to start", lambda: self.status(name))["incidents"]
        with (self.folder / f"{name}.log").open("ab") as log:
            log.write(scan)
        self.until(f"{name} to detect", lambda: self.status(name)["incidents"] > before, 60)

    def check_record(self) -> None:
        """Raises `FleetError` if a sum was wrong, or the ledger does not fit every gateway's."""
        # A mask that fails to cancel leaves counts that are random, and so are found impossible.
        for record in self.api("rounds?limit=1000"):
            if record["participants"] and "no group finished" in record["problem"]:
                raise FleetError(f"round {record['id']} had a wrong sum")
        for name in self.gateways:  # first, as a gateway's may be ahead of an earlier export
            shutil.copy(self.folder / "state" / name / "fleet.json", self.folder / f"{name}.json")
        self.fedward("ledger", "export", str(self.settings.database), "--out", "ledger.jsonl")
        checkpoints = (f"--checkpoint={name}.json" for name in self.gateways)
        self.fedward("ledger", "verify", "ledger.jsonl", *checkpoints)


def mosquitto() -> str:
    # Debian keeps it in /usr/sbin, which an ordinary user's PATH lacks.
    if found := shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"):
        return found
    raise FleetError("this needs mosquitto, which is not installed")
