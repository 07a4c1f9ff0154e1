import numpy as np
import pytest

from edge_sdk.features import grid
from edge_sdk.flows.repeats import map_texts, without_repeats


@pytest.mark.parametrize("kinds", [1, 5, 3000])
def test_the_kept_rows_give_back_every_row(kinds):
    rng = np.random.default_rng(0)
    names = np.array([f"host {n}" for n in range(kinds)], object)[rng.integers(kinds, size=4000)]
    columns = names[::2], rng.choice([80.0, 443.0, np.nan], 2000, p=[0.5, 0.49, 0.01])
    kept, places = without_repeats(*columns)
    for column in columns:
        np.testing.assert_array_equal(column[kept][places], column)


def test_repeats_are_left_out():
    kept, _ = without_repeats(np.arange(3000) % 7)
    assert len(kept) == 7


@pytest.mark.parametrize("dtype", [object, str])
def test_a_long_column_of_text_gets_the_cells_of_its_single_texts(dtype):
    texts = ["tcp", " TCP", "", "udp"] * 200 + [f"name {n % 50}" for n in range(200)]
    assert grid.text_cells(np.array(texts, dtype)).tolist() == list(map(grid.text_cell, texts))


@pytest.mark.parametrize("filled", [0, 1, 300])
def test_a_mostly_empty_column_is_mapped_like_any_other(filled):
    texts = np.full(2000, "", object)
    texts[1 : 5 * filled + 1 : 5] = ["x" * (1 + n % 9) for n in range(filled)]
    assert map_texts(len, texts, np.intp).tolist() == list(map(len, texts))
