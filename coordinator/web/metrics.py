"""The coordinator's Prometheus metrics.

No label holds a round's number, so the number of series stays bounded.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from coordinator.fleet.presence import GatewayPresence
from coordinator.service import Service
from coordinator.store.records import Observation
from coordinator.web.api import status
from coordinator.web.api_routes import SERVICE
from edge_sdk.version import VERSION

_PER_GATEWAY: list[tuple[str, str, Callable[[GatewayPresence], float]]] = [
    ("online", "Whether heartbeats arrive.", lambda g: g.presence.online),
    ("silent", "Whether expected heartbeats are missing.", lambda g: g.silent),
    ("problem", "Whether a problem is reported.", lambda g: bool(g.presence.status.problem)),
    ("release", "The installed release, or 0.", lambda g: g.presence.release[1]),
    ("inference_seconds", "Time per flow.", lambda g: g.presence.status.inference_us / 1e6),
    ("flows_total", "Flows scored.", lambda g: g.presence.status.flows),
    ("incidents_total", "Incidents raised.", lambda g: g.presence.status.incidents),
    ("bytes_up_total", "Bytes sent in rounds.", lambda g: g.bytes_up),
    ("bytes_down_total", "Bytes received in rounds.", lambda g: g.bytes_down),
]
_PER_ROUND = {
    "seconds": "Duration of the last round.",
    "participants": "Gateways in the last round's sums.",
    "bytes_up": "Bytes from gateways in the last round.",
    "bytes_down": "Bytes to gateways in the last round.",
}


async def handle(request: web.Request) -> web.Response:
    body = await asyncio.to_thread(generate_latest, _Collector(request.app[SERVICE]))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


@dataclass
class _Collector:
    service: Service

    def collect(self) -> Iterator[Metric]:
        for families in (_fleet, _rounds, _gateways):
            yield from families(self.service)


def _family(name: str, text: str, samples: Mapping[Any, float], *labels: str) -> Metric:
    """`samples` is keyed by the label's value, or by a tuple unless there is exactly one label."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"fedward_{name}", text, labels=labels)
    for key, number in samples.items():
        family.add_metric([key] if len(labels) == 1 else key, number)
    return family


def _fleet(service: Service) -> Iterator[Metric]:
    now = status(service)
    yield _family("info", "The coordinator's version.", {VERSION: 1}, "version")
    yield _family("paused", "Whether the operator has paused the fleet.", {(): now["paused"]})
    yield _family("problems", "Components that are failing.", {(): len(now["problems"])})
    yield _family("ledger_entries", "Entries in the ledger.", {(): now["ledger_size"]})
    releases = {state: number or 0 for state, number in now["releases"].items()}
    yield _family("release", "The release in each state, or 0.", releases, "state")
    yield _family("refused_messages_total", "Messages dropped.", now["refused"], "reason")
    for observation in service.database.latest(Observation):
        if drift := observation.drift:
            shifts = drift.features | {"scores": drift.scores, "faithfulness": drift.faithfulness}
            yield _family("drift", "Shift from the release's baseline, 0 to 1.", shifts, "of")
            yield _family("referral_rate", "Share of flows referred.", {(): drift.referral_rate})


def _rounds(service: Service) -> Iterator[Metric]:
    latest, totals = service.round_log.latest.items(), dict(service.round_log.totals)
    yield _family("rounds_total", "Rounds that have ended.", totals, "kind", "state")
    for name, text in _PER_ROUND.items():
        samples = {kind: getattr(record, name) for kind, record in latest}
        yield _family(f"round_{name}", text, samples, "kind")
    stages = {(kind, stage): s for kind, r in latest for stage, s in r.stage_seconds.items()}
    text = "The slowest gateway's time per stage in the last round."
    yield _family("round_stage_seconds", text, stages, "kind", "stage")


def _gateways(service: Service) -> Iterator[Metric]:
    gateways = {name: g for name, g in service.presence.members.items() if not g.presence.revoked}
    for metric, text, read in _PER_GATEWAY:
        samples = {name: read(gateway) for name, gateway in gateways.items()}
        yield _family(f"gateway_{metric}", text, samples, "gateway")
    versions = {(name, g.presence.version): 1 for name, g in gateways.items() if g.presence.version}
    yield _family("gateway_info", "The software's version.", versions, "gateway", "version")
    stages = {
        (name, stage): seconds
        for name, gateway in gateways.items()
        if gateway.last_round
        for stage, seconds in gateway.last_round.stage_seconds.items()
    }
    text = "Time per stage in the gateway's last round."
    yield _family("gateway_stage_seconds", text, stages, "gateway", "stage")
