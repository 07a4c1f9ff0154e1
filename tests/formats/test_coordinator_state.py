"""Today's coordinator on the database and keys that the released one left."""

import re

import pytest

from tests.formats.daemons import Daemons
from tests.formats.reports import as_far_as, events_in, stored_value

LEDGER = "ledger?limit=1000"


@pytest.fixture(scope="module")
def paused(unpack, reported):
    """Started with no gateways. Tests only read from it."""
    with Daemons(unpack(), now=reported["time"] + 60) as daemons:
        daemons.start("coordinator")
        yield daemons


def words(html):
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


def test_the_fleet_is_still_paused_in_mid_run(paused):
    expected = {
        "fleet": "ward",
        "epoch": 2,
        "problems": {},
        "paused": True,
        "approval": True,
        "releases": {"waiting": None, "canary": 6, "live": 5},
        "run": {"number": 6, "reason": "the operator asked for it", "failures": 0},
        "enrolled": 4,
    }
    assert as_far_as(paused.api("status"), expected) == expected


def test_the_policy_is_still_in_force(paused):
    page = paused.console("/policy")
    assert re.search(r"In force: \S+ = 12, and a budget of 7 cases per day", words(page))


def test_gateways_are_still_enrolled_or_revoked(paused):
    revoked = {it["name"]: it["revoked"] for it in paused.api("gateways")}
    assert revoked == dict.fromkeys(("icu", "imaging", "lab", "theatre"), False) | {
        "pharmacy": True
    }


def test_every_round_release_and_observation_reads_as_it_did(paused, reported):
    states = [it["state"] for it in paused.api("releases")]
    assert states == ["canary", "live", "halted", "retired", "dropped", "refused"]
    records = {
        path: it for path, it in reported["paused"].items() if path not in ("status", LEDGER)
    }
    assert len(records) == 38 + 6 + 1
    for path, then in records.items():
        now = paused.api(path)
        if path == "releases/6":  # its trial goes on
            assert now["trial"]["watched_s"] >= then["trial"]["watched_s"]
            now["trial"]["watched_s"] = then["trial"]["watched_s"]
        assert as_far_as(now, then) == then, path


def test_the_ledger_holds_every_entry_and_fits_the_gateways_checkpoints(paused, reported):
    then = reported["paused"][LEDGER]
    kinds = {"enrolment", "revocation", "round", "weights", "release", "terms", "policy"}
    assert {it["entry"]["type"] for it in then} == kinds
    assert as_far_as(paused.api(LEDGER)[-len(then) :], then) == then

    paused.fedward("ledger", "export", "state/coordinator/coordinator.db", "--out", "ledger.jsonl")
    checkpoints = [f"--checkpoint=state/{name}/fleet.json" for name in ("icu", "theatre", "lab")]
    assert "ward verifies" in paused.fedward("ledger", "verify", "ledger.jsonl", *checkpoints)


def test_cases_keep_their_answers(paused):
    def listed(path):
        return {int(id_) for id_ in re.findall(r"case\?case=(\d+)", paused.console(path))}

    assert listed("/review") == {1, 3, 5, 6, 7, 8, 9, 10}
    assert listed("/review?state=answered") == {2, 4, 11}
    for id_, answer, note, incidents in [
        (11, "Attack scan until 2027-02-01", "a port scan", 8),
        (4, "Benign until 2027-02-01", "a backup", 14),
        (2, "Allow until 2027-01-09", "a test", 16),
    ]:
        page = words(paused.console(f"/review/case?case={id_}"))
        for text in answer, note, "Night shift", f"Incidents {incidents}":
            assert text in page
        assert page.count("Incident ") == incidents
        assert re.search(f"History .* Night shift answered {answer.lower()} ?. {note}", page)
    assert "Case 4 : answered benign" in words(paused.console("/ledger?show=answers"))
    assert "answered" not in words(paused.console("/ledger?show=decisions")).partition("Entry")[2]
    assert re.search("revoked [a-z ]*pharmacy", words(paused.console("/ledger?show=keys")))
    assert listed("/review?state=answered&find=THEATRE") == {2, 4, 11}


def test_the_authority_goes_on_certifying_and_revoking(fleet):
    fleet.fedward("fleet", "request", "clinic", "--share", "counts")
    fleet.fedward("fleet", "certify", "keys/clinic")
    fleet.fedward("fleet", "revoke", "lab")
    rows = [line.split() for line in fleet.fedward("fleet", "list").splitlines()[1:]]
    revoked = {row[0] for row in rows if "certified" not in " ".join(row)}
    assert (len(rows), revoked) == (8, {"coordinator", "pharmacy", "lab"})


def test_the_run_goes_on_and_what_was_undelivered_arrives(fleet, ward):
    def fleets_answers():
        cases = fleet.ask("theatre", "list", answered=True, most=1000)["cases"]
        return {case["answer"]["verdict"] for case in cases}

    def forwarded(state):
        events = events_in(ward / "state/coordinator/eve.json")
        return {it["fedward"]["id"] for it in events if it["fedward"]["state"] == state}

    def next_round():
        ended = [it for it in fleet.api("rounds") if it["id"] > 38 and it["state"] != "running"]
        return next((it for it in reversed(ended) if it["step"]), None)

    link_bytes = stored_value(ward, "icu", "link bytes")
    settings = ward / "icu.toml"  # back to the rows of the earlier rounds, and no other training
    text = settings.read_text().replace("icu-labelled", "labelled")
    settings.write_text(text.replace("[learning]", "[learning]\nown = false"))
    fleet.start("coordinator", "icu", "theatre", "imaging")

    # Answers wait at the coordinator. Two gateways closed 53 incidents that they have yet to share,
    # and the sink has already had all but one of those as they opened.
    fleet.until(lambda: fleets_answers() == {"attack", "benign", "allow"})
    fleet.until(lambda: len(forwarded("closed")) == 53)
    assert len(forwarded("opened") | forwarded("updated")) <= 1

    # The gateways accept a release made of a stored model, on the ledger that they have followed.
    assert fleet.api("rollback", {})["model_of"] == 3
    fleet.until(lambda: fleet.ask("theatre", "status")["detectors"] == {"fleet": 7})

    fleet.api("resume", {})
    record = fleet.until(next_round)
    # The stored weights are for inputs that gateways no longer compute, so the run begins again.
    assert (record["run"], record["step"], record["participants"]) == (6, 1, 3)
    fleet.stop("icu")
    assert stored_value(ward, "icu", "link bytes") > link_bytes


def test_a_resting_fleet_keeps_its_waiting_release_and_its_reason_to_train(ward, reported):
    (ward / "resting.db").replace(ward / "state/coordinator/coordinator.db")
    for name in "icu", "theatre", "imaging":  # they have seen a later ledger than this one
        (ward / "state" / name / "fleet.json").unlink()
        settings = ward / f"{name}.toml"
        settings.write_text(settings.read_text().replace("[limits]", "[limits]\ntrains = false"))
    with Daemons(ward, now=reported["time"] + 7 * 3600) as fleet:
        fleet.start("coordinator")
        status = fleet.api("status")
        assert status["releases"] == {"waiting": 6, "canary": None, "live": 5}
        assert (status["paused"], status["approval"], status["run"]) == (False, True, None)
        fleet.start("icu", "theatre", "imaging")
        run = fleet.until(lambda: fleet.api("status")["run"])
    assert run["number"] == 6
    assert reported["resting"]["observations"][0]["drift"]["moved"][0] in run["reason"]
