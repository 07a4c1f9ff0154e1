"""The console's routes. Only the login and the static files are served without a session."""

import asyncio
import sqlite3
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web
from msgspec import Struct

from coordinator.service import Service
from coordinator.web.api import is_token
from coordinator.web.console import drift, explanations, fleet, ledger, policy, review, training
from coordinator.web.console.rendering import ASSETS, asset, page, redirect
from coordinator.web.console.sessions import FlashMessage, Session, Sessions, is_same_origin
from edge_sdk.errors import FedwardError, InputError

_MAX_NAME_LENGTH = 64


class _PageRoute(NamedTuple):
    template: str
    query: type[Struct]
    show: Callable[[Service, Any], dict[str, Any]]


class _Action(NamedTuple):
    """`run` takes the form and the user's name, and returns the message to show on `next_page`."""

    form: type[Struct]
    run: Callable[[Service, Any, str], str]
    next_page: str


_PAGES = {
    "/": _PageRoute("fleet.html", fleet.FleetQuery, fleet.show),
    "/review": _PageRoute("review.html", review.ReviewQuery, review.show),
    "/review/case": _PageRoute("case.html", review.CaseQuery, review.show_case),
    "/training": _PageRoute("training.html", Struct, training.show),
    "/explanations": _PageRoute("explanations.html", explanations.TimeQuery, explanations.show),
    "/drift": _PageRoute("drift.html", Struct, drift.show),
    "/policy": _PageRoute("policy.html", policy.PolicyQuery, policy.show),
    "/ledger": _PageRoute("ledger.html", ledger.LedgerQuery, ledger.show),
}
_ACTIONS = {
    "/review/answer": _Action(review.AnswerForm, review.answer, "/review"),
    "/review/undo": _Action(review.CaseQuery, review.undo, "/review"),
    "/training/start": _Action(Struct, training.start, "/training"),
    "/training/pause": _Action(training.SwitchForm, training.pause, "/training"),
    "/training/approval": _Action(training.SwitchForm, training.require_approval, "/training"),
    "/training/approve": _Action(training.ReleaseForm, training.approve, "/training"),
    "/training/roll-back": _Action(training.ReleaseForm, training.roll_back, "/training"),
    "/policy/apply": _Action(policy.PolicyForm, policy.apply, "/policy"),
}
_STATIC = [f"/static/{name}" for name in ASSETS]

PATHS = frozenset({*_PAGES, *_ACTIONS, *_STATIC, "/login", "/logout"})
"""These need a console session instead of the token. A session gives access to no other path."""


class Console:
    """One coordinator's console. With `synthetic`, every page has a notice about the data."""

    def __init__(self, service: Service, *, synthetic: bool) -> None:
        self._service, self._synthetic = service, synthetic
        self._sessions = Sessions(service.identity.fleet, service.settings.web.port)

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(path, partial(self._show, route)) for path, route in _PAGES.items()),
            *(web.post(path, partial(self._act, route)) for path, route in _ACTIONS.items()),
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
        self._sessions.begin(name, request, response := redirect("/"))
        return response

    async def _log_out(self, request: web.Request) -> web.Response:
        await _form(request)
        self._sessions.end(request, response := redirect("/login"))
        return response

    async def _show(self, route: _PageRoute, request: web.Request) -> web.Response:
        if not (session := self._sessions.find(request)):
            return redirect("/login")
        return await asyncio.to_thread(self._render, route, request, session)

    def _render(self, route: _PageRoute, request: web.Request, session: Session) -> web.Response:
        service, message = self._service, None
        if "Fedward-Refresh" not in request.headers:  # a refresh must not use up the message
            message, session.message = session.message, None
        common = {
            "url": request.rel_url,
            "user": session.user,
            "message": message,
            "fleet": service.identity.fleet,
            "problems": service.problems,
            "synthetic": self._synthetic,
            "waiting": service.cases.waiting(),
        }
        try:
            view = _parse(request.query, route.query)
            return page(route.template, view=view, **common, **route.show(service, view))
        except InputError as error:
            return page("problem.html", 404, problem=str(error), **common)

    async def _act(self, route: _Action, request: web.Request) -> web.Response:
        fields = await _form(request)
        if not (session := self._sessions.find(request)):
            return redirect("/login")
        try:
            done = await asyncio.to_thread(
                route.run, self._service, _parse(fields, route.form), session.user
            )
            session.message = FlashMessage("good", done)
        except (FedwardError, sqlite3.Error) as error:
            session.message = FlashMessage("bad", f"That was not done: {error}.")
        return redirect(route.next_page)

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
