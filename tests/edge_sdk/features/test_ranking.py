import msgspec
import numpy as np
import pytest
from sklearn.metrics import mutual_info_score

from edge_sdk.features.architecture import Architecture
from edge_sdk.features.schema import mutual_information
from tests.recurrent_samples import surveyed
from tests.samples import TABLE, table


def test_mutual_information_agrees_with_scikit_learn():
    counts = np.array([[50, 30, 20, 0, 0], [5, 15, 40, 40, 0]])
    nats = mutual_info_score(None, None, contingency=counts)
    assert mutual_information(counts / 100) == pytest.approx(nats / np.log(2))


def test_the_most_informative_features_are_kept_and_a_port_counts_once():
    schema, _ = surveyed(TABLE, table(), Architecture(features=3))
    assert set(schema.features()) == {"size", "rate", "port"}
    assert len(schema.encodings) == 4


def test_a_copy_of_a_better_feature_ranks_below_a_weaker_one():
    batch = table()
    layout = msgspec.structs.replace(TABLE, numbers=("size", "doubled", "noise"), ports=())
    schema, _ = surveyed(layout, batch | {"doubled": 2 * batch["size"]}, Architecture(features=2))
    assert len({"size", "doubled"} & set(schema.features())) == 1
    assert len(schema.features()) == 2
