"""What the coordinator can tell about a round, and about a gateway."""

from dataclasses import dataclass, field

from edge_sdk.protocol.messages import HeartbeatStatus, Stage
from edge_sdk.protocol.tasks import GroupSum
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId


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
    """

    number: int
    groups: list[GroupSum]
    seconds: float
    gateways: dict[str, GatewayCost]
    left_out: dict[str, str]

    @property
    def participants(self) -> list[str]:
        return [name for group in self.groups for name in group.members]

    @property
    def bytes_up(self) -> int:
        return sum(cost.bytes_up for cost in self.gateways.values())

    @property
    def bytes_down(self) -> int:
        return sum(cost.bytes_down for cost in self.gateways.values())


@dataclass(frozen=True)
class Presence:
    """An enrolled gateway, as of its last heartbeat since the coordinator started.

    Attributes:
        meant: The release that it should hold.
        online: It has not missed three heartbeats in a row.
        silent_s: Seconds since that heartbeat; None if there has been none.
        release: The release that it holds.
        rejected: The last release that it would not take. `status.problem` says why.
    """

    meant: ReleaseId
    revoked: bool
    online: bool = False
    silent_s: float | None = None
    release: ReleaseId = NO_RELEASE
    rejected: ReleaseId = NO_RELEASE
    status: HeartbeatStatus = field(default_factory=HeartbeatStatus)
