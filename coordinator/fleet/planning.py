"""Decides who is invited to a round, and how those who answer are grouped."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from coordinator.fleet.batches import Applicant, arrange, names_in
from coordinator.training.round_result import Choose
from edge_sdk.protocol.messages import AdvertiseKeys, Heartbeat
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.secagg_server import Arrangement


@dataclass(frozen=True)
class RoundPlanner:
    """What the coordinator knows of its gateways as the round `number` begins."""

    number: int
    group_size: int
    heartbeats: Mapping[str, Heartbeat]
    partners: Mapping[str, Partners]
    revoked: Collection[str]

    def takes(self, name: str, kind: str) -> bool:
        return name not in self.heartbeats or kind not in self.heartbeats[name].status.declines

    def invite(self, offered: Sequence[str], kind: str, choose: Choose) -> list[str]:
        """The members of the chosen batches. If there is no batch, all, so that each says why."""
        heard = self.heartbeats
        applicants = {
            name: Applicant(heard[name].min_cohort) if name in heard else Applicant()
            for name in offered
            if self.takes(name, kind) and name not in self.revoked
        }
        groups = arrange(applicants, self.partners, self.revoked, turn=self.number).groups
        batches = choose(list(map(names_in, groups))) if groups else [list(offered)]
        return [name for batch in batches for name in batch]

    def arrange(self, advertised: Mapping[str, AdvertiseKeys]) -> Arrangement:
        applicants = {
            name: Applicant(it.min_cohort, it.partners, it.released, self.takes(name, "train"))
            for name, it in advertised.items()
        }
        return arrange(
            applicants, self.partners, self.revoked, group_size=self.group_size, turn=self.number
        )
