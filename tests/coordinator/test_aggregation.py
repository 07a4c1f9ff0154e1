import numpy as np
import pytest

from coordinator.training import aggregation
from coordinator.training.plan import Plan
from edge_sdk.learn.queries import Survey, read_query
from edge_sdk.protocol.tasks import Contribution
from tests.fleets import accuracy, federate, site


def evaluation(right=1000, wrong=10, variance=0):
    outputs = np.zeros((2, 256), np.int64)
    outputs[0, -40] = outputs[1, 40] = right
    outputs[0, 40] = wrong
    return {"variance": np.array(variance), "outputs": outputs}


@pytest.mark.parametrize("how", ["trimmed mean", "median"])
def test_a_quarter_of_the_groups_cannot_move_the_update_past_the_honest_ones(how):
    honest = list(np.random.default_rng(0).normal(1, 0.1, (15, 50)).astype(np.float32))
    updates, weights = honest + [np.full(50, 1e6, np.float32)] * 5, [1.0] * 20
    assert (aggregation.combine(updates, weights, how) <= np.max(honest, 0)).all()
    assert aggregation.combine(updates, weights, "mean").min() > 1e5


def test_few_groups_get_their_weighted_mean():
    sums = [np.array([3.0, 0], np.float32), np.array([0, 2.0], np.float32)]
    assert aggregation.combine(sums, [3, 2], "trimmed mean") == pytest.approx([0.6, 0.4])


@pytest.mark.parametrize("honest", [0, 1, 2])
def test_under_four_groups_none_has_more_than_the_usual_norm(honest):
    sums = [np.array([1.0, 0], np.float32)] * honest + [np.array([0, 1e9], np.float32)]
    update = aggregation.combine(sums, [1] * honest + [100], "trimmed mean", usual_norm=1)
    assert update[1] <= 2 / (honest + 1)
    assert update[0] >= honest / 4


def test_by_default_what_one_group_alone_has_learned_is_kept_but_cannot_dominate():
    usual = [np.array([1.0, 0], np.float32)] * 4
    for length in 1, 1e6:
        sums = [*usual, np.array([0, length], np.float32)]
        assert aggregation.combine(sums, [1] * 5, Plan().combine) == pytest.approx([0.8, 0.2])
    assert aggregation.combine(sums, [1] * 5, "trimmed mean")[1] == 0


def test_noise_is_floored_but_a_detectors_errors_are_not():
    noisy = evaluation(wrong=15, variance=100) | {"cells": np.array([-5, 39, 40])}
    total = aggregation.total([noisy])
    assert total["cells"].tolist() == [0, 0, 40]
    assert total["outputs"][0, 40] == 15


def test_a_group_that_claims_noise_alone_is_left_out():
    kept = aggregation.without_noisy([evaluation(), evaluation(variance=10**8), evaluation()])
    assert [group["variance"] for group in kept] == [0, 0]


def test_false_errors_are_dropped_if_blatant_and_scaled_down_if_padded():
    honest = [evaluation(), evaluation()]
    assert len(aggregation.without_outliers([*honest, evaluation(wrong=1000)])) == 2
    padded = aggregation.without_outliers([*honest, evaluation(right=40_000, wrong=800)])
    assert [group["outputs"][0, 40] for group in padded] == [10, 10, pytest.approx(30, abs=3)]


def test_one_gateways_survey_cannot_outweigh_a_large_fleet():
    honest = site(100)

    def poisoner(task):
        question = read_query(task)
        counts = question.unpack(honest.work(task).counts)
        assert isinstance(question, Survey)
        return Contribution(question.pack(counts | {"classes": [90_000, 0, 0]}))

    fleet = [poisoner, *(site(100, seed).work for seed in range(49))]
    training = federate(fleet, rounds=0)[2]
    assert training.reference_rows < 130


def test_a_claim_to_weigh_nothing_does_not_magnify_the_update():
    honest = site()

    def weightless(task):
        answer = honest.work(task)
        if task.update_size:
            answer.counts[1] = 0
        return answer

    federation, names, training = federate([weightless] * 3, rounds=1)
    assert abs(training.velocity).max() < 1
    assert accuracy(federation.export(names, training)) > 0.5
