import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edge_sdk.features import grid


def cell(number):
    return int(grid.number_cells(np.array([number], float))[0])


@given(st.floats(allow_nan=False), st.floats(allow_nan=False))
def test_cells_keep_the_order_of_numbers(a, b):
    low, high = sorted([a, b])
    assert grid.MISSING < cell(low) <= cell(high) < grid.CELLS


@given(st.floats(1, 65535))
def test_a_size_or_count_is_kept_to_within_two_percent(number):
    assert number * 0.98 < grid.VALUES[cell(number)] <= number


def test_small_integers_are_exact_and_nan_is_missing():
    assert [grid.VALUES[cell(n)] for n in range(-8, 129)] == list(range(-8, 129))
    assert cell(np.nan) == cell(-np.nan) == grid.MISSING


def test_neighbouring_ports_differ_and_nonsense_is_safe():
    cells = grid.port_cells(np.array([8080, 8081, 22, 23, np.nan, -1, 1e9]))
    assert len(set(cells[:4].tolist())) == 4
    assert cells.max() < grid.CELLS


def test_text_ignores_case_and_padding():
    cells = grid.text_cells(np.array(["tcp", " TCP ", "udp", ""], object))
    assert cells[0] == cells[1] != cells[2]
    assert cells[3] == grid.MISSING


def test_a_wide_table_gets_the_cells_of_its_single_columns():
    numbers = np.random.default_rng(0).lognormal(0, 8, (80, 4096))
    np.testing.assert_array_equal(grid.number_cells(numbers), list(map(grid.number_cells, numbers)))
