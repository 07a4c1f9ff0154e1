import numpy as np
import pytest
from msgspec.structs import replace

from edge_sdk.detect.bundle import LOGIT_STEP, Model
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.architecture import NAMES, Architecture
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.extract import Extractor
from edge_sdk.learn import personal
from edge_sdk.learn.personal import personalise
from edge_sdk.learn.rows import Rows, held_out
from edge_sdk.models.export import export_graph
from edge_sdk.models.layers import Layered, stack_for
from tests.samples import TABLE, table, train


@pytest.fixture(scope="module")
def release():
    return train(TABLE, table())[0]


def site(seed, *, backups=True, rows=3000):
    """A site whose large transfers are backups, and so benign."""
    batch = table(rows, seed)
    large = batch["label"] == "exfiltration"
    if backups:
        batch["label"][large] = "benign"
    return Extractor(TABLE).extract(batch).cells, batch["label"], large


def alarms(model, cells):
    scorer = Scorer(model)
    return scorer.classify(scorer.outputs(cells)) > 0


def test_a_site_unlike_the_fleet_gets_a_cheaper_copy_that_still_catches_its_attacks(release):
    own = personalise(release, *site(1)[:2])
    assert own.cost_after < own.cost_before / 4
    cells, labels, backups = site(2)
    stored = Model.decode(own.model.encode())
    assert alarms(release, cells[backups]).mean() > 0.95
    assert alarms(stored, cells[backups]).mean() < 0.05
    assert alarms(stored, cells[labels == "flood"]).mean() > 0.98


def test_a_refit_that_costs_no_less_is_not_kept(release):
    cells, labels, large = site(1, backups=False)
    # Only the rows that it learns from call large transfers benign, so the refit is worse.
    judging = held_out(Rows(cells, labels), personal._HELD_OUT_SHARE, ordered=False)
    labels[large & ~judging] = "benign"
    assert personalise(release, cells, labels) is None


def test_a_site_with_no_attacks_cannot_disable_its_detector(release):
    cells, labels, _ = site(1)
    benign = labels == "benign"
    assert personalise(release, cells[benign], labels[benign]) is None


@pytest.mark.parametrize("rows", [0, 1, 20])
def test_too_few_rows_give_nothing(release, rows):
    cells, labels, _ = site(1)
    assert personalise(release, cells[:rows], labels[:rows]) is None


@pytest.mark.parametrize("name", NAMES)
def test_the_last_layer_read_from_a_graph_and_written_back_gives_the_same_outputs(release, name):
    if name != "compact":
        schema = replace(release.schema, architecture=Architecture(name))
        network = Layered(encoder_for(schema).width, stack_for(schema, 3))
        graph = export_graph(network, network.initial(np.random.default_rng(0)))
        release = Model(schema, release.classes, graph)
    scorer, head = Scorer(release), personal._OutputLayer(release.graph)
    inputs = scorer.encoder.encode(site(1)[0])
    rewritten = personal.Runtime(head.graph_with(*head.read()))
    np.testing.assert_array_equal(rewritten.run(inputs), scorer.runtime.run(inputs))
    matrix, bias = head.read()
    hidden = personal.Runtime(head.graph_below()).run(inputs) * personal.UNIT
    steps = ((hidden @ matrix + bias) / LOGIT_STEP).clip(-128, 127)
    np.testing.assert_allclose(steps, scorer.runtime.run(inputs), atol=0.51)
