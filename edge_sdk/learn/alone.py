"""Learns a detector from one site's ordinary traffic, with no labels and no fleet."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.novelty import Distance, fit_novelty, moments
from edge_sdk.detect.scorer import Scorer
from edge_sdk.errors import InputError
from edge_sdk.flows.batches import select
from edge_sdk.flows.layout import BENIGN, Batch
from edge_sdk.learn.screening import Suspect, screen
from edge_sdk.learn.thresholds import PASSED_SHARE, pinned_calibration
from edge_sdk.learn.unlabelled import (
    MIN_FLOWS,
    TrainingRows,
    cells_of,
    fit,
    require_enough_flows,
    training_rows,
)

_EARLIER_SHARE = 0.7  # of each run; the rest stands for traffic yet to come
_ANSWER_REPEATS = 50  # at most
_ANSWER_ROWS = 10_000


class Learned(NamedTuple):
    model: Model
    flows: int  # the number taken as ordinary
    set_aside: list[Suspect]


def learn(
    runs: Sequence[Batch],
    *,
    labelled: TrainingRows | None = None,
    fleet: Model | None = None,
    trusted: Collection[str] = (),
    seed: int = 0,
) -> Learned:
    """Screen the traffic, train on it among generated attacks, and set the thresholds.

    Args:
        runs: Stretches of canonical flows, each unbroken and in the order that it came.
        labelled: Rows that analysts have labelled.
        fleet: The fleet's detector of canonical flows, to help with screening.
        trusted: Hosts whose flows screening must keep.

    Raises:
        InputError: There are too few flows, or too few that look ordinary.
    """
    require_enough_flows(runs)
    ordinary, set_aside = screen(runs, fleet=fleet, trusted=trusted)
    flows = sum(len(run["ts"]) for run in ordinary)
    if flows < MIN_FLOWS:
        worst = set_aside[0]
        raise InputError(
            f"nearly all of this traffic looks like an attack ({worst.looks_like} from"
            f" {worst.host}): learn from other traffic, or trust that host"
        )
    return Learned(take_as_ordinary(ordinary, labelled, seed=seed), flows, set_aside)


def take_as_ordinary(
    runs: Sequence[Batch], labelled: TrainingRows | None = None, *, seed: int = 0
) -> Model:
    """As `learn`, but with no screening."""
    runs = [run for run in runs if len(run["ts"])]
    model = _fit(runs, labelled, seed)
    # A second model, trained on the earlier flows only, shows how unseen traffic will score.
    cuts = [max(round(_EARLIER_SHARE * len(run["ts"])), MIN_FLOWS) for run in runs]
    earlier = [select(run, slice(cut)) for run, cut in zip(runs, cuts, strict=True)]
    later = np.vstack([cells_of(run)[cut:] for run, cut in zip(runs, cuts, strict=True)])
    validation = _fit(earlier, labelled, seed)
    assert model.novelty
    assert validation.novelty
    outputs = np.bincount(Scorer(validation).outputs(later)[:, 0].view(np.uint8), minlength=256)
    distances = np.append(Distance(validation.schema, validation.novelty)(later), 0)
    furthest = float(np.quantile(distances, PASSED_SHARE, method="higher"))
    novelty = replace(model.novelty, threshold=max(model.novelty.threshold, furthest))
    return replace(model, calibration=pinned_calibration(outputs), novelty=novelty)


def _fit(runs: Sequence[Batch], answers: TrainingRows | None, seed: int) -> Model:
    rows = training_rows(runs, seed=seed)
    if answers and len(answers.labels):
        # Repeat the analysts' few rows, or the generated rows would outweigh them.
        repeats = np.clip(_ANSWER_ROWS // len(answers.labels), 1, _ANSWER_REPEATS)
        pairs = zip(rows, answers, strict=True)
        rows = TrainingRows(
            *(np.concatenate([made, given.repeat(repeats, 0)]) for made, given in pairs)
        )
    model = fit(rows, seed=seed)
    summed = moments(model.schema, rows.cells[rows.labels == BENIGN])
    return replace(model, novelty=fit_novelty(model.schema, summed))
