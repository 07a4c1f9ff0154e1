"""Runs a gateway's detectors, the fleet's and its own, on one stream. The higher `p` counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.detector import Detector, Explanation
from edge_sdk.detect.scorer import likeliest_attack
from edge_sdk.errors import BundleError
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.context import FlowContext
from edge_sdk.features.extract import Extractor, Features
from edge_sdk.flows.layout import FLOWS, Batch


def check_reads_flows(detector: Detector) -> Detector:
    if detector.layout != FLOWS:
        raise BundleError(
            f"this detector reads a table ({detector.layout.name}), not a sensor's flows:"
            " use it with `fedward score`"
        )
    return detector


class EnsembleScores:
    """The detectors' combined scores for one batch. With no detector, `p` is 0."""

    def __init__(self, detectors: Sequence[Detector], features: Features) -> None:
        self.cells = features.cells
        self._verdicts = [(detector, detector.judge(features)) for detector in detectors]
        self.p: NDArray[np.float64] = np.zeros(len(self.cells))
        self.novel = np.zeros(len(self.cells), bool)
        for _, verdicts in self._verdicts:
            self.p = np.maximum(self.p, verdicts.p)
            self.novel |= verdicts.novel

    def attacks(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        """The likeliest class of attack for these rows, however unlikely an attack is."""
        names = np.empty(len(rows), object)
        for detector, verdicts in reversed(self._verdicts):
            highest = verdicts.p[rows] == self.p[rows]
            classes = np.array(detector.scorer.model.classes, object)
            names[highest] = classes[likeliest_attack(verdicts.outputs[rows[highest]])]
        return names

    def explain(self, row: int) -> tuple[Explanation, bool]:
        """The explanation by the detector with the higher `p`, and whether it is faithful."""
        detector, verdicts = max(self._verdicts, key=lambda pair: pair[1].p[row])
        explanation = detector.explain(verdicts, row)
        return explanation, explanation.faithfulness >= detector.scorer.model.faithfulness_floor


class Ensemble:
    """Extracts features once for all detectors. Call `score` from one thread.

    Attributes:
        detectors: Any thread may replace it; the next batch goes to the new ones. All but the
            first must be `compact`, whose cells are a prefix of every other architecture's.
    """

    def __init__(self, detectors: Mapping[str, Detector]) -> None:
        self.detectors = detectors
        self._architecture = Architecture()
        self._extractor = Extractor(FLOWS)

    @property
    def context(self) -> FlowContext:
        assert isinstance(self._extractor.context, FlowContext)
        return self._extractor.context

    def score(self, batch: Batch) -> EnsembleScores:
        detectors = list(self.detectors.values())
        if detectors and detectors[0].scorer.model.schema.architecture != self._architecture:
            self._architecture = detectors[0].scorer.model.schema.architecture
            previous, self._extractor = self._extractor, Extractor(FLOWS, self._architecture)
            self._extractor.continue_from(previous)
        return EnsembleScores(detectors, self._extractor.extract(batch))
