import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tflite
from msgspec.structs import replace

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.first_layer import split_first_layer
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.extract import columns_of
from edge_sdk.features.flow_schema import flow_schema
from edge_sdk.features.grid import ABSENT
from edge_sdk.models.export import export_graph
from edge_sdk.models.networks import network_for
from edge_sdk.models.tflite_writer import serialise

SCHEMA = flow_schema()


def scorer_with(first_layer_gain, change=None):
    network = network_for(SCHEMA, 3)
    weights = network.initial(np.random.default_rng(0)) * 3
    network.layers(weights)[0][0][:] *= first_layer_gain
    graph = export_graph(network, weights)
    if change:
        unpacked = tflite.ModelT.InitFromPackedBuf(graph)
        change(unpacked.subgraphs[0])
        graph = serialise(unpacked)
    return Scorer(Model(SCHEMA, ("benign", "a", "b"), graph))


def random_cells(rows):
    shape = rows, len(columns_of(SCHEMA.layout))
    return np.random.default_rng(1).integers(ABSENT + 1, size=shape).astype(np.uint16)


def whole_graph(scorer, cells):
    return scorer.runtime.run(scorer.encoder.encode(cells)).astype(int)


@pytest.mark.parametrize("gain", [0.3, 3, 8, 30], ids="weights times {}".format)
def test_outputs_are_within_one_step_of_the_whole_graph(gain):
    scorer, cells = scorer_with(gain), random_cells(5000)
    assert split_first_layer(scorer.runtime)
    expected = whole_graph(scorer, cells)
    assert np.ptp(expected[:, 0]) > 4
    gaps = abs(scorer.outputs(cells) - expected)
    assert gaps.max() <= 1
    assert gaps.mean() < 0.1


def test_the_largest_sums_do_not_overflow():
    scorer = scorer_with(1)
    matrix, start = split_first_layer(scorer.runtime).matrix, 0
    every = np.arange(ABSENT, dtype=np.uint16)[:, None].repeat(len(columns_of(SCHEMA.layout)), 1)
    inputs, rows = scorer.encoder.encode(every), every[: 2 * matrix.shape[1]].copy()
    for encoding, width in zip(SCHEMA.encodings, scorer.encoder.widths, strict=True):
        shares = inputs[:, start : start + width] @ matrix[start : start + width]
        rows[:, encoding.column], start = [*shares.argmin(0), *shares.argmax(0)], start + width
    assert abs(scorer.outputs(rows) - whole_graph(scorer, rows)).max() <= 1


def test_a_flag_that_cancels_the_peak_at_an_edge_does_not_hide_the_cells_beside_it():
    peak = replace(SCHEMA.encodings[0], edges=(100, 200, 300), flags=(200,), baseline=100)
    schema = replace(SCHEMA, encodings=(peak,))
    network = network_for(schema, 3)
    weights = network.initial(np.random.default_rng(0)) * 3
    network.layers(weights)[0][0][:3] = [[20], [-20], [-20]]
    scorer = Scorer(Model(schema, ("benign", "a", "b"), export_graph(network, weights)))
    cells = random_cells(1000) % 400
    assert abs(scorer.outputs(cells) - whole_graph(scorer, cells)).max() <= 1


@pytest.mark.parametrize("rows", [1, 7, 300])
def test_a_rows_outputs_do_not_depend_on_its_batch(rows):
    scorer, cells = scorer_with(1), random_cells(900)
    parts = [scorer.outputs(cells[start : start + rows]) for start in range(0, 900, rows)]
    np.testing.assert_array_equal(np.concatenate(parts), scorer.outputs(cells))


def fuse_a_relu(body):
    body.operators[0].builtinOptions.fusedActivationFunction = tflite.ActivationFunctionType.RELU


def move_the_inputs_zero(body):
    body.tensors[body.inputs[0]].quantization.zeroPoint = [5]


def drop_the_bias(body):
    body.operators[0].inputs = [*body.operators[0].inputs[:2], -1]


@pytest.mark.parametrize("change", [fuse_a_relu, move_the_inputs_zero, drop_the_bias])
def test_a_graph_that_begins_in_another_way_is_run_whole(change):
    scorer, cells = scorer_with(1, change), random_cells(50)
    np.testing.assert_array_equal(scorer.outputs(cells), whole_graph(scorer, cells))


def test_columns_that_few_rows_fill_give_the_outputs_of_single_rows():
    scorer, cells = scorer_with(1), random_cells(900)
    for n, encoding in enumerate(SCHEMA.encodings):
        left_empty = np.arange(900) % (n + 2) > 0 if n % 5 else slice(None)
        cells[left_empty, encoding.column] = encoding.baseline
    singly = [scorer.outputs(row[None]) for row in cells]
    np.testing.assert_array_equal(scorer.outputs(cells), np.concatenate(singly))
