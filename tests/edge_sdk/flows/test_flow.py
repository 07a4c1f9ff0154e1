import json

import numpy as np
import pytest

from edge_sdk.errors import InputError
from edge_sdk.flows import Flow, parse_flow, read_flows, to_batch
from tests.edge_sdk.flows.samples import pick, rows_of

FLOW = {
    "ts": 1700000000.5, "duration": 0, "proto": "tcp", "src_ip": "10.0.0.1", "src_port": 40000,
    "dst_ip": "fe80::1", "dst_port": 2575, "src_packets": 3, "dst_packets": 2, "src_bytes": 300,
    "dst_bytes": 200,
}  # fmt: skip


def test_a_submitted_flow_equals_the_same_flow_from_a_file(saved):
    (expected,) = read_flows(saved(json.dumps(FLOW)))
    respelled = FLOW | {"proto": 6, "dst_ip": "FE80:0::1", "src_port": "40000", "note": [1]}
    for flow in FLOW, respelled, json.dumps(FLOW), json.dumps(respelled).encode(), Flow(**FLOW):
        batch = to_batch([flow])
        assert rows_of([batch]) == rows_of([expected])
        assert all(batch[name].dtype == expected[name].dtype for name in expected)


def test_numpy_values_are_accepted():
    flow = FLOW | {"ts": np.float64(FLOW["ts"]), "src_bytes": np.int64(300)}
    assert parse_flow(flow) == parse_flow(FLOW)


def test_mac_and_device_are_optional():
    named = FLOW | {"src_mac": "02-00-00-00-00-AB", "device": "pump 7"}
    rows = rows_of([to_batch([named, FLOW | {"device": None}])])
    assert pick(rows, "src_mac device") == [("02:00:00:00:00:ab", "pump 7"), ("", "")]


@pytest.mark.parametrize(
    ("flow", "cause"),
    [
        ({"ts": 1}, "missing required field `duration`"),
        (FLOW | {"dst_port": 65536}, "dst_port"),
        (FLOW | {"src_bytes": -1}, "src_bytes"),
        (FLOW | {"ts": float("nan")}, "ts"),
        (FLOW | {"src_ip": "pump"}, "src_ip 'pump' is not an IP address"),
        (FLOW | {"device": "x" * 999}, "longer than 128"),
        (Flow(**FLOW | {"src_port": -1}), "src_port"),
        (b'{"proto": "\xff"}', "not a flow"),
        ('{"a":' + "[" * 99_999, "not a flow"),
        (" " * 2**21, "longer than the limit"),
        (None, "Expected `object`"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_flow_is_reported_and_is_the_only_one_lost(flow, cause):
    with pytest.raises(InputError, match=cause):
        parse_flow(flow)
    problems = []
    assert to_batch([FLOW, flow, FLOW], on_problem=problems.append)["row"].tolist() == [0, 2]
    assert [problem.lost for problem in problems] == [1]


def test_no_flows_make_an_empty_batch():
    assert {name: len(column) for name, column in to_batch([]).items()} == dict.fromkeys(
        [*FLOW, "row"], 0
    )
