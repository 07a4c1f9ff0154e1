"""Small files of format 1 still open, and the same files at a later version are refused."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import msgpack

from coordinator.pki.enrolment import CertificateAuthority, RequestFile
from coordinator.store import ledger_audit
from coordinator.store.ledger import Ledger
from coordinator.store.registry import Registry
from coordinator.store.schema import open_database
from edge_sdk import Detector, Gateway, InputError
from edge_sdk.detect.bundle import Model
from edge_sdk.errors import BundleError
from edge_sdk.protocol.member_state import read_state
from edge_sdk.service import key_files
from edge_sdk.service.control_client import ask
from edge_sdk.trust.bundle_file import open_release, sign_release
from tests.gateways import configure
from tests.samples import table

SAMPLES = Path(__file__).with_name("format-1")


def stored_gateway(folder, more_sql=""):
    settings = configure(folder, "[limits]\nkeep_days = 1e6")
    shutil.copytree(
        SAMPLES / "gateway", folder / "state", ignore=shutil.ignore_patterns("*.sql", "*.fwb")
    )
    with closing(sqlite3.connect(folder / "state/gateway.db")) as database:
        database.executescript((SAMPLES / "gateway/gateway.sql").read_text() + more_sql)
    return Gateway.from_config(settings)


def test_a_bundle_of_format_1_still_detects():
    batch = table(rows=300, seed=1)
    verdicts = Detector.load(SAMPLES / "gateway/table.fwb").score(batch)
    assert (verdicts.classes == batch["label"]).mean() > 0.98


def test_a_gateways_database_of_format_1_keeps_its_incident_and_its_record(tmp_path):
    with stored_gateway(tmp_path) as gateway:
        door = gateway.settings.socket_path
        (case,) = ask(door, "list")["cases"]
        assert "10.20.9.9" in str(case)
        assert ask(door, "verify")["first"] == 0
        assert not gateway.status().problems


def test_a_newer_database_is_refused(tmp_path):
    gateway = stored_gateway(tmp_path, "PRAGMA user_version = 3;")
    with pytest.raises(InputError, match="upgrade fedward"), gateway:
        pass


@pytest.fixture
def samples(tmp_path):
    """Files of format 1, from a fleet made for this test alone. Its keys protect nothing."""
    folder = shutil.copytree(SAMPLES / "coordinator", tmp_path / "samples")
    for key in folder.glob("*/*.key"):
        key.chmod(0o600)
    return folder


def test_every_sample_of_format_1_still_reads(samples):
    authority = key_files.load_authority_key(samples / "authority")
    assert list(CertificateAuthority.load(samples / "authority").active()) == ["coordinator", "icu"]
    assert key_files.read(samples / "icu/icu.request", RequestFile).request.name == "icu"
    assert key_files.load_identity(samples / "icu", "gateway").authority == authority
    assert key_files.load_revocations(samples / "coordinator").number == 1
    assert read_state((samples / "state.json").read_bytes()).release == (1, 1)
    notes = {samples: ledger_audit.read_checkpoints(samples / "state.json")}
    audit = ledger_audit.verify(samples / "ledger.jsonl", authority, notes)
    with closing(sqlite3.connect(path := samples / "coordinator.db")) as database:
        database.executescript((samples / "coordinator.sql").read_text(encoding="utf-8"))
        database.execute("PRAGMA user_version = 1")
        (bundle,) = database.execute("SELECT bundle FROM fleet_releases").fetchone()
        gateways = {name for (name,) in database.execute("SELECT name FROM fleet_gateways")}
    with closing(open_database(path)) as database:
        coordinator = key_files.load_identity(samples / "coordinator", "coordinator")
        ledger = Ledger(database, coordinator)
        registry = Registry(ledger, coordinator)
        # The migration drops the signed copy, because signing its payload again gives it back.
        registry.publish(sign_release(coordinator, 1, b"sample"), None)
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
    assert ledger.head.note == audit.checkpoint
    assert registry.release((1, 1)).content == bundle
    assert open_release(bundle, authority).payload == b"sample"
    assert (set(registry.gateways), registry.trust.revocations.number) == (gateways, 1)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("authority/authority.key", lambda path: CertificateAuthority.load(path.parent)),
        ("authority/authority.pub", key_files.load_authority_key),
        ("icu/private.key", lambda path: key_files.load_keys(path.parent)),
        ("icu/icu.certificate", key_files.load_authority_key),
        ("icu/icu.request", lambda path: key_files.read(path, RequestFile)),
        ("coordinator/revocations", lambda path: key_files.load_revocations(path.parent)),
        ("state.json", ledger_audit.read_checkpoints),
        ("ledger.jsonl", lambda path: ledger_audit.verify(path, bytes(32), {})),
    ],
)
def test_a_newer_format_gets_a_clear_refusal(samples, name, read):
    path = samples / name
    path.write_bytes(path.read_bytes().replace(b'"version":1', b'"version":2'))
    with pytest.raises(InputError, match=f"{path.name}: .*format 2 .* upgrade fedward"):
        read(path)


def test_a_detector_of_a_newer_format_gets_a_clear_refusal():
    with pytest.raises(BundleError, match=r"format 3 .* upgrade fedward"):
        Model.decode(msgpack.encode((3, {"other": "fields"})))
