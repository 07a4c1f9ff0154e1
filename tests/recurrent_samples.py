"""Synthetic streams and recurrent networks over them, made without a fleet."""

import numpy as np

from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.extract import Extractor, columns_of
from edge_sdk.features.schema import agree_schema, histograms
from edge_sdk.flows.layout import Layout
from edge_sdk.models.networks import network_for

STREAM = Layout("table", numbers=("size", "noise"), categories=("kind",), ordered=True, host="host")


def stream(rows=2000, seed=0):
    """A row is an attack if its host's previous row was big: the row itself tells nothing."""
    rng = np.random.default_rng(seed)
    hosts, big = rng.choice(["a", "b", "c"], rows).astype(object), rng.random(rows) < 0.4
    label = np.full(rows, "benign", object)
    for host in "abc":
        (own,) = (hosts == host).nonzero()
        label[own[1:][big[own[:-1]]]] = "echo"
    return {
        "size": np.rint(rng.lognormal(np.where(big, 12, 6), 0.5)),
        "noise": rng.normal(0, 10, rows).round(2),
        "kind": rng.choice(["tcp", "udp"], rows).astype(object),
        "host": hosts,
        "label": label,
    }


def surveyed(layout, batch, architecture):
    """The schema that a fleet would agree, and the rows' cells."""
    cells = Extractor(layout, architecture).extract(batch).cells
    own, attack = cells[:, : len(columns_of(layout))], batch["label"] != "benign"
    schema = agree_schema(layout, histograms(own[~attack]), histograms(own[attack]), architecture)
    return schema, cells


def untrained(layout, batch, architecture):
    """A network of three classes, random weights with biases, and the rows' inputs."""
    schema, cells = surveyed(layout, batch, architecture)
    network, rng = network_for(schema, 3), np.random.default_rng(0)
    weights = network.initial(rng)
    for array in network.arrays(weights):
        if array.ndim == 1:
            array[:] = rng.normal(0, 0.2, array.shape)
    return network, weights, encoder_for(schema).encode(cells)
