"""The fleet page: each gateway's health, release, latency and bytes."""

import time
from collections import Counter
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from coordinator.fleet.presence import GatewayPresence
from coordinator.service import Service
from coordinator.web.console.overview import live_release
from coordinator.web.console.rendering import page_of
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId

# The style of each health state, most urgent first.
_TONES = {
    "silent": "bad",
    "problem": "bad",
    "updating": "warn",
    "not yet heard": "calm",
    "pinned": "calm",
    "healthy": "good",
    "revoked": "calm",
}
_URGENCY = {health: rank for rank, health in enumerate(_TONES)}


class FleetQuery(Struct):
    find: str = ""
    health: str = ""
    page: int = 1
    sort: Literal[
        "name",
        "health",
        "release",
        "silent_s",
        "devices",
        "flows",
        "incidents",
        "latency_us",
        "round_s",
        "bytes_up",
        "bytes_down",
    ] = "health"


class _GatewayRow(NamedTuple):
    """Its counts are None if it has not been heard since the coordinator started."""

    name: str
    health: str
    remark: str
    online: bool
    release: int
    silent_s: float | None
    devices: int | None
    flows: int | None
    incidents: int | None
    latency_us: float
    round_s: float
    bytes_up: int
    bytes_down: int
    version: str


def show(service: Service, view: FleetQuery) -> dict[str, Any]:
    members, controls = service.presence.members, service.policy.controls
    summary = live_release(service)
    live = summary.record.id if summary else NO_RELEASE
    now, wanted = time.time(), view.find.strip().lower()
    rows = [_row(name, gateway, live, now) for name, gateway in sorted(members.items())]
    active = [row for row in rows if row.health != "revoked"]
    found = [
        row
        for row in rows
        if view.health in ("", row.health)
        and wanted in f"{row.name} {row.version} {row.health} {row.remark}".lower()
    ]
    if view.sort == "health":
        found.sort(key=lambda row: _URGENCY[row.health])
    elif view.sort != "name":
        found.sort(key=lambda row: getattr(row, view.sort) or 0, reverse=True)
    page = page_of(len(found), view.page)
    needs_approval = controls.approval or (summary and summary.record.holds_next)
    return {
        "activity": service.activity,
        "summary": summary,
        "enrolled": len(active),
        "online": sum(row.online for row in active),
        "health": Counter(row.health for row in rows),
        "devices": sum(row.devices or 0 for row in active if row.online),
        "flows": sum(row.flows or 0 for row in active if row.online),
        "incidents": sum(row.incidents or 0 for row in active if row.online),
        "intrusions": service.cases.waiting_intrusions(),
        "candidate": needs_approval and service.database.release("waiting"),
        "paused": controls.paused,
        "unconfirmed": sum(
            it.presence.online and it.presence.unconfirmed for it in members.values()
        ),
        "slowest_us": max((row.latency_us for row in rows), default=0),
        "gateways": found[page.start : page.end],
        "page": page,
        "tones": _TONES,
    }


def _row(name: str, gateway: GatewayPresence, live: ReleaseId, now: float) -> _GatewayRow:
    presence, status, last_round = gateway.presence, gateway.presence.status, gateway.last_round
    last, has_counts = gateway.last_heard, presence.silent_s is not None
    health, remark = _health(gateway, live)
    if not remark and last_round and last_round.left_out:
        remark = f"Left out of its last round: {last_round.left_out}"
    return _GatewayRow(
        name,
        health,
        remark,
        presence.online,
        last.release[1],
        None if last.time is None else max(now - last.time, 0),
        status.devices if has_counts else None,
        status.flows if has_counts else None,
        status.incidents if has_counts else None,
        status.inference_us,
        sum(last_round.stage_seconds.values()) if last_round else 0,
        gateway.bytes_up,
        gateway.bytes_down,
        last.version,
    )


def _health(gateway: GatewayPresence, live: ReleaseId) -> tuple[str, str]:
    """A key of `_TONES`, and what to say about it."""
    presence, status = gateway.presence, gateway.presence.status
    if presence.revoked:
        return "revoked", ""
    if presence.upgrade:
        return "problem", presence.upgrade
    if not presence.online:
        return "silent" if gateway.silent else "not yet heard", status.problem
    if status.problem:
        return "problem", status.problem
    if "trial" in status.declines:
        return "pinned", "Its site has chosen one release, and takes no other"
    if not gateway.lacks(live):
        return "healthy", ""
    if not gateway.awaits(live):
        return "updating", "Its link budget has no room for a release"
    return "updating", ""
