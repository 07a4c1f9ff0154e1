"""Fits a training run to the link budgets of the gateways that it cannot do without."""

from collections.abc import Mapping
from math import inf

from coordinator.settings import CoordinatorSettings
from edge_sdk.features.flow_schema import flow_schema
from edge_sdk.models.networks import network_for
from edge_sdk.protocol.messages import MIN_BATCH, HeartbeatStatus
from edge_sdk.protocol.partners import Partners

FEWEST_ROUNDS = 20  # a shorter run would spend the budgets on a detector that the gate refuses
_BYTES_A_WEIGHT = 3.3  # two down and one up, with packet headers
_ROUND_BYTES = 15_000  # the task's settings, and the protocol's messages


def affordable_rounds(
    settings: CoordinatorSettings,
    statuses: Mapping[str, HeartbeatStatus],
    partners: Mapping[str, Partners],
) -> int:
    """The plan's rounds, or as many as one batch can still pay for."""
    plan = settings.training
    spare = {
        name: inf if it.training_bytes is None else it.training_bytes
        for name, it in statuses.items()
        if it.training_bytes is not None or "train" not in it.declines
    }

    def with_partners(name: str) -> float:
        names = partners[name].names if name in partners else (name,)
        return min(spare.get(each, inf) for each in names)

    richest = sorted(map(with_partners, spare), reverse=True)
    if len(richest) < MIN_BATCH or richest[MIN_BATCH - 1] == inf:
        return plan.rounds
    network = network_for(flow_schema(plan.architecture), len(settings.classes))
    cost = _BYTES_A_WEIGHT * network.size + _ROUND_BYTES
    able = sum(each >= cost for each in richest)
    turns = 1 if plan.site_epsilon else max(able // plan.per_round, 1)
    return min(int(richest[MIN_BATCH - 1] // cost) * turns, plan.rounds)
