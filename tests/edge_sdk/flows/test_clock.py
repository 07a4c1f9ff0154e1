import time

import numpy as np
import pytest

from edge_sdk.flows import FeedSummary
from edge_sdk.flows.clock import StreamClock
from tests.edge_sdk.flows.samples import read

START, HOUR, DAY = 1.7e9, 3600, 86_400
YEAR_2100 = 4_102_444_800.0


def corrected(times, durations=0.0, *, size=1000, live=False):
    clock = StreamClock(FeedSummary(), live=live)
    times = np.array(times, float)
    durations = np.zeros(len(times)) + durations
    parts = [
        clock.correct({"ts": times[at : at + size], "duration": durations[at : at + size]})
        for at in range(0, len(times), size)
    ]
    return tuple(np.concatenate([part[name] for part in parts]) for name in ("ts", "duration"))


@pytest.mark.parametrize("wrong", [YEAR_2100, 0, START + 49.7 * DAY])
@pytest.mark.parametrize(("at", "size"), [(0, 20), (9, 20), (19, 20), (9, 10), (10, 10), (9, 1)])
def test_one_wrong_time_takes_its_neighbours_and_changes_no_other(wrong, at, size):
    right = START + np.arange(20)
    times, _ = corrected(np.where(np.arange(20) == at, wrong, right), size=size)
    assert np.delete(times, at).tolist() == np.delete(right, at).tolist()
    assert abs(times[at] - right[at]) <= 3


def test_a_time_a_few_hours_ahead_is_corrected_too():
    times, _ = corrected(START + np.array([0, 1, 2, 3 * HOUR, 4, 5, 6]))
    assert times.max() == START + 6


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    "offsets",
    [
        np.arange(20) * 3 * DAY,
        np.r_[0:10, 20 * DAY : 20 * DAY + 10],
        np.r_[0:10, -2 * HOUR, 10:20],
    ],
    ids=["sparse", "a pause", "a late record"],
)
def test_true_times_are_kept(offsets, size):
    assert corrected(START + offsets, size=size)[0].tolist() == (START + offsets).tolist()


def test_a_shuffled_file_keeps_its_times():
    times = START + np.random.default_rng(0).uniform(0, 7 * DAY, 500)
    assert corrected(times)[0].tolist() == times.tolist()


def test_a_clock_that_is_set_is_followed_after_two_flows():
    times = np.r_[100:110, START : START + 10]
    assert corrected(times)[0].tolist() == times.tolist()
    assert corrected(times, size=1)[0][12:].tolist() == times[12:].tolist()


def test_a_duration_cannot_end_in_the_future_but_can_begin_long_ago():
    times, durations = START + np.arange(9.0), np.zeros(9)
    times[2] -= 60 * DAY
    durations[[2, 6]] = 60 * DAY
    assert corrected(times, durations)[1].nonzero()[0].tolist() == [2]


def test_a_live_feed_is_checked_against_this_machines_clock():
    now = time.time()
    times, _ = corrected([YEAR_2100, now, now, now, now + 5 * HOUR, now], size=1, live=True)
    assert abs(times - now).max() < 60


def test_a_known_log_with_a_future_first_row(shared):
    rows, (problem,) = read(shared / "faults/inputs/future-row.json")
    assert np.ptp([row["ts"] for row in rows]) < 30 * DAY
    assert "repaired 1 flow" in str(problem)
