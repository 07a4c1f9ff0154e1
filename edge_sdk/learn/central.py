"""A detector from rows that are all in one place: the fleet's steps, with no fleet."""

from collections.abc import Iterable

import numpy as np

from edge_sdk.detect.bundle import Model
from edge_sdk.features.encoder import Encoder
from edge_sdk.features.schema import agree_schema, histograms
from edge_sdk.flows.layout import FLOWS
from edge_sdk.learn.fedprox import LocalTraining, train_locally
from edge_sdk.learn.rows import Rows, label_indexes
from edge_sdk.learn.unlabelled import CLASSES, TrainingRows
from edge_sdk.models.compact import Floats
from edge_sdk.models.export import export_graph
from edge_sdk.models.networks import Network, network_for

_SCHEDULE = ((900, 3e-3), (400, 1e-3), (200, 2e-4))  # steps, and their rate


def fit(labelled: TrainingRows, *, seed: int) -> Model:
    """An int8 detector of canonical flows, not yet calibrated."""
    classes = (*CLASSES, *sorted(set(labelled.labels.tolist()) - set(CLASSES)))
    rows = Rows(labelled.cells, label_indexes(labelled.labels, classes))
    attack = rows.labels > 0
    schema = agree_schema(FLOWS, histograms(rows.cells[~attack]), histograms(rows.cells[attack]))
    network = network_for(schema, len(classes))
    weights = train_centrally(network, Encoder(schema), rows, len(classes), _SCHEDULE, seed=seed)
    return Model(schema, classes, export_graph(network, weights))


def train_centrally(
    network: Network,
    encoder: Encoder,
    rows: Rows,
    classes: int,
    schedule: Iterable[tuple[int, float]],
    *,
    seed: int,
) -> Floats:
    """From random weights, through each (steps, rate) of the schedule."""
    rng = np.random.default_rng(seed)
    weights = network.initial(rng)
    for steps, rate in schedule:
        weights = train_locally(
            network,
            weights,
            encoder,
            rows,
            class_weights=np.ones(classes, np.float32),
            settings=LocalTraining(steps=steps, rate=rate, mu=0),
            rng=rng,
        )
    return weights
