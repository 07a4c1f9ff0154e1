"""Prometheus's text format. A label is never a round's number, so the series stay bounded."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from aiohttp import web

from coordinator.fleet.presence import GatewayPresence
from coordinator.service import Service
from coordinator.store.records import Observation
from coordinator.web.api import SERVICE, status

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_OF_A_GATEWAY: list[tuple[str, str, Callable[[GatewayPresence], float]]] = [
    ("online", "Whether its heartbeats arrive.", lambda it: it.presence.online),
    ("silent", "Whether it is expected, and is not heard.", lambda it: it.silent),
    ("problem", "Whether it reports a problem.", lambda it: bool(it.presence.status.problem)),
    ("release", "The release that it holds, or 0.", lambda it: it.presence.release[1]),
    ("inference_seconds", "Its time a flow.", lambda it: it.presence.status.inference_us / 1e6),
    ("flows_total", "Flows that it has scored.", lambda it: it.presence.status.flows),
    ("incidents_total", "Incidents that it has raised.", lambda it: it.presence.status.incidents),
    ("bytes_up_total", "Bytes from it in rounds.", lambda it: it.bytes_up),
    ("bytes_down_total", "Bytes to it in rounds.", lambda it: it.bytes_down),
]


async def handle(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    families = chain(_fleet(service), _rounds(service), _gateways(service))
    text = await asyncio.to_thread("".join, families)
    return web.Response(body=text.encode(), headers={"Content-Type": _CONTENT_TYPE})


def _family(name: str, meaning: str, samples: Mapping[Any, float], *labels: str) -> str:
    name, kind = f"fedward_{name}", "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"]
    for values, number in samples.items():
        pairs = (f'{k}="{v.translate(_ESCAPES)}"' for k, v in zip(labels, values, strict=True))
        selector = f"{{{','.join(pairs)}}}" if labels else ""
        lines.append(f"{name}{selector} {float(number)!r}")
    return "\n".join(lines) + "\n"


def _fleet(service: Service) -> Iterator[str]:
    now = status(service)
    yield _family("paused", "Whether the operator has paused the fleet.", {(): now["paused"]})
    yield _family("problems", "Parts that are failing.", {(): len(now["problems"])})
    yield _family("ledger_entries", "The ledger's size.", {(): now["ledger_size"]})
    releases = {(state,): number or 0 for state, number in now["releases"].items()}
    yield _family("release", "The release in each state, or 0.", releases, "state")
    refused = {(reason,): count for reason, count in now["refused"].items()}
    yield _family("refused_messages_total", "Messages that were dropped.", refused, "reason")
    for observation in service.database.latest(Observation):
        if drift := observation.drift:
            shifts = drift.features | {"scores": drift.scores, "faithfulness": drift.faithfulness}
            samples = {(name,): shift for name, shift in shifts.items()}
            yield _family("drift", "Shift from the release's baseline, 0 to 1.", samples, "of")
            rate = {(): drift.referral_rate}
            yield _family("referral_rate", "The share of observed flows referred.", rate)


def _rounds(service: Service) -> Iterator[str]:
    latest = service.round_log.latest.items()
    totals = {(kind, state): count for (kind, state), count in service.round_log.totals.items()}
    yield _family("rounds_total", "Rounds that have ended.", totals, "kind", "state")
    for name, meaning in {
        "seconds": "The length of the last round.",
        "participants": "Gateways in the last round's sums.",
        "bytes_up": "Bytes from gateways in the last round.",
        "bytes_down": "Bytes to gateways in the last round.",
    }.items():
        samples = {(kind,): getattr(record, name) for kind, record in latest}
        yield _family(f"round_{name}", meaning, samples, "kind")
    stages = {(kind, stage): s for kind, it in latest for stage, s in it.stage_seconds.items()}
    meaning = "The slowest gateway's time in the last round."
    yield _family("round_stage_seconds", meaning, stages, "kind", "stage")


def _gateways(service: Service) -> Iterator[str]:
    members = {name: it for name, it in service.presence.members.items() if not it.presence.revoked}
    for name, meaning, read in _OF_A_GATEWAY:
        samples = {(gateway,): read(it) for gateway, it in members.items()}
        yield _family(f"gateway_{name}", meaning, samples, "gateway")
    stages = {
        (name, stage): seconds
        for name, it in members.items()
        for stage, seconds in (it.last_round.stage_seconds if it.last_round else {}).items()
    }
    meaning = "Its time in its last round."
    yield _family("gateway_stage_seconds", meaning, stages, "gateway", "stage")
