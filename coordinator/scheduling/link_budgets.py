"""Fits a training run to the link budgets of the gateways that it cannot do without."""

from collections.abc import Sequence
from functools import cached_property
from math import inf

from coordinator.fleet.presence import PresenceTable
from coordinator.scheduling.round_log import RoundLog
from coordinator.settings import CoordinatorSettings
from edge_sdk.features.flow_schema import flow_schema
from edge_sdk.models.networks import network_for
from edge_sdk.protocol.messages import MIN_BATCH

FEWEST_ROUNDS = 20  # a shorter run would spend the budgets on a detector that the gate refuses
_BYTES_A_WEIGHT = 3.3  # two down and one up, with packet headers
_ROUND_BYTES = 15_000  # the task's settings, and the protocol's messages


class LinkBudgets:
    """Reads what each gateway can spare from its last heartbeat."""

    def __init__(
        self, settings: CoordinatorSettings, presence: PresenceTable, round_log: RoundLog
    ) -> None:
        self._plan, self._classes = settings.training, len(settings.classes)
        self._presence, self._round_log = presence, round_log

    @cached_property
    def _round_bytes(self) -> float:
        network = network_for(flow_schema(self._plan.architecture), self._classes)
        return _BYTES_A_WEIGHT * network.size + _ROUND_BYTES

    def are_spent(self, ready: Sequence[str]) -> bool:
        """Whether no batch can pay for one more round."""
        spare = self._spare_bytes(ready)
        return len(spare) >= MIN_BATCH and spare[MIN_BATCH - 1] < self._round_bytes

    def affordable_rounds(self, ready: Sequence[str]) -> int:
        """The plan's rounds, or as many as one batch can still pay for."""
        plan, spare = self._plan, self._spare_bytes(ready)
        if len(spare) < MIN_BATCH or spare[MIN_BATCH - 1] == inf:
            return plan.rounds
        able = sum(each >= self._round_bytes for each in spare)
        turns = plan.turns(able)
        return min(int(spare[MIN_BATCH - 1] // self._round_bytes) * turns, plan.rounds)

    def _spare_bytes(self, ready: Sequence[str]) -> list[float]:
        """For each gateway that trains, the least that it or a partner can spare. Most first."""
        statuses = {name: self._presence.members[name].presence.status for name in ready}
        spare = {
            name: inf if it.training_bytes is None else it.training_bytes
            for name, it in statuses.items()
            if it.training_bytes is not None or "train" not in it.declines
        }
        partners = self._round_log.partners
        sets = (partners[name].names if name in partners else (name,) for name in spare)
        return sorted((min(spare.get(name, inf) for name in each) for each in sets), reverse=True)
