"""How good a release is on the fleet's held-out flows."""

from typing import NamedTuple

import numpy as np

from coordinator.store.records import HeldOutEvaluation
from edge_sdk.detect.bundle import LOGITS
from edge_sdk.detect.costs import ALERT, PASS, REFER, Costs


class HeldOutResult(NamedTuple):
    """Counts of held-out flows. A flow is flagged if it raises an alert or a referral."""

    attacks: int
    benign: int
    attacks_flagged: int
    benign_flagged: int
    benign_alerts: int
    referrals: int
    cost: float  # per flow

    def per_thousand(self, count: int) -> float:
        return 1000 * count / max(self.attacks + self.benign, 1)


def held_out_result(evaluation: HeldOutEvaluation, costs: Costs) -> HeldOutResult:
    """What a gateway with these costs would do, leaving out novelty and device criticality."""
    p = evaluation.calibration.probability(LOGITS)
    benign, attack = outputs = np.array(evaluation.outputs)
    actions = costs.decide(p)
    return HeldOutResult(
        attacks=int(attack.sum()),
        benign=int(benign.sum()),
        attacks_flagged=int(attack[actions != PASS].sum()),
        benign_flagged=int(benign[actions != PASS].sum()),
        benign_alerts=int(benign[actions == ALERT].sum()),
        referrals=int(outputs[:, actions == REFER].sum()),
        cost=costs.mean(p, benign, attack),
    )
