import numpy as np
import pytest

from bench.benchmarks.evasion import pgd
from coordinator.training.plan import Plan
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.grid import MISSING
from edge_sdk.features.schema import histograms
from edge_sdk.learn.adversarial import Perturber, Ranks, ranks_from
from edge_sdk.learn.rows import held_out
from tests.fleets import federate, indexed, site
from tests.samples import TABLE, table, train

MODEL, NETWORK, WEIGHTS = train(TABLE, table(), steps=100)
ROWS, ENCODER = indexed(), encoder_for(MODEL.schema)
RANKS, ATTACK = Ranks(TABLE, histograms(ROWS.cells)), ROWS.labels > 0


def attacked(radius, steps, network=NETWORK, weights=WEIGHTS, encoder=ENCODER):
    """The attacked rows, and each one's margin: its log-odds, signed by its true class."""
    cells = pgd(
        Perturber(network, encoder, RANKS, radius), weights, ROWS.cells, ATTACK, steps=steps
    )
    return cells, np.where(ATTACK, 1, -1) * network.logits(weights, encoder.encode(cells))[:, 0]


@pytest.mark.parametrize("steps", [1, 10])
def test_only_quantities_move_and_by_no_more_than_the_radius(steps):
    cells = attacked(0.05, steps)[0]
    assert (cells[:, 3:] == ROWS.cells[:, 3:]).all()
    for column in range(3):
        old, new = ROWS.cells[:, column], cells[:, column]
        low, high = np.minimum(old, new)[:, None], np.maximum(old, new)[:, None]
        assert 0.03 < ((low < old) & (old < high)).mean(1).max() <= 0.05


def test_pgd_is_stronger_than_fgsm_and_fgsm_than_chance():
    shifts = np.random.default_rng(0).choice([-0.1, 0.1], (2000, 3))
    odds = NETWORK.logits(WEIGHTS, ENCODER.encode(RANKS.shifted(ROWS.cells, shifts)))[:, 0]
    by_chance = np.where(ATTACK, odds, -odds).mean()
    assert attacked(0.1, 10)[1].mean() <= attacked(0.1, 1)[1].mean() + 0.01 < by_chance - 0.3


def test_missing_values_and_unshifted_ones_stay():
    cells = indexed(seed=5).cells
    assert (RANKS.shifted(cells, 0) == cells).all()
    cells[:, 0] = MISSING
    assert (RANKS.shifted(cells, 0.3)[:, 0] == MISSING).all()


def test_a_sketch_approximates_the_ranks():
    sketched = ranks_from(TABLE, RANKS.sketch())
    exact, rough = (ranks.shifted(ROWS.cells, 0.05).astype(int) for ranks in (RANKS, sketched))
    assert np.median(abs(exact - rough)[:, :3]) <= 1


def margins_after_training(radius, attack_radius, seed=0):
    """Each row's margin, clean and under PGD. A `radius` of None trains with the default."""
    workers = [site(seed=3 * seed + n).work for n in range(3)]
    run = federate(workers, adversarial=radius, seed=seed)[2]
    encoder = encoder_for(run.schema)
    odds = run.network.logits(run.weights, encoder.encode(ROWS.cells))[:, 0]
    under_attack = attacked(attack_radius, 10, run.network, run.weights, encoder)[1]
    return np.where(ATTACK, odds, -odds), under_attack


def test_default_adversarial_training_reduces_the_margin_that_pgd_removes():
    # At this radius the effect is small: it shows in the mean over seeds, and not in the errors.
    def margin_lost(radius):
        runs = [margins_after_training(radius, Plan().radius, seed) for seed in range(4)]
        assert all((clean > 0).all() for clean, _ in runs)
        return np.mean([clean - under_attack for clean, under_attack in runs])

    assert margin_lost(None) < 0.95 * margin_lost(0)


def test_training_at_twenty_times_the_default_radius_reduces_errors_under_pgd():
    defended, plain = (margins_after_training(radius, 0.2)[1] for radius in (0.2, 0))
    assert np.mean(defended < 0) < 0.8 * np.mean(plain < 0)


def test_a_site_can_hold_rows_out_of_what_a_test_split_left():
    left = ROWS.take(~held_out(ROWS, 0.2, ordered=False))
    assert held_out(left, 0.1, ordered=False, draw=1).mean() == pytest.approx(0.1, abs=0.03)
