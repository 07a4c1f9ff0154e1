"""The detector that firmware embeds: batches in, verdicts and explanations out."""

import threading
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import Costs
from edge_sdk.detect.novelty import Distance
from edge_sdk.detect.reasons import Explanation, Reason
from edge_sdk.detect.scorer import TOP, Scorer
from edge_sdk.detect.verdict_rule import VerdictRule
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.stored import decode_baseline, encode_baseline
from edge_sdk.errors import BundleError, InputError
from edge_sdk.features.context import FlowContext
from edge_sdk.features.device_context import DeviceContext
from edge_sdk.features.extract import Extractor, Features
from edge_sdk.features.habits import Habits, decode_habits
from edge_sdk.flows.announcements import Announcement
from edge_sdk.flows.layout import Batch
from edge_sdk.trust.bundle_file import open_release

MAX_BUNDLE_BYTES = 32 << 20


@dataclass(slots=True)
class Verdicts:
    """One entry for each row of a batch.

    Attributes:
        p: The calibrated probability of an attack.
        classes: The likeliest class of attack where `p` is at least .5, else `benign`.
        actions: `benign`, `intrusion` or `refer`, by the cost rule.
        novel: Whether the flow is new for its device or a standing finding, or a table's row
            is unlike all benign ones. That turns `benign` into `refer`, and changes nothing else.
    """

    p: NDArray[np.float64]
    classes: NDArray[Any]
    actions: NDArray[Any]
    novel: NDArray[np.bool_]
    outputs: NDArray[np.int8] = field(repr=False)
    features: Features = field(repr=False)

    def __len__(self) -> int:
        return len(self.p)

    @property
    def flagged(self) -> NDArray[np.intp]:
        """The rows whose action is not `benign`."""
        return np.flatnonzero(self.actions != "benign")


class Detector:
    """Scores one stream of records. Any thread may call it.

    It learns what each device does, so give it a stream's batches in order, and load
    another detector for another stream.
    """

    def __init__(self, model: Model, costs: Costs | None = None) -> None:
        self.layout = model.schema.layout
        self._costs = costs or Costs()
        self.scorer = Scorer(model)
        self._lock = threading.Lock()
        self._rule = VerdictRule(model, self.scorer.probabilities, self._costs)
        self._distance = model.novelty and Distance(model.schema, model.novelty)
        self._novel_above = np.array(
            model.novelty.threshold if model.novelty else np.inf, np.float32
        )
        self._features = list(self.scorer.features.items())

    @property
    def costs(self) -> Costs:
        """The costs that decide actions. To change them, load another detector."""
        return self._costs

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        authority: bytes | None = None,
        costs: Costs | None = None,
    ) -> "Detector":
        """Open a bundle. Without the authority's public key, only its integrity is checked.

        Raises:
            BundleError: It is damaged, too new, or not from that authority's coordinator.
        """
        with Path(path).open("rb") as file:
            data = file.read(MAX_BUNDLE_BYTES)
        try:
            return cls.from_bytes(data, authority=authority, costs=costs)
        except BundleError as error:
            raise BundleError(f"{path}: {error}") from None

    @classmethod
    def from_bytes(
        cls, bundle: bytes, *, authority: bytes | None = None, costs: Costs | None = None
    ) -> "Detector":
        """As `load`, for a bundle in memory."""
        return cls(Model.decode(open_release(bundle, authority).payload), costs)

    @cached_property
    def _extractor(self) -> Extractor:
        # Built on demand: it takes megabytes, and a gateway's detectors share an ensemble's.
        model = self.scorer.model
        return Extractor(self.layout, model.schema.architecture, baseline_in(model))

    @property
    def baseline(self) -> Baseline | None:
        """The devices that `score` has seen. A detector of tables has none."""
        context = self._extractor.context
        return context.baseline if isinstance(context, DeviceContext) else None

    def habits(self) -> bytes:
        """What it has learned of each device, to store across a restart.

        It holds addresses, so keep it at the site. A detector of tables has none: it is empty.
        """
        context = self._extractor.context
        with self._lock:
            if isinstance(context, DeviceContext):
                return encode_baseline(context.baseline)
            return context.habits.encode() if isinstance(context, FlowContext) else b""

    def restore_habits(self, stored: bytes) -> None:
        """Load what `habits` returned, from this detector or any other.

        Raises:
            InputError: It is damaged or too new. The detector is left as it was.
        """
        context = self._extractor.context
        if not stored or not isinstance(context, DeviceContext | FlowContext):
            return
        loaded = decode_habits(stored)
        with self._lock:
            if isinstance(context, FlowContext):
                context.habits = loaded if isinstance(loaded, Habits) else context.habits
            elif isinstance(loaded, Habits):
                context.baseline.expect(loaded.hosts())
            else:
                context.baseline = loaded

    def observe(self, announcement: Announcement) -> None:
        """Take what a device says of itself. Give this to a reader as its `on_announcement`."""
        with self._lock:
            if self.baseline:
                self.baseline.observe(announcement)

    def score(self, batch: Batch) -> Verdicts:
        """Score each row.

        Raises:
            InputError: The batch lacks a column of `layout`, or has one of the wrong type.
        """
        with self._lock:
            verdicts = self.judge(features := self._extractor.extract(batch))
            if features.assessment and np.count_nonzero(verdicts.novel) and self.baseline:
                self.baseline.convict(features.assessment.slots[verdicts.actions == "intrusion"])
        return verdicts

    def judge(self, features: Features) -> Verdicts:
        """Score rows whose features were extracted elsewhere, as when detectors share a stream."""
        outputs = self.scorer.outputs(features.cells)
        if assessment := features.assessment:
            entries = self._rule.for_flows(outputs, assessment)
        else:
            far = self._distance(features.cells) > self._novel_above if self._distance else False
            entries = self._rule.for_rows(outputs, far)
        return Verdicts(*entries, outputs, features)

    def explain(self, verdicts: Verdicts, row: int) -> Explanation:
        """The five features that moved one row's `p` most, from a usual benign row's."""
        contributions, order, faithfulness = self.scorer.attribute(verdicts.features.cells[row])
        top = []
        for index in order[:TOP].tolist():
            name, encoding = self._features[index]
            value = verdicts.features.value(row, encoding.column)
            top.append(Reason(name, value, encoding.usual, round(float(contributions[index]), 3)))
        return Explanation(top, round(faithfulness, 4))


def baseline_in(model: Model) -> Baseline | None:
    """A new copy of the baseline that a site's bundle holds."""
    try:
        return decode_baseline(model.baseline) if model.baseline else None
    except InputError as error:
        raise BundleError(str(error)) from None
