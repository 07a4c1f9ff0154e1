"""Serves the console's routes. Only the login and the static files need no session."""

import asyncio
import sqlite3
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from urllib.parse import parse_qsl, quote

import msgspec
from aiohttp import web
from msgspec import Struct

from coordinator.service import Service
from coordinator.web.api import is_token
from coordinator.web.console.rendering import ASSETS, asset, page, redirect
from coordinator.web.console.routes import ACTIONS, PAGES, Action, PageRoute
from coordinator.web.console.sessions import FlashMessage, Session, Sessions, is_same_origin
from coordinator.web.roles import Role, User
from edge_sdk.errors import FedwardError, InputError

_MAX_NAME_LENGTH = 64
_STATIC = [f"/static/{name}" for name in ASSETS]

PATHS = frozenset({*PAGES, *ACTIONS, *_STATIC, "/login", "/logout"})
"""These need a console session instead of the token. A session gives access to no other path."""


class Console:
    """One coordinator's console. With `synthetic`, every page has a notice about the data."""

    def __init__(self, service: Service, *, synthetic: bool) -> None:
        self._service, self._synthetic = service, synthetic
        self._sessions = Sessions(service.identity.fleet, service.settings.web.port)

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(path, partial(self._show, route)) for path, route in PAGES.items()),
            *(web.post(path, partial(self._act, route)) for path, route in ACTIONS.items()),
            *(web.get(path, asset) for path in _STATIC),
            web.get("/login", self._show_login),
            web.post("/login", self._log_in),
            web.post("/logout", self._log_out),
        ]

    async def _show_login(self, _: web.Request) -> web.Response:
        return self._login_page()

    async def _log_in(self, request: web.Request) -> web.Response:
        form = await _form(request)
        name = " ".join(form.get("name", "").split())
        if not is_token(self._service, form.get("token", "").strip()):
            return self._login_page(403, name, "That is not this coordinator's token.")
        if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
            return self._login_page(400, "", f"Give a name of up to {_MAX_NAME_LENGTH} characters.")
        self._sessions.begin(User(name, "operator"), request, response := redirect("/"))
        return response

    async def _log_out(self, request: web.Request) -> web.Response:
        await _form(request)
        self._sessions.end(request, response := redirect("/login"))
        return response

    async def _show(self, route: PageRoute, request: web.Request) -> web.Response:
        if not (session := self._sessions.find(request)):
            return redirect("/login")
        return await asyncio.to_thread(self._render, route, request, session)

    def _render(self, route: PageRoute, request: web.Request, session: Session) -> web.Response:
        if not session.user.may(route.role):
            return self._forbidden(request, session, route.role)
        service, common = self._service, self._common(request, session)
        try:
            view = _parse(request.query, route.query)
            # Read first: a change made while the page is drawn then makes its forms stale.
            seen = route.subject.version(service, view) if route.subject else ""
            if isinstance(shown := route.show(service, view), web.Response):
                return shown
            return page(route.template, view=view, seen=seen, **common, **shown)
        except InputError as error:
            return page("problem.html", 404, problem=str(error), **common)

    def _common(self, request: web.Request, session: Session) -> dict[str, object]:
        service, message = self._service, None
        if "Fedward-Refresh" not in request.headers:  # a refresh must not use up the message
            message, session.message = session.message, None
        return {
            "url": request.rel_url,
            "user": session.user,
            "message": message,
            "entered": message.entered if message else {},
            "fleet": service.identity.fleet,
            "problems": service.problems,
            "synthetic": self._synthetic,
            "waiting": service.cases.waiting(),
        }

    def _forbidden(self, request: web.Request, session: Session, role: Role) -> web.Response:
        problem = f"this needs the role {role}, and yours is {session.user.role}"
        return page("problem.html", 403, problem=problem, **self._common(request, session))

    async def _act(self, route: Action, request: web.Request) -> web.Response:
        fields = await _form(request)
        if not (session := self._sessions.find(request)):
            return redirect("/login")
        if not session.user.may(route.role):
            return await asyncio.to_thread(self._forbidden, request, session, route.role)
        try:
            done = await asyncio.to_thread(self._run_once, route, fields, session)
            session.message = FlashMessage("good", done)
        except (FedwardError, sqlite3.Error) as error:
            session.message = FlashMessage("bad", f"That was not done: {error}.", fields)
        quoted = defaultdict(str, {name: quote(value, safe="") for name, value in fields.items()})
        return redirect(route.page.format_map(quoted))

    def _run_once(self, route: Action, fields: dict[str, str], session: Session) -> str:
        """A second copy of the form that was just carried out gets the first one's message."""
        service, subject = self._service, route.subject
        form, seen = _parse(fields, route.form), fields.get("seen", "")
        with subject.lock(service):
            if seen == subject.version(service, form):
                session.last_outcome = route.run(service, form, session.user.name)
                session.last_form = route, fields, subject.version(service, form)
            elif session.last_form != (route, fields, subject.version(service, form)):
                changes = subject.changes(service, form, seen)
                raise InputError(f"since you opened the page, {changes}")
            return session.last_outcome

    def _login_page(self, status: int = 200, name: str = "", problem: str = "") -> web.Response:
        common = {"longest": _MAX_NAME_LENGTH, "synthetic": self._synthetic}
        return page("login.html", status, name=name, problem=problem, **common)


async def _form(request: web.Request) -> dict[str, str]:
    """Every POST reads its form here, so that every cross-origin POST is refused."""
    if not is_same_origin(request):
        raise web.HTTPForbidden(text="only the console's own pages may send this")
    return dict(parse_qsl((await request.read()).decode(errors="replace")))


def _parse(fields: Mapping[str, str], shape: type[Struct]) -> Struct:
    given = {name: value for name, value in fields.items() if value}
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("`$.", "`")) from None
