"""Small synthetic detectors and tables, made without a fleet."""

import numpy as np

from edge_sdk.detect.bundle import Model
from edge_sdk.features.encoder import Encoder
from edge_sdk.features.extract import Extractor
from edge_sdk.features.schema import agree_schema, histograms
from edge_sdk.flows.layout import Layout
from edge_sdk.learn.fedprox import LocalTraining, train_locally
from edge_sdk.learn.rows import Rows, label_indexes
from edge_sdk.models.compact import Compact
from edge_sdk.models.export import export_graph

TABLE = Layout("table", numbers=("size", "rate", "noise"), categories=("kind",), ports=("port",))


def table(rows=2000, seed=0):
    """Big rows are exfiltration, fast ones to port 23 a flood, and the rest benign."""
    rng = np.random.default_rng(seed)
    label = rng.choice(["benign", "exfiltration", "flood"], rows, p=[0.6, 0.2, 0.2]).astype(object)
    return {
        "size": np.rint(rng.lognormal(np.where(label == "exfiltration", 12, 6), 0.5)),
        "rate": rng.lognormal(np.where(label == "flood", 6, 0), 0.5).round(3),
        "noise": rng.normal(0, 10, rows).round(2),
        "kind": rng.choice(["tcp", "udp"], rows, p=[0.7, 0.3]).astype(object),
        "port": np.where(label == "flood", 23.0, rng.choice([2575, 443], rows, p=[0.8, 0.2])),
        "label": label,
    }


def write_table(path, batch, without=()):
    names = [name for name in batch if name not in without]
    lines = zip(*(batch[name].tolist() for name in names), strict=True)
    path.write_text("\n".join(",".join(map(str, line)) for line in [names, *lines]) + "\n")
    return path


def train(layout, batch, steps=300):
    """Returns the int8 model, and the float network and weights that it came from."""
    classes = ("benign", *sorted(set(batch["label"]) - {"benign"}))
    rows = Rows(Extractor(layout).extract(batch).cells, label_indexes(batch["label"], classes))
    attack = rows.labels > 0
    schema = agree_schema(layout, histograms(rows.cells[~attack]), histograms(rows.cells[attack]))
    encoder, rng = Encoder(schema), np.random.default_rng(0)
    network = Compact(encoder.width, len(classes))
    weights = train_locally(
        network,
        network.initial(rng),
        encoder,
        rows,
        class_weights=np.ones(len(classes), np.float32),
        settings=LocalTraining(steps=steps, mu=0),
        rng=rng,
    )
    return Model(schema, classes, export_graph(network, weights)), network, weights
