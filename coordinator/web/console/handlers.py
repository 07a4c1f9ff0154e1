"""Serves the console's routes. Only the login and the static files need no session."""

import asyncio
import sqlite3
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from urllib.parse import parse_qs, quote, urlencode

import msgspec
from aiohttp import web
from msgspec import Struct

from coordinator.service import Service
from coordinator.settings import Role
from coordinator.store.accounts import MAX_NAME_LENGTH
from coordinator.web.console.rendering import ASSETS, asset, page, prepare, redirect
from coordinator.web.console.routes import ACTIONS, PAGES, Action, PageRoute
from coordinator.web.console.sessions import FlashMessage, Session, Sessions, is_same_origin
from coordinator.web.identify import holder_of, proxy_user
from edge_sdk.errors import FedwardError, InputError

_STATIC = [f"/static/{name}" for name in ASSETS]

PATHS = frozenset({*PAGES, *ACTIONS, *_STATIC, "/login", "/logout"})
"""These need a console session instead of the token. A session gives access to no other path."""


class Console:
    """One coordinator's console. With `synthetic`, every page has a notice about the data."""

    def __init__(self, service: Service, *, synthetic: bool) -> None:
        self._service, self._synthetic = service, synthetic
        self._sessions = Sessions(service.identity.fleet, service.settings.web.port)
        prepare()

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(path, partial(self._show, route)) for path, route in PAGES.items()),
            *(web.post(path, partial(self._act, route)) for path, route in ACTIONS.items()),
            *(web.get(path, asset) for path in _STATIC),
            web.get("/login", self._show_login),
            web.post("/login", self._log_in),
            web.post("/logout", self._log_out),
        ]

    async def not_found(self, request: web.Request) -> web.Response:
        if request.path == "/fleet":
            return redirect("/")
        if not (session := self._session(request)):
            return redirect("/login")
        common = self._common(request, session, with_message=False)
        return page("problem.html", 404, problem="the console has no such page", **common)

    def _session(self, request: web.Request) -> Session | None:
        service = self._service
        try:
            if user := proxy_user(service, request):
                return self._sessions.through_proxy(user)
        except InputError as error:
            raise web.HTTPForbidden(text=str(error)) from None
        session = self._sessions.find(request)
        if session and (
            session.token == service.token or service.accounts.holder_of(session.token)
        ):
            return session
        return None

    async def _show_login(self, _: web.Request) -> web.Response:
        return self._login_page()

    async def _log_in(self, request: web.Request) -> web.Response:
        form = await _form(request)
        name, token = form.get("name", ""), form.get("token", "").strip()
        try:
            user = holder_of(self._service, token, name)
        except InputError as error:
            return self._login_page(400, name, f"With the shared token, {error}.")
        if not user:
            return self._login_page(403, name, "That token is wrong, or has been revoked.")
        wanted = request.query.get("next", "")
        is_page = wanted.partition("?")[0] in PAGES and wanted.isascii() and wanted.isprintable()
        self._sessions.begin(user, token, request, response := redirect(wanted if is_page else "/"))
        return response

    async def _log_out(self, request: web.Request) -> web.Response:
        await _form(request)
        self._sessions.end(request, response := redirect("/login"))
        return response

    async def _show(self, route: PageRoute, request: web.Request) -> web.Response:
        if not (session := self._session(request)):
            return _to_login(request.raw_path)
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

    def _common(
        self, request: web.Request, session: Session, *, with_message: bool = True
    ) -> dict[str, object]:
        service, message = self._service, None
        # Neither a refresh nor a browser's request for an icon may use up the message.
        if with_message and "Fedward-Refresh" not in request.headers:
            message, session.message = session.message, None
        return {
            "url": request.rel_url,
            "user": session.user,
            "can_log_out": bool(session.token),
            "message": message,
            "entered": message.entered if message else {},
            "fleet": service.identity.fleet,
            "problems": service.problems,
            "synthetic": self._synthetic,
            "waiting": service.cases.count("waiting"),
        }

    def _forbidden(self, request: web.Request, session: Session, role: Role) -> web.Response:
        problem = f"this needs the role {role}, and yours is {session.user.role}"
        return page(
            "problem.html", 403, problem=problem, forbidden=True, **self._common(request, session)
        )

    async def _act(self, route: Action, request: web.Request) -> web.Response:
        fields = await _form(request)
        quoted = defaultdict(str, {name: quote(value, safe="") for name, value in fields.items()})
        next_page = route.page.format_map(quoted)
        if not (session := self._session(request)):
            return _to_login(next_page)
        if not session.user.may(route.role):
            return await asyncio.to_thread(self._forbidden, request, session, route.role)
        try:
            done = await asyncio.to_thread(self._run_once, route, fields, session)
            session.message = FlashMessage("good", done)
        except (FedwardError, sqlite3.Error) as error:
            session.message = FlashMessage("bad", f"That was not done: {error}.", fields)
        return redirect(next_page)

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
        common = {"longest": MAX_NAME_LENGTH, "synthetic": self._synthetic}
        return page("login.html", status, name=name, problem=problem, **common)


def _to_login(next_page: str) -> web.Response:
    return redirect("/login" if next_page == "/" else f"/login?{urlencode({'next': next_page})}")


async def _form(request: web.Request) -> dict[str, str]:
    """Every POST reads its form here, so that every cross-origin POST is refused."""
    if not is_same_origin(request):
        raise web.HTTPForbidden(text="only the console's own pages may send this")
    fields = parse_qs((await request.read()).decode(errors="replace"))
    return {name: " ".join(values) for name, values in fields.items()}  # ticked boxes share a name


def _parse(fields: Mapping[str, str], shape: type[Struct]) -> Struct:
    given = {name: value for name, value in fields.items() if value}
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("`$.", "`")) from None
