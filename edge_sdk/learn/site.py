"""Computes a gateway's answers to the fleet's queries, from rows that never leave it."""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_sdk.detect.metrics import cross_counts
from edge_sdk.detect.novelty import moments
from edge_sdk.detect.scorer import Scorer
from edge_sdk.errors import ProtocolError
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import Cells
from edge_sdk.features.schema import histograms
from edge_sdk.flows.layout import FLOWS, Layout
from edge_sdk.learn.adversarial import Perturber, Ranks, ranks_from
from edge_sdk.learn.counting import explained, output_counts
from edge_sdk.learn.fedprox import PrivateSteps, train_locally
from edge_sdk.learn.isolation import check_schema, outputs_one_by_one
from edge_sdk.learn.queries import (
    FIXED_POINT,
    MAX_LOSS,
    MAX_WEIGHT,
    Census,
    Evaluate,
    Moments,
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
from edge_sdk.privacy.budget import RowBudget, SiteBudget
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.trust.secure_random import secret_rng

HELD_OUT_SHARE = 0.1
_FLEET_PRIOR_WEIGHT = 0.05  # in a site's shares of the classes, so that none is zero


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
