"""What a coordinator can do by choosing class weights, and the steps that only `compact` takes."""

import msgspec
import numpy as np
import pytest

from edge_sdk.errors import ProtocolError
from edge_sdk.learn import site as site_module
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.learn.queries import FIXED_POINT, MAX_CLASS_RATIO, MAX_WEIGHT, Train
from edge_sdk.learn.site import Site
from edge_sdk.models.compact import Compact
from edge_sdk.privacy.budget import RowBudget, SiteBudget
from edge_sdk.protocol.tasks import Task
from tests.fleets import CLASSES, database, federate, labelled
from tests.samples import TABLE, table, train

MODEL, _, WEIGHTS = train(TABLE, table(), steps=1)
HALVES = WEIGHTS.astype("<f2")
FLOODS_FIRST = Train(
    layout=TABLE,
    classes=CLASSES,
    max_rows=256,
    seed=0,
    schema=MODEL.schema,
    local=LocalTraining(steps=1),
    class_weights=(1, 1, MAX_CLASS_RATIO),
    reference_rows=100,
)


def holding(*classes, **budgets):
    cells, labels = labelled(300)
    own = np.isin(labels, classes)
    return Site(TABLE, cells[own], labels[own], **budgets)


def answer(site, **changes):
    settings = msgspec.msgpack.encode(msgspec.to_builtins(FLOODS_FIRST) | changes)
    return site.work(Task("train", settings, HALVES.tobytes(), noise=1e3))


def test_no_weights_can_silence_all_but_one_gateway():
    bystander = holding("benign")
    with pytest.raises(ProtocolError, match="class weights"):
        answer(bystander, class_weights=(1e-6, 1e-6, 1e6))
    assert answer(bystander, reference_rows=1e9).update.any()


def test_an_honest_plan_is_within_the_limit_on_class_weights():
    weights = federate([holding("benign", "flood").work] * 3, rounds=1)[2].class_weights
    assert MAX_CLASS_RATIO / 2 < max(weights) / min(weights) <= MAX_CLASS_RATIO


def test_a_favoured_class_cannot_lift_an_update_past_the_greatest_weight():
    counts = FLOODS_FIRST.unpack(answer(holding("flood")).counts)
    assert counts["weight"] == MAX_WEIGHT * FIXED_POINT


@pytest.mark.parametrize(("name", "kind"), [("budget", RowBudget), ("site_budget", SiteBudget)])
def test_a_private_gateways_training_counts_say_nothing_of_its_rows(name, kind):
    sites = (holding(*own, **{name: kind(database(), 1)}) for own in ([], ["benign"], CLASSES))
    assert len({answer(site).counts.tobytes() for site in sites}) == 1


def test_with_epsilon_a_sites_shares_of_the_classes_do_not_move_its_start(monkeypatch):
    starts = []
    monkeypatch.setattr(
        site_module, "train_locally", lambda _, start, *a, **k: starts.append(start) or start
    )
    answer(holding("benign", budget=RowBudget(database(), 1)))
    plain = answer(holding("benign"))
    assert [np.array_equal(start, HALVES) for start in starts] == [True, False]
    assert not plain.update.any()  # and the prior shift itself is never sent


def probabilities(logits):
    attack, named = 1 / (1 + np.exp(-logits[:, :1])), np.exp(logits[:, 1:])
    return np.hstack([1 - attack, attack * named / named.sum(1, keepdims=True)])


@pytest.mark.parametrize(
    ("usual", "own"), [([0.8, 0.2], [0.1, 0.9]), ([0.6, 0.3, 0.1], [0.2, 0.1, 0.7])]
)
def test_a_prior_shift_gives_the_sites_class_shares_and_keeps_differences_between_rows(usual, own):
    rng, network = np.random.default_rng(0), Compact(8, len(usual))
    usual, own, rows = np.float32(usual), np.float32(own), rng.integers(-127, 128, (9, 8), np.int8)
    even = np.float32([0.5, *[0.5 / (len(usual) - 1)] * (len(usual) - 1)])
    blind = network.with_priors(np.zeros(network.size, np.float32), even, usual)
    moved = probabilities(network.logits(network.with_priors(blind, usual, own), rows))
    np.testing.assert_allclose(moved, [own] * 9, rtol=1e-5)

    weights = network.initial(rng)
    shift = network.logits(network.with_priors(weights, usual, own), rows) - network.logits(
        weights, rows
    )
    np.testing.assert_allclose(shift, [shift[0]] * 9, atol=1e-5)
    assert shift[0, 0] > 1  # and so `weights` was left as it was


def test_the_penalty_turns_off_weak_inputs_whole_and_decays_every_weight():
    network = Compact(3, 2)
    weights = np.resize(np.float32([-1, 1]), network.size)
    network.layers(weights)[0][0][1:] *= np.float32([[0.25], [0]])
    simpler = network.penalised(weights, lasso=0.125, decay=1)
    (matrix, _), *_ = network.layers(simpler)
    assert matrix[:, :2].tolist() == [[-0.375, 0.375], [0, 0], [0, 0]]
    np.testing.assert_array_equal(simpler[matrix.size :], weights[matrix.size :] / 2)
    assert weights[0] == -1
