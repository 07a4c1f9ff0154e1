"""The live release and how good it is, for the top of the fleet and training pages."""

from typing import NamedTuple

from coordinator.releases.quality import HeldOutResult, held_out_result
from coordinator.service import Service
from coordinator.store.records import ReleaseRecord, TrackRecord
from edge_sdk.incidents.triage import DAY_S


class LiveRelease(NamedTuple):
    """`incidents` and `device_days` count from `since`. `attacks` and `harmless` are among them."""

    record: ReleaseRecord
    holders: int
    enrolled: int
    held_out: HeldOutResult
    since: float
    device_days: float
    incidents: int
    attacks: int
    harmless: int
    on_trial: ReleaseRecord | None


def live_release(service: Service) -> LiveRelease | None:
    if not (live := service.database.release("live")):
        return None
    members = [it for it in service.presence.members.values() if not it.presence.revoked]
    track = service.monitor.record
    if track.release != live.number:  # it has only just gone live
        track = TrackRecord(live.number, since=live.time)
    answered = service.cases.answered_incidents(track.since)
    return LiveRelease(
        live,
        holders=sum(it.last_heard.release == live.id for it in members),
        enrolled=len(members),
        held_out=held_out_result(live.evaluation, service.policy.gateway_costs),
        since=track.since,
        device_days=track.device_seconds / DAY_S,
        # An incident is shared at once, but counted only at its gateway's next heartbeat.
        incidents=max(track.incidents, sum(answered.values())),
        attacks=answered.get("attack", 0),
        harmless=answered.get("benign", 0),
        on_trial=service.database.release("canary"),
    )
