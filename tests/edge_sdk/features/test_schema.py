import numpy as np
import pytest

from edge_sdk import InputError
from edge_sdk.features.encoder import ONE, Encoder
from edge_sdk.features.extract import Extractor
from edge_sdk.features.schema import BINS, agree_schema, histograms
from tests.samples import TABLE, table


def schema_of(batch):
    cells, attack = Extractor(TABLE).extract(batch).cells, batch["label"] != "benign"
    return agree_schema(TABLE, histograms(cells[~attack]), histograms(cells[attack])), cells


def test_usual_values_are_the_benign_median_or_commonest():
    batch = table()
    usual = {name: encoding.usual for name, encoding in schema_of(batch)[0].features().items()}
    benign_sizes = batch["size"][batch["label"] == "benign"]
    assert usual["size"] == pytest.approx(np.median(benign_sizes), rel=0.02)
    assert (usual["port"], usual["kind"]) == (2575, "tcp")


def test_a_number_fills_its_bins_in_order_and_the_baseline_is_zero():
    batch = table()
    schema, cells = schema_of(batch)
    inputs = Encoder(schema).encode(cells[batch["size"].argsort()])[:, :BINS].astype(int)
    assert (np.diff(inputs, axis=0) >= 0).all()
    assert (inputs[-1] - inputs[0] == ONE).all()
    baseline = np.array([[encoding.baseline for encoding in schema.encodings]], np.uint16)
    assert not Encoder(schema).encode(baseline).any()


def test_constant_columns_are_left_out():
    batch = table() | {"noise": np.ones(2000)}
    assert "noise" not in schema_of(batch)[0].features()
    constant = {name: column[[0] * 2000] for name, column in batch.items()}
    with pytest.raises(InputError, match="no column varies"):
        schema_of(constant | {"label": batch["label"]})


def test_one_exact_size_of_attack_is_parted_from_the_next_and_chance_adds_no_input():
    rng = np.random.default_rng(1)
    attack = rng.random(2000) < 0.2
    sizes = np.where(attack, 100, rng.integers(40, 1500, 2000))
    batch = table() | {"size": sizes, "label": np.where(attack, "flood", "benign")}
    schema, cells = schema_of(batch)
    size, rate, noise = schema.encodings[:3]
    occupied = np.unique(cells[:, 0]).tolist()
    place = occupied.index(cells[attack, 0][0])
    assert set(occupied[place : place + 2]) <= set(size.edges)
    assert max(len(rate.edges), len(noise.edges)) <= BINS + 1
    assert cells[attack, 0][0] in size.flags
    assert not size.categories + rate.flags + noise.flags
