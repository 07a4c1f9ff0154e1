"""Runs a gateway's detectors, the fleet's and its own, on one stream. The higher `p` counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.detector import Detector, Verdicts, baseline_in
from edge_sdk.detect.reasons import Explanation
from edge_sdk.detect.scorer import likeliest_attack
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import is_novel
from edge_sdk.errors import BundleError
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.context import FlowContext
from edge_sdk.features.device_context import DeviceContext
from edge_sdk.features.extract import Extractor, Features
from edge_sdk.features.grid import Cells
from edge_sdk.features.habits import Habits
from edge_sdk.flows.batches import text_column
from edge_sdk.flows.layout import BENIGN, FLOWS, FLOWS_1, Batch, Layout


def check_reads_flows(detector: Detector) -> Detector:
    if detector.layout.name != FLOWS.name:
        raise BundleError(
            f"this detector reads a table ({detector.layout.name}), not a sensor's flows:"
            " use it with `fedward score`"
        )
    return detector


class EnsembleScores:
    """The detectors' combined scores for one batch. With no detector, `p` is 0.

    Attributes:
        cells: The flows' cells in the current layout, whichever the detectors read.
        assessment: The flows against their devices' baselines.
    """

    def __init__(
        self, features: Features, verdicts: Sequence[tuple[Detector, Verdicts]], baseline: Baseline
    ) -> None:
        assert features.assessment
        self.baseline = baseline
        self.cells, self.assessment, self._verdicts = features.cells, features.assessment, verdicts
        self.p: NDArray[np.float64] = np.zeros(len(self.cells))
        self.novel = is_novel(self.assessment.standing)
        for _, each in verdicts:
            self.p = np.maximum(self.p, each.p)
            self.novel |= each.novel

    @property
    def first_cells(self) -> Cells:
        """The cells that the first detector read."""
        return self._verdicts[0][1].features.cells if self._verdicts else self.cells

    def attacks(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        """The likeliest class of attack for these rows, however unlikely an attack is."""
        names = text_column(BENIGN, len(rows))
        for detector, verdicts in reversed(self._verdicts):
            highest = verdicts.p[rows] == self.p[rows]
            classes = np.array(detector.scorer.model.classes, object)
            names[highest] = classes[likeliest_attack(verdicts.outputs[rows[highest]])]
        return names

    def explain(self, row: int) -> tuple[Explanation, bool]:
        """The explanation by the detector with the higher `p`, and whether it is faithful."""
        detector, verdicts = max(self._verdicts, key=lambda pair: pair[1].p[row])
        explanation, model = detector.explain(verdicts, row), detector.scorer.model
        # A floor that was fitted to generated attacks says nothing of those that people labelled.
        attack = model.classes[likeliest_attack(verdicts.outputs[[row]]).item()]
        is_labelled = bool(model.generated) and attack not in model.generated
        return explanation, is_labelled or explanation.faithfulness >= model.faithfulness_floor


class Ensemble:
    """Extracts features once for all detectors. Call `score` from one thread.

    Args:
        baseline: By default, the one in a detector's bundle, or else an empty one.

    Attributes:
        detectors: Any thread may replace it; the next batch goes to the new ones. Of one layout,
            all but the first must be `compact`, whose cells begin every other architecture's.
        habits: What bundles of version 0.1 remember in place of the baseline.
    """

    def __init__(self, detectors: Mapping[str, Detector], baseline: Baseline | None = None) -> None:
        self.detectors = detectors
        self.baseline = baseline or self.bundled_baseline() or Baseline()
        self.habits: Habits | None = None
        self._extractors: dict[Layout, tuple[Architecture, Extractor]] = {}

    @property
    def reads_habits(self) -> bool:
        return any(each.layout == FLOWS_1 for each in self.detectors.values())

    def bundled_baseline(self) -> Baseline | None:
        stored = (baseline_in(each.scorer.model) for each in self.detectors.values())
        return next(filter(None, stored), None)

    def score(self, batch: Batch) -> EnsembleScores:
        detectors = list(self.detectors.values())
        wanted = {FLOWS: Architecture()}
        for detector in reversed(detectors):
            wanted[detector.layout] = detector.scorer.model.schema.architecture
        features = {
            layout: self._extractor(layout, architecture).extract(batch)
            for layout, architecture in wanted.items()
        }
        verdicts = [(each, each.judge(features[each.layout])) for each in detectors]
        return EnsembleScores(features[FLOWS], verdicts, self.baseline)

    def _extractor(self, layout: Layout, architecture: Architecture) -> Extractor:
        if layout not in self._extractors or self._extractors[layout][0] != architecture:
            self._extractors[layout] = architecture, Extractor(layout, architecture, self.baseline)
        extractor = self._extractors[layout][1]
        if isinstance(context := extractor.context, DeviceContext):
            context.baseline = self.baseline
        elif isinstance(context, FlowContext):
            context.habits = self.habits = self.habits or context.habits
        return extractor
