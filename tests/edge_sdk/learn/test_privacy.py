import shutil
import sqlite3

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as tflite
from flatbuffers import Builder
from msgspec.structs import replace

from coordinator.releases.release_gate import check_release
from coordinator.training.aggregation import total
from edge_sdk.detect.costs import Costs
from edge_sdk.detect.scorer import Scorer
from edge_sdk.errors import FleetError, InputError, ProtocolError
from edge_sdk.features.architecture import NAMES, Architecture
from edge_sdk.features.encoder import ONE, encoder_for
from edge_sdk.learn import fedprox, queries
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.learn.isolation import outputs_one_by_one
from edge_sdk.learn.observation import Unobserved
from edge_sdk.learn.queries import Evaluate, Moments, Observe, Survey, Train
from edge_sdk.learn.site import Site
from edge_sdk.models.compact import Compact, logit_gradient
from edge_sdk.models.export import export_graph
from edge_sdk.models.networks import network_for
from edge_sdk.privacy import budget as privacy
from edge_sdk.privacy.budget import RowBudget
from tests.fleets import CLASSES, accuracy, database, federate, labelled, site, task
from tests.samples import TABLE, table, train

MODEL, NETWORK, WEIGHTS = train(TABLE, table(), steps=50)
ASKED = {"layout": TABLE, "classes": CLASSES, "max_rows": 5000, "seed": 0}
SCORED = ASKED | {"players": len(MODEL.schema.features()), "max_explained": 8}
SURVEY, EVALUATE = Survey(**ASKED), Evaluate(**SCORED, baseline=MODEL.encode())
TRAIN = Train(
    **ASKED,
    schema=MODEL.schema,
    local=LocalTraining(steps=1),
    class_weights=(1, 1, 1),
    reference_rows=1,
)
HALVES = WEIGHTS.astype("<f2").tobytes()
ROWS = np.arange(1, 5, dtype=np.uint64)


@pytest.fixture
def path(tmp_path):
    """A database in which the first two rows have spent half of their allowance."""
    RowBudget(database(tmp_path / "state"), 1).spend(ROWS[:2], 0.5)
    return tmp_path / "state"


@pytest.fixture
def noiseless(monkeypatch):
    """Shows what the noise has to hide. Returns the last `sigma` asked for."""
    sigmas = []
    monkeypatch.setattr(
        queries, "discrete_gaussian", lambda sigma, n: sigmas.append(sigma) or np.zeros(n, int)
    )
    return lambda: sigmas[-1]


def test_spent_rows_stay_exhausted_and_new_ones_start_fresh_across_a_restart(path):
    budget = RowBudget(database(path), 1)
    assert budget.spend(ROWS, 0.4).all()
    assert budget.spend(ROWS, 0.01).tolist() == [False, False, True, True]
    assert budget.accountant.epsilon(budget.most_spent) == pytest.approx(1)


def test_a_row_that_leaves_and_returns_is_not_fresh(path):
    budget = RowBudget(database(path), 1)
    budget.spend(ROWS[2:], 0.01)
    assert budget.spend(ROWS, 0.5).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    "damage",
    [
        "DROP TABLE privacy_rows",
        "DROP TABLE privacy_pools",
        "DELETE FROM privacy_pools",
        "DELETE FROM privacy_rows WHERE row = 1",
        "UPDATE privacy_pools SET total = NULL",
        "UPDATE privacy_pools SET total = -1.0",
        "UPDATE privacy_rows SET arrival = NULL",
        "UPDATE privacy_rows SET arrival = 'x'",
    ],
)
def test_damage_exhausts_every_row_held(path, damage):
    database(path).executescript(damage)
    RowBudget(database(path), 1)  # and a restart before the next task does not forget it
    budget = RowBudget(database(path), 1)
    assert not budget.spend(ROWS[:3], 0.01).any()
    assert budget.spend(ROWS, 0.01).tolist() == [False, False, False, True]


def test_a_backup_declared_lost_gives_no_row_its_allowance_back(path):
    backup = shutil.copy(path, path.with_name("backup"))
    assert not RowBudget(database(backup), 1, lost=True).spend(ROWS, 0.01).any()


def test_a_new_epsilon_exhausts_the_rows_that_have_paid(path):
    assert RowBudget(database(path), 2).spend(ROWS, 0.01).tolist() == [False, False, True, True]


def test_a_newer_record_is_refused(path):
    database(path).executescript("UPDATE privacy_pools SET version = 3")
    with pytest.raises(InputError, match="newer"):
        RowBudget(database(path), 1)


def test_only_rows_no_longer_held_are_forgotten(path, monkeypatch):
    monkeypatch.setattr(privacy, "MAX_ROWS", 1)
    RowBudget(database(path), 1).spend(ROWS[:1], 0.01)
    assert RowBudget(database(path), 1).spend(ROWS[:2], 0.5).tolist() == [False, True]


def test_spending_is_stored_before_an_answer_exists(path):
    own = database(path)
    gateway = Site(TABLE, *labelled(), budget=RowBudget(own, 1))
    gateway.work(task(SURVEY))
    assert database(path).execute("SELECT total FROM privacy_pools").fetchone() == (0.6,)
    own.execute("PRAGMA query_only = ON")
    for query, model in (SURVEY, b""), (TRAIN, HALVES), (EVALUATE, MODEL.encode()):
        with pytest.raises(sqlite3.OperationalError):
            gateway.work(task(query, model))


def test_repeated_queries_soon_yield_only_noise(noiseless):
    gateway, greedy = site(epsilon=1), replace(SURVEY, privacy_share=0.4)
    seen = [SURVEY.unpack(gateway.work(task(greedy)).counts)["classes"].sum() for _ in range(3)]
    assert seen == [2000, 2000, 0]


def test_another_window_or_label_does_not_make_a_row_new(noiseless):
    (cells, labels), budget = labelled(), RowBudget(database(), 1)
    Site(TABLE, cells, labels, budget=budget).work(task(replace(SURVEY, privacy_share=0.9)))
    again = Site(TABLE, np.hstack([cells, cells[::-1]]), labels[::-1], budget=budget)
    assert not again.work(task(SURVEY)).counts[1:].any()


@pytest.mark.parametrize("query", [SURVEY, EVALUATE], ids=["survey", "evaluate"])
def test_one_row_changes_the_counts_by_no_more_than_the_noise_hides(query, noiseless):
    cells, labels = labelled(50)
    with_it, without = (
        Site(TABLE, cells[first:], labels[first:], budget=RowBudget(database(), 1))
        .work(task(query, MODEL.encode()))
        .counts
        for first in (0, 1)
    )
    hidden = noiseless() / RowBudget(database(), 1).accountant.multiplier(query.privacy_share)
    # Swapping it for another row, as in a full sample, would change twice as many.
    assert np.linalg.norm(with_it - without) * 2**0.5 == pytest.approx(hidden)


@pytest.mark.parametrize("query", [SURVEY, EVALUATE], ids=["survey", "evaluate"])
def test_every_count_that_a_row_can_reach_carries_noise(query, monkeypatch):
    monkeypatch.setattr(queries, "discrete_gaussian", lambda _, n: np.full(n, 10**6))
    full, empty = (site(n, epsilon=1).work(task(query, MODEL.encode())).counts for n in (999, 0))
    assert empty[full != empty].min() == 10**6


def test_the_coordinators_seed_does_not_reach_the_noise():
    for query, model in (SURVEY, b""), (TRAIN, HALVES):
        one, other = (site(epsilon=1).work(task(query, model)) for _ in range(2))
        assert not np.array_equal(one.counts, other.counts) or (one.update != other.update).any()


@pytest.mark.parametrize("clip", [1e-3, 1e3])
@pytest.mark.parametrize("class_weight", [1e-3, 1e6])
def test_no_setting_lets_a_row_outweigh_the_noise(clip, class_weight, monkeypatch):
    steps = []
    monkeypatch.setattr(fedprox.ProximalAdam, "step", lambda _, slope: steps.append(slope))
    monkeypatch.setattr(fedprox, "gaussian", lambda n: np.ones(n, np.float32))
    query = replace(
        TRAIN, local=LocalTraining(steps=1, clip=clip), class_weights=(class_weight,) * 3
    )
    for rows in 0, 1:
        gateway = site(rows, epsilon=1)
        gateway.work(task(query, HALVES))
    noise, moved = steps[0][0], np.linalg.norm(steps[1].astype(float) - steps[0])
    assert moved * gateway.budget.accountant.multiplier(query.privacy_share) <= noise * 1.001


def test_steps_sample_rows_in_secret_at_the_rate_that_was_charged(monkeypatch):
    sizes, blank = [], np.zeros(NETWORK.size, np.float32)
    monkeypatch.setattr(fedprox, "_clipped", lambda *it: sizes.append(len(it[3])) or blank.copy())
    query = replace(TRAIN, local=LocalTraining(steps=40, batch_size=100), reference_rows=1000)
    for _ in range(2):
        site(epsilon=1).work(task(query, HALVES))
    assert np.mean(sizes) == pytest.approx(200, abs=15)  # ten standard errors
    assert sizes[:40] != sizes[40:]


def test_whether_a_private_gateway_answers_does_not_depend_on_its_rows():
    for query, model in (SURVEY, b""), (TRAIN, HALVES), (EVALUATE, MODEL.encode()):
        assert site(0, epsilon=1).work(task(query, model))
    assert Unobserved(epsilon=1).work(task(Observe(**SCORED), MODEL.encode()))
    assert site(epsilon=1).work(task(Moments(**ASKED, schema=MODEL.schema))) is None


@pytest.mark.parametrize("rows", [0, 100])
def test_a_task_that_would_fail_on_some_rows_fails_on_all(rows):
    astray = replace(MODEL.schema.encodings[0], column=99), *MODEL.schema.encodings[1:]
    traps = [
        task(TRAIN, np.full(NETWORK.size, np.inf, "<f2").tobytes()),
        task(replace(TRAIN, class_weights=(1, 1, float("nan"))), HALVES),
        task(replace(TRAIN, schema=replace(MODEL.schema, encodings=astray)), HALVES),
        task(replace(EVALUATE, classes=CLASSES[:2]), MODEL.encode()),
    ]
    for trap in traps:
        with pytest.raises(ProtocolError):
            site(rows, epsilon=1).work(trap)


def test_a_row_whose_gradient_overflows_is_left_out(monkeypatch):
    honest = Compact.gradient

    def overflowing(self, weights, inputs, labels, *rest):
        return honest(self, weights, inputs, labels, *rest) * (np.nan if 2 in labels else 1)

    monkeypatch.setattr(Compact, "gradient", overflowing)
    assert np.isfinite(site(40, epsilon=1).work(task(TRAIN, HALVES)).update).all()


def tampered(change):
    graph, builder = tflite.ModelT.InitFromPackedBuf(MODEL.graph), Builder()
    change(graph)
    builder.Finish(graph.Pack(builder), file_identifier=b"TFL3")
    scorer = Scorer(MODEL)
    scorer.model = replace(MODEL, graph=bytes(builder.Output()))
    return scorer


@pytest.mark.parametrize(
    "change",
    [
        lambda graph: setattr(graph.operatorCodes[0], "builtinCode", tflite.BuiltinOperator.CUMSUM),
        lambda graph: graph.subgraphs[0].operators.reverse(),
        lambda graph: setattr(graph.subgraphs[0].tensors[0], "type", tflite.TensorType.INT32),
    ],
    ids=["another operator", "reads the row before", "computes a size"],
)
def test_a_graph_that_could_carry_one_row_into_another_is_refused(change):
    with pytest.raises(ProtocolError, match="graph"):
        outputs_one_by_one(tampered(change), labelled(5)[0])


@pytest.mark.parametrize("name", NAMES)
def test_every_detector_trains_and_is_evaluated_privately(name):
    schema = replace(MODEL.schema, architecture=Architecture(name, dropout=0.3))
    network, cells = network_for(schema, 3), labelled(6)[0]
    weights = network.initial(np.random.default_rng(0))
    answer = site(6, epsilon=1).work(
        task(replace(TRAIN, schema=schema), weights.astype("<f2").tobytes())
    )
    assert np.isfinite(answer.update).all()
    assert answer.update.any()
    scorer = Scorer(replace(MODEL, schema=schema, graph=export_graph(network, weights)))
    np.testing.assert_array_equal(outputs_one_by_one(scorer, cells), scorer.outputs(cells))


def test_clipped_gradients_equal_torchs_row_by_row():
    rng, (cells, _) = np.random.default_rng(0), labelled(32)
    inputs, labels = encoder_for(MODEL.schema).encode(cells), rng.integers(3, size=32)
    row_weights, slopes = rng.random(32, np.float32), []
    for row, label, weight in zip(inputs, labels, row_weights, strict=True):
        layers = [[torch.tensor(a, requires_grad=True) for a in L] for L in NETWORK.layers(WEIGHTS)]
        out = torch.tensor(row[None]) / ONE
        for depth, (matrix, bias) in enumerate(layers):
            out = (out.clamp(0, 6) if depth else out) @ matrix + bias
        out.backward(torch.tensor(logit_gradient(out.detach().numpy(), label[None]) * weight))
        slopes.append(np.concatenate([a.grad.ravel() for layer in layers for a in layer]))
    lengths = np.linalg.norm(slopes, axis=1)
    clip = float(np.median(lengths))
    expected = np.minimum(clip / lengths, 1) @ np.array(slopes)
    ours = NETWORK.gradient(WEIGHTS, inputs, labels, row_weights, clip)
    np.testing.assert_allclose(ours, expected, atol=1e-4 * clip)


def test_a_private_fleet_learns_and_may_release_and_then_has_no_rows_left():
    sites = [site(5000, seed, epsilon=2) for seed in range(3)]
    federation, names, training = federate([each.work for each in sites])
    model, groups = federation.finish(names, federation.export(names, training))
    assert accuracy(model) > 0.97
    assert total(groups)["outputs"].sum() == pytest.approx(15_000, rel=0.1)
    assert check_release(model, None, groups, costs=Costs()).objections == []
    with pytest.raises(FleetError, match="rows for their privacy noise"):
        federation.begin(names, TABLE, CLASSES)
