import random
import re

import numpy as np
import pytest

from edge_sdk.flows._packed_cells import split_block


def packed(cells):
    text = "".join(f"é\t{cell}\n" if n % 2 else f"7\t{cell}\n" for n, cell in enumerate(cells))
    return split_block(text, "\t", len(cells), 2)[1]


def test_a_number_is_plain_only_if_it_has_one_meaning_and_then_equals_float():
    rng = random.Random(0)
    for _ in range(3000):
        cell = "".join(rng.choices("0123456789" * 4 + "....-e ,", k=rng.randrange(19)))
        found = packed(["5", cell, "-"]).plain_numbers(points=True)
        is_plain = re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", cell) and len(cell) <= 17
        if cell in ("", "-"):
            np.testing.assert_array_equal(found, [5, np.nan, np.nan])
        elif is_plain and int(cell.replace(".", "")) < 2**53:
            np.testing.assert_array_equal(found, [5, float(cell), np.nan])
        else:
            assert found is None, cell


def test_a_count_with_a_point_is_not_plain():
    assert packed(["1", "2.000"]).plain_numbers(points=False) is None


@pytest.mark.parametrize("longest", [0, 3, 20, 64, 200])
def test_texts_keep_every_character(longest):
    rng = random.Random(longest)
    stem = "x" * max(longest - 3, 0)
    cells = [stem + "".join(rng.choices("ab\0ü", k=rng.randrange(4)))[:longest] for _ in range(900)]
    some, places = packed(cells).without_repeats()
    assert [some[place] for place in places] == cells == packed(cells).texts()


def test_lines_of_other_widths_are_not_columns_even_if_they_even_out():
    assert split_block("a\tb\tc\nd\n", "\t", 2, 2) is None
