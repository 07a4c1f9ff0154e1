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
from edge_sdk.learn.queries import Counts, attacks_are_generated, mean_faithfulness
from edge_sdk.learn.rows import Rows
from edge_sdk.learn.site import output_counts
from edge_sdk.learn.thresholds import fit_calibration

MAX_ECE = 0.05
MIN_FAITHFULNESS = 0.7
_OF_BLIND_COST = 0.99
_LEAST_SIGNAL = 20  # rows for each unit of noise on a count; noise alone makes about 8


def rule(
    candidate: Model,
    current: Model | None,
    groups: Sequence[Counts],
    *,
    costs: Costs,
    trusted: Rows | None = None,
) -> GateResult:
    """Judge what `Federation.finish` returned, with `current` as its rival.

    Medians across groups outvote false counts. The operator's `trusted` rows, which no gateway
    can touch, must agree as well.
    """

    def both_costs(ours: NDArray[np.int64], theirs: NDArray[np.int64]) -> tuple[float, float]:
        if current:
            return _cost(candidate, ours, costs), _cost(current, theirs, costs)
        benign, attack = ours.sum(1, keepdims=True)
        return _cost(candidate, ours, costs), costs.mean(attack / ours.sum(), benign, attack)

    # Privacy noise swamps small groups, so then they are taken together.
    noisy = any(group["variance"] for group in groups)
    voters = [
        group
        for group in ([total(groups)] if noisy else groups)
        if group["outputs"].sum() > _LEAST_SIGNAL * np.sqrt(group["variance"])
    ]
    if not voters:
        return GateResult(["the gateways hold too few rows to judge by"], 0, 0, 0, None)
    pairs = np.array([both_costs(group["outputs"], group["baseline_outputs"]) for group in voters])
    cost, rival_cost = pairs[(pairs[:, 0] - pairs[:, 1]).argsort()[len(pairs) // 2]].tolist()
    p = candidate.calibration.probability(LOGITS)
    ece = float(np.median([calibration_error(p, *group["outputs"]) for group in voters]))
    means = [mean for group in voters if (mean := mean_faithfulness(group)) is not None]
    faithfulness = float(np.median(means)) if means else None

    # A first release that only ties with blind action, by referring every row, detects nothing.
    allowed = 1 if current else _OF_BLIND_COST
    objections = []
    if cost > allowed * rival_cost:
        objections.append(f"its expected cost is {cost:.4f}, against {rival_cost:.4f}")
    if ece > MAX_ECE:
        objections.append(f"its calibration error is {ece:.3f}, over {MAX_ECE}")
    if faithfulness is not None and faithfulness < MIN_FAITHFULNESS:
        objections.append(f"its faithfulness is {faithfulness:.2f}, under {MIN_FAITHFULNESS}")
    if trusted:
        ours, theirs = both_costs(
            *(_outputs(m, trusted) for m in (candidate, current or candidate))
        )
        if ours > allowed * theirs:
            objections.append(f"its cost on the trusted rows is {ours:.4f}, against {theirs:.4f}")
    return GateResult(objections, cost, rival_cost, ece, faithfulness)


def _cost(model: Model, outputs: NDArray[np.int64], costs: Costs) -> float:
    return costs.mean(model.calibration.probability(LOGITS), *outputs)


def _outputs(model: Model, rows: Rows) -> NDArray[np.int64]:
    return output_counts(rows, Scorer(model).outputs(rows.cells))


def judge(
    candidate: Model,
    current: Model | None,
    groups: Sequence[Counts],
    *,
    costs: Costs,
    trusted: Rows | None,
) -> GateResult:
    """As `rule`, except where the attacks are generated.

    Those are far commoner than real ones, so a `p` that suits real traffic looks wrong on them,
    and a model would win by raising more alerts. Each model is then judged with the `p` that fits
    those rows, which leaves how well it tells them apart. Trusted rows judge what would ship.
    """
    as_shipped = rule(candidate, current, groups, costs=costs, trusted=trusted)
    if not attacks_are_generated(groups):
        return as_shipped
    by_the_fleet = rule(candidate, current, groups, costs=costs).objections
    by_trusted_rows = [each for each in as_shipped.objections if each not in by_the_fleet]

    def refitted(model: Model, outputs: str) -> Model:
        return replace(model, calibration=fit_calibration(*total(groups)[outputs]))

    rival = current and refitted(current, "baseline_outputs")
    ruling = rule(refitted(candidate, "outputs"), rival, groups, costs=costs)
    return replace(ruling, objections=ruling.objections + by_trusted_rows)
