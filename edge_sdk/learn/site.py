"""Computes a gateway's answers to the fleet's queries, from rows that never leave it."""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

import threading
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_sdk.detect.costs import ACTIONS, Costs
from edge_sdk.detect.metrics import cross_counts
from edge_sdk.detect.novelty import moments
from edge_sdk.detect.scorer import TOP, Scorer
from edge_sdk.errors import ProtocolError
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import Cells
from edge_sdk.features.schema import Encoding, histograms
from edge_sdk.flows.layout import FLOWS, Layout
from edge_sdk.learn.adversarial import Perturber, Ranks, ranks_from
from edge_sdk.learn.fedprox import PrivateSteps, train_locally
from edge_sdk.learn.isolation import check_schema, outputs_one_by_one
from edge_sdk.learn.queries import (
    DRIFT_BINS,
    FAITHFULNESS_BINS,
    FIXED_POINT,
    MAX_LOSS,
    MAX_WEIGHT,
    Census,
    Counts,
    Evaluate,
    Moments,
    Observe,
    Query,
    Survey,
    Train,
    read_query,
)
from edge_sdk.learn.rows import Rows, fingerprints, held_out, in_blocks, label_indexes
from edge_sdk.learn.shaping import Shaper
from edge_sdk.learn.taught import is_known_attack, teaching_pace, with_taught
from edge_sdk.models.compact import Compact, Floats
from edge_sdk.models.networks import network_for
from edge_sdk.privacy.accountant import Accountant
from edge_sdk.privacy.budget import OBSERVED_SHARE, RowBudget, SiteBudget
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.trust.secure_random import secret_rng, uniform

HELD_OUT_SHARE = 0.1
_FLEET_PRIOR_WEIGHT = 0.05  # in a site's shares of the classes, so that none is zero

SAMPLE_ROWS = 2000


class Site:
    """One gateway's labelled rows. `work` is what a `Participant` calls.

    Args:
        labels: A class name for each row of `cells`.
        min_rows: With fewer rows than this, a gateway with no budget takes no part.
        budget: With one, every answer is differentially private, and charged before it is computed.
        site_budget: With one, the gateway trains only under noise that hides its whole update.
        generated: Its attack rows are generated, so their number says nothing of real attacks.
        answered: So many of the first rows are from analysts' answers.
    """

    def __init__(
        self,
        layout: Layout,
        cells: Cells,
        labels: NDArray[Any],
        *,
        min_rows: int = 10,
        budget: RowBudget | None = None,
        site_budget: SiteBudget | None = None,
        generated: bool = False,
        answered: int = 0,
    ) -> None:
        self._sources = np.array([not generated, generated], np.int64)
        self._layout, self._min_rows, self.budget = layout, min_rows, budget
        self.site_budget = site_budget
        self._names, indexes = np.unique(labels.astype(str), return_inverse=True)
        self._own_columns = len(columns_of(layout))
        # A budget identifies a row by its own cells, which no label or choice of window changes.
        hashes = fingerprints(cells[:, : self._own_columns] if budget else cells)
        # Rows are held out first. The latest distinct rows would be only the rarest ones.
        rows = Rows(cells, indexes)
        held = held_out(rows, 0 if budget else HELD_OUT_SHARE, ordered=layout.ordered, draw=1)
        # A flood repeats one row thousands of times, and would outweigh all the others.
        identities = hashes if budget else hashes + (2 * indexes + held).astype(np.uint64)
        distinct = np.sort(np.unique(identities, return_index=True)[1])
        training = distinct[~held[distinct]]
        self._training, self._held_out = rows.take(training), rows.take(distinct[held[distinct]])
        self._fingerprints, self._seed = hashes[distinct], int(hashes.sum())
        self._answered = training < answered

    def work(self, task: Task) -> Contribution | None:
        """Answer a task, or decline it with None: too few rows, or rows of another layout.

        Raises:
            ProtocolError: The task is malformed, or past this gateway's limits.
        """
        query = read_query(task)
        # With a budget, whether there is an answer must not depend on the rows.
        private = self.budget or (self.site_budget and isinstance(query, Train))
        too_few = len(self._training.labels) < self._min_rows and not private
        if too_few or query.layout != self._layout:
            return None
        # A seed from the rows makes a simulation repeatable. Privacy needs secret samples.
        rng = secret_rng() if self.budget else np.random.default_rng([self._seed, query.seed])
        match query:
            case Census() if self._layout == FLOWS:
                return self._census(query, rng)
            case Survey() if self._layout != FLOWS:
                return self._survey(query, rng)
            case Train():
                return self._train(query, task, rng)
            case Moments() if not self.budget and self._layout != FLOWS:
                rows = self._rows(query)
                benign = rows.take(rows.labels == 0).sample(query.max_rows, rng)
                return Contribution(query.pack({"moments": moments(query.schema, benign.cells)}))
            case Evaluate():
                return self._evaluate(query, task.model, rng)
        return None

    def _rows(self, query: Query, *, held: bool = False) -> Rows:
        """The rows whose budget covers the query, with labels as indexes into its classes."""
        cells, indexes = self._held_out if held else self._training
        rows = Rows(cells, label_indexes(self._names, query.classes)[indexes])
        if self.budget:
            share, features = query.privacy_share, 2 if query.layout == FLOWS else 1
            return rows.take(self.budget.spend(self._fingerprints, share, features=features))
        return rows

    def _rows_to_learn(self, query: Query, rng: np.random.Generator) -> Rows:
        rows = self._rows(query)
        if self.budget or self._layout != FLOWS:  # a budget is charged for one copy of each row
            return rows
        return with_taught(rows, self._answered, rng)

    @cached_property
    def _own_ranks(self) -> Ranks:
        return Ranks(self._layout, histograms(self._training.cells[:, : self._own_columns]))

    def _histograms(self, query: Query, counts: dict[str, Any]) -> Contribution:
        counts = counts | {"sources": self._sources}
        if self.budget:
            noise = self.budget.accountant.multiplier(query.privacy_share)
            return Contribution(query.pack_privately(counts, noise))
        return Contribution(query.pack(counts))

    def _census(self, query: Census, rng: np.random.Generator) -> Contribution:
        rows, count = self._rows_to_learn(query, rng), len(query.classes)
        counts = {
            "classes": np.bincount(rows.sample(query.max_rows, rng).labels, minlength=count),
            "taught": np.isin(np.arange(count), rows.labels[is_known_attack(rows)]),
        }
        return self._histograms(query, counts)

    def _survey(self, query: Survey, rng: np.random.Generator) -> Contribution:
        cells, labels = self._rows(query).sample(query.max_rows, rng)
        own = cells[:, : self._own_columns]
        counts = {
            "cells": [histograms(own[labels == 0]), histograms(own[labels > 0])],
            "classes": np.bincount(labels, minlength=len(query.classes)),
        }
        return self._histograms(query, counts)

    def _train(self, query: Train, task: Task, rng: np.random.Generator) -> Contribution:
        schema, local, model = query.schema, query.local, task.model
        check_schema(schema, self._layout)
        if self.budget:
            # Dropout's masks depend on batch position, so one row would change the others'.
            schema = replace(schema, architecture=replace(schema.architecture, dropout=0.0))
        encoder, network = encoder_for(schema), network_for(schema, len(query.classes))
        if len(model) != 2 * network.size:
            raise ProtocolError("the task's weights do not fit its schema and classes")
        start = np.frombuffer(model, "<f2").astype(np.float32)
        if not np.isfinite(start).all():
            raise ProtocolError("the task's weights hold NaN or infinity")
        if self.site_budget:
            self.site_budget.spend(task.noise)
        rows = self._rows_to_learn(query, rng)
        class_weights = np.array(query.class_weights, np.float32)
        masses = np.bincount(rows.labels, minlength=len(class_weights)) * class_weights

        counts: dict[str, Any] = {"weight": FIXED_POINT, "loss": 0, "confusion": np.zeros(4)}
        private = perturber = shaper = None
        if self.budget:
            # From the fleet's mean, because this gateway's own number of rows is private too.
            rate = min(local.batch_size / query.reference_rows, 1)
            noise = self.budget.accountant.multiplier(
                query.privacy_share, sampling_rate=rate, steps=local.steps
            )
            private = PrivateSteps(sampling_rate=rate, multiplier=noise)
        elif query.adversarial:
            ranks = ranks_from(self._layout, query.ranks) if query.ranks else self._own_ranks
            perturber = Perturber(network, encoder, ranks, query.adversarial)
            shaper = Shaper(self._layout)
        if not (self.budget or self.site_budget):
            held = self._rows(query, held=True).sample(query.max_rows, rng)
            blocks = map(encoder.encode, in_blocks(held.cells))
            logits = np.concatenate([network.logits(start, block)[:, 0] for block in blocks])
            attack = held.labels > 0
            losses = np.logaddexp(0, np.where(attack, -logits, logits)).clip(max=MAX_LOSS)
            weight = min(masses.sum() / query.reference_rows, MAX_WEIGHT)
            counts = {
                # Never 0, or a large `reference_rows` would leave only the largest site in a sum.
                "weight": max(round(FIXED_POINT * weight), 1),
                "loss": FIXED_POINT * losses.sum(),
                "confusion": cross_counts(attack, logits >= 0, (2, 2)),
            }
        # With a budget, the site's shares of the classes are private too.
        if isinstance(network, Compact) and not self.budget:
            start = network.with_priors(start, *_class_shares(class_weights, masses))
            if self._layout == FLOWS and is_known_attack(self._rows(query))[self._answered].any():
                local = teaching_pace(local)
        trained = train_locally(
            network,
            start,
            encoder,
            rows,
            class_weights=class_weights,
            settings=local,
            rng=rng,
            private=private,
            perturber=perturber,
            shaper=shaper,
            clipped=isinstance(network, Compact),
        )
        update = (trained - start) * (counts["weight"] / FIXED_POINT)
        if self.site_budget and not np.isfinite(update).all():
            update[:] = 0  # noise would not hide a refusal
        return Contribution(query.pack(counts), update)

    def _evaluate(self, query: Evaluate, model: bytes, rng: np.random.Generator) -> Contribution:
        scorer = query.candidate(model)
        baseline = query.scorer(query.baseline) if query.baseline else None
        rows = self._rows(query, held=not self.budget).sample(query.max_rows, rng)
        run = outputs_one_by_one if self.budget else Scorer.outputs
        outputs = run(scorer, rows.cells)
        counts = {
            "outputs": output_counts(rows, outputs),
            "baseline_outputs": np.zeros((2, 256), np.int64),
        }
        if baseline:
            counts["baseline_outputs"] = output_counts(rows, run(baseline, rows.cells))
        if not self.budget:
            predicted, classes = scorer.classify(outputs), len(query.classes)
            alerts = rows.take(predicted > 0).sample(query.max_explained, rng)
            counts["confusion"] = cross_counts(rows.labels, predicted, (classes, classes))
            counts |= explained(scorer, alerts.cells)
        return self._histograms(query, counts)


def _class_shares(class_weights: Floats, masses: Floats) -> tuple[Floats, Floats]:
    """The fleet's weighted shares of the classes, and one site's.

    A site that starts from its own class priors spends its steps on separating the classes, and not
    on learning which it holds (logit adjustment; Menon et al., 2021).
    """
    # A class's weight is the inverse root of its size, so its weighted size is the inverse of that.
    usual = (1 / class_weights) / (1 / class_weights).sum()
    own = masses / masses.sum() if masses.any() else usual
    return usual, (1 - _FLEET_PRIOR_WEIGHT) * own + _FLEET_PRIOR_WEIGHT * usual


def output_counts(rows: Rows, outputs: NDArray[np.int8]) -> NDArray[np.int64]:
    """(2, 256): benign and attack rows, by the byte of the graph's first output."""
    return cross_counts(rows.labels > 0, outputs[:, 0].view(np.uint8), (2, 256))


class Unobserved:
    """A uniform sample of the traffic since the last observe task. It is thread-safe.

    It lives in memory and is emptied by each answer, so no flow is observed twice. With
    `epsilon`, an answer costs the share that every row sets aside for it.
    """

    def __init__(self, *, min_rows: int = 10, epsilon: float | None = None) -> None:
        self._min_rows = min_rows
        self._multiplier = (
            Accountant(epsilon).multiplier(OBSERVED_SHARE) if epsilon is not None else 0.0
        )
        self._lock = threading.Lock()
        self._cells: Cells = np.empty((0, 0), np.uint16)
        self._seen = 0

    def add(self, cells: Cells) -> None:
        """Offer a batch's `Features.cells`, as the fleet's release extracted them."""
        with self._lock:
            if cells.shape[1] != self._cells.shape[1]:
                self._cells, self._seen = np.empty((SAMPLE_ROWS, cells.shape[1]), np.uint16), 0
            # Vitter's algorithm R.
            turn = np.arange(self._seen, self._seen + len(cells))
            drawn = ((1 - uniform(len(turn))) * (turn + 1)).astype(np.intp)
            places = np.where(turn < SAMPLE_ROWS, turn, drawn)
            kept = places < SAMPLE_ROWS
            self._cells[places[kept]] = cells[kept]
            self._seen += len(cells)

    def work(self, task: Task) -> Contribution | None:
        """Answer an observe task, or decline it with None where there is too little traffic."""
        query = read_query(task)
        if not isinstance(query, Observe):
            raise ProtocolError(f"a {query.kind} task cannot be answered from traffic")
        scorer = query.candidate(task.model)
        with self._lock:
            # With `epsilon`, declining would tell how many rows there are.
            if self._seen < self._min_rows and not self._multiplier:
                return None
            chosen = uniform(min(self._seen, SAMPLE_ROWS)).argsort()[: query.max_rows]
            cells, self._seen = self._cells[chosen], 0
        if cells.shape[1] < (width := len(columns_of(query.layout))):
            cells = np.empty((0, width), np.uint16)  # none came, or none of this layout
        outputs = outputs_one_by_one(scorer, cells) if self._multiplier else scorer.outputs(cells)
        actions = Costs().decide(scorer.probabilities[outputs[:, 0]])
        counts = {
            "features": [_binned(cells, encoding) for encoding in scorer.features.values()],
            "outputs": np.bincount(outputs[:, 0].view(np.uint8), minlength=256),
            "actions": np.bincount(actions, minlength=len(ACTIONS)),
        }
        if self._multiplier:
            return Contribution(query.pack_privately(counts, self._multiplier))
        alerts = cells[scorer.classify(outputs) > 0][: query.max_explained]
        return Contribution(query.pack(counts | explained(scorer, alerts)))


def explained(scorer: Scorer, alerts: Cells) -> Counts:
    """Histograms of the alerts' faithfulness, and of the ranks that each feature held."""
    attributions = [scorer.attribute(row) for row in alerts]
    ranks = np.zeros((len(scorer.features), TOP), np.int64)
    for attribution in attributions:
        top = attribution.order[:TOP]
        ranks[top, np.arange(len(top))] += 1
    faithfulness = [attribution.faithfulness for attribution in attributions]
    return {
        "faithfulness": np.histogram(faithfulness, FAITHFULNESS_BINS, (0, 1))[0],
        "ranks": ranks,
    }


def _binned(cells: Cells, encoding: Encoding) -> NDArray[np.int64]:
    """Rows between each two of a number's edges, or with each of a category's flags."""
    column = cells[:, encoding.column]
    if encoding.edges:
        bins = np.searchsorted(encoding.edges, column, "right")
    else:
        bins = (column[:, None] == encoding.flags) @ np.arange(1, len(encoding.flags) + 1)
    return np.bincount(bins.clip(max=DRIFT_BINS - 1), minlength=DRIFT_BINS)
