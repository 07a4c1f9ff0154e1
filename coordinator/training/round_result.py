"""The result of one masked round: its sums, its costs, and who was left out."""

from collections.abc import Callable
from dataclasses import dataclass, field

from edge_sdk.protocol.messages import Stage
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.tasks import GroupSum

DEFENDED_FLEET = 15  # gateways, whose batches outvote one even after dropouts

Choose = Callable[[list[list[str]]], list[list[str]]]
"""Picks the batches to invite to a round, from those that the gateways on offer would form."""


@dataclass(frozen=True)
class GatewayCost:
    """One gateway's share of a round.

    Bytes are MQTT payloads, repeats included. `stage_seconds` runs from each request to its
    answer, so "advertise" includes the download and the training.
    """

    bytes_up: int
    bytes_down: int
    stage_seconds: dict[Stage, float]


@dataclass(frozen=True)
class RoundResult:
    """Each invited gateway is either a member of one of `groups`, or in `left_out`.

    Attributes:
        groups: The sum of each group that finished. It may be empty.
        left_out: For each other gateway, one line that says why. A gateway's own words follow
            "declined: ", so show them as text.
        timed_out: The gateways in `left_out` that missed a deadline.
        partners: The sets of partners in its rosters, whether or not they finished.
    """

    number: int
    groups: list[GroupSum]
    seconds: float
    gateways: dict[str, GatewayCost]
    left_out: dict[str, str]
    timed_out: set[str] = field(default_factory=set)
    partners: list[Partners] = field(default_factory=list)

    @property
    def participants(self) -> list[str]:
        return [name for group in self.groups for name in group.members]

    @property
    def bytes_up(self) -> int:
        return sum(cost.bytes_up for cost in self.gateways.values())

    @property
    def bytes_down(self) -> int:
        return sum(cost.bytes_down for cost in self.gateways.values())
