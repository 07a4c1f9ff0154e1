"""A detector of the synthetic ward, and gateways that run it."""

import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from bench.ward import ward_flows
from edge_sdk import Gateway, InputError
from edge_sdk.detect.bundle import Calibration
from edge_sdk.flows import FLOWS
from edge_sdk.flows.batches import select
from edge_sdk.flows.flow import json_lines
from edge_sdk.service.control_client import ask
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Authority
from tests.samples import train

FEDWARD = Path(sys.executable).with_name("fedward")
START = 1.78e9


@cache
def ward_model():
    return train(FLOWS, ward_flows(20_000), steps=600)[0]


@cache
def ordinary():
    ward = ward_flows(5000, seed=1)
    return select(ward, ward["label"] == "benign")


def write_model(path, model=None):
    signer = Authority.create("ward").enrol("coordinator", "coordinator")
    path.write_bytes(sign_release(signer, 1, (model or ward_model()).encode()))
    return path


def configure(folder, more="", *, model=True):
    folder.mkdir(exist_ok=True)
    if model:
        write_model(folder / "model.fwb")
        more = f'model = "model.fwb"\n{more}'
    path = folder / "gateway.toml"
    path.write_text(f'name = "icu"\nstate = "state"\n{more}\n')
    return path


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return outcome


def lines_of(path):
    whole = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(map(json.loads, whole))


def query(folder, statement):
    with closing(sqlite3.connect(folder / "state/gateway.db")) as database, database:
        return database.execute(statement).fetchall()


class Watched(Gateway):
    """A gateway that keeps what it reports."""

    def __init__(self, settings):
        self.incidents, self.notices = [], []
        super().__init__(
            Gateway.from_config(settings).settings,
            on_incident=self.incidents.append,
            on_notice=self.notices.append,
        )
        self._path = settings

    def feed(self, batch):
        """Returns once it is all scored."""
        expected = self.status().flows + len(batch["ts"])
        for line in json_lines(batch).splitlines():
            assert self.submit(line)
        until(lambda: self.status().flows >= expected)

    def notice(self, kind):
        return until(lambda: next((each for each in self.notices if each.kind == kind), None))

    def ask(self, command, **arguments):
        return ask(self.settings.socket_path, command, **arguments)


@contextmanager
def daemon(settings, *, before=(), **options):
    """A real process, once it answers on its socket."""

    def answers():
        assert process.poll() is None, process.stderr.read()
        try:
            return ask(settings.parent / "state/gateway.sock", "status")
        except InputError:
            return False

    command = [*before, FEDWARD, "gateway", settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            until(answers)
            yield process
        finally:
            process.kill()


def doubtful(folder, more=""):
    """Settings for a gateway that refers every flow."""
    settings = configure(folder, more)
    write_model(folder / "model.fwb", replace(ward_model(), calibration=Calibration(0, -1)))
    return settings


def make_writable(gateway, writable):
    """While it is not, SQLite refuses every write to the gateway's database, as on a full disk."""
    with gateway._database._disk:
        gateway._database._db.execute(f"PRAGMA query_only = {int(not writable)}")
