"""The fleet page: each gateway's health, release, latency and bytes."""

from statistics import median
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from coordinator.fleet.presence import GatewayPresence
from coordinator.service import Service
from coordinator.web.console.rendering import page_of

# The style of each health state, most urgent first.
_TONES = {
    "silent": "bad",
    "problem": "bad",
    "updating": "warn",
    "not yet heard": "calm",
    "healthy": "good",
    "revoked": "calm",
}
_URGENCY = {health: rank for rank, health in enumerate(_TONES)}


class FleetQuery(Struct):
    find: str = ""
    page: int = 1
    sort: Literal[
        "name",
        "health",
        "release",
        "silent_s",
        "flows",
        "incidents",
        "latency_us",
        "round_s",
        "bytes_up",
        "bytes_down",
    ] = "health"


class _GatewayRow(NamedTuple):
    name: str
    health: str
    remark: str
    release: int
    silent_s: float | None
    flows: int
    incidents: int
    latency_us: float
    round_s: float
    bytes_up: int
    bytes_down: int
    version: str


def show(service: Service, view: FleetQuery) -> dict[str, Any]:
    rows = [_row(name, gateway) for name, gateway in sorted(service.presence.members.items())]
    active = [row for row in rows if row.health != "revoked"]
    online = [row for row in active if row.health not in ("silent", "not yet heard")]
    latencies = [row.latency_us for row in online if row.latency_us]
    live, wanted = service.database.release("live"), view.find.strip().lower()
    found = [
        row
        for row in rows
        if wanted in f"{row.name} {row.version} {row.health} {row.remark}".lower()
    ]
    if view.sort == "health":
        found.sort(key=lambda row: _URGENCY[row.health])
    elif view.sort != "name":
        found.sort(key=lambda row: getattr(row, view.sort) or 0, reverse=True)
    page = page_of(len(found), view.page)
    return {
        "activity": service.activity,
        "enrolled": len(active),
        "online": len(online),
        "troubled": sum(_TONES[row.health] == "bad" for row in rows),
        "live": live,
        "current": live and sum(row.release == live.number for row in active),
        "flows": sum(row.flows for row in active),
        "incidents": sum(row.incidents for row in active),
        "latency_us": median(latencies or [0]),
        "slowest_us": max((row.latency_us for row in rows), default=0),
        "gateways": found[page.start : page.end],
        "page": page,
        "tones": _TONES,
    }


def _row(name: str, gateway: GatewayPresence) -> _GatewayRow:
    presence, status, last_round = gateway.presence, gateway.presence.status, gateway.last_round
    if presence.revoked:
        health = "revoked"
    elif presence.upgrade:
        health = "problem"
    elif not presence.online:
        health = "silent" if gateway.silent else "not yet heard"
    elif status.problem:
        health = "problem"
    else:
        health = "updating" if gateway.is_behind else "healthy"
    left_out = (
        f"Left out of its last round: {last_round.left_out}"
        if last_round and last_round.left_out
        else ""
    )
    return _GatewayRow(
        name,
        health,
        presence.upgrade or status.problem or left_out,
        presence.release[1],
        presence.silent_s,
        status.flows,
        status.incidents,
        status.inference_us,
        sum(last_round.stage_seconds.values()) if last_round else 0,
        gateway.bytes_up,
        gateway.bytes_down,
        presence.version,
    )
