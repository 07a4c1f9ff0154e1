"""The JSON API. docs/reference.md lists its paths."""

from collections import Counter
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct

from coordinator.service import Service
from coordinator.store.inventories import DeviceFilter
from coordinator.store.records import Observation, ReleaseRecord, RoundRecord, TrainingRun
from coordinator.web.api_routes import (
    SERVICE,
    A,
    Change,
    Limit,
    NoArguments,
    Number,
    get,
    post,
    reply,
    routes,
)
from edge_sdk.trust.bundle_file import NO_RELEASE
from edge_sdk.version import VERSION


class _PageQuery(Struct, forbid_unknown_fields=True):
    limit: Limit = 100
    before: Number = 1 << 62


class _DevicesQuery(DeviceFilter, forbid_unknown_fields=True):
    limit: Limit = 100
    offset: Number = 0


class _NumberArgument(Struct, forbid_unknown_fields=True):
    number: Number


class _OptionalNumber(Struct, forbid_unknown_fields=True):
    number: Number | None = None


class _Approval(Struct, forbid_unknown_fields=True):
    required: bool


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    """It needs no token, so it names no cause."""
    healthy = request.app[SERVICE].healthy
    return reply({"healthy": healthy}, 200 if healthy else 503)


def status(service: Service) -> dict[str, Any]:
    database, members = service.database, service.presence.members
    controls = service.policy.controls
    # Read in the order of a release's states, so that one that advances meanwhile is not missed.
    in_use = {name: database.release(name) for name in ("waiting", "canary", "live")}
    live = record.id if (record := in_use["live"]) else NO_RELEASE
    run, problems = database.get(TrainingRun), service.problems
    online = {name: each.presence for name, each in members.items() if each.presence.online}
    if forked := sum(presence.status.ledger_conflict for presence in online.values()):
        problems["ledger"] = (
            f"{forked:,} of the gateways saw another history in the ledger, and stay out: after"
            " a restore from backup, run `fedward fleet epoch`"
        )
    if outdated := sorted(name for name, each in members.items() if each.presence.upgrade):
        first, others = outdated[0], f" and {len(outdated) - 1:,} more" if outdated[1:] else ""
        problems["protocol"] = f"{first}{others}: {members[first].presence.upgrade}"
    return {
        "fleet": service.identity.fleet,
        "epoch": service.identity.epoch,
        "activity": service.activity,
        "resting": service.resting,
        "problems": problems,
        "paused": controls.paused,
        "approval": controls.approval,
        "held": bool(record and record.holds_next),
        "releases": {name: record and record.number for name, record in in_use.items()},
        "run": run and {"number": run.number, "reason": run.reason, "failures": run.failures},
        "enrolled": sum(not gateway.presence.revoked for gateway in members.values()),
        "online": len(online),
        "behind": sum(gateway.awaits(live) for gateway in members.values()),
        "silent": sorted(name for name, gateway in members.items() if gateway.silent),
        "troubled": sorted(name for name, presence in online.items() if presence.status.problem),
        "version": VERSION,
        "versions": Counter(presence.version for presence in online.values()),
        "unconfirmed": sorted(name for name, presence in online.items() if presence.unconfirmed),
        "refused": service.rounds.refused,
        "ledger_size": service.rounds.ledger.head.size,
    }


@get("/api/gateways", NoArguments, "viewer")
def _gateways(service: Service, _: NoArguments) -> list[dict[str, Any]]:
    return [
        {"name": name, "silent": gateway.silent, "partners": _partners_of(name, service)}
        | vars(gateway.presence)
        | {"status": msgspec.structs.asdict(gateway.presence.status)}
        | {key: getattr(gateway, key) for key in ("bytes_up", "bytes_down", "last_round")}
        for name, gateway in sorted(service.presence.members.items())
    ]


def _partners_of(name: str, service: Service) -> list[str]:
    partners = service.rounds.registry.partners.get(name)
    return [each for each in partners.names if each != name] if partners else []


@get("/api/devices", _DevicesQuery, "viewer")
def _devices(service: Service, query: _DevicesQuery) -> object:
    return service.inventories.find(query, query.limit, query.offset)


@get("/api/rounds", _PageQuery, "viewer")
def _rounds(service: Service, page: _PageQuery) -> object:
    return service.database.latest(RoundRecord, page.limit, before=page.before)


@get("/api/rounds/{number}", _NumberArgument, "viewer")
def _round(service: Service, arguments: _NumberArgument) -> object:
    if not (record := service.database.find(RoundRecord, arguments.number)):
        raise web.HTTPNotFound(text=f"there is no record of round {arguments.number}")
    return msgspec.structs.asdict(record) | {"gateways": service.database.parts(arguments.number)}


@get("/api/releases", _PageQuery, "viewer")
def _releases(service: Service, page: _PageQuery) -> object:
    releases = service.database.latest(ReleaseRecord, page.limit, before=page.before)
    return list(map(_without_evaluation, releases))


@get("/api/releases/{number}", _NumberArgument, "viewer")
def _release(service: Service, arguments: _NumberArgument) -> object:
    if not (record := service.database.find(ReleaseRecord, arguments.number)):
        raise web.HTTPNotFound(text=f"there is no record of release {arguments.number}")
    return record


@get("/api/observations", _PageQuery, "viewer")
def _observations(service: Service, page: _PageQuery) -> object:
    return service.database.latest(Observation, page.limit, before=page.before)


@get("/api/ledger", _PageQuery, "viewer")
def _ledger(service: Service, page: _PageQuery) -> object:
    entries = service.database.ledger(page.limit, before=page.before)
    return [{"position": position, "entry": entry} for position, entry in entries]


def _control(path: str, shape: type[A], change: Change[A]) -> None:
    """Serve a POST that makes a change, and answers with the new status."""

    @post(path, shape, "operator")
    def view(service: Service, arguments: A, by: str) -> object:
        change(service, arguments, by)
        return status(service)


get("/api/status", NoArguments, "viewer")(lambda service, _: status(service))
_control("/api/pause", NoArguments, lambda service, _, by: service.policy.pause(True, by=by))
_control("/api/resume", NoArguments, lambda service, _, by: service.policy.pause(False, by=by))
_control("/api/train", NoArguments, lambda service, _, by: service.policy.ask_for_training(by=by))
_control(
    "/api/approval", _Approval, lambda s, body, by: s.policy.require_approval(body.required, by=by)
)


@post("/api/approve", _NumberArgument, "operator")
def _approve(service: Service, arguments: _NumberArgument, by: str) -> object:
    return _without_evaluation(service.rollout.approve(arguments.number, by=by))


@post("/api/rollback", _OptionalNumber, "operator")
def _roll_back(service: Service, arguments: _OptionalNumber, by: str) -> object:
    return _without_evaluation(service.rollout.roll_back(arguments.number, by=by))


def _without_evaluation(release: ReleaseRecord) -> dict[str, Any]:
    fields = msgspec.structs.asdict(release)
    del fields["evaluation"]
    return fields
