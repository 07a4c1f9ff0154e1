"""The JSON API. docs/reference.md lists its paths."""

import asyncio
from collections import Counter
from collections.abc import Callable
from hmac import compare_digest
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from coordinator.service import Service
from coordinator.store.inventories import DeviceFilter
from coordinator.store.records import Observation, ReleaseRecord, RoundRecord, TrainingRun
from edge_sdk.trust.bundle_file import NO_RELEASE
from edge_sdk.version import VERSION

SERVICE = web.AppKey("service", Service)
routes = web.RouteTableDef()

A = TypeVar("A", bound=Struct)
View = Callable[[Service, A], object]

_Number = Annotated[int, Meta(ge=0, le=1 << 62)]


class _NoArguments(Struct, forbid_unknown_fields=True):
    pass


class _PageQuery(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    before: _Number = 1 << 62


class _DevicesQuery(DeviceFilter, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    offset: _Number = 0


class _NumberArgument(Struct, forbid_unknown_fields=True):
    number: _Number


class _OptionalNumber(Struct, forbid_unknown_fields=True):
    number: _Number | None = None


class _Approval(Struct, forbid_unknown_fields=True):
    required: bool


def is_token(service: Service, text: str) -> bool:
    return text.isascii() and compare_digest(text, service.token)


def reply(value: object, status: int = 200) -> web.Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return web.json_response(body=msgspec.json.encode(value), status=status, headers=headers)


def _route(method: str, path: str, shape: type[A]) -> Callable[[View[A]], View[A]]:
    """Serve a view on a worker thread, with arguments from the path, the query and a JSON body."""

    def register(view: View[A]) -> View[A]:
        async def handle(request: web.Request) -> web.Response:
            try:
                body = msgspec.json.decode(await request.read() or b"{}", type=dict[str, Any])
                given = {**body, **request.query, **request.match_info}
                arguments = msgspec.convert(given, shape, strict=False)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise web.HTTPBadRequest(text=str(error)) from None
            return reply(await asyncio.to_thread(view, request.app[SERVICE], arguments))

        routes.route(method, path)(handle)
        return view

    return register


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
    live = (record.epoch, record.number) if (record := in_use["live"]) else NO_RELEASE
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


@_route("GET", "/api/gateways", _NoArguments)
def _gateways(service: Service, _: _NoArguments) -> list[dict[str, Any]]:
    return [
        {"name": name, "silent": gateway.silent, "partners": _partners_of(name, service)}
        | vars(gateway.presence)
        | {"status": msgspec.structs.asdict(gateway.presence.status)}
        | {key: getattr(gateway, key) for key in ("bytes_up", "bytes_down", "last_round")}
        for name, gateway in sorted(service.presence.members.items())
    ]


def _partners_of(name: str, service: Service) -> list[str]:
    partners = service.rounds.partners.get(name)
    return [each for each in partners.names if each != name] if partners else []


@_route("GET", "/api/devices", _DevicesQuery)
def _devices(service: Service, query: _DevicesQuery) -> object:
    return service.inventories.find(query, query.limit, query.offset)


@_route("GET", "/api/rounds", _PageQuery)
def _rounds(service: Service, page: _PageQuery) -> object:
    return service.database.latest(RoundRecord, page.limit, before=page.before)


@_route("GET", "/api/rounds/{number}", _NumberArgument)
def _round(service: Service, arguments: _NumberArgument) -> object:
    if not (record := service.database.find(RoundRecord, arguments.number)):
        raise web.HTTPNotFound(text=f"there is no record of round {arguments.number}")
    return msgspec.structs.asdict(record) | {"gateways": service.database.parts(arguments.number)}


@_route("GET", "/api/releases", _PageQuery)
def _releases(service: Service, page: _PageQuery) -> object:
    releases = service.database.latest(ReleaseRecord, page.limit, before=page.before)
    return list(map(_without_evaluation, releases))


@_route("GET", "/api/releases/{number}", _NumberArgument)
def _release(service: Service, arguments: _NumberArgument) -> object:
    if not (record := service.database.find(ReleaseRecord, arguments.number)):
        raise web.HTTPNotFound(text=f"there is no record of release {arguments.number}")
    return record


@_route("GET", "/api/observations", _PageQuery)
def _observations(service: Service, page: _PageQuery) -> object:
    return service.database.latest(Observation, page.limit, before=page.before)


@_route("GET", "/api/ledger", _PageQuery)
def _ledger(service: Service, page: _PageQuery) -> object:
    entries = service.database.ledger(page.limit, before=page.before)
    return [{"position": position, "entry": entry} for position, entry in entries]


def _control(path: str, shape: type[A], change: View[A]) -> None:
    """Serve a POST that makes a change, and answers with the new status."""

    @_route("POST", path, shape)
    def view(service: Service, arguments: A) -> object:
        change(service, arguments)
        return status(service)


_route("GET", "/api/status", _NoArguments)(lambda service, _: status(service))
_control("/api/pause", _NoArguments, lambda service, _: service.policy.pause(True))
_control("/api/resume", _NoArguments, lambda service, _: service.policy.pause(False))
_control("/api/train", _NoArguments, lambda service, _: service.policy.ask_for_training())
_control("/api/approval", _Approval, lambda s, body: s.policy.require_approval(body.required))


@_route("POST", "/api/approve", _NumberArgument)
def _approve(service: Service, arguments: _NumberArgument) -> object:
    return _without_evaluation(service.rollout.approve(arguments.number))


@_route("POST", "/api/rollback", _OptionalNumber)
def _roll_back(service: Service, arguments: _OptionalNumber) -> object:
    return _without_evaluation(service.rollout.roll_back(arguments.number))


def _without_evaluation(release: ReleaseRecord) -> dict[str, Any]:
    fields = msgspec.structs.asdict(release)
    del fields["evaluation"]
    return fields
