from bench.data.sensors import port_scan
from bench.ward import write_conn_log
from tests.gateways import START, Watched, configure, until


def test_a_mistyped_log_is_reported_at_once_and_still_waited_for(tmp_path):
    with Watched(configure(tmp_path, '[[input]]\nlog = "con.log"')) as gateway:
        assert "con.log was not found; waiting" in gateway.notice("silent input").message
        (tmp_path / "con.log").touch()
        until(lambda: not gateway.status().problems)
        write_conn_log(port_scan(5, START), tmp_path / "con.log")
        until(lambda: gateway.status().flows == 5)
