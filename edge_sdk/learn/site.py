"""A gateway's answers to the fleet's questions, worked out from rows that never leave it."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.scorer import TOP, Scorer
from edge_sdk.errors import ProtocolError
from edge_sdk.features.grid import Cells
from edge_sdk.features.schema import encoder_for, histograms
from edge_sdk.flows.layout import Layout
from edge_sdk.learn.fedprox import train_locally
from edge_sdk.learn.networks import network_for
from edge_sdk.learn.questions import (
    FAITHFULNESS_BINS,
    FIXED_POINT,
    AnyQuestion,
    Evaluate,
    Survey,
    Train,
)
from edge_sdk.learn.rows import Rows, fingerprints, held_out, label_indexes
from edge_sdk.metrics import cross_counts
from edge_sdk.protocol.tasks import Contribution, Task

HELD_OUT_SHARE = 0.1


class Site:
    """One gateway's labelled rows. `work` is what a `Participant` calls.

    Args:
        labels: A class name for each row of `cells`.
        min_rows: With fewer rows than this, the gateway takes no part.
    """

    def __init__(
        self, layout: Layout, cells: Cells, labels: NDArray[Any], *, min_rows: int = 10
    ) -> None:
        self._layout, self._min_rows = layout, min_rows
        self._names, indexes = np.unique(labels.astype(str), return_inverse=True)
        rows = Rows(cells, indexes)
        # A flood repeats one row by the thousand, and would crowd out all the others.
        distinct = np.unique(fingerprints(cells) + indexes.astype(np.uint64), return_index=True)[1]
        rows = rows.take(np.sort(distinct))
        held = held_out(rows, HELD_OUT_SHARE, ordered=layout.ordered)
        self._training, self._held_out = rows.take(~held), rows.take(held)
        # Seeded by the rows, so that a simulation can be repeated. No secret comes from it.
        self._seed = int(fingerprints(cells).sum())

    def work(self, task: Task) -> Contribution | None:
        """Answer a task, or decline it with None: too few rows, or rows of another layout.

        Raises:
            ProtocolError: The task is malformed, or past this gateway's limits.
        """
        try:
            question: AnyQuestion = msgspec.msgpack.decode(task.settings, type=AnyQuestion)
        except msgspec.DecodeError as error:
            raise ProtocolError(f"cannot take a {task.kind} task: {error}") from None
        if len(self._training.labels) < self._min_rows or question.layout != self._layout:
            return None
        classes = label_indexes(self._names, question.classes)
        training, held = (
            Rows(rows.cells, classes[rows.labels]) for rows in (self._training, self._held_out)
        )
        rng = np.random.default_rng([self._seed, question.seed])
        match question:
            case Survey():
                return _survey(question, training.sample(question.max_rows, rng))
            case Train():
                return _train(
                    question, task.model, training, held.sample(question.max_rows, rng), rng
                )
            case Evaluate():
                return _evaluate(question, task.model, held.sample(question.max_rows, rng), rng)


def _survey(question: Survey, rows: Rows) -> Contribution:
    attack = rows.labels > 0
    counts = {
        "cells": [histograms(rows.cells[~attack]), histograms(rows.cells[attack])],
        "classes": np.bincount(rows.labels, minlength=len(question.classes)),
    }
    return Contribution(question.pack(counts))


def _train(
    question: Train, model: bytes, training: Rows, held: Rows, rng: np.random.Generator
) -> Contribution:
    encoder = encoder_for(question.schema)
    network = network_for(question.schema, len(question.classes))
    start = np.frombuffer(model, "<f2").astype(np.float32)
    if len(start) != network.size:
        raise ProtocolError(f"the model has {len(start)} weights; its schema needs {network.size}")

    logits, attack = network.logits(start, encoder.encode(held.cells))[:, 0], held.labels > 0
    losses = np.logaddexp(0, np.where(attack, -logits, logits)).clip(max=question.MAX_LOSS)
    trained = train_locally(
        network,
        start,
        encoder,
        training,
        class_weights=np.array(question.class_weights, np.float32),
        settings=question.local,
        rng=rng,
    )
    weight = round(FIXED_POINT * min(len(training.labels) / question.reference_rows, 1))
    counts = {
        "weight": weight,
        "loss": FIXED_POINT * losses.sum(),
        "confusion": cross_counts(attack, logits >= 0, (2, 2)),
    }
    return Contribution(question.pack(counts), (trained - start) * (weight / FIXED_POINT))


def _evaluate(
    question: Evaluate, model: bytes, held: Rows, rng: np.random.Generator
) -> Contribution:
    scorer = Scorer(Model.decode(model))
    outputs = scorer.outputs(held.cells)
    predicted, shapes = scorer.classify(outputs), question.shapes()
    faithfulness, ranks = np.zeros(FAITHFULNESS_BINS), np.zeros(shapes["ranks"])
    for row in held.take(predicted > 0).sample(question.max_explained, rng).cells:
        attribution = scorer.attribute(row)
        faithfulness[
            min(int(attribution.faithfulness * FAITHFULNESS_BINS), FAITHFULNESS_BINS - 1)
        ] += 1
        top = attribution.order[:TOP]
        ranks[top, np.arange(len(top))] += 1
    counts = {
        "outputs": cross_counts(held.labels > 0, outputs[:, 0].view(np.uint8), shapes["outputs"]),
        "confusion": cross_counts(held.labels, predicted, shapes["confusion"]),
        "faithfulness": faithfulness,
        "ranks": ranks,
    }
    return Contribution(question.pack(counts))
