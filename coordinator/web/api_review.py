"""The JSON API's cases and answers, and the accounts of those who give them."""

from datetime import date
from typing import Literal

from aiohttp import web
from msgspec import Struct, field
from msgspec.structs import asdict

from coordinator.review.cases import Answer, Case, CaseState
from coordinator.service import Service
from coordinator.settings import Role
from coordinator.web.api_routes import Limit, NoArguments, Number, get, post
from edge_sdk.errors import InputError


class _Search(Struct, forbid_unknown_fields=True, kw_only=True):
    find: str = ""
    limit: Limit = 100
    offset: Number = 0


class _CasesQuery(_Search):
    state: CaseState = "waiting"


class _CaseQuery(_Search):
    number: Number


class _Decision(Struct, forbid_unknown_fields=True):
    number: Number
    revision: Number


class _AnswerBody(_Decision):
    verdict: Literal["attack", "benign", "allow"]
    class_: str = field(default="", name="class")
    until: date | None = None
    note: str = ""


class _IncidentName(Struct, forbid_unknown_fields=True):
    gateway: str
    id: str


class _SplitBody(_Decision):
    incidents: list[_IncidentName]


class _AccountName(Struct, forbid_unknown_fields=True):
    name: str


class _NewAccount(_AccountName):
    role: Role


@get("/api/cases", _CasesQuery, "viewer")
def _cases(service: Service, it: _CasesQuery) -> list[Case]:
    return service.cases.queue(state=it.state, find=it.find, count=it.limit, offset=it.offset)


@get("/api/cases/{number}", _CaseQuery, "viewer")
def _case(service: Service, it: _CaseQuery) -> object:
    try:
        case = service.cases.get(it.number)
    except InputError as error:
        raise web.HTTPNotFound(text=str(error)) from None
    listed = service.cases.incidents(case.id, find=it.find, count=it.limit, offset=it.offset)
    revoked = service.presence.revoked()
    return {
        "case": case,
        "incidents": [asdict(each) | {"revoked": each.gateway in revoked} for each in listed],
        "history": service.cases.history(case.id),
    }


@post("/api/cases/{number}/answer", _AnswerBody, "analyst")
def _answer(service: Service, it: _AnswerBody, by: str) -> Case:
    answer = Answer(it.verdict, by, it.class_, it.until, it.note)
    return service.cases.answer(it.number, answer, it.revision)


@post("/api/cases/{number}/undo", _Decision, "analyst")
def _undo(service: Service, it: _Decision, by: str) -> Case:
    return service.cases.undo(it.number, by, it.revision)


@post("/api/cases/{number}/split", _SplitBody, "analyst")
def _split(service: Service, it: _SplitBody, by: str) -> Case:
    incidents = [(each.gateway, each.id) for each in it.incidents]
    return service.cases.split(it.number, incidents, by, it.revision)


@get("/api/accounts", NoArguments, "operator")
def _accounts(service: Service, _: NoArguments) -> object:
    return service.accounts.listed()


@post("/api/accounts", _NewAccount, "operator")
def _add_account(service: Service, it: _NewAccount, by: str) -> object:
    return {"token": service.accounts.add(it.name, it.role, by=by)}


@post("/api/accounts/revoke", _AccountName, "operator")
def _revoke_account(service: Service, it: _AccountName, by: str) -> object:
    service.accounts.revoke(it.name, by=by)
    return service.accounts.named(it.name)
