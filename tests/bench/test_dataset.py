import numpy as np
import pytest

from bench.data.dataset import Dataset
from edge_sdk.learn.rows import Rows, fingerprints, held_out
from tests.samples import table, write_table


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    thrice = {name: np.tile(column, 3) for name, column in table().items()}
    return Dataset.read([write_table(tmp_path_factory.mktemp("rows") / "rows.csv", thrice)])


def test_a_random_split_tests_each_row_once_and_none_that_it_trains_on(data):
    tested, trained = (fingerprints(part.features.cells) for part in (data.test, data.training))
    assert len(set(tested)) == len(tested) == pytest.approx(400, rel=0.15)
    assert not set(tested) & set(trained)


def test_a_random_split_leaves_the_gateways_rows_to_hold_out(data):
    cells = data.training.features.cells
    held = held_out(Rows(cells, np.zeros(len(cells), int)), 0.1, ordered=False)
    assert held.mean() == pytest.approx(0.1, abs=0.025)
