"""`fedward coordinator backup` and `restore`, following the manual."""

import shutil
import signal
import sqlite3
from base64 import b64encode
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from coordinator.service import Service
from coordinator.settings import load_settings
from coordinator.store.records import ReleaseRecord
from coordinator.store.schema import open_database
from coordinator.web.app import serving
from edge_sdk.errors import InputError
from edge_sdk.flows import FLOWS
from edge_sdk.learn.site import Site
from edge_sdk.learn.unlabelled import CLASSES
from edge_sdk.mqtt.broker import broker_of
from edge_sdk.mqtt.participant import Participant
from edge_sdk.service import gateway_settings
from edge_sdk.service.key_files import load_identity, load_keys
from edge_sdk.storage import FileStore, lock_folder
from edge_sdk.trust.bundle_file import open_release
from tests.brokers import find, free_ports, mosquitto, wait_until
from tests.commands import fleet, run
from tests.coordinator.services import rows

TOML = "host/coordinator.toml"
AUTHORITY = "--authority", "offline/authority"


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    """The coordinator's host and the authority's machine are folders of their own."""
    monkeypatch.chdir(tmp_path)
    Path("offline").mkdir()
    fleet("request", "coordinator", "--out", "host/keys/coordinator")
    certify("create", "ward")
    Path(TOML).touch()


def certify(*command):
    shutil.copy("host/keys/coordinator/coordinator.request", "offline")
    fleet(*command, "--request", "offline/coordinator.request", *AUTHORITY)
    shutil.copy("offline/coordinator.certificate", "host/keys/coordinator")


@contextmanager
def coordinator():
    with Service(load_settings(Path(TOML))) as service, serving(service):
        yield service


def site(name, known):
    """A site that has seen only the `known` attacks."""
    cells, labels = rows(ord(name))
    kept = np.isin(labels, ["benign", *known])
    return Site(FLOWS, cells[kept], labels[kept])


def gateway(name, sites, releases):
    settings = gateway_settings.load_settings(f"{name}/gateway.toml").fleet
    identity = load_identity(settings.keys, "gateway")
    return Participant(
        identity,
        broker_of(settings.broker, settings.keys, identity),
        work=lambda task: sites[name].work(task),
        on_release=lambda bundle: releases.update({name: open_release(bundle).id}),
        store=FileStore(Path(name, "fleet.json")),
        heartbeat_s=0.5,
    )


def test_a_destroyed_coordinator_is_restored_and_releases_again(require):
    require(find("mosquitto") and find("openssl"), "mosquitto or openssl is not installed")
    port, web = free_ports(2)
    fleet("mosquitto", "127.0.0.1", "--port", port, *AUTHORITY)
    fleet("invite", *"abc", *AUTHORITY)
    shutil.copy("broker/broker-ca.crt", "host/keys/coordinator")
    Path(TOML).write_text(
        f'web.port = {web}\nbroker.url = "mqtts://127.0.0.1:{port}"\nschedule.retry_s = 0.3\n'
        "training.rounds = 4\ntraining.local.steps = 60\n"
    )
    releases, sites = {}, {name: site(name, ["flood"]) for name in "abc"}

    def all_run(release):
        wait_until(lambda: list(releases.values()) == 3 * [release], 120)

    with mosquitto(Path("broker"), port) as broker, ExitStack() as stack:
        for name in "abc":
            run("gateway", "join", f"{name}.invite", "--into", name)
            stack.enter_context(gateway(name, sites, releases))
        with coordinator() as service:
            all_run((1, 1))
            run("coordinator", "backup", TOML, "--out", "backup.zip")
            run("coordinator", "pause", TOML)  # a ledger entry that the backup lacks
            size, token = service.rounds.ledger.head.size, service.token
            wait_until(lambda: f'"size":{size},' in Path("a/fleet.json").read_text())
        old_key = b64encode(load_keys(Path("host/keys/coordinator")).secret)
        with ZipFile("backup.zip") as archive:
            assert not any(old_key in archive.read(name) for name in archive.namelist())
        assert Path("backup.zip").stat().st_mode & 0o077 == 0
        shutil.rmtree("host")

        steps = run("coordinator", "restore", TOML, "--from", "backup.zip")
        assert "fedward fleet epoch --request coordinator.request" in steps
        certify("epoch")
        broker.process.send_signal(signal.SIGHUP)
        assert not list(Path("offline").rglob("private.key"))
        # With more kinds of attack to learn from, the next candidate clearly beats the first.
        sites |= {name: site(name, CLASSES) for name in sites}
        with coordinator() as service:
            assert service.token == token
            all_run((2, 2))  # the live model, signed again
            run("coordinator", "train", TOML)
            candidate = wait_until(lambda: service.database.find(ReleaseRecord, 3), 120)
            assert not candidate.ruling.objections
            all_run((2, 3))
    run("ledger", "export", service.settings.database, "--out", "ledger.jsonl")
    checkpoint = "--checkpoint", "a/fleet.json"
    assert "verifies" in run("ledger", "verify", "ledger.jsonl", *AUTHORITY, *checkpoint)


def test_restoring_replaces_nothing_unasked_or_from_a_damaged_file_and_names_what_is_missing():
    def restore(*options, backup="backup.zip"):
        return run("coordinator", "restore", TOML, "--from", backup, *options)

    with pytest.raises(InputError, match="cannot be backed up"):
        run("coordinator", "backup", TOML, "--out", "backup.zip")
    Path(TOML).write_text('release.trusted = "trusted.csv"\nweb.proxy.secret_file = "proxy.txt"')
    settings = load_settings(Path(TOML))
    with lock_folder(settings.state):
        open_database(settings.database).close()
        with pytest.raises(InputError, match="the coordinator's own files"):
            run("coordinator", "backup", TOML, "--out", settings.database)
        run("coordinator", "backup", TOML, "--out", "backup.zip")
        with pytest.raises(InputError, match="a coordinator is running here"):
            restore("--replace")
    with pytest.raises(InputError, match="exists; --replace"):
        restore()
    Path("cut.zip").write_bytes(Path("backup.zip").read_bytes()[:-100])
    with ZipFile("backup.zip") as good, ZipFile("damaged.zip", "w") as damaged:
        damaged.writestr("backup.json", good.read("backup.json"))
        damaged.writestr("coordinator.db", good.read("coordinator.db")[:5000])
    for backup in "cut.zip", "damaged.zip":
        with pytest.raises(InputError, match="not an intact coordinator's backup"):
            restore("--replace", backup=backup)
    old = load_identity(settings.keys, "coordinator")
    steps = restore("--replace")
    assert all(name in steps for name in ("trusted.csv", "proxy.txt"))
    with pytest.raises(InputError, match="fleet epoch --request"):
        load_identity(settings.keys, "coordinator")
    assert load_keys(settings.keys).secret != old.keys.secret
    assert list(settings.state.glob("coordinator.db.replaced-*"))


def test_a_migration_keeps_a_private_copy_of_the_older_database():
    path, copy = Path("coordinator.db"), Path("coordinator.db.format-1")
    with closing(sqlite3.connect(path)) as old:
        old.executescript("CREATE TABLE fleet_terms AS SELECT 7; PRAGMA user_version = 1")
    open_database(path).close()
    with closing(sqlite3.connect(copy)) as kept:
        assert kept.execute("SELECT * FROM fleet_terms, pragma_user_version").fetchall() == [(7, 1)]
    assert copy.stat().st_mode & 0o077 == 0
    open_database(Path("new.db")).close()
    assert list(Path().glob("*.format-*")) == [copy]
