"""What format 1 stored must open in every later version. The samples are synthetic, and frozen."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from edge_sdk import Detector, Gateway, InputError
from edge_sdk.gateway.control_socket import ask
from tests.gateways import configure
from tests.samples import table

SAMPLES = Path(__file__).with_name("format-1")


def stored_gateway(folder, more_sql=""):
    settings = configure(folder, "[limits]\nkeep_days = 1e6")
    shutil.copytree(SAMPLES, folder / "state", ignore=shutil.ignore_patterns("*.sql", "*.fwb"))
    with closing(sqlite3.connect(folder / "state/gateway.db")) as database:
        database.executescript((SAMPLES / "gateway.sql").read_text() + more_sql)
    return Gateway.from_config(settings)


def test_a_bundle_of_format_1_still_detects():
    batch = table(rows=300, seed=1)
    verdicts = Detector.load(SAMPLES / "table.fwb").score(batch)
    assert (verdicts.classes == batch["label"]).mean() > 0.98


def test_a_gateways_database_of_format_1_keeps_its_incident_and_its_record(tmp_path):
    with stored_gateway(tmp_path) as gateway:
        door = gateway.settings.socket_path
        (case,) = ask(door, "list")["cases"]
        assert "10.20.9.9" in str(case)
        assert ask(door, "verify")["first"] == 0
        assert not gateway.status().problems


def test_a_newer_database_is_refused(tmp_path):
    gateway = stored_gateway(tmp_path, "PRAGMA user_version = 2;")
    with pytest.raises(InputError, match="upgrade fedward"), gateway:
        pass
