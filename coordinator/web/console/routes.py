"""The console's pages and actions, each with the role that it needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from aiohttp import web
from msgspec import Struct

from coordinator.service import Service
from coordinator.settings import Role
from coordinator.web.console import (
    devices,
    drift,
    explanations,
    fleet,
    ledger,
    policy,
    review,
    training,
)
from coordinator.web.console.versions import DECISIONS, Editable


class PageRoute(NamedTuple):
    """The template gets what `show` returns, `user`, `view` (the query) and `seen`.

    After a refused action it also gets that form's fields, as `entered`.
    """

    role: Role
    template: str
    query: type[Struct]
    show: Callable[[Service, Any], dict[str, Any] | web.Response]  # or a file to download
    subject: Editable | None = None


class Action(NamedTuple):
    """It runs only if the form's `seen` is still the version of its `subject`.

    Attributes:
        run: Takes the form and the user's name, and returns the message to show on `page`.
        page: Where the user goes next. `{name}` stands for that field of the form.
    """

    role: Role
    subject: Editable
    form: type[Struct]
    run: Callable[[Service, Any, str], str]
    page: str


def _decision(form: type[Struct], run: Callable[[Service, Any, str], str], page: str) -> Action:
    return Action("operator", DECISIONS, form, run, page)


_CASE = "/review/case?case={case}"

PAGES = {
    "/": PageRoute("viewer", "fleet.html", fleet.FleetQuery, fleet.show),
    "/training": PageRoute("viewer", "training.html", training.RunQuery, training.show, DECISIONS),
    "/training/confirm": PageRoute(
        "operator", "confirm_training.html", training.ConfirmQuery, training.show_state
    ),
    "/explanations": PageRoute(
        "viewer", "explanations.html", explanations.TimeQuery, explanations.show
    ),
    "/drift": PageRoute("viewer", "drift.html", drift.DriftQuery, drift.show),
    "/policy": PageRoute("viewer", "policy.html", policy.PolicyQuery, policy.show, DECISIONS),
    "/policy/confirm": PageRoute(
        "operator", "confirm_policy.html", policy.PolicyQuery, policy.show_choice
    ),
    "/devices": PageRoute("viewer", "devices.html", devices.DevicesQuery, devices.show),
    "/devices/device": PageRoute("viewer", "device.html", devices.DeviceQuery, devices.show_device),
    "/review": PageRoute("viewer", "review.html", review.ReviewQuery, review.show),
    "/review/case": PageRoute(
        "viewer", "case.html", review.CaseQuery, review.show_case, review.CASE
    ),
    "/ledger": PageRoute("viewer", "ledger.html", ledger.LedgerQuery, ledger.show),
}
ACTIONS = {
    "/review/answer": Action("analyst", review.CASE, review.AnswerForm, review.answer, _CASE),
    "/review/undo": Action("analyst", review.CASE, review.CaseForm, review.undo, _CASE),
    "/review/split": Action("analyst", review.CASE, review.SplitForm, review.split, _CASE),
    "/training/start": _decision(Struct, training.start, "/training"),
    "/training/pause": _decision(training.SwitchForm, training.pause, "/training"),
    "/training/approval": _decision(training.SwitchForm, training.require_approval, "/training"),
    "/training/approve": _decision(training.ReleaseForm, training.approve, "/training"),
    "/training/roll-back": _decision(training.ReleaseForm, training.roll_back, "/training"),
    "/policy/apply": _decision(policy.PolicyForm, policy.apply, "/policy"),
}
