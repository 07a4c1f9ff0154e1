import numpy as np
import pytest

from bench.ward import WARD_BUNDLE, named_site
from edge_sdk import Detector, InputError
from edge_sdk.flows.batches import select


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("query", lambda column: np.full(len(column), np.nan, object), "must hold strings"),
        ("src_ip", lambda column: np.full(len(column), None), "must hold strings"),
        ("src_bytes", lambda column: np.full(len(column), None), "must hold numbers"),
        ("ts", lambda column: column.astype(str), "must hold numbers"),
        ("proto", np.ndarray.tolist, "must be a numpy array"),
    ],
)
def test_a_column_of_the_wrong_type_is_named(name, change, cause, rows):
    detector, flows = Detector.load(WARD_BUNDLE), select(named_site(5, 600), slice(rows))
    with pytest.raises(InputError, match=f"column {name} {cause}"):
        detector.score(flows | {name: change(flows[name])})
    assert len(detector.score(flows).p) == rows
