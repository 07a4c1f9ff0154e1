"""The review queue, and the page of one case."""

from datetime import date
from typing import Any, Literal

from msgspec import Struct, field

from coordinator.review.cases import Answer
from coordinator.service import Service
from coordinator.web.console.rendering import PAGE_ROWS, page_of
from coordinator.web.console.versions import Editable
from edge_sdk.incidents.answers import QUIET_DAYS


class ReviewQuery(Struct):
    answered: bool = False
    page: int = 1


class CaseQuery(Struct):
    case: int


class AnswerForm(CaseQuery):
    verdict: Literal["attack", "benign", "allow"]
    class_: str = field(default="", name="class")
    until: date | None = None
    note: str = ""


def _changes(service: Service, form: CaseQuery, _: str) -> str:
    given = service.cases.get(form.case).answer
    return f"{given.by} answered {given}" if given else "the answer was undone"


CASE = Editable(
    lambda service: service.policy.lock,
    lambda service, form: str(service.cases.get(form.case).answer),
    _changes,
)


def show(service: Service, view: ReviewQuery) -> dict[str, Any]:
    counts = service.cases.counts()
    page = page_of(counts.answered if view.answered else counts.waiting, view.page)
    cases = service.cases.queue(answered=view.answered, count=PAGE_ROWS, offset=page.start)
    return {"counts": counts, "page": page, "cases": cases}


def show_case(service: Service, view: CaseQuery) -> dict[str, Any]:
    case = service.cases.get(view.case)
    return {
        "case": case,
        "classes": list(dict.fromkeys([case.class_, *service.settings.classes[1:]])),
        "today": date.today(),
        "quiet_days": QUIET_DAYS,
    }


def answer(service: Service, form: AnswerForm, user: str) -> str:
    class_ = form.class_ if form.verdict == "attack" else ""
    case = service.cases.answer(
        form.case, Answer(form.verdict, user, class_, form.until, form.note)
    )
    return f"Case {case.id} is answered: {case.answer}."


def undo(service: Service, form: CaseQuery, user: str) -> str:
    return f"Case {service.cases.undo(form.case, user).id} is waiting again."
