import msgspec
import numpy as np
import pytest

from edge_sdk import InputError
from edge_sdk.features.extract import Extractor, columns_of
from edge_sdk.features.habits import MAX_HABITS, WEEK, Habits
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.layout import FLOWS_1

DAY = 86_400


def calls(ts, peer="server", port=443, host="pump"):
    count = len(ts)
    return {
        "ts": np.array(ts, float),
        "src_ip": np.resize(np.array(host, object), count),
        "dst_ip": np.resize(np.array(peer, object), count),
        "dst_port": np.resize(port, count),
        "proto": np.full(count, "tcp", object),
        **{name: np.ones(count) for name in FLOWS_1.numbers},
    }


def familiarity(batch, extractor=None):
    """A (peer, service) pair for each flow."""
    names = [name for name, _ in columns_of(FLOWS_1)]
    numbers = (extractor or Extractor(FLOWS_1)).extract(batch).numbers
    return numbers[[names.index("peer_familiarity"), names.index("service_familiarity")]].T


def scan(count, start):
    return calls(start + np.arange(count) // 7, peer=[f"target {n}" for n in range(count)])


def test_peers_and_services_are_tracked_separately_for_each_host():
    got = familiarity(
        concatenate(
            [
                calls([0], host="desk", peer="unknown", port=23),
                calls([0, DAY]),
                calls([DAY], peer="unknown"),
                calls([DAY], port=23),
            ]
        )
    )
    assert got[2:].round().tolist() == [[100, 100], [0, 100], [100, 0]]


def test_familiarity_grows_with_time_and_not_with_use():
    times = [*np.linspace(DAY, DAY + 600, 1000), 2 * DAY, DAY + WEEK]
    got = familiarity(concatenate([calls([0]), calls(times, peer="unknown")]))
    assert got[-3:, 0].round().tolist() == [1, 50, 100]


def test_a_long_scan_neither_erases_a_habit_nor_grows_the_memory():
    extractor = Extractor(FLOWS_1)
    extractor.extract(concatenate([calls([0, DAY]), scan(3 * MAX_HABITS, DAY)]))
    assert familiarity(calls([2 * DAY]), extractor).tolist() == [[100, 100]]
    assert familiarity(calls([2 * DAY], peer="target 0"), extractor)[0, 0] < 1
    assert len(extractor.context.habits.encode()) < 50 * MAX_HABITS


def test_what_is_forgotten_does_not_depend_on_how_the_stream_is_cut():
    rng = np.random.default_rng(0)
    batch = scan(2 * MAX_HABITS, 0)
    batch["dst_ip"] = rng.choice(batch["dst_ip"], len(batch["ts"]))
    batch["dst_port"] = rng.integers(9000, size=len(batch["ts"]))
    cuts = np.cumsum(rng.choice([1, 1, 2, 700], 300))
    extractor = Extractor(FLOWS_1)
    parts = np.split(np.arange(len(batch["ts"])), cuts)
    pieces = [familiarity(select(batch, rows), extractor) for rows in parts]
    np.testing.assert_array_equal(np.vstack(pieces), familiarity(batch))


def test_stored_habits_are_restored():
    before, after = Extractor(FLOWS_1), Extractor(FLOWS_1)
    before.extract(concatenate([calls([0]), calls([DAY], peer="newer", port=22)]))
    after.context.habits = Habits.decode(before.context.habits.encode())
    later = calls([2 * DAY] * 3, peer=["server", "newer", "unknown"], port=[22, 443, 23])
    assert familiarity(later, after).round().tolist() == [[100, 50], [50, 100], [0, 0]]


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (Habits().encode()[:-1], "damaged"),
        (msgspec.msgpack.encode({"version": 1, "keys": ["pump"], "times": []}), "damaged"),
        (msgspec.msgpack.encode({"version": 2}), "format 2.*upgrade"),
    ],
)
def test_unusable_habits_are_refused_by_cause(stored, cause):
    with pytest.raises(InputError, match=cause):
        Habits.decode(stored)
