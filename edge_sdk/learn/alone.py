"""Learns a baseline and a detector from one site's ordinary traffic, with no labels or fleet."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from edge_sdk.detect.bundle import Model
from edge_sdk.devices.addresses import PRIVATE_NETWORKS
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.findings import Suspect
from edge_sdk.devices.stored import encode_baseline
from edge_sdk.errors import InputError
from edge_sdk.flows.announcements import Announcement
from edge_sdk.flows.batches import chunks
from edge_sdk.flows.layout import Batch
from edge_sdk.learn.screening import screen
from edge_sdk.learn.thresholds import calibration_from
from edge_sdk.learn.unlabelled import (
    GENERATED,
    MIN_FLOWS,
    TrainingRows,
    fit,
    one_stream,
    require_enough_flows,
    training_rows,
)

_ANSWER_REPEATS = 50  # at most
_ANSWER_ROWS = 10_000


class Learned(NamedTuple):
    model: Model
    flows: int  # that it took as ordinary
    set_aside: list[Suspect]


def learn(
    runs: Sequence[Batch],
    *,
    labelled: TrainingRows | None = None,
    fleet: Model | None = None,
    trusted: Collection[str] = (),
    seed: int = 0,
    baseline: Baseline | None = None,
    announcements: Sequence[Announcement] = (),
) -> Learned:
    """Screen the traffic, learn each device's baseline, and train among generated attacks.

    Args:
        runs: Stretches of canonical flows, each unbroken and in the order that it came.
        labelled: Rows that analysts have answered for.
        fleet: The fleet's detector of canonical flows, to help with screening.
        trusted: Hosts whose flows screening must keep.
        baseline: An empty one to fill, if it needs the site's settings.
        announcements: What the devices said of themselves meanwhile.

    Raises:
        InputError: There are too few flows, or too few that look ordinary.
    """
    require_enough_flows(runs)
    baseline = baseline or Baseline()
    learn_baseline(baseline, runs, announcements)

    home_networks = baseline.catalogue.home.networks
    ordinary, set_aside = screen(runs, fleet=fleet, trusted=trusted, home_networks=home_networks)
    flows = sum(len(run["ts"]) for run in ordinary)
    if flows < MIN_FLOWS:
        worst = set_aside[0]
        raise InputError(
            f"nearly all of this traffic looks like an attack ({worst.looks_like} from"
            f" {worst.host}): learn from other traffic, or trust that host"
        )
    for suspect in set_aside:
        baseline.add_finding(suspect)
    model = take_as_ordinary(ordinary, labelled, seed=seed, home_networks=home_networks)
    return Learned(replace(model, baseline=encode_baseline(baseline)), flows, set_aside)


def learn_baseline(
    baseline: Baseline, runs: Sequence[Batch], announcements: Sequence[Announcement]
) -> None:
    """Fill an empty baseline from all of this traffic."""
    period_s = baseline.learn_without_end()
    waiting = deque(sorted(announcements, key=lambda each: each.ts))
    for chunk in chunks(one_stream(runs)) if runs else ():
        reached = chunk["ts"].max()
        while waiting and waiting[0].ts <= reached:
            baseline.observe(waiting.popleft())
        baseline.assess(chunk)
    for announcement in waiting:
        baseline.observe(announcement)
    baseline.observer.catch_up(baseline.clock)
    baseline.end_learning(period_s)


def take_as_ordinary(
    runs: Sequence[Batch],
    labelled: TrainingRows | None = None,
    *,
    seed: int = 0,
    home_networks: Sequence[str] = PRIVATE_NETWORKS,
) -> Model:
    """A calibrated detector, with no screening and no baseline."""
    rows, generated = training_rows(runs, seed=seed, home_networks=home_networks), GENERATED
    if labelled and len(labelled.labels):
        # An analyst's few rows would be lost among so many.
        repeats = np.clip(_ANSWER_ROWS // len(labelled.labels), 1, _ANSWER_REPEATS)
        pairs = zip(rows, labelled, strict=True)
        rows = TrainingRows(*(np.concatenate([a, given.repeat(repeats, 0)]) for a, given in pairs))
        generated = tuple(name for name in GENERATED if name not in set(labelled.labels.tolist()))
    return replace(fit(rows, seed=seed), calibration=calibration_from(), generated=generated)
