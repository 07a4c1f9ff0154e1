from ipaddress import ip_address

import numpy as np
import pytest

from bench.ward import ward_flows, write_conn_log
from edge_sdk.errors import InputError
from edge_sdk.flows import read_labelled
from edge_sdk.flows.layout import FLOWS
from edge_sdk.synthetic.attacks import ATTACKS


@pytest.fixture(scope="module")
def ward():
    return ward_flows()


def test_the_ward_is_canonical_flows(ward):
    counts = [f"{side}_{what}" for side in ("src", "dst") for what in ("port", "packets", "bytes")]
    assert {name: str(column.dtype) for name, column in ward.items()} == (
        dict.fromkeys(["ts", "duration"], "float64")
        | dict.fromkeys(["proto", "src_ip", "dst_ip", "label"], "object")
        | dict.fromkeys(counts, "int64")
    )
    assert {type(text) for name in ("proto", "dst_ip", "label") for text in ward[name]} == {str}
    assert (np.diff(ward["ts"]) >= 0).all()


@pytest.mark.parametrize("flows", [1000, 2001, 40_000])
@pytest.mark.parametrize("seed", range(5))
def test_both_ends_of_the_span_hold_every_class(flows, seed):
    ward = ward_flows(flows, seed)
    assert {len(column) for column in ward.values()} == {flows}
    last_fifth = ward["ts"] > ward["ts"][0] + 0.8 * np.ptp(ward["ts"])
    for part in (last_fifth, ~last_fifth, slice(-flows // 5, None)):
        assert set(ward["label"][part]) == {"benign", *ATTACKS}


def test_devices_use_medical_and_infrastructure_ports(ward):
    assert {53, 104, 123, 1883, 2575} <= set(ward["dst_port"][ward["label"] == "benign"])


def test_no_address_is_public(ward):
    assert not any(ip_address(text).is_global for text in {*ward["src_ip"], *ward["dst_ip"]})


def test_a_seed_fixes_the_ward():
    first, again, other = (ward_flows(1000, seed) for seed in (1, 1, 2))
    assert all(np.array_equal(first[name], again[name]) for name in first)
    assert not np.array_equal(first["ts"], other["ts"])


def test_too_small_a_ward_is_refused():
    with pytest.raises(InputError, match="at least 1000 flows, got 20"):
        ward_flows(20)


def test_the_log_has_zeeks_shape(tmp_path):
    write_conn_log(ward_flows(3000), tmp_path / "conn.log")
    lines = [line.split("\t") for line in (tmp_path / "conn.log").read_text().splitlines()]
    header = {line[0]: line[1:] for line in lines if line[0].startswith("#")}
    rows = [dict(zip(header["#fields"], line, strict=True)) for line in lines[8:-1]]
    assert len(header["#types"]) == len(header["#fields"])
    assert len({row["uid"] for row in rows}) == 3000
    assert {row["conn_state"] for row in rows} == {"SF", "S0", "REJ", "RSTO", "OTH"}
    assert {(row["label"], row["detailed-label"]) for row in rows} == {
        ("Benign", "-"),
        *(("Malicious", attack) for attack in ATTACKS),
    }


def test_the_log_reads_back_as_the_same_flows(ward, tmp_path):
    write_conn_log(ward, tmp_path / "conn.log")
    layout, read = read_labelled([tmp_path / "conn.log"])
    assert layout == FLOWS
    for name, column in ward.items():
        np.testing.assert_array_equal(read[name], column, err_msg=name)
