"""Whether a release shows which rows it was trained on."""

from dataclasses import replace
from typing import Any

import click
import msgspec
import numpy as np
from numpy.typing import NDArray

from bench.benchmarks._command import benchmark
from bench.benchmarks._options import epsilon_key, epsilon_option, on_labelled_files, rounds_option
from bench.data.dataset import Dataset, Split
from bench.report.scoring import roc
from bench.simulation import Setup, federate, train_unmasked
from coordinator.training.federation import Plan
from edge_sdk.detect.bundle import LOGIT_STEP, Model
from edge_sdk.detect.detector import Detector
from edge_sdk.detect.scorer import Scorer
from edge_sdk.errors import FleetError
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.schema import agree_schema, histograms
from edge_sdk.learn.fedprox import LocalTraining, train_locally
from edge_sdk.learn.rows import Rows, fingerprints, label_indexes
from edge_sdk.models.export import export_graph
from edge_sdk.models.networks import network_for

Scores = NDArray[np.float64]
Members = NDArray[np.bool_]
_CONTROL_ROWS = 1000


@benchmark("membership", __doc__)
@on_labelled_files
@epsilon_option(0, 0.5, 1, 2)
@rounds_option(80)
@click.option(
    "--shadows",
    type=click.IntRange(2),
    default=16,
    show_default=True,
    help="Models that LiRA trains for each epsilon. More make it stronger.",
)
@click.option("--control/--no-control", default=True, help="Attack an overfitted model too.")
def command(
    data: Dataset, epsilons: tuple[float, ...], rounds: int, shadows: int, control: bool
) -> dict[str, Any]:
    pool = pool_of(data)
    results: dict[str, Any] = {"distinct_rows": len(pool.labels)}
    for epsilon in epsilons:
        try:
            results[epsilon_key(epsilon)] = attack_release(
                data, pool, Plan(rounds=rounds), Setup(epsilon=epsilon or None), shadows=shadows
            )
        except FleetError as error:
            results[epsilon_key(epsilon)] = f"no model: {error}"
    if control:
        results["overfitted_control"] = attack_control(data, shadows=shadows)
    return results


def pool_of(data: Dataset, at_most: int | None = None) -> Split:
    """Distinct training rows, in their order. A row with a twin could be member and not at once."""
    distinct = np.unique(fingerprints(data.training.features.cells), return_index=True)[1]
    return data.training.take(np.sort(np.random.default_rng(0).permutation(distinct)[:at_most]))


def attack_release(
    data: Dataset, pool: Split, plan: Plan, setup: Setup, *, shadows: int
) -> dict[str, Any]:
    """Attack what a real fleet releases from half of the pool. Shadows follow the same plan."""
    target, *others = halves = _halves(len(pool.labels), shadows)
    bundle = federate(replace(data, training=pool.take(target)), plan, setup).bundle
    models = [Detector.from_bytes(bundle).scorer.model]
    for seed, half in enumerate(others, plan.seed + 1):
        seeded = msgspec.structs.replace(plan, seed=seed)
        models.append(train_unmasked(replace(data, training=pool.take(half)), seeded, setup).model)
    rows = Rows(pool.features.cells, label_indexes(pool.labels, data.classes))
    return _attack(models, rows, halves)


def attack_control(data: Dataset, *, shadows: int) -> dict[str, Any]:
    """The same attacks on a model that had to learn a few rows by heart: half their labels are
    drawn at random."""
    pool, rng = pool_of(data, _CONTROL_ROWS), np.random.default_rng(0)
    labels = label_indexes(pool.labels, data.classes)
    labels[::2] = rng.integers(len(data.classes), size=len(labels[::2]))
    rows, halves = Rows(pool.features.cells, labels), _halves(len(labels), shadows)
    counts = histograms(rows.cells)
    schema = agree_schema(data.layout, counts, counts)
    network, models = network_for(schema, len(data.classes)), []
    for half in halves:
        weights = train_locally(
            network,
            network.initial(rng),
            encoder_for(schema),
            rows.take(half),
            class_weights=np.ones(len(data.classes), np.float32),
            settings=LocalTraining(steps=600, mu=0),
            rng=rng,
        )
        models.append(Model(schema, data.classes, export_graph(network, weights)))
    return _attack(models, rows, halves)


def _halves(rows: int, shadows: int) -> Members:
    """(1 + shadows, rows): the target's members, then each shadow's. A row is in half of those."""
    rng = np.random.default_rng(0)
    turns = rng.permuted(np.tile(np.arange(shadows)[:, None], rows), axis=0)
    return np.vstack([rng.permutation(rows) < rows // 2, turns < shadows // 2])


def _attack(models: list[Model], rows: Rows, halves: Members) -> dict[str, Any]:
    confidences = np.array([confidence(model, rows) for model in models])
    return {
        "loss_threshold": power(confidences[0], halves[0]),
        "lira": power(likelihood_ratio(confidences[0], confidences[1:], halves[1:]), halves[0]),
    }


def confidence(model: Model, rows: Rows) -> Scores:
    """The log-odds that the int8 graph gives each row's true class. Loss falls as it rises."""
    logits = LOGIT_STEP * Scorer(model).outputs(rows.cells)
    odds, kinds = logits[:, :1], logits[:, 1:]
    kinds = kinds - np.logaddexp.reduce(kinds, axis=1, keepdims=True)
    logs = np.hstack([-np.logaddexp(0, odds), kinds - np.logaddexp(0, -odds)])
    true = np.arange(logs.shape[1]) == rows.labels[:, None]
    scores: Scores = logs[true] - np.logaddexp.reduce(np.where(true, -np.inf, logs), axis=1)
    return scores


def likelihood_ratio(target: Scores, shadows: Scores, trained_on: Members) -> Scores:
    """Online LiRA (Carlini et al., 2022), with one variance for all rows, as suits few shadows."""
    inside, outside = (shadows.mean(0, where=side) for side in (trained_on, ~trained_on))
    return np.asarray((target - outside) ** 2 - (target - inside) ** 2)


def power(scores: Scores, members: Members) -> dict[str, float]:
    """How well high scores pick out members.

    The advantage is the true-positive rate less the false. Each half of the rows is judged by the
    threshold that is best for the other: the best threshold for all would profit from chance.
    """
    guesses, first = np.empty(len(scores), bool), np.arange(len(scores)) % 2 == 0
    for half in first, ~first:
        values, places = np.unique(scores[~half], return_inverse=True)
        known = members[~half]
        below = np.bincount(places, ~known / (~known).sum() - known / known.sum()).cumsum()
        guesses[half] = scores[half] > values[below.argmax()]
    found, mistaken = guesses[members], guesses[~members]
    curve = roc(scores, 1.0 * ~members, 1.0 * members)
    return {
        "advantage": float(found.mean() - mistaken.mean()),
        "error_95": 1.96 * float(found.var() / len(found) + mistaken.var() / len(mistaken)) ** 0.5,
        "tpr_at_0.1%_fpr": float(np.interp(0.001, *curve.T)),
        "tpr_at_1%_fpr": float(np.interp(0.01, *curve.T)),
    }
