import numpy as np
import pytest

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import ABSENT
from edge_sdk.models.export import export_graph
from edge_sdk.models.networks import network_for
from tests.recurrent_samples import STREAM, stream, surveyed


@pytest.fixture(scope="module", params=[("compact", 1), ("bilstm", 1), ("bilstm", 2)], ids=str)
def scorer_and_row(request):
    name, window = request.param
    schema, cells = surveyed(STREAM, stream(200), Architecture(name, window=window))
    network = network_for(schema, 3)
    graph = export_graph(network, network.initial(np.random.default_rng(0)) * 3)
    return Scorer(Model(schema, ("benign", "a", "b"), graph)), cells[-1]


def test_a_curve_is_the_detectors_output_as_each_feature_is_inserted(scorer_and_row):
    scorer, row = scorer_and_row
    row = row.copy()
    row.reshape(scorer.encoder.steps, -1)[:, scorer.features["noise"].column] = ABSENT
    names = [column.name for column in columns_of(STREAM)] * scorer.encoder.steps
    for seed in range(6):
        order = np.random.default_rng(seed).permutation(len(scorer.features))
        ranked = np.array(list(scorer.features))[order]
        shown = [np.isin(names, ranked[:count]) for count in range(len(order) + 1)]
        p = scorer.probabilities[scorer.outputs(np.where(shown, row, ABSENT))[:, 0]]
        np.testing.assert_array_equal(scorer.insertion(row, order), p if p[-1] >= 0.5 else 1 - p)


def test_a_row_at_the_baseline_has_no_contributions(scorer_and_row):
    scorer, row = scorer_and_row
    contributions, order, faithfulness = scorer.attribute(np.full_like(row, ABSENT))
    assert not contributions.any()
    assert order.tolist() == list(range(len(scorer.features)))
    assert faithfulness >= 0.5
