"""Decides who is invited to a round, and how those who answer are grouped."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from coordinator.fleet.batches import Applicant, Trains, arrange, names_in
from coordinator.training.round_result import Choose
from edge_sdk.protocol.messages import MIN_BATCH, AdvertiseKeys, Heartbeat
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.secagg_server import Arrangement

_AMPLE_BYTES = 25_000_000  # a month of weekly runs, with the default plan


@dataclass(frozen=True)
class RoundPlanner:
    """What the coordinator knows of its gateways as a round begins."""

    turn: int
    group_size: int
    heartbeats: Mapping[str, Heartbeat]
    partners: Mapping[str, Partners]
    revoked: Collection[str]

    def takes(self, name: str, kind: str) -> bool:
        return name not in self.heartbeats or kind not in self.heartbeats[name].status.declines

    def _trains(self, name: str) -> Trains:
        spare = self.heartbeats[name].status.training_bytes if name in self.heartbeats else None
        if spare is not None and spare < _AMPLE_BYTES:
            return "on a budget"
        return "always" if self.takes(name, "train") else "never"

    def invite(self, offered: Sequence[str], kind: str, choose: Choose) -> list[str]:
        """The members of the chosen batches. If there is no batch, all, so that each says why."""
        cohorts = {name: it.min_cohort for name, it in self.heartbeats.items()}
        applicants = {
            name: Applicant(cohorts.get(name, MIN_BATCH), trains=self._trains(name))
            for name in offered
            if self.takes(name, kind) and name not in self.revoked
        }
        groups = arrange(applicants, self.partners, self.revoked, turn=self.turn).groups
        batches = choose(list(map(names_in, groups))) if groups else [list(offered)]
        return [name for batch in batches for name in batch]

    def arrange(self, advertised: Mapping[str, AdvertiseKeys]) -> Arrangement:
        applicants = {
            name: Applicant(it.min_cohort, it.partners, it.released, self._trains(name))
            for name, it in advertised.items()
        }
        return arrange(
            applicants, self.partners, self.revoked, group_size=self.group_size, turn=self.turn
        )
