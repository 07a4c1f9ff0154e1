"""Gives weight to the few rows that people have labelled, so that a fleet learns from them."""

from __future__ import annotations  # or they would load numpy.random into an idle gateway

import numpy as np
from numpy.typing import NDArray

from edge_sdk.features import grid
from edge_sdk.features.extract import Column, columns_of
from edge_sdk.features.grid import Cells
from edge_sdk.flows.layout import FLOWS
from edge_sdk.learn.rows import Rows

_COLUMNS = columns_of(FLOWS)
_STANDING = _COLUMNS.index(Column("standing", "text"))
_NUMBERS = [index for index, column in enumerate(_COLUMNS) if column.kind == "number"]

_SHARE = 0.25  # of a site's rows
_ANSWER_REPEATS, _KNOWN_ATTACK_COPIES = 50, 500  # at most, of each row
_TELLING_FEATURES, _SWAPPED_IF_USUAL = 8, 0.6
_SWAPPED_SHARE, _JITTER = 0.15, 0.3  # of a copy's features; of its numbers' logarithms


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
    if (count := min(room - len(attacks), _KNOWN_ATTACK_COPIES * len(attacks))) > 0:
        usual = rows.take(_is_known(rows) & ~known)
        parts.append(_varied(rows.take(rng.choice(attacks, count)), usual, rng))
    return Rows(*map(np.concatenate, zip(*parts, strict=True))) if parts[1:] else rows


def _varied(copies: Rows, usual: Rows, rng: np.random.Generator) -> Rows:
    """Exact copies would teach the victim's own service and rates, which other sites lack.

    So a copy's numbers move a little, and it takes some features from a benign row: most often
    those in which the attack is like benign rows, and so seldom those that set it apart.
    """
    cells = copies.cells
    if len(usual.labels):
        others = usual.cells[rng.integers(len(usual.labels), size=len(cells))]
        is_swapped = rng.random(cells.shape) < _swapped_shares(cells, others)
    values = grid.VALUES[cells[:, _NUMBERS]]
    moved = np.where(values == 1, values, values * rng.lognormal(0, _JITTER, values.shape))
    cells[:, _NUMBERS] = grid.number_cells(np.ascontiguousarray(moved))
    if len(usual.labels):
        cells = np.where(is_swapped, others, cells)
    return Rows(cells, copies.labels)


def _swapped_shares(attacks: Cells, benign: Cells) -> NDArray[np.float64]:
    """For each cell of the attacks, by the share of benign rows that are as far out."""
    rarity = np.empty(attacks.shape)
    for column, ordered in enumerate(np.sort(benign, axis=0).T):
        below, up_to = (ordered.searchsorted(attacks[:, column], it) for it in ("left", "right"))
        as_far_out = np.minimum(up_to, len(ordered) - below) if column in _NUMBERS else up_to - below
        rarity[:, column] = as_far_out / len(ordered)
    is_telling = rarity.argsort(1).argsort(1) < _TELLING_FEATURES
    return np.where(is_telling, _SWAPPED_SHARE, _SWAPPED_IF_USUAL)


def _is_known(rows: Rows) -> NDArray[np.bool_]:
    return np.asarray(rows.cells[:, _STANDING] == grid.text_cell("known"))
