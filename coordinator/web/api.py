"""The JSON API. docs/reference.md lists its paths."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from coordinator.service import Service
from coordinator.store.records import Observation, ReleaseRecord, RoundRecord, TrainingRun
from edge_sdk.protocol.member_state import REWRITTEN
from edge_sdk.trust.bundle_file import NO_RELEASE

SERVICE = web.AppKey("service", Service)
routes = web.RouteTableDef()

A = TypeVar("A", bound=Struct)
View = Callable[[Service, A], object]

_Number = Annotated[int, Meta(ge=0, le=1 << 62)]


class Nothing(Struct, forbid_unknown_fields=True):
    pass


class PageQuery(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    before: _Number = 1 << 62


class One(Struct, forbid_unknown_fields=True):
    number: _Number


class Target(Struct, forbid_unknown_fields=True):
    number: _Number | None = None


class SwitchBody(Struct, forbid_unknown_fields=True):
    required: bool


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
    state, members, controls = service.database, service.presence.members, service.policy.controls
    # In the order that a release passes through them, so that none is missed as it moves.
    in_use = {name: state.release(name) for name in ("waiting", "canary", "live")}
    live = (record.epoch, record.number) if (record := in_use["live"]) else NO_RELEASE
    run, problems = state.get(TrainingRun), service.problems
    online = {name: it.presence.status for name, it in members.items() if it.presence.online}
    if estranged := sum(REWRITTEN in it.problem for it in online.values()):
        problems["ledger"] = (
            f"{estranged:,} of the gateways saw another history in the ledger, and stay out: after"
            " a restore from backup, run `fedward fleet epoch`"
        )
    return {
        "fleet": service.identity.fleet,
        "epoch": service.identity.epoch,
        "activity": service.activity,
        "resting": service.resting,
        "problems": problems,
        "paused": controls.paused,
        "approval": controls.approval,
        "releases": {name: record and record.number for name, record in in_use.items()},
        "run": run and {"number": run.number, "reason": run.reason, "failures": run.failures},
        "enrolled": sum(not it.presence.revoked for it in members.values()),
        "online": len(online),
        "behind": sum(it.awaits(live) for it in members.values()),
        "silent": sorted(name for name, it in members.items() if it.silent),
        "troubled": sorted(name for name, it in online.items() if it.problem),
        "refused": service.rounds.refused,
        "ledger_size": service.rounds.ledger.head.size,
    }


@_route("GET", "/api/status", Nothing)
def _status(service: Service, _: Nothing) -> object:
    return status(service)


@_route("GET", "/api/gateways", Nothing)
def _gateways(service: Service, _: Nothing) -> list[dict[str, Any]]:
    return [
        {"name": name, "silent": it.silent}
        | vars(it.presence)
        | {"status": msgspec.structs.asdict(it.presence.status)}
        | {"bytes_up": it.bytes_up, "bytes_down": it.bytes_down, "last_round": it.last_round}
        for name, it in sorted(service.presence.members.items())
    ]


@_route("GET", "/api/rounds", PageQuery)
def _rounds(service: Service, page: PageQuery) -> object:
    return service.database.latest(RoundRecord, page.limit, before=page.before)


@_route("GET", "/api/rounds/{number}", One)
def _round(service: Service, one: One) -> object:
    if not (record := service.database.find(RoundRecord, one.number)):
        raise web.HTTPNotFound(text=f"there is no record of round {one.number}")
    return msgspec.structs.asdict(record) | {"gateways": service.database.parts(one.number)}


@_route("GET", "/api/releases", PageQuery)
def _releases(service: Service, page: PageQuery) -> object:
    return list(map(_brief, service.database.latest(ReleaseRecord, page.limit, before=page.before)))


@_route("GET", "/api/releases/{number}", One)
def _release(service: Service, one: One) -> object:
    if not (record := service.database.find(ReleaseRecord, one.number)):
        raise web.HTTPNotFound(text=f"there is no record of release {one.number}")
    return record


@_route("GET", "/api/observations", PageQuery)
def _observations(service: Service, page: PageQuery) -> object:
    return service.database.latest(Observation, page.limit, before=page.before)


@_route("GET", "/api/ledger", PageQuery)
def _ledger(service: Service, page: PageQuery) -> object:
    entries = service.database.ledger(page.limit, before=page.before)
    return [{"position": position, "entry": entry} for position, entry in entries]


@_route("POST", "/api/pause", Nothing)
def _pause(service: Service, _: Nothing) -> object:
    service.policy.pause(True)
    return status(service)


@_route("POST", "/api/resume", Nothing)
def _resume(service: Service, _: Nothing) -> object:
    service.policy.pause(False)
    return status(service)


@_route("POST", "/api/train", Nothing)
def _train(service: Service, _: Nothing) -> object:
    service.policy.ask_for_training()
    return status(service)


@_route("POST", "/api/approval", SwitchBody)
def _approval(service: Service, switch: SwitchBody) -> object:
    service.policy.require_approval(switch.required)
    return status(service)


@_route("POST", "/api/approve", One)
def _approve(service: Service, one: One) -> object:
    return _brief(service.rollout.approve(one.number))


@_route("POST", "/api/rollback", Target)
def _roll_back(service: Service, target: Target) -> object:
    return _brief(service.rollout.roll_back(target.number))


def _brief(release: ReleaseRecord) -> dict[str, Any]:
    fields = msgspec.structs.asdict(release)
    del fields["evaluation"]
    return fields
