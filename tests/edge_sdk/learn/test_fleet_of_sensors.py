"""Canonical flows have fixed bins, and a fleet learns what one site's analysts label."""

from functools import cache

import numpy as np
from msgspec import msgpack

from bench.harness.unmasked_fleet import UnmaskedFleet
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features import grid
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.extract import columns_of
from edge_sdk.features.flow_schema import flow_schema
from edge_sdk.flows import FLOWS
from edge_sdk.learn.queries import Moments, Survey
from edge_sdk.learn.site import Site
from edge_sdk.learn.unlabelled import CLASSES, GENERATED, generic_rows
from edge_sdk.protocol.tasks import Task

NAMES = [column.name for column in columns_of(FLOWS)]
rows = cache(lambda: generic_rows(0))


def shell_sessions(count, seed):
    """Known benign rows, made long and chatty."""
    cells, labels = rows()
    known = cells[(cells[:, NAMES.index("standing")] == grid.text_cell("known"))]
    assert set(labels[cells[:, NAMES.index("standing")] == grid.text_cell("known")]) == {"benign"}
    chosen = np.random.default_rng(seed).choice(known, count)
    shape = {"duration": 200, "src_packets": 300, "dst_packets": 300, "src_bytes": 27e3}
    shape |= {"dst_bytes": 21e3, "src_packet_bytes": 90, "dst_packet_bytes": 70}
    chosen[:, [*map(NAMES.index, shape)]] = grid.number_cells(np.array([*shape.values()]))
    return chosen, known


def test_the_fixed_schema_covers_every_column_with_rising_edges():
    schema = flow_schema()
    assert sorted(schema.features()) == sorted(NAMES)
    assert all((np.diff(each.edges) > 0).all() for each in schema.encodings)
    assert flow_schema(Architecture(features=5)).encodings == schema.encodings[-5:]


def test_a_site_declines_the_tasks_that_would_show_its_values():
    site, asked = Site(FLOWS, *rows()), {"layout": FLOWS, "classes": CLASSES, "max_rows": 9}
    for query in Survey(**asked, seed=0), Moments(**asked, seed=0, schema=flow_schema()):
        assert site.work(Task(query.kind, msgpack.encode(query))) is None


def test_an_attack_on_known_behaviour_that_one_site_labels_is_learned_and_never_muted():
    (cells, labels), (answers, _) = rows(), shell_sessions(10, 0)
    taught = np.vstack([answers, cells[::3]]), np.append(["remote access"] * 10, labels[::3])
    sites = [Site(FLOWS, *taught, generated=True, answered=10)]
    sites += [Site(FLOWS, cells[n::3], labels[n::3], generated=True) for n in (1, 2)]
    fleet = UnmaskedFleet([site.work for site in sites])
    model = Federation(fleet.run, Plan(rounds=50)).train_model(fleet.names, FLOWS, CLASSES).model

    assert model.schema == flow_schema()
    assert set(GENERATED) - set(model.generated) == {"remote access"}
    scorer = Scorer(model)
    attacks, benign = (
        scorer.probabilities[scorer.outputs(x)[:, 0]] for x in shell_sessions(200, 1)
    )
    assert (attacks > 0.05).mean() > 0.9
    assert (benign > 0.05).mean() < 0.002
