"""The release gate: a candidate ships only if it is no worse than the release before it."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from coordinator.store.records import GateResult
from coordinator.training.aggregation import total
from edge_sdk.detect.bundle import LOGITS, Model
from edge_sdk.detect.costs import Costs
from edge_sdk.detect.metrics import calibration_error
from edge_sdk.detect.scorer import Scorer
from edge_sdk.learn.counting import output_counts
from edge_sdk.learn.queries import Counts, attacks_are_generated, mean_faithfulness
from edge_sdk.learn.rows import Rows
from edge_sdk.learn.thresholds import fit_calibration

MAX_ECE = 0.05
MIN_FAITHFULNESS = 0.7
_OF_BLIND_COST = 0.99
_LEAST_SIGNAL = 20  # rows for each unit of noise on a count; noise alone makes about 8


def check_release(
    candidate: Model,
    current: Model | None,
    groups: Sequence[Counts],
    *,
    costs: Costs,
    trusted: Rows | None = None,
) -> GateResult:
    """Compare a candidate with the `current` release, on what `Federation.finish` returned.

    Medians across groups outvote false counts. The operator's `trusted` rows, which no gateway
    can alter, must agree as well. They test each model exactly as it would ship.
    """
    # Privacy noise swamps small groups, so noisy groups are added together.
    noisy = any(group["variance"] for group in groups)
    voters = [
        group
        for group in ([total(groups)] if noisy else groups)
        if group["outputs"].sum() > _LEAST_SIGNAL * np.sqrt(group["variance"])
    ]
    if not voters:
        return GateResult(["the gateways hold too few rows to judge by"], 0, 0, 0, None)

    new, old = candidate, current
    if attacks_are_generated(groups):
        # Generated attacks are far commoner than real ones, so a model would win by raising more
        # alerts. Calibrating both models to these rows compares only how well they separate them.
        counts = total(groups)
        new = replace(new, calibration=fit_calibration(*counts["outputs"]))
        old = old and replace(old, calibration=fit_calibration(*counts["baseline_outputs"]))
    pairs = np.array(
        [_costs(new, old, it["outputs"], it["baseline_outputs"], costs) for it in voters]
    )
    cost, reference = pairs[(pairs[:, 0] - pairs[:, 1]).argsort()[len(pairs) // 2]].tolist()
    p = new.calibration.probability(LOGITS)
    ece = float(np.median([calibration_error(p, *group["outputs"]) for group in voters]))
    means = [mean for group in voters if (mean := mean_faithfulness(group)) is not None]
    faithfulness = float(np.median(means)) if means else None

    # A first release that only ties with blind action, by referring every row, detects nothing.
    allowed = 1 if current else _OF_BLIND_COST
    objections = []
    if cost > allowed * reference:
        objections.append(f"its expected cost is {cost:.4f}, against {reference:.4f}")
    if ece > MAX_ECE:
        objections.append(f"its calibration error is {ece:.3f}, over {MAX_ECE}")
    if faithfulness is not None and faithfulness < MIN_FAITHFULNESS:
        objections.append(f"its faithfulness is {faithfulness:.2f}, under {MIN_FAITHFULNESS}")
    if trusted:
        new_outputs, old_outputs = (
            output_counts(trusted, Scorer(model).outputs(trusted.cells))
            for model in (candidate, current or candidate)
        )
        ours, theirs = _costs(candidate, current, new_outputs, old_outputs, costs)
        if ours > allowed * theirs:
            objections.append(f"its cost on the trusted rows is {ours:.4f}, against {theirs:.4f}")
    return GateResult(objections, cost, reference, ece, faithfulness)


def _costs(
    new: Model,
    old: Model | None,
    new_outputs: NDArray[np.int64],
    old_outputs: NDArray[np.int64],
    costs: Costs,
) -> tuple[float, float]:
    """Both models' expected cost per row. With no old model, the best blind action stands in."""
    cost = costs.mean(new.calibration.probability(LOGITS), *new_outputs)
    if old:
        return cost, costs.mean(old.calibration.probability(LOGITS), *old_outputs)
    benign, attack = new_outputs.sum(1, keepdims=True)
    return cost, costs.mean(attack / new_outputs.sum(), benign, attack)
