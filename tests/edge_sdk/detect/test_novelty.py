import numpy as np
import pytest
from msgspec.structs import replace

from edge_sdk import BundleError, Detector, InputError
from edge_sdk.detect import novelty
from edge_sdk.detect.bundle import Calibration, Model
from edge_sdk.detect.novelty import Distance, fit_novelty, moments, moments_size
from edge_sdk.features.extract import Extractor
from tests.samples import TABLE, table, train


def cells(batch):
    return Extractor(TABLE).extract(batch).cells


@pytest.fixture(scope="module")
def benign():
    batch = table()
    return cells(batch)[batch["label"] == "benign"]


@pytest.fixture(scope="module")
def model(benign):
    model = train(TABLE, table())[0]
    fitted = fit_novelty(model.schema, moments(model.schema, benign))
    return Model.decode(replace(model, novelty=fitted).encode())


def test_sites_moments_add_up_to_those_of_the_pooled_rows(model, benign):
    parts = [moments(model.schema, rows) for rows in np.split(benign, [0, 1, 500])]
    assert parts[0].shape == (moments_size(model.schema),)
    np.testing.assert_array_equal(sum(parts), moments(model.schema, benign))


def test_twenty_gateways_cannot_overflow_32_bits(model):
    rows = np.random.default_rng(0).integers(2048, size=(200, 6), dtype=np.uint16)
    counts = np.array([moments(model.schema, row[None]) for row in rows])
    assert (counts.min(), counts.max()) == (0, novelty.ROW_BOUND)
    assert 20 * novelty.MAX_ROWS * novelty.ROW_BOUND < 2**31


def test_the_distance_is_the_textbook_one(model, benign):
    coordinates, rows = novelty._Coordinates(model.schema), cells(table(600, seed=1))
    known = coordinates(benign).astype(float)
    covariance = np.cov(known.T, bias=True) + novelty._RIDGE * np.eye(coordinates.width)
    offsets = coordinates(rows) - known.mean(0)
    expected = (offsets * np.linalg.solve(covariance, offsets.T).T).sum(1)
    assert Distance(model.schema, model.novelty)(rows) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("kinds", ["both", "numbers", "categories"])
def test_a_rows_distance_does_not_depend_on_its_batch(model, benign, kinds):
    encodings = [
        each
        for each in model.schema.encodings
        if kinds == "both" or (kinds == "numbers") == bool(each.edges)
    ]
    schema = replace(model.schema, encodings=tuple(encodings))
    distance = Distance(schema, fit_novelty(schema, moments(schema, benign)))
    rows = cells(table(1500, seed=2))
    alone = np.concatenate([distance(row[None]) for row in rows])
    assert distance(rows) == pytest.approx(alone, rel=1e-3, abs=1e-3)


def test_a_novel_row_is_referred_and_never_an_intrusion(model):
    batch = table(seed=1)
    batch["kind"][:200] = "sctp"
    plain, verdicts = (Detector(m).score(batch) for m in (replace(model, novelty=None), model))
    ordinary = batch["label"] == "benign"
    assert verdicts.novel[:200].all()
    assert not verdicts.novel[200:][ordinary[200:]].any()
    assert not plain.novel.any()
    assert {"benign", "intrusion"} <= set(plain.actions[:200])
    passed = plain.actions == "benign"
    expected = np.where(passed & verdicts.novel, "refer", plain.actions)
    assert verdicts.actions.tolist() == expected.tolist()
    assert verdicts.p.tolist() == plain.p.tolist()
    blind = Detector(replace(model, calibration=Calibration(bias=-30))).score(batch)
    assert set(blind.actions) == {"benign", "refer"}


def test_a_noisy_sum_still_gives_distances(model, benign):
    summed = moments(model.schema, benign)
    summed[1:] += np.random.default_rng(0).integers(-50_000, 50_000, len(summed) - 1)
    assert np.isfinite(Distance(model.schema, fit_novelty(model.schema, summed))(benign)).all()


def test_no_rows_or_another_schemas_score_is_refused(model, benign):
    with pytest.raises(InputError, match="no benign rows"):
        fit_novelty(model.schema, moments(model.schema, benign[:0]))
    with pytest.raises(BundleError, match="another schema"):
        Detector(replace(model, novelty=replace(model.novelty, mean=b"")))
