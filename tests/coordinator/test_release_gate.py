import numpy as np
import pytest
from msgspec.structs import replace

from coordinator.releases.release_gate import check_release
from edge_sdk.detect.bundle import Calibration
from edge_sdk.detect.costs import Costs
from edge_sdk.detect.scorer import Scorer
from edge_sdk.learn.counting import output_counts
from tests.fleets import federate, indexed, site
from tests.samples import TABLE, table, train

GOOD, ROWS = train(TABLE, table(), steps=100)[0], indexed(seed=1)
BAD = train(TABLE, table() | {"label": table(seed=2)["label"]}, steps=20)[0]


def group(candidate, current=GOOD, *, faithfulness=90, variance=0):
    ours, theirs = (
        output_counts(ROWS, Scorer(m).outputs(ROWS.cells)) for m in (candidate, current)
    )
    return {
        "variance": np.array(variance),
        "sources": np.array([1, 0]),
        "outputs": ours,
        "baseline_outputs": theirs,
        "faithfulness": 10 * (np.arange(100) == faithfulness),
    }


def objections(candidate, current, groups, **options):
    return " ".join(check_release(candidate, current, groups, costs=Costs(), **options).objections)


def test_a_better_candidate_ships_and_a_worse_one_does_not():
    assert not objections(GOOD, BAD, [group(GOOD, BAD)])
    assert "expected cost" in objections(BAD, GOOD, [group(BAD)])


def test_a_first_release_must_beat_acting_blindly():
    assert not objections(GOOD, None, [group(GOOD)])
    blind = replace(GOOD, calibration=Calibration(bias=-50))
    assert "expected cost" in objections(blind, None, [group(blind)])
    refers_all = replace(GOOD, calibration=Calibration(slope=1e-6, bias=-0.4))
    assert "expected cost" in objections(refers_all, None, [group(refers_all)])


def test_bad_calibration_or_faithfulness_is_an_objection():
    underconfident = replace(GOOD, calibration=Calibration(slope=0.2))
    assert "calibration error" in objections(underconfident, None, [group(underconfident)])
    assert "faithfulness" in objections(GOOD, None, [group(GOOD, faithfulness=40)])


def test_one_group_in_three_can_neither_force_nor_block_a_release():
    falsely_good, falsely_bad = group(GOOD, BAD), group(BAD, GOOD, faithfulness=0)
    assert "expected cost" in objections(BAD, GOOD, [group(BAD), falsely_good, group(BAD)])
    assert not objections(GOOD, BAD, [group(GOOD, BAD), falsely_bad, group(GOOD, BAD)])


def test_the_trusted_rows_overrule_false_counts_from_the_whole_fleet():
    false_counts = [group(GOOD, BAD)] * 3
    assert not objections(BAD, GOOD, false_counts)
    assert "trusted rows" in objections(BAD, GOOD, false_counts, trusted=ROWS)


def test_counts_that_are_mostly_noise_release_nothing():
    assert "too few rows" in objections(GOOD, None, [group(GOOD, variance=200**2)])


@pytest.mark.parametrize("epsilon", [None, 2])
def test_a_fleet_refuses_a_worse_candidate_even_through_its_noise(epsilon):
    sites = [site(4000, seed, epsilon) for seed in range(3)]
    federation, names, _ = federate([each.work for each in sites], rounds=0)
    model, groups = federation.finish(names, BAD, GOOD)
    assert "expected cost" in objections(model, GOOD, groups)
