"""Gives weight to the few rows that people have labelled, so that a fleet learns from them."""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_sdk.devices.measures import MEASURES
from edge_sdk.features import grid
from edge_sdk.features.extract import Column, columns_of
from edge_sdk.features.grid import Cells
from edge_sdk.flows.layout import FLOWS
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.learn.rows import Rows

_COLUMNS = columns_of(FLOWS)
_STANDING = _COLUMNS.index(Column("standing", "text"))
_NUMBERS = [index for index, column in enumerate(_COLUMNS) if column.kind == "number"]
_OWN = [index for index in _NUMBERS if _COLUMNS[index].name not in MEASURES]  # to the flow alone

_SHARE = 0.25  # of a site's rows
_ANSWER_REPEATS, _KNOWN_ATTACK_COPIES = 50, 500  # at most, of each row
_JITTER = 0.3  # of a copy's numbers' logarithms
_TELLING_FEATURES = 8
_SWAPPED_IF_TELLING = 0.2
_RATE_FACTOR, _LEAST_BATCH = 3, 256


def is_known_attack(rows: Rows) -> NDArray[np.bool_]:
    """Attacks on a device's known behaviour. No generated attack is one."""
    return _is_known(rows) & (rows.labels > 0)


def with_taught(rows: Rows, answered: NDArray[np.bool_], rng: np.random.Generator) -> Rows:
    """Canonical rows, with repeats of the `answered` ones and varied copies of known attacks."""
    room, known = int(_SHARE * len(rows.labels)), is_known_attack(rows)
    (answers,), (attacks,) = (answered & ~known).nonzero(), known.nonzero()
    parts = [rows]
    if len(answers):
        parts.append(rows.take(answers.repeat(min(room // len(answers), _ANSWER_REPEATS))))
    count = min(room - len(attacks), _KNOWN_ATTACK_COPIES * len(attacks))
    if count > 0 and len(usual := rows.cells[_is_known(rows) & ~known]):
        cells, labels = rows.take(rng.choice(attacks, count))
        parts.append(Rows(_varied(cells, usual, rng), labels))
    return Rows(*map(np.concatenate, zip(*parts, strict=True))) if parts[1:] else rows


def teaching_pace(local: LocalTraining) -> LocalTraining:
    """The settings of a site whose answers include known attacks.

    At a late round's low rate, its steps would only raise every score, and the other sites would
    undo that. Longer and less noisy ones find what sets the attacks apart.
    """
    rate = max(min(_RATE_FACTOR * local.rate, LocalTraining().rate), local.rate)
    return replace(local, rate=rate, batch_size=max(local.batch_size, _LEAST_BATCH))


def _likeness(attacks: Cells, usual: Cells) -> NDArray[np.float64]:
    """For each cell, the share of usual rows that have that word, or a number as far out."""
    counts = np.empty(attacks.shape)
    for column, ordered in enumerate(np.sort(usual, axis=0).T):
        below, up_to = (ordered.searchsorted(attacks[:, column], it) for it in ("left", "right"))
        as_far_out = np.minimum(up_to, len(usual) - below)
        counts[:, column] = as_far_out if column in _NUMBERS else up_to - below
    return counts / len(usual)


def _varied(cells: Cells, usual: Cells, rng: np.random.Generator) -> Cells:
    """Exact copies would teach the victim's own service and rates, which other sites lack.

    So a copy's numbers move a little, and it takes from none to all of its context from a usual
    row, though seldom the features that set it apart.
    """
    is_telling = _likeness(cells, usual).argsort(1).argsort(1) < _TELLING_FEATURES
    values = grid.VALUES[cells[:, _NUMBERS]]
    moved = np.where(values == 1, values, values * rng.lognormal(0, _JITTER, values.shape))
    cells[:, _NUMBERS] = grid.number_cells(np.ascontiguousarray(moved))
    swapped = np.where(is_telling, _SWAPPED_IF_TELLING, 1) * rng.random((len(cells), 1))
    swapped[:, _OWN] = 0
    others = usual[rng.integers(len(usual), size=len(cells))]
    return np.where(rng.random(cells.shape) < swapped, others, cells)


def _is_known(rows: Rows) -> NDArray[np.bool_]:
    return np.asarray(rows.cells[:, _STANDING] == grid.text_cell("known"))
