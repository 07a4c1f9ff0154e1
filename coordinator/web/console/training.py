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
    state = service.database
    rounds = state.latest(RoundRecord, KEPT_ROUNDS)
    steps = [it for it in reversed(rounds) if it.step is not None and it.state == "finished"]
    run = steps[-1].run if steps else None
    live, canary = state.release("live"), state.release("canary")
    listed = [*state.latest(ReleaseRecord, KEPT_MODELS), *filter(None, [live])]
    releases = list({it.number: it for it in listed}.values())
    return {
        "activity": service.activity,
        "controls": service.policy.controls,
        "run": run,
        "figures": charts.training({it.step or 0: it for it in steps if it.run == run}),
        "releases": releases,
        "fallbacks": {
            it.number
            for it in releases
            if live and it.state in ("live", "retired") and (canary or it.model_of != live.model_of)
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
