import json
import socket
import threading
from datetime import date, timedelta

import pytest

from bench.data.sensors import port_scan, probes
from bench.ward import write_conn_log
from edge_sdk import BundleError, FedwardError, Gateway, InputError
from edge_sdk.detect import runtime
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.extract import Extractor
from edge_sdk.flows import FLOWS
from edge_sdk.flows.flow import json_lines
from edge_sdk.gateway import training_process
from edge_sdk.gateway.jobs import JobResult, TaskJob
from edge_sdk.gateway.sample import unpack_runs
from edge_sdk.trust.merkle import Frontier
from tests.gateways import (
    START,
    Watched,
    configure,
    doubtful,
    lines_of,
    ordinary,
    query,
    until,
)


def test_a_scan_reaches_the_callback_and_the_sink_and_the_host_process_is_left_unchanged(
    tmp_path, capfd
):
    threads = set(threading.enumerate())
    with Watched(configure(tmp_path)) as gateway:
        gateway.feed(port_scan(200, START))
        assert until(lambda: gateway.incidents)[0].state == "opened"
        assert gateway.status().open_incidents == 1
    assert (gateway.incidents[-1].state, gateway.incidents[-1].class_) == ("closed", "scan")
    written = [line["fedward"] for line in lines_of(tmp_path / "state/eve.json")]
    assert [each.get("state") or each["kind"] for each in written] == [
        "started",
        *(each.state for each in gateway.incidents),
        "stopped",
        "checkpoint",
    ]
    assert set(threading.enumerate()) <= threads
    assert capfd.readouterr() == ("", "")
    with pytest.raises(FedwardError, match="not running"):
        gateway.submit({})


def test_a_callback_that_hangs_or_raises_does_not_stop_detection(tmp_path):
    release = threading.Event()

    def on_incident(incident):
        release.wait()
        raise RuntimeError("firmware bug")

    with Gateway.from_config(configure(tmp_path), on_incident=on_incident) as gateway:
        for host in 1, 2:
            for line in json_lines(
                port_scan(50, START + 60 * host, src_ip=f"10.0.0.{host}")
            ).split():
                gateway.submit(line)
            until(lambda: gateway.status().incidents == host)  # noqa: B023
        release.set()
        until(lambda: gateway.status().lost.get("callback"))
        with pytest.raises(InputError, match="not a flow"):
            gateway.submit({"ts": 1})


def test_overload_sheds_flows_and_says_how_many(tmp_path):
    with Watched(configure(tmp_path, "[limits]\nqueue_flows = 4\nbatch_flows = 1")) as gateway:
        taken = sum(map(gateway.submit, json_lines(port_scan(3000, START)).split()))
        until(lambda: gateway.status().flows == taken)
        assert gateway.status().lost == {"overload": 3000 - taken}
    assert sum(each.count for each in gateway.notices if each.kind == "overload") == 3000 - taken


def test_a_silent_input_is_an_event_and_so_is_its_return(tmp_path):
    with Watched(configure(tmp_path, 'silence_minutes = 0.01\n[[input]]\nlog = "conn.log"')) as one:
        assert "conn.log" in one.notice("silent input").message
        assert one.status().problems
        write_conn_log(port_scan(5, START), tmp_path / "conn.log")
        one.notice("recovered")


def test_a_log_resumes_at_its_position_after_a_restart(tmp_path):
    settings, log = configure(tmp_path, '[[input]]\nlog = "flows.json"'), tmp_path / "flows.json"
    for count in 100, 30:
        with log.open("ab") as file:
            file.write(json_lines(port_scan(count, START + count)))
        with Watched(settings) as gateway:
            until(lambda: gateway.status().flows)
            assert gateway.status().flows == count


def test_the_gateways_own_traffic_raises_nothing_but_another_hosts_does(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as siem:
        siem.bind(("127.0.0.1", 0))
        port = siem.getsockname()[1]
        with Watched(doubtful(tmp_path, f'[[sink]]\nsyslog = "udp://127.0.0.1:{port}"')) as gateway:
            until(lambda: gateway._network.own_traffic)
            for source in "127.0.0.1", "10.0.0.9":
                gateway.feed(probes(5, START, src_ip=source, dst_ip="127.0.0.1", dst_port=port))
            until(lambda: gateway.incidents)
            assert gateway.status().suppressed == {"the gateway's own traffic": 5}
    assert {each.host for each in gateway.incidents} == {"10.0.0.9"}


def test_the_sample_holds_consecutive_flows_with_their_cells_and_a_flood_cannot_fill_it(tmp_path):
    with Watched(configure(tmp_path, "[limits]\nsample_flows = 2400")) as gateway:
        # Queued between two batches, since the count of unknown sources depends on where they end.
        lines = json_lines(ordinary()).splitlines()
        assert gateway._detection.with_baseline(lambda _: all(map(gateway.submit, lines)))
    (run,) = unpack_runs(row[0] for row in query(tmp_path, "SELECT run FROM sample"))
    assert run.flows["ts"].tolist() == ordinary()["ts"][:100].tolist()
    assert (run.cells == Extractor(FLOWS).extract(run.flows).cells).all()


def test_a_runtime_that_cannot_build_a_detector_gets_no_job_that_builds_one(tmp_path, monkeypatch):
    settings = configure(tmp_path)
    monkeypatch.setattr(runtime, "CAN_BUILD", False)
    with Watched(settings) as gateway:
        gateway.feed(ordinary())
        until(lambda: gateway._detection.sample.runs_taken)
        assert gateway._trainer.learn_if_due() is None
        job = TaskJob(
            task=None,
            seed=0,
            state="",
            site_epsilon=None,
            data=gateway._trainer._site_data(),
            prepared=b"",
            epsilon=None,
            min_rows=1,
        )
        assert training_process._from_sample(job, Architecture(), JobResult()) == []


def test_hosts_habits_survive_a_restart(tmp_path):
    settings = configure(tmp_path)
    with Watched(settings) as gateway:
        gateway.feed(probes(2, START, gap=86_400))
    with Watched(settings) as gateway:
        gateway.feed(probes(1, START + 86_401, dst_ip="192.0.2.1"))
    run = unpack_runs(row[0] for row in query(tmp_path, "SELECT run FROM sample"))[-1]
    with_memory = Extractor(FLOWS)
    with_memory.extract(probes(2, START, gap=86_400))
    forgetful, remembering = (
        each.extract(run.flows).cells for each in (Extractor(FLOWS), with_memory)
    )
    assert ((run.cells == remembering) & (run.cells != forgetful)).any()


def test_the_audit_log_is_a_signed_merkle_log_and_an_altered_entry_is_named(tmp_path):
    settings = configure(tmp_path)
    with Watched(settings) as gateway:
        gateway.feed(port_scan(50, START))
    *entries, _ = query(tmp_path, "SELECT entry FROM record")
    log = Frontier()
    for (entry,) in entries:
        log.append(entry)
    assert gateway.notice("checkpoint").message.split("\n")[1] == str(log.size)
    with Watched(settings) as gateway:
        assert gateway.ask("verify")["first"] == 0
        change = "CAST(replace(entry, '10.20.9.9', '10.20.9.1') AS BLOB)"
        query(tmp_path, f"UPDATE record SET entry = {change} WHERE key = 1")
        with pytest.raises(InputError, match="altered at entry 1"):
            gateway.ask("verify")
        query(tmp_path, "DELETE FROM record WHERE key = 1")
        with pytest.raises(InputError, match="lacks entry 1"):
            gateway.ask("verify")


@pytest.mark.parametrize("name", ["gateway.db", "own.key", "own.fwb"])
@pytest.mark.parametrize("damage", ["overwritten", "torn"])
def test_damaged_state_is_reported_and_detection_continues(tmp_path, name, damage):
    settings = configure(tmp_path)
    with Watched(settings) as gateway:
        gateway.feed(port_scan(50, START))
    path = tmp_path / "state" / name
    whole = (path if path.exists() else tmp_path / "model.fwb").read_bytes()
    path.write_bytes(whole[: len(whole) // 2] if damage == "torn" else b"\xff" * len(whole))
    with Watched(settings) as gateway:
        assert name in gateway.notice("damaged state").message
        gateway.feed(port_scan(50, START))
        until(lambda: gateway.incidents)
        assert gateway.ask("verify")["size"]


def test_what_cannot_work_is_refused_at_the_start(tmp_path):
    settings = configure(tmp_path)
    with Watched(settings), pytest.raises(InputError, match="a gateway is running here"):
        Watched(settings).__enter__()
    (tmp_path / "model.fwb").write_text("?")
    with pytest.raises(BundleError, match=r"model\.fwb: not a fedward bundle"):
        Watched(settings).__enter__()
    query(tmp_path, "PRAGMA user_version = 3")
    with pytest.raises(InputError, match=r"format 3 .* upgrade fedward"):
        Watched(settings).__enter__()


def test_the_socket_survives_bad_lines(tmp_path):
    with Watched(configure(tmp_path)) as gateway, socket.socket(socket.AF_UNIX) as client:
        client.connect(str(gateway.settings.socket_path))
        with client.makefile("rb") as replies:
            for line, kind in [
                (b'{"command": "subscribe"}', "subscribed"),
                (b'{"command": "fly"}', "error"),
                (b'{"command": "status"}', "status"),
                (b"\xff[[[", "error"),
                (b"x" * 70_000, "error"),
            ]:
                client.sendall(line + b"\r\n")
                while (reply := json.loads(replies.readline()))["type"] == "notice":
                    pass
                assert reply["type"] == kind
        assert gateway.ask("status")["lost"] == {"input": 1}


def test_an_answer_is_recorded_suppresses_repeats_gives_training_rows_and_can_be_undone(
    tmp_path, fedward
):
    critical = '[[device]]\nname = "pump\\u001b[2J"\naddress = "10.0.0.2"\ncriticality = "critical"'
    settings = doubtful(tmp_path, critical)
    with Watched(settings) as gateway:
        for host in 1, 2:
            gateway.feed(probes(3, START + 60 * host, src_ip=f"10.0.0.{host}"))
        desk, pump = until(lambda: len(gateway.incidents) > 1 and gateway.incidents)
        listed = fedward("review", settings).stdout
        assert listed.index(pump.id) < listed.index(desk.id)
        assert "\x1b" not in listed

        said = fedward("review", settings, desk.id[:6], "benign", "--by", "A. Nalyst").stdout
        assert "Answered benign by A. Nalyst (as " in said
        assert "A. Nalyst (as " in gateway.notice("answer").message
        assert [case["incident"]["id"] for case in gateway.ask("list")["cases"]] == [pump.id]
    assert any(b"A. Nalyst" in entry for (entry,) in query(tmp_path, "SELECT entry FROM record"))

    with Watched(settings) as gateway:
        assert [label for label, _ in gateway._review_queue.answered_rows()] == ["benign"]
        gateway.feed(probes(3, START + 1000, src_ip="10.0.0.1"))
        gateway.feed(probes(1, START + 1001, src_ip="10.0.0.1", dst_port=81))
        assert [each.ports for each in until(lambda: gateway.incidents)] == [[81]]
        assert sum(gateway.status().suppressed.values()) == 3

        gateway.ask("undo", id=desk.id)
        assert not gateway._review_queue.answered_rows()
        gateway.feed(probes(3, START + 2000, src_ip="10.0.0.1"))
        until(lambda: [80] in [each.ports for each in gateway.incidents])

        gateway.ask("answer", id=pump.id, answer={"verdict": "attack", "class": "Worm"})
        assert [label for label, _ in gateway._review_queue.answered_rows()] == ["worm"]
        gateway.feed(probes(3, START + 3000, src_ip="10.0.0.2"))
        until(lambda: any(each.action == "intrusion" for each in gateway.incidents))


def test_an_invalid_answer_is_refused(tmp_path):
    with Watched(doubtful(tmp_path)) as gateway:
        gateway.feed(probes(1, START))
        id_, today = until(lambda: gateway.incidents)[0].id, date.today()
        for answer, complaint in [
            ({"verdict": "allow"}, "until which day"),
            ({"verdict": "allow", "until": today - timedelta(2)}, "in the past"),
            ({"verdict": "benign", "class": "scan"}, "only an attack has a class"),
        ]:
            with pytest.raises(InputError, match=complaint):
                gateway.ask("answer", id=id_, answer=answer)
        with pytest.raises(InputError, match="no incident"):
            gateway.ask("show", id="zz")
        with pytest.raises(InputError, match="no answer to undo"):
            gateway.ask("undo", id=id_)
        gateway.ask("answer", id=id_, answer={"verdict": "allow", "until": today + timedelta(1)})
        assert not gateway._review_queue.answered_rows()


def test_a_note_with_no_answer_is_refused(tmp_path, fedward):
    result = fedward("review", configure(tmp_path, model=False), "3fa9", "--note", "x", status=2)
    assert "go with attack, benign or allow" in result.stderr


@pytest.mark.parametrize("log", ["table.csv", "mistyped/conn.log"])
def test_an_input_that_can_give_no_flow_is_a_problem_at_once(tmp_path, log):
    (tmp_path / "table.csv").write_text("size,rate\n" + "1,2\n" * 300)
    with Watched(configure(tmp_path, f'[[input]]\nlog = "{log}"')) as gateway:
        until(lambda: "no flow can be read" in str(gateway.status().problems), timeout_s=20)
