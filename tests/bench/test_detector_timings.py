import msgspec
import numpy as np
import pytest
import torch

from bench import recipes
from bench.benchmarks import inference
from bench.data.dataset import Dataset
from bench.peers.comparison import TimedDetector, compare
from bench.peers.onnx_sessions import onnx_quantised
from bench.simulation import Setup
from edge_sdk.features.architecture import NAMES
from edge_sdk.features.encoder import ONE
from tests.samples import table, write_table


@pytest.fixture(scope="module", params=NAMES)
def trained(request, tmp_path_factory):
    """Each detector, through masked rounds to a signed release."""
    plan = msgspec.structs.replace(recipes.load(request.param).plan, rounds=8)
    path = write_table(tmp_path_factory.mktemp("rows") / "rows.csv", table())
    data = Dataset.read([path], architecture=plan.architecture)
    return TimedDetector.federated(data, plan, Setup(gateways=3, alpha=10))


def test_the_release_finds_unseen_attacks(trained):
    test = trained.data.test
    alerts = trained.detector.judge(test.features).p >= 0.5
    assert (alerts == (test.labels != "benign")).mean() > 0.97


def test_every_method_ranks_features_better_than_chance(trained, require_peers):
    require_peers("shap", "captum")
    results = compare(trained, at_most=12, passes=1)
    areas = dict(results["insertion_auc"])
    chance = areas.pop("random")
    assert set(areas) == {"fedward", "shap", "shap_on_torch", "integrated_gradients", "deeplift"}
    assert min(areas.values()) > chance
    assert areas["fedward"] == pytest.approx(areas["shap"], abs=0.01)
    for name in areas:
        assert results["one_explanation"][f"{name}_us"] > 0
        assert len(results["insertion_curve"][name]) == results["features"] + 1


def test_the_timed_peers_compute_the_same_function(trained, require_peers):
    require_peers("onnx", "onnxruntime")
    encoder = trained.detector.scorer.encoder
    inputs = encoder.encode(trained.data.test.features.cells)
    expected, floats = trained.network.logits(trained.weights, inputs), inputs / np.float32(ONE)
    for module in trained.in_torch().values():
        np.testing.assert_allclose(module(torch.tensor(floats)).detach(), expected, atol=1e-3)
        session = onnx_quantised(module, encoder.width, seven_bit=False)
        assert abs(session.run(None, {"x0": floats})[0] - expected).mean() < 0.05 * expected.std()


@pytest.mark.parametrize("trained", ["compact"], indirect=True)
def test_inference_is_timed_against_each_peer(trained, require_peers):
    require_peers("onnx", "onnxruntime")
    results = inference.compare(trained, passes=1)
    assert {"fedward_us", "onnxruntime_us", "torch_us"} < set(results["graph_256_at_a_time"])
    assert results["training_step"]["largest_gradient_difference"] < 1e-5
