import numpy as np
import pytest

from bench.ward import WARD_BUNDLE
from coordinator.training import aggregation, drift
from edge_sdk.detect.bundle import Model
from edge_sdk.learn import private_bins
from edge_sdk.learn.queries import DRIFT_BINS, FAITHFULNESS_BINS
from edge_sdk.trust.bundle_file import open_release

MODEL = Model.decode(open_release(WARD_BUNDLE.read_bytes()).payload)
OUTPUTS = np.unique(private_bins.OUTPUTS)


def observe(rng, sigma, bins=range(5)):
    """6,000 rows, of which a fifth falls in each of these bins of every feature."""

    def histogram(size, full, noisy):
        counts = np.zeros(size)
        counts[list(full)] = rng.multinomial(6000, np.ones(len(full)) / len(full))
        counts[noisy] += rng.normal(0, sigma, size)[noisy]
        return counts.round()

    counts = {
        "variance": np.array(sigma**2),
        "features": np.array([histogram(DRIFT_BINS, bins, ...) for _ in MODEL.schema.features()]),
        "outputs": histogram(256, OUTPUTS[:2], OUTPUTS),
        "actions": histogram(3, [0], ...),
        "faithfulness": np.zeros(FAITHFULNESS_BINS),
    }
    return aggregation.total([counts])


@pytest.mark.parametrize("sigma", [0, 50, 300])
def test_neither_chance_nor_privacy_noise_passes_for_drift(sigma):
    """At 300, a bin's count is as often under the floor of noise as over it."""
    rng = np.random.default_rng(0)
    pairs = [(observe(rng, sigma), observe(rng, sigma)) for _ in range(50)]
    assert sum(bool(drift.measure(MODEL, *pair).moved) for pair in pairs) <= 2


@pytest.mark.parametrize("sigma", [0, 50, 300])
def test_a_move_to_another_bin_is_seen_through_the_noise(sigma):
    rng = np.random.default_rng(0)
    assert drift.measure(MODEL, observe(rng, sigma), observe(rng, sigma, [9])).needs_training


@pytest.mark.parametrize(("alerts", "moved"), [(1, []), (20, ["faithfulness"])])
def test_one_poorly_explained_alert_is_not_drift(alerts, moved):
    baseline = observe(np.random.default_rng(0), 0)
    latest = baseline | {"faithfulness": np.zeros(FAITHFULNESS_BINS)}
    baseline["faithfulness"][[0, -1]] = 5, 95
    latest["faithfulness"][0] = alerts
    assert drift.measure(MODEL, baseline, latest).moved == moved
