"""The release gate, made fair to a fleet that has no real attack to judge by."""

from collections.abc import Sequence

from msgspec.structs import replace

from coordinator.releases.release_gate import Ruling, rule
from coordinator.training.aggregation import total
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import Costs
from edge_sdk.learn.queries import Counts, attacks_are_generated
from edge_sdk.learn.rows import Rows
from edge_sdk.models.calibration import fit_calibration


def judge(
    candidate: Model,
    current: Model | None,
    groups: Sequence[Counts],
    *,
    costs: Costs,
    trusted: Rows | None,
) -> Ruling:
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

    rival = current and refitted(current, "rival_outputs")
    ruling = rule(refitted(candidate, "outputs"), rival, groups, costs=costs)
    return replace(ruling, objections=ruling.objections + by_trusted_rows)
