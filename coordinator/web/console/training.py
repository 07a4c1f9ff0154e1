"""The training page: the live release, the others, a run's curves, and the operator's controls."""

from typing import Any, Literal

from msgspec import Struct

from coordinator.releases.quality import held_out_result
from coordinator.render import charts
from coordinator.service import Service
from coordinator.store.database import KEPT_MODELS, KEPT_ROUNDS
from coordinator.store.records import ReleaseRecord, RoundRecord, TrainingRun
from coordinator.web.console.overview import live_release

_LISTED_ROUNDS = 10


class RunQuery(Struct):
    """By default, the run in progress, or else the one that made the live release."""

    run: int | None = None


class ConfirmQuery(Struct):
    """An action and its form, with the version that the page before saw."""

    action: Literal["start", "pause", "approval", "approve", "roll-back"]
    seen: str = ""
    on: bool = False
    number: int = 0


class SwitchForm(Struct):
    on: bool


class ReleaseForm(Struct):
    number: int


def show(service: Service, view: RunQuery) -> dict[str, Any]:
    state, database = show_state(service, view), service.database
    live, run = state["live"], state["run"]
    rounds = database.latest(RoundRecord, KEPT_ROUNDS)
    steps = [it for it in reversed(rounds) if it.step is not None and it.state == "finished"]
    if view.run is not None:
        drawn = view.run
    elif steps and (not live or (run and run.number == steps[-1].run)):
        drawn = steps[-1].run or 0
    else:
        drawn = live and live.run
    listed = [*database.latest(ReleaseRecord, KEPT_MODELS), *filter(None, [live])]
    releases = list({it.number: it for it in listed}.values())
    costs = service.policy.gateway_costs
    return state | {
        "summary": live_release(service),
        "drawn": drawn,
        "figures": charts.training({it.step or 0: it for it in steps if it.run == drawn}),
        "releases": releases,
        "results": {it.number: held_out_result(it.evaluation, costs) for it in releases},
        "rho": costs.miss / costs.false_alarm,
        "fallbacks": {
            it.number
            for it in releases
            if live
            and it.state in ("live", "retired")
            and (state["canary"] or it.model_of != live.model_of)
        },
        "rounds": rounds[:_LISTED_ROUNDS],
    }


def show_state(service: Service, _: Struct) -> dict[str, Any]:
    """All that decides what a control will do."""
    database, controls = service.database, service.policy.controls
    members = service.presence.members.values()
    return {
        "live": database.release("live"),
        "canary": database.release("canary"),
        "candidate": database.release("waiting"),
        "activity": service.activity,
        "controls": controls,
        "run": database.get(TrainingRun),
        "queued": controls.trainings_asked > service.scheduler.state.trainings_asked,
        "enrolled": sum(not it.presence.revoked for it in members),
        "trial_from": service.settings.release.canary_from,
    }


def start(service: Service, _: Struct, user: str) -> str:
    run = service.database.get(TrainingRun)
    service.policy.ask_for_training(by=user)
    if run:
        return f"Another training run will follow run {run.number}."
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
    return (
        f"The model of release {form.number} is live, as release {reissued.number}."
        " The next release needs approval."
    )
