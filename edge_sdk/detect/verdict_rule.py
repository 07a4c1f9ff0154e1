"""Turns the graph's outputs into verdicts, given how each row stands against what is usual."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import ACTIONS, ALERT, PASS, REFER, Costs
from edge_sdk.devices.baseline import Assessment
from edge_sdk.devices.behaviours import Standing, is_novel

Entries = tuple[NDArray[np.float64], NDArray[Any], NDArray[Any], NDArray[np.bool_]]
"""Each row's `p`, class, action and whether it is novel."""

# A row's case is its `Standing`, or this: its device is being learned, and its type does the same.
_EXPECTED = len(Standing)
_FAMILIAR, _NEW, _PLAIN = int(Standing.KNOWN), int(Standing.NEW), int(Standing.UNJUDGED)
_BYTES = 256
_REMEMBERED = 512  # verdicts on single flows


class VerdictRule:
    """Holds every verdict, by case, by whether the likeliest attack is generated, and by output."""

    def __init__(self, model: Model, probabilities: NDArray[np.float64], costs: Costs) -> None:
        shape = _EXPECTED + 1, 2, _BYTES
        muted, novel = np.zeros(shape, bool), np.zeros(shape, bool)
        muted[[Standing.KNOWN, Standing.FINDING], 1] = True
        # What is common in the fleet needs no referral, but may still be an intrusion.
        muted[_EXPECTED, 1] = costs.decide(probabilities) != ALERT
        novel[:_EXPECTED][is_novel(np.arange(_EXPECTED, dtype=np.uint8))] = True
        self._novel = novel.ravel()
        self._p = np.where(muted, probabilities[np.iinfo(np.int8).min], probabilities).ravel()
        actions = costs.decide(self._p)
        actions[self._novel & (actions == PASS)] = REFER
        self._actions = np.array(ACTIONS, object)[actions]

        benign, *attacks = model.classes
        self._classes = np.array([benign, *attacks], object)
        self._is_attack = self._p >= 0.5
        self._starts = _BYTES * np.array([each in model.generated for each in attacks], np.intp)
        self._of_one: dict[tuple[int, int, int], Entries] = {}

    def for_flows(self, outputs: NDArray[np.int8], assessment: Assessment) -> Entries:
        standing, familiar = assessment.standing, assessment.familiar
        expected = assessment.measured.expected
        if len(outputs) != 1:
            cases = np.where(familiar, _FAMILIAR, np.where(expected, _EXPECTED, standing))
            return self._look_up(outputs, cases)
        # Remembering a single flow's entries takes a fraction of the time of looking them up.
        case = _FAMILIAR if familiar.item() else _EXPECTED if expected.item() else standing.item()
        odds, *scores = outputs.tolist()[0]
        key = case, odds, scores.index(max(scores))
        if key not in self._of_one:
            if len(self._of_one) == _REMEMBERED:
                self._of_one.clear()
            self._of_one[key] = self._look_up(outputs, np.array([case]))
        p, classes, actions, novel = self._of_one[key]
        return p.copy(), classes.copy(), actions.copy(), novel.copy()

    def for_rows(self, outputs: NDArray[np.int8], novel: NDArray[np.bool_] | bool) -> Entries:
        """For a table's rows, which belong to no device."""
        return self._look_up(outputs, np.where(novel, _NEW, _PLAIN))

    def _look_up(self, outputs: NDArray[np.int8], cases: NDArray[Any]) -> Entries:
        attacks = outputs[:, 1:].argmax(1)
        places = self._starts.take(attacks)
        places += 2 * _BYTES * cases.astype(np.intp)
        places += outputs[:, 0].view(np.uint8)
        classes = self._classes.take((attacks + 1) * self._is_attack.take(places))
        return self._p.take(places), classes, self._actions.take(places), self._novel.take(places)
