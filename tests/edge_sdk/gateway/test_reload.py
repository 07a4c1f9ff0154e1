import signal

import pytest

from bench.data.sensors import port_scan
from edge_sdk import InputError
from edge_sdk.service.control_client import ask
from tests.gateways import START, Watched, configure, daemon, lines_of, until

PUMP = '[[device]]\nname = "pump"\naddress = "10.0.0.2"\ncriticality = "critical"\n'
SWEEP = '[[allow]]\nreason = "the sweep"\nhost = "10.0.0.3"\n'


def sink(name):
    return f'[[sink]]\nfile = "{name}"\n'


def hosts(path):
    return {line["fedward"].get("host") for line in lines_of(path)} - {None}


def test_devices_rules_and_sinks_change_without_a_restart(tmp_path):
    with Watched(configure(tmp_path, sink("old") + sink("kept"))) as gateway:
        gateway.feed(port_scan(50, START, src_ip="10.0.0.1"))
        until(lambda: hosts(tmp_path / "old"))
        configure(tmp_path, PUMP + SWEEP + sink("new") + sink("kept"))
        assert gateway.reload() == []
        for host in 2, 3:
            gateway.feed(port_scan(50, START + host, src_ip=f"10.0.0.{host}"))
        status = gateway.status()
        assert (list(status.suppressed), status.problems) == (["the sweep"], [])
        assert set(status.sinks) == {str(tmp_path / "new"), str(tmp_path / "kept")}
    assert {each.severity for each in gateway.incidents if each.host == "pump"} == {"critical"}
    assert hosts(tmp_path / "old") == {"10.0.0.1"}
    assert hosts(tmp_path / "new") == hosts(tmp_path / "kept") == {"10.0.0.1", "pump"}
    assert [line["fedward"].get("kind") for line in lines_of(tmp_path / "kept")].count(
        "started"
    ) == 1


def test_a_bad_file_changes_nothing_and_some_keys_wait_for_a_restart(tmp_path):
    with Watched(configure(tmp_path, SWEEP)) as gateway:
        configure(tmp_path, PUMP.replace('critical"', 'vital"'))
        with pytest.raises(InputError, match="vital"):
            gateway.reload()
        assert "old settings stay in force" in gateway.status().problems[0]
        gateway.feed(port_scan(50, START, src_ip="10.0.0.3"))
        assert list(gateway.status().suppressed) == ["the sweep"]

        configure(tmp_path, f'{PUMP}[[input]]\nlog = "conn.log"\n[limits]\nstore_mb = 1')
        assert gateway.reload() == ["input", "limits"]
        assert gateway.status().problems == ["a restart is needed to change input, limits"]
        assert (len(gateway.settings.device), gateway.settings.input) == (1, ())
        configure(tmp_path, PUMP)
        gateway.reload()
        assert gateway.status().problems == []


def test_status_and_review_reach_a_gateway_whose_file_has_gained_a_mistake(tmp_path, fedward):
    with Watched(settings := configure(tmp_path)) as gateway:
        gateway.feed(port_scan(50, START))
        configure(tmp_path, PUMP.replace('critical"', 'vital"'))
        with pytest.raises(InputError, match="vital"):
            gateway.reload()
        status = fedward("gateway", "status", settings, status=1)
        assert "old settings stay in force" in status.stdout
        assert until(lambda: gateway.incidents)[0].id in fedward("review", settings).stdout


def test_removing_a_sink_that_is_down_clears_its_problem_and_counts_what_it_missed(tmp_path):
    with Watched(configure(tmp_path, sink("absent/eve.json"))) as gateway:
        gateway.notice("sink down")
        configure(tmp_path)
        gateway.reload()
        assert gateway.notice("spool full").count > 0
        assert gateway.status().problems == []


def test_sighup_reloads_and_a_bad_file_does_not_stop_the_daemon(tmp_path):
    settings, socket = configure(tmp_path), tmp_path / "state/gateway.sock"
    with daemon(settings) as process:
        configure(tmp_path, "nonsense")
        process.send_signal(signal.SIGHUP)
        assert "line 4" in until(lambda: ask(socket, "status")["problems"])[0]
        configure(tmp_path, sink("new"))
        process.send_signal(signal.SIGHUP)
        until(lambda: list(ask(socket, "status")["sinks"]) == [str(tmp_path / "new")])
