import msgspec
import numpy as np
import pytest

from bench.peers.torch_models import TorchCompact
from edge_sdk.errors import ProtocolError
from edge_sdk.features.extract import Extractor
from edge_sdk.flows.layout import FLOWS, Layout
from edge_sdk.learn.fedprox import LocalTraining, ProximalAdam
from edge_sdk.learn.queries import Survey
from edge_sdk.learn.rows import Rows, held_out, label_indexes
from edge_sdk.learn.site import Site
from edge_sdk.models.compact import Compact
from edge_sdk.protocol.tasks import Task
from tests.samples import TABLE, table

SURVEY = Survey(layout=TABLE, classes=("benign", "flood", "other"), max_rows=500, seed=0)


def ask(query, rows=2000):
    batch = table(rows)
    site = Site(TABLE, Extractor(TABLE).extract(batch).cells, batch["label"])
    return site.work(Task(query.kind, msgspec.msgpack.encode(query)))


@pytest.mark.parametrize("classes", [2, 5])
def test_gradients_and_fedprox_steps_equal_torchs(classes):
    rng, network, settings = np.random.default_rng(0), Compact(48, classes), LocalTraining(mu=0.5)
    start = network.initial(rng) * 6  # large enough to reach ReLU6's ceiling
    batch = (
        rng.integers(-127, 128, (64, 48), np.int8),
        rng.integers(classes, size=64),
        rng.random(64, np.float32) / 64,
    )
    ours, theirs = ProximalAdam(start, settings), TorchCompact(network, start, settings)
    for _ in range(5):
        gradient = network.gradient(ours.weights, *batch)
        theirs.step(*batch)
        proximal = settings.mu * (ours.weights - start)
        np.testing.assert_allclose(gradient + proximal, theirs.flat(lambda p: p.grad), atol=2e-4)
        ours.step(gradient)
    assert np.quantile(abs(ours.weights - theirs.flat(lambda p: p)), 0.99) < 1e-5


def test_equal_rows_are_held_out_together():
    cells = np.tile(
        np.random.default_rng(0).integers(2048, size=(2000, 6), dtype=np.uint16), (2, 1)
    )
    held = held_out(Rows(cells, np.zeros(4000, int)), 0.2, ordered=False)
    assert (held[:2000] == held[2000:]).all()
    assert held.mean() == pytest.approx(0.2, abs=0.03)


def test_rows_in_time_order_are_held_out_from_the_end_of_each_class():
    rows = Rows(np.zeros((10, 1), np.uint16), np.array([1] * 5 + [0] * 5))
    assert np.flatnonzero(held_out(rows, 0.2, ordered=True)).tolist() == [4, 9]


def test_an_unknown_attack_counts_as_other():
    names = np.array(["worm", "benign", "scan"], object)
    assert label_indexes(names, ("benign", "other", "scan")).tolist() == [1, 0, 2]


def test_a_survey_covers_no_more_rows_than_announced():
    counts = SURVEY.unpack(ask(SURVEY).counts)
    assert counts["classes"].sum() == 500
    assert SURVEY.is_possible(counts, gateways=1)
    assert not SURVEY.is_possible({name: 2 * part for name, part in counts.items()}, gateways=1)
    assert not SURVEY.is_possible({name: -part for name, part in counts.items()}, gateways=1)


def test_a_site_declines_with_few_rows_or_another_layout():
    assert ask(SURVEY, rows=5) is None
    assert ask(msgspec.structs.replace(SURVEY, layout=FLOWS)) is None


def test_a_task_past_the_gateways_limits_is_refused():
    with pytest.raises(ProtocolError, match="max_rows"):
        ask(msgspec.structs.replace(SURVEY, max_rows=10**9))


def test_a_site_holds_out_its_latest_rows_even_if_they_repeat_earlier_ones():
    layout = Layout("table", ("duration",), ordered=True)
    usual, rare = np.tile(np.arange(100, 120), 100), np.arange(500, 510)
    cells = np.concatenate([usual[:1000], rare, usual[1000:]]).astype(np.uint16)[:, None]
    query = msgspec.structs.replace(SURVEY, layout=layout)
    site = Site(layout, cells, np.full(len(cells), "benign"))
    answer = site.work(Task(query.kind, msgspec.msgpack.encode(query)))
    trained_on = query.unpack(answer.counts)["cells"][0, 0]
    assert trained_on[np.unique(cells)].tolist() == [1] * 30
