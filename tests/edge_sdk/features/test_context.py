from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_sdk import InputError
from edge_sdk.features.extract import Extractor, columns_of
from edge_sdk.features.history import MAX_HOSTS
from edge_sdk.flows.layout import FLOWS_1, Layout

VITALS = Layout("table", numbers=("duration",), ordered=True, host="src_ip", context=("duration",))


def flows(hosts, seed=0):
    rng, count = np.random.default_rng(seed), len(hosts)
    counts = ("src_packets", "dst_packets", "src_bytes", "dst_bytes")
    return {
        "ts": 1.7e9 + rng.exponential(1, count).cumsum(),
        "duration": rng.exponential(1, count),
        "proto": np.full(count, "tcp", object),
        "src_ip": np.array([f"host {host}" for host in hosts], object),
        "dst_ip": rng.integers(30, size=count).astype(str).astype(object),
        "dst_port": rng.integers(30, size=count),
        **{name: rng.integers(5, size=count) for name in counts},
    }


def cut(batch, start, stop):
    return {name: column[start:stop] for name, column in batch.items()}


def named(layout, batch):
    names = [name for name, kind in columns_of(layout) if kind == "number"]
    return dict(zip(names, Extractor(layout).extract(batch).numbers, strict=True))


def test_context_matches_a_plain_loop():
    batch = flows(np.random.default_rng(1).integers(4, size=1500))
    got, earlier, new_port = named(FLOWS_1, batch), {}, {}
    for row, host in enumerate(batch["src_ip"]):
        before = earlier.setdefault(host, [])[-16:]
        earlier[host].append(row)
        window = earlier[host][-16:]
        same_port = batch["dst_port"][before] == batch["dst_port"][row]
        new_port[row] = not same_port.any()
        assert got["new_ports_16"][row] == sum(new_port[r] for r in window)
        assert (
            got["repeats"][row]
            == (same_port & (batch["dst_ip"][before] == batch["dst_ip"][row])).sum()
        )
        assert got["unanswered_4"][row] == (batch["dst_packets"][window[-4:]] == 0).sum()
        assert got["mean_src_bytes_16"][row] == pytest.approx(batch["src_bytes"][window].mean())
        gap = batch["ts"][row] - batch["ts"][before[-1]] if before else np.nan
        assert got["gap"][row] == pytest.approx(gap, nan_ok=True)


@pytest.mark.parametrize("layout", [FLOWS_1, VITALS], ids=["flows", "table"])
@settings(max_examples=6)
@given(hosts=st.sampled_from([3, 50_000]), cuts=st.lists(st.integers(0, 12_000), max_size=30))
def test_features_do_not_depend_on_how_the_stream_is_cut(layout, hosts, cuts):
    batch = flows(np.random.default_rng(2).integers(hosts, size=12_000))
    extractor = Extractor(layout)
    pieces = [extractor.extract(cut(batch, *ends)) for ends in pairwise([0, *sorted(cuts), None])]
    whole = Extractor(layout).extract(batch)
    np.testing.assert_array_equal(np.hstack([piece.numbers for piece in pieces]), whole.numbers)


def test_a_flood_of_spoofed_sources_does_not_erase_a_devices_history():
    hosts = ["pump"] * 20 + list(range(5 * MAX_HOSTS)) + ["pump", 0]
    assert named(FLOWS_1, flows(hosts))["host_flows"][-2:].tolist() == [16, 1]


def test_a_tables_context_shows_a_shift_against_the_hosts_own_level():
    batch = {
        "src_ip": np.array(["a", "b"] * 105, object),
        "duration": np.array([10.0, 500.0] * 100 + [10.5, 500.0] * 4 + [900.0, 500.0]),
    }
    assert named(VITALS, batch)["duration (last 5, % of usual)"][-2:].tolist() == pytest.approx(
        [106, 100]
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda batch: batch.pop("dst_bytes"), "lacks dst_bytes"),
        (lambda batch: batch.update(duration=batch["proto"]), "duration must hold numbers"),
        (lambda batch: batch.update(ts=batch["ts"][:1]), "differ in length"),
    ],
)
def test_a_bad_batch_is_refused_by_cause(change, cause):
    batch = flows([1, 2])
    change(batch)
    with pytest.raises(InputError, match=cause):
        Extractor(FLOWS_1).extract(batch)


@pytest.mark.parametrize("layout", [FLOWS_1, VITALS], ids=["flows", "table"])
def test_single_flows_get_exactly_the_features_of_a_batch(layout):
    rng = np.random.default_rng(3)
    batch = flows(rng.integers(5, size=400))
    batch["ts"] += rng.normal(0, 50, 400)
    for name in ("duration", "src_packets", "dst_packets", "src_bytes"):
        batch[name] = np.where(rng.random(400) < 0.01, np.nan, batch[name])
    extractor = Extractor(layout)
    lone = [extractor.extract(cut(batch, row, row + 1)).numbers for row in range(400)]
    np.testing.assert_array_equal(np.hstack(lone), Extractor(layout).extract(batch).numbers)
