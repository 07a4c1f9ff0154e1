"""What a gateway acknowledges is on its disk, and what it sheds is the least important."""

import sqlite3
import time
from contextlib import closing
from datetime import date, timedelta

import pytest
from msgspec.structs import replace

from bench.data.sensors import port_scan
from edge_sdk import InputError
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.devices.behaviours import Standing
from edge_sdk.devices.stored import decode_baseline
from edge_sdk.flows.flow import json_lines, parse_flow
from edge_sdk.gateway import audit_log, database, event_delivery, retention
from edge_sdk.service.control_client import ask
from tests.edge_sdk.incidents.scripted import calls
from tests.gateways import (
    START,
    Watched,
    configure,
    daemon,
    lines_of,
    make_writable,
    query,
    until,
)

DAY_S = 86_400
PUMP = '[[device]]\nname = "pump"\naddress = "10.0.0.2"\ncriticality = "critical"\n'
WARD = "".join(f'[[device]]\nname = "{n}"\naddress = "10.5.0.{n}"\n' for n in range(1, 151))
BENIGN = {"verdict": "benign"}


def scan(number, **columns):
    """With the settings of `WARD`, each number gives an incident of its own."""
    ends = {"src_ip": f"10.5.0.{number + 1}", "dst_ip": f"10.6.0.{number + 1}"}
    return port_scan(30, START + 1000 * number, **(ends | columns))


def counts(folder):
    tables = "record", "incidents", "answers", "sample"
    return [query(folder, f"SELECT count(*) FROM {table}")[0][0] for table in tables]


def delivered(path):
    events = [line["fedward"] for line in lines_of(path)]
    return [(each["id"], each["state"]) for each in events if each["type"] == "incident"]


def stored(gateway, **filters):
    return [case["incident"] for case in gateway.ask("list", most=1000, **filters)["cases"]]


@pytest.fixture
def answered(tmp_path):
    """The settings of a stopped gateway that has one answered incident and one unanswered."""
    settings = configure(tmp_path)
    with Watched(settings) as gateway:
        gateway.feed(scan(0, src_ip="10.77.0.1"))
        gateway.feed(scan(1, src_ip="10.77.0.2"))
        gateway.ask("answer", id=until(lambda: gateway.incidents)[0].id, answer=BENIGN)
    return settings


@pytest.fixture
def small_backlog(monkeypatch):
    for module in database, audit_log:
        monkeypatch.setattr(module, "MAX_UNSAVED", 16)
    monkeypatch.setattr(event_delivery, "_SAVE_RETRY_S", 0.05)


def age(folder, monkeypatch, *, clock_days, run_days):
    """The clock steps, and the gateway is taken to have run for so long."""
    query(folder, f"UPDATE state SET value = value + {run_days * DAY_S} WHERE key = 'ran'")
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + clock_days * DAY_S)


def test_a_clock_that_steps_a_year_and_back_loses_nothing(answered, tmp_path, monkeypatch):
    before = counts(tmp_path)
    for days in 365, -365:
        age(tmp_path, monkeypatch, clock_days=days, run_days=0)
        with Watched(answered) as gateway:
            assert gateway.ask("verify")["first"] == 0
    assert counts(tmp_path)[1:] == before[1:] == [2, 1, 1]


@pytest.mark.parametrize("clock_days", [91, -400])
def test_expired_rows_are_gone_from_the_file(answered, tmp_path, monkeypatch, clock_days):
    query(tmp_path, "DELETE FROM answers")
    query(tmp_path, "DELETE FROM state WHERE key != 'ran' AND key != 'record'")
    age(tmp_path, monkeypatch, clock_days=clock_days, run_days=91)
    with Watched(answered) as gateway:
        until(lambda: not stored(gateway))
        assert gateway.ask("verify")["first"] > 0
    assert counts(tmp_path)[1:] == [0, 0, 0]
    for file in (tmp_path / "state").glob("gateway.db*"):
        assert b"10.77.0.2" not in file.read_bytes()


def test_an_answer_outlasts_keep_days_while_it_is_in_force(answered, tmp_path, monkeypatch):
    with Watched(answered) as gateway:
        allow = {"verdict": "allow", "until": date.today() + timedelta(365)}
        gateway.ask("answer", id=(id_ := stored(gateway)[0]["id"]), answer=allow)
    age(tmp_path, monkeypatch, clock_days=91, run_days=91)
    with Watched(answered):
        pass
    assert query(tmp_path, "SELECT key FROM answers") == [(id_,)]


def test_an_answer_survives_a_kill_straight_after_its_reply(answered, tmp_path):
    socket = tmp_path / "state/gateway.sock"
    with daemon(answered) as process:
        id_ = ask(socket, "list")["cases"][0]["incident"]["id"]
        ask(socket, "answer", id=id_, answer=BENIGN | {"note": "the last words"})
        process.kill()
    with Watched(answered) as gateway:
        assert gateway.ask("show", id=id_)["cases"][0]["answer"]["note"] == "the last words"
        assert "did not stop cleanly" in gateway.notice("gap").message
        gateway.ask("verify")
    assert any(
        b"the last words" in entry for (entry,) in query(tmp_path, "SELECT entry FROM record")
    )


def test_an_answer_that_is_saved_just_before_a_kill_is_in_the_audit_log_once(answered, tmp_path):
    with Watched(answered) as gateway:
        queue, file = gateway._review_queue, tmp_path / "state/gateway.db"
        at_the_kill = []
        queue._on_change = lambda _: at_the_kill.append(file.read_bytes())
        gateway.ask("answer", id=stored(gateway)[0]["id"], answer=BENIGN | {"note": "last words"})
    file.write_bytes(at_the_kill[0])
    for _ in range(2):
        with Watched(answered) as gateway:
            assert len(stored(gateway, answered=True)) == 2
            gateway.ask("verify")
    entries = query(tmp_path, "SELECT entry FROM record")
    assert sum(b"last words" in entry for (entry,) in entries) == 1


def test_an_undo_has_changed_the_stored_baseline_before_its_reply(tmp_path):
    def stored_standing():
        ((encoded,),) = query(tmp_path, "SELECT value FROM state WHERE key = 'baseline'")
        baseline = decode_baseline(encoded)
        behaviours = baseline.behaviours_of(next(baseline.devices()))
        return next(each.standing for each in behaviours if each.peer.startswith("198.51.100."))

    settings = configure(tmp_path, "[learning]\nhours = 1\nown = false")
    with Watched(settings) as gateway:
        gateway.feed(calls(30, START, 600, dst_ip="203.0.113.80"))
        gateway.feed(calls(1, START + 18_000, dst_ip="198.51.100.9"))
        id_ = until(lambda: stored(gateway, only={"device": "198.51.100.9"}))[0]["id"]
        gateway.ask("answer", id=id_, answer=BENIGN)
        gateway.feed(calls(1, START + 18_300, dst_ip="198.51.100.9"))
    assert stored_standing() is Standing.KNOWN
    with Watched(settings) as gateway:
        gateway.ask("undo", id=id_)
        assert stored_standing() is Standing.NEW


def test_while_a_reader_holds_the_database_answers_are_refused(answered, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_MS", 50)
    with Watched(answered) as gateway:
        (waiting,), (settled,) = stored(gateway), stored(gateway, answered=True)
        with closing(sqlite3.connect(tmp_path / "state/gateway.db")) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM record").fetchone()
            with pytest.raises(InputError, match="cannot be written: database is locked"):
                gateway.ask("answer", id=waiting["id"], answer=BENIGN)
            with pytest.raises(InputError, match="cannot be written"):
                gateway.ask("undo", id=settled["id"])
        assert (stored(gateway), stored(gateway, answered=True)) == ([waiting], [settled])
        gateway.ask("answer", id=waiting["id"], answer=BENIGN)
    assert [each.kind for each in gateway.notices if each.kind in ("answer", "undo")] == ["answer"]


def test_answers_in_force_are_never_deleted_to_make_room(answered, monkeypatch):
    monkeypatch.setattr(retention, "MAX_ANSWERS", 1)
    with Watched(answered) as gateway:
        with pytest.raises(InputError, match="no room for 2 answers"):
            gateway.ask("answer", id=stored(gateway)[0]["id"], answer=BENIGN)
        assert len(stored(gateway, answered=True)) == 1


def test_a_log_waits_for_the_disk(tmp_path, small_backlog):
    log = tmp_path / "flows.json"
    with Watched(configure(tmp_path, f'{WARD}[[input]]\nlog = "flows.json"')) as gateway:
        make_writable(gateway, False)
        log.write_bytes(b"".join(json_lines(scan(number)) for number in range(2)))
        until(lambda: gateway._database.is_behind and gateway.status().flows == 60)
        with log.open("ab") as file:
            file.writelines(json_lines(scan(number)) for number in range(2, 4))
        assert "logs are not read" in gateway.notice("backlog").message
        assert gateway.status().flows == 60
        make_writable(gateway, True)
        until(lambda: gateway.status().flows == 120 and not gateway.status().problems)
        assert (len(stored(gateway)), gateway.status().lost) == (4, {})


def flows_counted(gateway, kind):
    return sum(each.count for each in gateway.notices if each.kind == kind)


def flows_missing(gateway, folder):
    kept = {
        key for (key,) in query(folder, "SELECT key FROM incidents UNION SELECT key FROM answers")
    }
    closed = (each for each in gateway.incidents if each.state == "closed")
    return sum(each.flows for each in closed if each.id not in kept)


def test_events_that_cannot_wait_reach_the_sink_and_the_log_records_the_gap(
    tmp_path, small_backlog
):
    with Watched(configure(tmp_path, PUMP + WARD)) as gateway:
        make_writable(gateway, False)
        gateway.feed(scan(0, src_ip="10.0.0.2"))
        for number in range(1, 30):
            gateway.feed(scan(number))
        until(lambda: len(set(delivered(tmp_path / "state/eve.json"))) >= 59)
        make_writable(gateway, True)
        assert gateway.notice("gap").count > 40
        assert gateway.ask("verify")["first"] == 0
        kept = stored(gateway)
        assert kept[0]["host"] == "pump"
    # An open incident that is shed comes back as it closes, and is counted only if shed then.
    assert flows_counted(gateway, "unsaved") == flows_missing(gateway, tmp_path) > 0
    reported = [(each.id, each.state) for each in gateway.incidents]
    assert delivered(tmp_path / "state/eve.json") == reported
    assert any(b'"gap"' in entry for (entry,) in query(tmp_path, "SELECT entry FROM record"))


def test_a_full_store_keeps_what_matters_and_a_sink_that_was_down_gets_it(tmp_path):
    sinks = '[[sink]]\nfile = "late/eve.json"\n[[sink]]\nfile = "state/eve.json"\n'
    settings = configure(
        tmp_path, f"{PUMP}{WARD}{sinks}[limits]\nstore_mb = 0.6\nsample_flows = 2400"
    )
    with Watched(settings) as gateway:
        gateway.feed(scan(0, src_ip="10.0.0.2"))
        gateway.feed(scan(1, src_ip="10.0.0.2", dst_ip="10.0.0.77"))
        for number in range(2, 150):
            gateway.feed(scan(number))
            if number == 3:
                pump, settled = until(lambda: stored(gateway)[2:] and stored(gateway)[:2])
                gateway.ask("answer", id=settled["id"], answer={"verdict": "attack"})
        until(lambda: any("least important" in each for each in gateway.status().problems))
        assert stored(gateway)[0] == pump
        assert stored(gateway, answered=True) == [settled]
        assert gateway.ask("verify")["first"] > 0
    assert not query(tmp_path, f"SELECT 1 FROM incidents WHERE key = '{settled['id']}'")
    assert flows_counted(gateway, "store full") == flows_missing(gateway, tmp_path) > 0
    assert sum(file.stat().st_size for file in (tmp_path / "state").iterdir()) <= 600_000

    (tmp_path / "late").mkdir()
    with Watched(settings) as gateway:
        assert gateway.notice("spool full").count > 0
    assert (pump["id"], "closed") in delivered(tmp_path / "late/eve.json")


def test_other_state_that_fills_the_store_is_a_problem_and_leaves_the_incidents(tmp_path):
    limits = "[limits]\nstore_mb = 0.3\nsample_flows = 0"
    with Watched(configure(tmp_path, WARD + limits)) as gateway:
        gateway._database.put("state", "ballast", bytes(300_000))
        for number in range(20):
            gateway.feed(scan(number))
        until(lambda: "raise store_mb" in str(gateway.status().problems))
        assert gateway._database.commit()
        assert stored(gateway)
    assert 0 < sum(each.kind == "pruned" for each in gateway.notices) < 20


def test_a_lone_surrogate_is_refused_with_its_flow_alone(tmp_path):
    flow = parse_flow(json_lines(scan(0)).split()[0])
    with Watched(configure(tmp_path)) as gateway:
        with pytest.raises(InputError, match=r"device .* lone surrogate"):
            gateway.submit(replace(flow, device="pump\ud800"))
        gateway.feed(scan(0))


def test_a_flow_that_cannot_be_scored_costs_only_itself(tmp_path, monkeypatch):
    def score(self, batch, real=Ensemble.score):
        if 17 in batch["dst_port"]:
            raise ValueError("a bug")
        return real(self, batch)

    monkeypatch.setattr(Ensemble, "score", score)
    (tmp_path / "flows.json").write_bytes(json_lines(port_scan(300, START)))
    with Watched(configure(tmp_path, '[[input]]\nlog = "flows.json"')) as gateway:
        until(lambda: gateway.status().flows == 299)
        assert gateway.status().lost == {"fault": 1}
        assert "could not be scored" in gateway.status().problems[0]


@pytest.mark.parametrize("junk", ["NULL", "7", "CAST(x'ff7b' AS TEXT)"])
def test_a_damaged_row_costs_only_itself(answered, tmp_path, junk):
    query(tmp_path, f"INSERT INTO incidents (key, time, incident) VALUES ('0', {junk}, {junk})")
    query(tmp_path, f"INSERT INTO answers (key, time, answer) VALUES ({junk}, {junk}, {junk})")
    query(tmp_path, f"UPDATE state SET value = {junk} WHERE key != 'ran'")
    with Watched(answered) as gateway:
        until(lambda: "skipped: 2 rows" in str(gateway.status().problems))
        assert len(stored(gateway)) == len(stored(gateway, answered=True)) == 1
        gateway.feed(scan(5))
        gateway.ask("answer", id=until(lambda: gateway.incidents)[0].id, answer=BENIGN)
        assert gateway.ask("verify")["first"] == 0
        assert not gateway.status().lost
