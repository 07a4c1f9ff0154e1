"""How a view becomes a route of the JSON API, with the role that it needs."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from coordinator.service import Service
from coordinator.settings import Role
from coordinator.store.accounts import User
from coordinator.web.identify import holder_of

SERVICE = web.AppKey("service", Service)
USER_HEADER = "Fedward-User"
"""Who uses the shared token, percent-encoded."""

routes = web.RouteTableDef()
ROLE_OF: dict[tuple[str, str], Role] = {}
"""By method and path."""

A = TypeVar("A", bound=Struct)
View = Callable[[Service, A], object]
Change = Callable[[Service, A, str], object]
"""It also gets the user's name."""

Number = Annotated[int, Meta(ge=0, le=1 << 62)]
Limit = Annotated[int, Meta(ge=1, le=1000)]


class NoArguments(Struct, forbid_unknown_fields=True):
    pass


def reply(value: object, status: int = 200) -> web.Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return web.json_response(body=msgspec.json.encode(value), status=status, headers=headers)


def bearer(request: web.Request) -> User | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    name = unquote(request.headers.get(USER_HEADER, "")) or "a program"
    return (
        holder_of(request.app[SERVICE], token.strip(), name) if scheme.lower() == "bearer" else None
    )


def get(path: str, shape: type[A], role: Role) -> Callable[[View[A]], View[A]]:
    def register(view: View[A]) -> View[A]:
        _add("GET", path, shape, role, lambda service, arguments, _: view(service, arguments))
        return view

    return register


def post(
    path: str, shape: type[A], role: Role, *, max_bytes: int = 0
) -> Callable[[Change[A]], Change[A]]:
    """`max_bytes` replaces the application's limit on the body, for those who have the role."""

    def register(change: Change[A]) -> Change[A]:
        _add("POST", path, shape, role, change, max_bytes)
        return change

    return register


def _add(
    method: str, path: str, shape: type[A], role: Role, view: Change[A], max_bytes: int = 0
) -> None:
    """Serve a view on a worker thread, with arguments from the path, the query and a JSON body."""

    async def handle(request: web.Request) -> web.Response:
        if not ((user := bearer(request)) and user.may(role)):
            raise web.HTTPForbidden(text=f"this needs the role {role}")
        if max_bytes:
            request = request.clone(client_max_size=max_bytes)
        try:
            body = msgspec.json.decode(await request.read() or b"{}", type=dict[str, Any])
            given = {**body, **request.query, **request.match_info}
            arguments = msgspec.convert(given, shape, strict=False)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return reply(await asyncio.to_thread(view, request.app[SERVICE], arguments, user.name))

    ROLE_OF[method, path] = role
    routes.route(method, path)(handle)
