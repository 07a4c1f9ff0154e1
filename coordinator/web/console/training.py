"""The training page: curves, releases, and the operator's controls over both."""

from typing import Any

from msgspec import Struct

from coordinator.render import charts
from coordinator.service import Service
from coordinator.store.database import KEPT_MODELS, KEPT_ROUNDS
from coordinator.store.records import ReleaseRecord, RoundRecord

_LISTED_ROUNDS = 10


class SwitchForm(Struct):
    on: bool


class ReleaseForm(Struct):
    number: int


def show(service: Service, _: Struct) -> dict[str, Any]:
    database = service.database
    rounds = database.latest(RoundRecord, KEPT_ROUNDS)
    steps = [
        each for each in reversed(rounds) if each.step is not None and each.state == "finished"
    ]
    run = steps[-1].run if steps else None
    live, canary = database.release("live"), database.release("canary")
    listed = [*database.latest(ReleaseRecord, KEPT_MODELS), *filter(None, [live])]
    releases = list({each.number: each for each in listed}.values())
    return {
        "activity": service.activity,
        "controls": service.policy.controls,
        "run": run,
        "figures": charts.training({each.step or 0: each for each in steps if each.run == run}),
        "releases": releases,
        "fallbacks": {
            each.number
            for each in releases
            if live
            and each.state in ("live", "retired")
            and (canary or each.model_of != live.model_of)
        },
        "rounds": rounds[:_LISTED_ROUNDS],
    }


def start(service: Service, _: Struct, user: str) -> str:
    service.policy.ask_for_training(by=user)
    return "A training run was asked for. It begins once the fleet is free, and not paused."


def pause(service: Service, form: SwitchForm, user: str) -> str:
    service.policy.pause(form.on, by=user)
    return "Training and releases are paused. Detection goes on." if form.on else "Resumed."


def require_approval(service: Service, form: SwitchForm, user: str) -> str:
    service.policy.require_approval(form.on, by=user)
    return f"Releases now need {'' if form.on else 'no '}approval."


def approve(service: Service, form: ReleaseForm, user: str) -> str:
    return f"Release {service.rollout.approve(form.number, by=user).number} is approved."


def roll_back(service: Service, form: ReleaseForm, user: str) -> str:
    reissued = service.rollout.roll_back(form.number, by=user)
    return f"The model of release {form.number} is live, as release {reissued.number}."
