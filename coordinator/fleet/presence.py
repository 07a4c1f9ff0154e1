"""Tracks each gateway's liveness, and its incident rate and traffic since the start."""

import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import inf

from coordinator.fleet.sessions import Presence
from coordinator.store.records import Exposure, LastHeard, Participation, Roll
from edge_sdk.trust.bundle_file import ReleaseId

log = logging.getLogger(__name__)

# A running gateway answers the roll call at once, or within three default heartbeats.
_ROLL_CALL_S = 180


@dataclass
class GatewayPresence:
    """A gateway's latest `Presence`, with its history.

    Attributes:
        recent: Its incidents and seconds between the last two calls of `PresenceTable.update`.
        past: The same, added up since it got the release that it holds.
        missed_at: When it last failed to answer in a round.
        last_heard: Unlike `presence`, it may date from before the coordinator started.
    """

    presence: Presence
    silent: bool = False
    heard_at: float = -inf
    missed_at: float = -inf
    recent: Exposure = field(default_factory=Exposure)
    past: Exposure = field(default_factory=Exposure)
    bytes_up: int = 0
    bytes_down: int = 0
    last_round: Participation | None = None
    last_heard: LastHeard = field(default_factory=LastHeard)

    def lacks(self, live: ReleaseId) -> bool:
        """Whether it is online without its release. `live` may be newer than the last update."""
        it = self.presence
        return it.online and it.release < max(it.meant, live) != it.rejected

    def awaits(self, live: ReleaseId) -> bool:
        """Whether that release is on its way, which it is not over a link with no budget left."""
        return self.lacks(live) and "release" not in self.presence.status.declines


class PresenceTable:
    """One thread updates it, and any may read it. Times are on a monotonic clock.

    Attributes:
        arrived_at: When the newest gateway sent its first heartbeat.
    """

    def __init__(self, now: float, earlier: Roll) -> None:
        self._earlier = earlier
        self.members: dict[str, GatewayPresence] = {}
        self._began = self._updated_at = self.arrived_at = now

    def revoked(self) -> set[str]:
        return {name for name, member in self.members.items() if member.presence.revoked}

    def update(self, gateways: Mapping[str, Presence], now: float) -> None:
        elapsed, self._updated_at = now - self._updated_at, now
        members, wall_time = dict(self.members), time.time()
        for name, presence in gateways.items():
            member = members.get(name) or GatewayPresence(
                Presence(presence.meant, presence.revoked),
                silent=name in self._earlier.silent,
                last_heard=self._earlier.heard.get(name, LastHeard()),
            )
            members[name], before, member.presence = member, member.presence, presence
            if presence.silent_s is not None:
                member.heard_at = now - presence.silent_s
                member.last_heard = LastHeard(
                    wall_time - presence.silent_s, presence.release, presence.version
                )
                if before.silent_s is None:
                    self.arrived_at = now
            _count_incidents(member, before, elapsed)
            is_known = member.silent or presence.silent_s is not None
            expected = is_known or now - self._began > _ROLL_CALL_S
            silent = expected and not presence.online and not presence.revoked
            if silent and not member.silent:
                log.warning("%s has fallen silent", name)
            elif member.silent and presence.online:
                log.info("%s is back", name)
            member.silent = silent
        self.members = members

    def roll(self) -> Roll:
        members = self.members.items()
        silent = {name for name, it in members if it.silent}
        return Roll({name: it.last_heard for name, it in members}, silent)

    def record_round(
        self, parts: Mapping[str, Participation], timed_out: set[str], now: float
    ) -> None:
        for name, part in parts.items():
            member = self.members[name]
            member.bytes_up += part.bytes_up
            member.bytes_down += part.bytes_down
            member.last_round = part
            if name in timed_out:
                member.missed_at = now

    def ready(self) -> list[str]:
        """The gateways to invite. One that missed a round must send a heartbeat first."""
        members = self.members.items()
        return [name for name, it in members if it.presence.online and it.heard_at > it.missed_at]

    def flows(self, names: Iterable[str]) -> dict[str, int]:
        return {name: self.members[name].presence.status.flows for name in names}


def _count_incidents(member: GatewayPresence, before: Presence, elapsed: float) -> None:
    now = member.presence
    if now.release != before.release:
        member.past = Exposure()
    if not (before.online and now.online and now.release == before.release):
        member.recent = Exposure()
        return
    restarted = now.status.incidents < before.status.incidents
    incidents = now.status.incidents - (0 if restarted else before.status.incidents)
    member.recent = Exposure(incidents, elapsed)
    member.past += member.recent
