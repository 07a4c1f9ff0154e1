"""Flows that are referred although the detector passes them."""

import pytest

from tests.edge_sdk.incidents.scripted import calls, closed

FLOOD = {"dst_ip": "192.0.2.7", "proto": "udp", "dst_port": 9, "duration": 20.0}
FLOOD |= {"src_packets": 10**5, "src_bytes": 10**8, "dst_packets": 0, "dst_bytes": 0}


def test_a_one_way_flood_is_referred_on_a_devices_first_day():
    (incident,) = closed(calls(1, 1.78e9, **FLOOD))
    assert (incident.class_, incident.severity) == ("flood", "medium")


@pytest.mark.parametrize(
    "other", [{"duration": 200.0}, {"dst_ip": "10.20.0.12"}, {"dst_packets": 500}], ids=str
)
def test_a_slower_local_or_answered_stream_is_not(other):
    assert closed(calls(1, 1.78e9, **FLOOD | other)) == []
