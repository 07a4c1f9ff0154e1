"""Today's gateway on the state folder that the released one left."""

import json
import re
import sqlite3
import zlib
from contextlib import closing

import numpy as np
import pytest

from edge_sdk import Detector, read_flows
from edge_sdk.features.extract import Extractor, convert_cells
from edge_sdk.flows import FLOWS
from edge_sdk.flows.layout import FLOWS_1
from edge_sdk.gateway.sample import unpack_cells, unpack_runs
from edge_sdk.learn.rows import fingerprints
from edge_sdk.privacy.budget import RowBudget, SiteBudget
from tests.formats.daemons import Daemons, scan
from tests.formats.reports import as_far_as, events_in, stored_rows, stored_value

LAST_FLOW = 1_772_432_370
BUNDLES = ["release.fwb", "last-good.fwb", "own.fwb", "personal-2ec102701b43e854.fwb"]


def start_icu(fleet):
    """With no training, which would replace the stored detectors, and with every sink up."""
    settings = fleet.folder / "icu.toml"
    settings.write_text(settings.read_text().replace("[limits]", "[limits]\ntrains = false"))
    (fleet.folder / "siem").mkdir()
    fleet.start("icu")


@pytest.fixture(scope="module")
def icu(unpack, reported):
    """Tests only read from it."""
    with Daemons(unpack(), now=reported["time"] + 60) as daemons:
        start_icu(daemons)
        yield daemons


def assert_scores(detector, ward, then):
    (batch,) = read_flows(ward / "labelled/conn.log")
    verdicts = detector.score(batch)
    np.testing.assert_allclose(verdicts.p, then["p"], atol=1e-5)
    for column in "classes", "actions", "novel":
        assert getattr(verdicts, column).tolist() == then[column]


def test_it_runs_its_stored_detectors_and_has_no_problem(icu):
    status = icu.ask("icu", "status")
    assert status["detectors"] == {"personalised": 5, "own": 2}
    assert status["problems"] == []


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_scores_as_it_did(name, ward, reported):
    assert_scores(Detector.load(ward / "state/icu" / name), ward, reported["bundles"][name])


def test_incidents_and_answers_read_as_they_did(icu, reported):
    for name, count in ("waiting", 24), ("answered", 3):
        cases = icu.ask("icu", "list", answered=name == "answered", most=1000)["cases"]
        now, then = (
            {case["incident"]["id"]: case for case in each}
            for each in (cases, reported["icu"][name])
        )
        assert len(now) == count
        assert as_far_as(now, then) == then


def test_the_audit_record_verifies_from_its_first_entry(icu):
    audit = icu.ask("icu", "verify")
    assert audit["first"] == 0
    assert audit["size"] > 112


def test_each_sink_goes_on_from_where_it_was(icu):
    def delivered():
        behind = icu.ask("icu", "status")["sinks"]
        return not any(count for name, count in behind.items() if name.endswith(".eve"))

    icu.until(delivered)
    was_down, was_up = (events_in(icu.folder / name) for name in ("siem/icu.eve", "icu.eve"))
    assert len(was_down) - len(was_up) == 112


def test_the_log_is_read_on_and_answers_and_the_fleets_terms_still_apply(fleet, reported):
    answers = {it["answer"]["verdict"]: it["incident"] for it in reported["icu"]["answered"]}
    hosts = answers["benign"]["host"], answers["allow"]["host"], "10.20.9.6"
    start_icu(fleet)
    fleet.append_flows("icu", [flow for host in hosts for flow in scan(host, LAST_FLOW + 600)])

    fleet.until(lambda: len(fleet.ask("icu", "status")["suppressed"]) > 1)
    status = fleet.ask("icu", "status")
    assert status["flows"] == 180
    for verdict in "benign", "allow":
        (count,) = (n for why, n in status["suppressed"].items() if answers[verdict]["id"] in why)
        assert count > 50

    def new_incident():
        cases = fleet.ask("icu", "list", most=1000)["cases"]
        return next((it["incident"] for it in cases if it["incident"]["host"] == hosts[2]), None)

    incident = fleet.until(new_incident)
    assert incident["cost"] == pytest.approx(12 * incident["p"], abs=0.01)  # by default, 5


def test_new_traffic_adds_to_the_stored_sample_and_habits(fleet, ward, reported):
    start_icu(fleet)
    fleet.append_flows("icu", scan("10.20.9.6", LAST_FLOW + 600, ports=1))
    fleet.stop("icu")
    assert stored_rows(ward, "icu", "SELECT sum(flows) FROM sample") == [(1460 + 1,)]
    habits = zlib.decompress(stored_value(ward, "icu", "habits"))
    assert b"10.20.9.6" in habits
    detector = Detector.load(ward / "state/icu/release.fwb")
    detector.restore_habits(habits)
    assert reported["with habits"] != reported["bundles"]["release.fwb"]
    assert_scores(detector, ward, reported["with habits"])


def test_every_sampled_flow_and_answered_row_is_still_of_use(ward):
    runs = unpack_runs(run for (run,) in stored_rows(ward, "icu", "SELECT run FROM sample"))
    assert sum(len(run.cells) for run in runs) == 1460
    # The first 1,200 flows of the log were all sampled, and must have the cells that they had.
    logged = next(iter(read_flows(ward / "icu.log")))
    times = np.concatenate([run.flows["ts"] for run in runs])
    np.testing.assert_array_equal(times[:1200], logged["ts"][:1200])
    cells = np.vstack([run.cells for run in runs])
    now = Extractor(FLOWS).extract(logged).cells[:1200]
    in_both = convert_cells(np.ones((1, 64), np.uint16), FLOWS_1, FLOWS)[0] > 0
    assert in_both.sum() == 8
    np.testing.assert_array_equal(cells[:1200, in_both], now[:, in_both])
    assert not cells[:, ~in_both].any()

    answered = stored_rows(ward, "icu", "SELECT cells FROM answers")
    assert [len(unpack_cells(cells)) > 0 for (cells,) in answered] == [True] * 3


def test_it_learns_from_the_stored_sample_without_watching_again(fleet, ward):
    def learned():
        events = map(json.dumps, events_in(ward / "icu.eve"))
        return re.search(r"learned a detector from ([\d,]+) flows", "".join(events))

    for bundle in (ward / "state/icu").glob("*.fwb"):
        bundle.unlink()
    fleet.start("icu")
    assert int(fleet.until(learned)[1].replace(",", "")) > 1100  # of 1,460, less what is hostile


def test_a_gateway_that_trains_keeps_its_personalised_copy(fleet, ward):
    (ward / "labelled/conn.log").touch()  # which would make a later release's copy stale
    fleet.start("icu")
    fleet.until(lambda: fleet.ask("icu", "status")["detectors"].get("own") == 3)
    assert fleet.ask("icu", "status")["detectors"] == {"personalised": 5, "own": 3}


def test_privacy_spending_is_the_same(ward):
    (batch,) = read_flows(ward / "labelled/conn.log")
    spent = fingerprints(Extractor(FLOWS_1).extract(batch).cells)
    rows = np.append(spent, np.uint64(1))
    with closing(sqlite3.connect(ward / "state/lab/gateway.db")) as database:
        assert SiteBudget(database, 100).spent == pytest.approx(0.11273869)
        budget = RowBudget(database, 50)
        # Each stored row has spent its whole allowance, and no more. The last row is new.
        assert budget.spend(rows, 0).all()
        assert budget.spend(rows, 0.001).tolist() == [False] * len(spent) + [True]


def test_new_features_give_no_flow_a_new_privacy_allowance(ward):
    (batch,) = read_flows(ward / "labelled/conn.log")
    rows = fingerprints(Extractor(FLOWS).extract(batch).cells)
    with closing(sqlite3.connect(ward / "state/lab/gateway.db")) as database:
        budget = RowBudget(database, 50)
        assert not budget.spend(rows, 0.001, features=2).any()
        later = np.append(rows, np.uint64(1))
        assert budget.spend(later, 0.001, features=2).tolist() == [False] * len(rows) + [True]
