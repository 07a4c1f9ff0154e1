import json

from bench.data.sensors import port_scan
from bench.ward import write_conn_log
from edge_sdk.flows.flow import json_lines
from tests.gateways import START, Watched, configure, ordinary, until


def test_a_mistyped_log_is_reported_at_once_and_still_waited_for(tmp_path):
    with Watched(configure(tmp_path, '[[input]]\nlog = "con.log"')) as gateway:
        assert "con.log was not found; waiting" in gateway.notice("silent input").message
        (tmp_path / "con.log").touch()
        until(lambda: not gateway.status().problems)
        write_conn_log(port_scan(5, START), tmp_path / "con.log")
        until(lambda: gateway.status().flows == 5)


def test_a_faulty_sensor_is_one_problem_and_no_incident(fedward, tmp_path):
    nothing = 0 * ordinary()["dst_bytes"]
    one_way = ordinary() | {"dst_packets": nothing, "dst_bytes": nothing}
    write_conn_log(one_way, tmp_path / "conn.log")
    settings = configure(tmp_path, '[[input]]\nlog = "conn.log"')
    with Watched(settings) as gateway:
        until(lambda: gateway.status().feeds[str(tmp_path / "conn.log")].flows == len(nothing))
        printed = fedward("gateway", "status", settings, status=1).stdout
    assert printed.count("sees one direction only") == 1
    assert f"{len(nothing):,} flows, 0% answered" in printed
    assert [notice.kind for notice in gateway.notices].count("faulty input") == 1
    assert not gateway.incidents


def test_a_submitted_flows_wrong_time_and_unknown_key_affect_nothing_else(tmp_path):
    flow = json.loads(json_lines(port_scan(1, START)))
    with Watched(configure(tmp_path)) as gateway:
        gateway.feed(port_scan(50, START))
        for _ in range(2):
            gateway.submit(flow | {"ts": 4.1e9, "srcmac": "02:00:00:00:00:01"})
        gateway.feed(port_scan(50, START + 1))
    assert max(incident.last for incident in gateway.incidents) < START + 2
    assert sum("'srcmac'" in notice.message for notice in gateway.notices) == 1
