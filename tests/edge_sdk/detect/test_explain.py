import numpy as np
import pytest

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.explain import MaskedGraph, first_layer
from edge_sdk.detect.runtime import Runtime
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.grid import ABSENT
from edge_sdk.models.compact import Compact
from edge_sdk.models.export import export_graph
from edge_sdk.models.networks import network_for
from tests.recurrent_samples import STREAM, stream, surveyed


@pytest.mark.parametrize("coalitions", [1, 7, 64, 256])
def test_summing_first_layer_terms_gives_the_graphs_own_outputs(coalitions):
    rng, network = np.random.default_rng(0), Compact(96, 4)
    runtime = Runtime(export_graph(network, network.initial(rng) * 6))
    assert first_layer(runtime)
    words = rng.integers(-127, 128, 96, np.int8).view(np.uint64)
    owners, shown = np.arange(12) % 9, rng.random((coalitions, 9)) < 0.5
    value_of = MaskedGraph(runtime, 256).value_function(words, np.arange(9)[:, None] == owners)
    expected = runtime.run((shown.take(owners, 1) * words).view(np.int8))[:, 0]
    assert coalitions < 64 or np.ptp(expected.astype(int)) > 20
    np.testing.assert_array_equal(value_of(shown), expected)


@pytest.fixture(scope="module", params=[("compact", 1), ("bilstm", 1), ("bilstm", 2)], ids=str)
def scorer_and_row(request):
    name, window = request.param
    schema, cells = surveyed(STREAM, stream(200), Architecture(name, window=window))
    network = network_for(schema, 3)
    graph = export_graph(network, network.initial(np.random.default_rng(0)) * 3)
    return Scorer(Model(schema, ("benign", "a", "b"), graph)), cells[-1]


def test_a_curve_is_the_graphs_output_as_each_feature_is_inserted(scorer_and_row):
    scorer, row = scorer_and_row
    row = row.copy()
    row.reshape(scorer.encoder.steps, -1)[:, scorer.features["noise"].column] = ABSENT
    words = scorer.encoder.encode(row[None]).view(np.uint64)
    for seed in range(6):
        order = np.random.default_rng(seed).permutation(len(scorer.features))
        shown = [np.isin(scorer.word_features, order[:count]) for count in range(len(order) + 1)]
        p = scorer.probabilities[scorer.runtime.run((shown * words).view(np.int8))[:, 0]]
        np.testing.assert_array_equal(scorer.insertion(row, order), p if p[-1] >= 0.5 else 1 - p)


def test_a_row_at_the_baseline_has_no_contributions(scorer_and_row):
    scorer, row = scorer_and_row
    contributions, order, faithfulness = scorer.attribute(np.full_like(row, ABSENT))
    assert not contributions.any()
    assert order.tolist() == list(range(len(scorer.features)))
    assert faithfulness >= 0.5
