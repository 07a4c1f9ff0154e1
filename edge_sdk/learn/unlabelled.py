"""Builds training rows from unlabelled traffic and generated attacks, and fits a model to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import Model
from edge_sdk.errors import InputError
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.context import FlowContext
from edge_sdk.features.encoder import Encoder
from edge_sdk.features.extract import Extractor
from edge_sdk.features.grid import Cells
from edge_sdk.features.habits import WEEK
from edge_sdk.features.schema import agree_schema, histograms
from edge_sdk.flows.batches import chunks, in_time_order, select, text_column
from edge_sdk.flows.layout import BENIGN, FLOWS, Batch
from edge_sdk.learn.fedprox import train_centrally
from edge_sdk.learn.rows import OTHER, Rows, label_indexes
from edge_sdk.models.export import export_graph
from edge_sdk.models.networks import network_for
from edge_sdk.synthetic.attacks import ATTACKS, attack_flows
from edge_sdk.synthetic.benign import benign_flows, failed_connections

CLASSES = (BENIGN, *ATTACKS, OTHER)
"""A fleet's classes, unless it chooses its own."""

MIN_FLOWS = 10

# The traffic is replayed several times, each time with different generated flows.
_REPLAYS = 6
_REPLAY_FLOWS = 30_000
_ATTACK_FLOWS, _BENIGN_FLOWS = 8_000, 2_000  # per replay
_KEEP_EVERY = 2  # generated flows: samples of many episodes teach more than a few whole ones
_OWN_FLOWS = 2_000  # kept per replay; as many again from the traffic as it came
_GAP_S = 3600.0  # seconds between two copies of a short capture

_SCHEDULE = ((900, 3e-3), (400, 1e-3), (200, 2e-4))  # steps, and their rate


class TrainingRows(NamedTuple):
    """Rows as a `Site` takes them: `Site(FLOWS, *labelled)`."""

    cells: Cells
    labels: NDArray[Any]  # class names


def training_rows(
    runs: Sequence[Batch], *, seed: int = 0, architecture: Architecture = Architecture()
) -> TrainingRows:
    """About 50,000 rows, in time order, that take the site's flows as benign.

    Args:
        runs: Stretches of canonical flows, each unbroken and in the order that it came. Labels
            are ignored. `screen` them first if the site may be infected.

    Raises:
        InputError: There are fewer than `MIN_FLOWS` flows.
    """
    require_enough_flows(runs)
    rng = np.random.default_rng(seed)
    runs = [run for run in runs if len(run["ts"])]
    cells = np.vstack([cells_of(run, architecture) for run in runs])
    chosen = _favour_rare(runs, _REPLAYS * _OWN_FLOWS, rng)
    times = np.concatenate([run["ts"] for run in runs])
    parts = [(times[chosen], cells[chosen], text_column(BENIGN, len(chosen)))]

    whole = in_time_order(runs)
    length = min(len(times), _REPLAY_FLOWS)
    for replay, start in enumerate(np.linspace(0, len(times) - length, _REPLAYS).astype(int)):
        stretch = select(whole, slice(start, start + length))
        parts.append(_replay(stretch, architecture, rng, settled=replay % 2 == 1))
    times, cells, labels = map(np.concatenate, zip(*parts, strict=True))
    order = times.argsort(kind="stable")
    return TrainingRows(cells[order], labels[order])


def require_enough_flows(runs: Sequence[Batch]) -> None:
    if (count := sum(len(run["ts"]) for run in runs)) < MIN_FLOWS:
        raise InputError(f"learning needs at least {MIN_FLOWS} ordinary flows, got {count}")


def cells_of(
    run: Batch, architecture: Architecture = Architecture(), *, settled: bool = False
) -> Cells:
    """The cells that a newly started detector would see.

    Args:
        settled: Make it a detector to which every peer and service is long familiar.
    """
    extractor = Extractor(FLOWS, architecture)
    if settled:
        earlier = Extractor(FLOWS)
        for chunk in chunks(run | {"ts": run["ts"] - WEEK}):
            earlier.extract(chunk)
        assert isinstance(extractor.context, FlowContext)
        assert isinstance(earlier.context, FlowContext)
        extractor.context.habits = earlier.context.habits
    return np.vstack([extractor.extract(chunk).cells for chunk in chunks(run)])


def _replay(
    stretch: Batch, architecture: Architecture, rng: np.random.Generator, *, settled: bool
) -> tuple[NDArray[np.float64], Cells, NDArray[Any]]:
    """Replay a stretch among generated flows. Returns some rows' times, cells and labels.

    A `settled` replay teaches that an attack is still one when it has run from the start.
    """
    # A short capture is repeated under other hosts' names, or attacks would overlap.
    count, start = len(stretch["ts"]), stretch["ts"][0]
    period = stretch["ts"][-1] - start + _GAP_S
    copy, row = np.divmod(np.arange(count * (_REPLAY_FLOWS // count)), count)
    own = select(stretch, row)
    own["ts"] = own["ts"] + copy * period
    own["src_ip"] = own["src_ip"] + np.array([f"/{n}" for n in range(copy[-1] + 1)], object)[copy]
    own["label"] = text_column(BENIGN, len(row))
    own["kept"] = np.bincount(_favour_rare([own], _OWN_FLOWS, rng), minlength=len(row))

    seed = int(rng.integers(2**32))
    generated = (
        attack_flows(own, flows=_ATTACK_FLOWS, seed=seed),
        benign_flows(own, flows=_BENIGN_FLOWS, seed=seed + 1),
        failed_connections(own, rng),
    )
    thinned = (g | {"kept": rng.integers(_KEEP_EVERY, size=len(g["ts"])) == 0} for g in generated)
    played = in_time_order([own, *thinned])
    kept = np.arange(len(played["ts"])).repeat(played["kept"])
    cells = cells_of(played, architecture, settled=settled)[kept]
    return start + (played["ts"][kept] - start) % period, cells, played["label"][kept]


def _favour_rare(runs: Sequence[Batch], count: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Sample rows so that a service used once a day is represented beside one used every second."""
    ports = np.concatenate([run["dst_port"] for run in runs])
    _, service, flows = np.unique(ports, return_inverse=True, return_counts=True)
    weights = np.maximum(flows[service], len(ports) / 1000) ** -0.5
    # Evenly spaced draws, so that no row is left out by chance.
    marks = (np.arange(count) + rng.random()) / count * weights.sum()
    return np.asarray(weights.cumsum().searchsorted(marks)).clip(max=len(ports) - 1)


def fit(labelled: TrainingRows, *, seed: int) -> Model:
    """Train an int8 detector of canonical flows, which is not yet calibrated."""
    classes = (*CLASSES, *sorted(set(labelled.labels.tolist()) - set(CLASSES)))
    rows = Rows(labelled.cells, label_indexes(labelled.labels, classes))
    attack = rows.labels > 0
    schema = agree_schema(FLOWS, histograms(rows.cells[~attack]), histograms(rows.cells[attack]))
    network = network_for(schema, len(classes))
    weights = train_centrally(network, Encoder(schema), rows, len(classes), _SCHEDULE, seed=seed)
    return Model(schema, classes, export_graph(network, weights))
