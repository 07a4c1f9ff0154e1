import subprocess
import sys

import numpy as np
import pytest
import torch

from bench.peers.torch_models import StockBiLSTM
from edge_sdk import Detector
from edge_sdk.detect.bundle import LOGIT_STEP, Model
from edge_sdk.errors import FedwardError
from edge_sdk.features.architecture import NAMES, Architecture
from edge_sdk.features.encoder import ONE, encoder_for
from edge_sdk.learn.fedprox import LocalTraining, ProximalAdam
from edge_sdk.models.compact import logit_gradient
from edge_sdk.models.export import export_graph
from edge_sdk.models.networks import network_for
from tests.recurrent_samples import STREAM, stream, surveyed, untrained
from tests.samples import TABLE, table

every_model = pytest.mark.parametrize("name", NAMES[1:])


def examples(rows):
    return np.arange(rows) % 3, np.linspace(0.5, 2, rows, dtype=np.float32)


@every_model
def test_the_gradient_is_the_derivative_of_the_logits(name):
    network, weights, inputs = untrained(STREAM, stream(20), Architecture(name, window=4))
    labels, row_weights = examples(20)
    gradient = network.gradient(weights, inputs, labels, row_weights)
    errors = logit_gradient(network.logits(weights, inputs), labels) * row_weights[:, None]
    nudge = 1e-3 * gradient / np.linalg.norm(gradient)
    change = network.logits(weights + nudge, inputs) - network.logits(weights - nudge, inputs)
    assert (errors * change).sum() / 2 == pytest.approx(gradient @ nudge, rel=0.02)


@every_model
def test_each_rows_gradient_is_clipped_on_its_own(name):
    network, weights, inputs = untrained(STREAM, stream(20), Architecture(name, window=3))
    labels, row_weights = examples(20)
    rows = [slice(row, row + 1) for row in range(20)]
    each = np.array([network.gradient(weights, inputs[r], labels[r], row_weights[r]) for r in rows])
    lengths = np.linalg.norm(each, axis=1)
    clip = float(np.median(lengths))
    clipped = network.gradient(weights, inputs, labels, row_weights, clip)
    np.testing.assert_allclose(clipped, np.minimum(clip / lengths, 1) @ each, atol=1e-4 * clip)
    # A Poisson sample can be empty.
    assert not network.gradient(weights, inputs[:0], labels[:0], row_weights[:0], clip).any()
    assert network.logits(weights, inputs[:0]).shape == (0, 3)


@every_model
def test_the_input_gradient_is_the_derivative_of_the_log_odds(name):
    network, weights, inputs = untrained(STREAM, stream(20), Architecture(name, window=4))
    slope = network.input_gradient(weights, inputs)
    nudge = 0.01 * slope / np.linalg.norm(slope, axis=1, keepdims=True) * ONE
    up, down = (network.logits(weights, (inputs + n).astype(np.float32)) for n in (nudge, -nudge))
    assert np.median((up - down)[:, 0] / 2 / (slope * nudge).sum(1)) == pytest.approx(1, abs=0.02)


def test_dropout_acts_in_training_alone_and_repeatably():
    plain, weights, inputs = untrained(TABLE, table(20), Architecture("bilstm"))
    dropping = untrained(TABLE, table(20), Architecture("bilstm", dropout=0.3))[0]
    first, second, without = (
        network.gradient(weights, inputs, *examples(20)) for network in (dropping, dropping, plain)
    )
    np.testing.assert_array_equal(first, second)
    assert not np.allclose(first, without, atol=1e-3)
    np.testing.assert_array_equal(dropping.logits(weights, inputs), plain.logits(weights, inputs))


@pytest.mark.parametrize("window", [1, 16])
def test_bilstm_is_the_function_of_torchs_own_bidirectional_layers(window):
    network, weights, inputs = untrained(STREAM, stream(80), Architecture("bilstm", window=window))
    expected = StockBiLSTM(network, weights, window)(torch.tensor(inputs) / ONE).detach()
    np.testing.assert_allclose(network.logits(weights, inputs), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["bilstm", "cnn-rnn"])
def test_a_detector_finds_and_explains_what_only_the_previous_row_shows(name):
    batch = stream()
    schema, cells = surveyed(STREAM, batch, Architecture(name, window=4))
    network, rng = network_for(schema, 2), np.random.default_rng(0)
    inputs, labels = encoder_for(schema).encode(cells), (batch["label"] != "benign").astype(int)
    adam = ProximalAdam(network.initial(rng), LocalTraining(rate=3e-3, mu=0))
    for rows in rng.choice(len(labels), (120, 32)):
        row_weights = np.full(32, 1 / 32, np.float32)
        adam.step(network.gradient(adam.weights, inputs[rows], labels[rows], row_weights))

    detector = Detector(Model(schema, ("benign", "echo"), export_graph(network, adam.weights)))
    unseen = stream(300, seed=1)
    pieces = [{k: column[at : at + 3] for k, column in unseen.items()} for at in range(0, 300, 3)]
    scores = [detector.score(piece) for piece in pieces]
    assert (np.hstack([each.classes for each in scores]) == unseen["label"]).mean() > 0.98

    alerting = next(each for each in scores[9:] if each.p[0] > 0.9)
    explanation = detector.explain(alerting, 0)
    assert explanation.top[0].feature == "size"
    baseline = detector.scorer.runtime.run(np.zeros_like(inputs[:1]))
    gain = LOGIT_STEP * (int(alerting.outputs[0, 0]) - int(baseline[0, 0]))
    assert sum(reason.contribution for reason in explanation.top) == pytest.approx(gain, abs=0.01)


def test_without_torch_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "edge_sdk.models.recurrent", raising=False)
    with pytest.raises(FedwardError, match=r"bilstm needs torch.*\[torch\] extra"):
        untrained(TABLE, table(20), Architecture("bilstm"))


def test_a_fleet_member_does_not_load_numpys_random_numbers_until_it_trains():
    modules = "edge_sdk.gateway.lifecycle, edge_sdk.gateway.membership, edge_sdk.gateway.sharing"
    code = f"import sys, {modules}; exit('numpy.random' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_torch_is_not_loaded_until_a_recurrent_detector_trains():
    code = "import sys, edge_sdk.learn.site, edge_sdk.models.export; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
