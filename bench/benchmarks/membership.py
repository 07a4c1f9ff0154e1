"""Test whether a release reveals which rows it was trained on."""

from dataclasses import replace

import click
import msgspec
import numpy as np
from numpy.typing import NDArray

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks._options import epsilon_key, epsilon_option, on_labelled_files, rounds_option
from bench.data.dataset import Dataset, Split
from bench.report.scoring import roc
from bench.simulation import Setup, federate, train_unmasked
from coordinator.training.plan import Plan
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

Confidences = NDArray[np.float64]
Members = NDArray[np.bool_]
_CONTROL_ROWS = 1000


@benchmark("membership", __doc__)
@on_labelled_files
@epsilon_option(0, 0.5, 1, 2)
@rounds_option(80)
@click.option(
    "--shadows", type=click.IntRange(2), default=16, help="LiRA's shadow models per epsilon."
)
@click.option("--control/--no-control", default=True, help="Attack an overfitted model too.")
def command(
    data: Dataset, epsilons: tuple[float, ...], rounds: int, shadows: int, control: bool
) -> Results:
    pool = distinct_rows(data)
    results: Results = {"distinct_rows": len(pool.labels)}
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


def distinct_rows(data: Dataset, at_most: int | None = None) -> Split:
    """Training rows in order, without duplicates, which could be both member and non-member."""
    distinct = np.unique(fingerprints(data.training.features.cells), return_index=True)[1]
    return data.training.take(np.sort(np.random.default_rng(0).permutation(distinct)[:at_most]))


def attack_release(
    data: Dataset, pool: Split, plan: Plan, setup: Setup, *, shadows: int
) -> Results:
    """Attack a real fleet's release from half of the pool. Shadow models use the same plan."""
    target, *others = halves = _halves(len(pool.labels), shadows)
    bundle = federate(replace(data, training=pool.take(target)), plan, setup).bundle
    models = [Detector.from_bytes(bundle).scorer.model]
    for seed, half in enumerate(others, plan.seed + 1):
        seeded = msgspec.structs.replace(plan, seed=seed)
        models.append(train_unmasked(replace(data, training=pool.take(half)), seeded, setup)[0])
    rows = Rows(pool.features.cells, label_indexes(pool.labels, data.classes))
    return _attack(models, rows, halves)


def attack_control(data: Dataset, *, shadows: int) -> Results:
    """The same attacks on a model that must memorise its rows, as half the labels are random."""
    pool, rng = distinct_rows(data, _CONTROL_ROWS), np.random.default_rng(0)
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
    """(1 + shadows, rows): the target's members, then each shadow's. A row is in half of them."""
    rng = np.random.default_rng(0)
    positions = rng.permuted(np.tile(np.arange(shadows)[:, None], rows), axis=0)
    return np.vstack([rng.permutation(rows) < rows // 2, positions < shadows // 2])


def _attack(models: list[Model], rows: Rows, halves: Members) -> Results:
    confidences = np.array([confidence(model, rows) for model in models])
    return {
        "loss_threshold": attack_power(confidences[0], halves[0]),
        "lira": attack_power(
            likelihood_ratio(confidences[0], confidences[1:], halves[1:]), halves[0]
        ),
    }


def confidence(model: Model, rows: Rows) -> Confidences:
    """The log-odds that the int8 graph gives each row's true class. Loss falls as it rises."""
    logits = LOGIT_STEP * Scorer(model).outputs(rows.cells)
    odds, kinds = logits[:, :1], logits[:, 1:]
    kinds = kinds - np.logaddexp.reduce(kinds, axis=1, keepdims=True)
    logs = np.hstack([-np.logaddexp(0, odds), kinds - np.logaddexp(0, -odds)])
    true = np.arange(logs.shape[1]) == rows.labels[:, None]
    scores: Confidences = logs[true] - np.logaddexp.reduce(np.where(true, -np.inf, logs), axis=1)
    return scores


def likelihood_ratio(target: Confidences, shadows: Confidences, trained_on: Members) -> Confidences:
    """Online LiRA (Carlini et al., 2022), with one variance for all rows, as suits few shadows."""
    inside, outside = (shadows.mean(0, where=side) for side in (trained_on, ~trained_on))
    return np.asarray((target - outside) ** 2 - (target - inside) ** 2)


def attack_power(scores: Confidences, members: Members) -> dict[str, float]:
    """How well high scores pick out members.

    The advantage is the true-positive rate minus the false-positive rate. Each half of the rows
    uses the best threshold of the other half, because one fitted to all rows would be biased.
    """
    guesses, first = np.empty(len(scores), bool), np.arange(len(scores)) % 2 == 0
    for half in first, ~first:
        values, places = np.unique(scores[~half], return_inverse=True)
        known = members[~half]
        below = np.bincount(places, ~known / (~known).sum() - known / known.sum()).cumsum()
        guesses[half] = scores[half] > values[below.argmax()]
    true_positives, false_positives = guesses[members], guesses[~members]
    variance = sum(part.var() / len(part) for part in (true_positives, false_positives))
    curve = roc(scores, 1.0 * ~members, 1.0 * members)
    return {
        "advantage": float(true_positives.mean() - false_positives.mean()),
        "error_95": 1.96 * float(variance) ** 0.5,
        "tpr_at_0.1%_fpr": float(np.interp(0.001, *curve.T)),
        "tpr_at_1%_fpr": float(np.interp(0.01, *curve.T)),
    }
