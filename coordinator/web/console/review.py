"""The review queue, and the page of one case."""

import re
from contextlib import suppress
from datetime import date
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from coordinator.review.cases import Answer, Case, CaseState
from coordinator.review.coverage import scope_shown
from coordinator.service import Service
from coordinator.web.console.rendering import PAGE_ROWS, page_of
from coordinator.web.console.versions import Editable
from edge_sdk.errors import InputError
from edge_sdk.incidents.answers import QUIET_DAYS
from edge_sdk.incidents.events import LISTED
from edge_sdk.text import counted, in_prose

_STATES: tuple[CaseState, ...] = ("waiting", "answered", "closed")
_Search = Annotated[str, Meta(max_length=256)]
_Number = Annotated[int, Meta(ge=1, le=1 << 40)]


class ReviewQuery(Struct):
    state: CaseState = "waiting"
    find: _Search = ""
    page: _Number = 1


class CaseQuery(Struct):
    case: _Number
    find: _Search = ""
    page: _Number = 1


class CaseForm(Struct):
    case: _Number


class AnswerForm(CaseForm):
    revision: _Number
    verdict: Literal["attack", "benign", "allow"]
    class_: str = field(default="", name="class")
    until: date | None = None
    note: str = ""


class SplitForm(CaseForm):
    """`incidents` has a word for each, as in `3fa90c11d2e4/icu`."""

    incidents: str = ""


def _version(service: Service, form: CaseForm) -> str:
    latest = service.cases.history(form.case, count=1)
    return str(latest[0].revision if latest else 0)


def _changes(service: Service, form: CaseForm, seen: str) -> str:
    revision = int(seen) if re.fullmatch("[0-9]{1,12}", seen) else 0
    return service.cases.changes_since(form.case, revision) or "the case has changed"


CASE = Editable(lambda service: service.cases.lock, _version, _changes)


def show(service: Service, view: ReviewQuery) -> dict[str, Any]:
    cases, find = service.cases, view.find.strip()
    counts = {state: cases.count(state) for state in _STATES}
    page = page_of(counts[view.state], view.page)
    found = cases.queue(state=view.state, find=find, count=PAGE_ROWS + 1, offset=page.start)
    numbered = _numbered(service, find) if page.number == 1 else []
    listed = list({case.id: case for case in [*numbered, *found[:PAGE_ROWS]]}.values())
    revoked = service.presence.revoked()
    return {
        "counts": counts,
        "page": page,
        "more": len(found) > PAGE_ROWS,
        "cases": listed,
        "unreachable": {it.id for it in listed if _is_unreachable(service, it, revoked)},
    }


def _numbered(service: Service, find: str) -> list[Case]:
    if number := re.fullmatch("(?:case |#)?([0-9]{1,12})", find.lower()):
        with suppress(InputError):
            return [service.cases.get(int(number[1]))]
    return []


def _is_unreachable(service: Service, case: Case, revoked: set[str]) -> bool:
    return 0 < case.gateways <= len(revoked) and service.cases.gateways(case.id) <= revoked


def show_case(service: Service, view: CaseQuery) -> dict[str, Any]:
    case, revoked = service.cases.get(view.case), service.presence.revoked()
    page = page_of(case.incidents, view.page)
    incidents = service.cases.incidents(
        case.id, find=view.find.strip(), count=PAGE_ROWS + 1, offset=page.start
    )
    return {
        "case": case,
        "page": page,
        "more": len(incidents) > PAGE_ROWS,
        "incidents": [(it, scope_shown(it.incident)) for it in incidents[:PAGE_ROWS]],
        "history": service.cases.history(case.id, count=PAGE_ROWS * 4),
        "revoked": revoked,
        "unreachable": _is_unreachable(service, case, revoked),
        "classes": list(dict.fromkeys([case.class_, *service.settings.classes[1:]])),
        "listed": LISTED,
        "today": date.today(),
        "quiet_days": QUIET_DAYS,
    }


def answer(service: Service, form: AnswerForm, user: str) -> str:
    class_ = form.class_ if form.verdict == "attack" else ""
    before = service.cases.get(form.case)
    given = Answer(form.verdict, user, class_, form.until, form.note)
    case = service.cases.answer(form.case, given, form.revision)
    message = f"Case {case.id} is answered: {case.answer}."
    if unseen := before.incidents - case.incidents:
        message += f" A new case holds {counted(unseen, 'incident')} that you had not seen."
    if revoked := sorted(service.cases.gateways(case.id) & service.presence.revoked()):
        message += f" It cannot reach revoked gateways: {in_prose(revoked)}."
    return message


def undo(service: Service, form: CaseForm, user: str) -> str:
    return f"The answer to case {service.cases.undo(form.case, user).id} is undone."


def split(service: Service, form: SplitForm, user: str) -> str:
    chosen = (word.partition("/") for word in form.incidents.split())
    new = service.cases.split(form.case, [(gateway, id_) for id_, _, gateway in chosen], user)
    return f"Case {new.id} now holds {counted(new.incidents, 'incident')} from this one."
