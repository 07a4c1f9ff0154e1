"""The drift page: the live release's latest observation, or an earlier one, and their history."""

from typing import Any, Literal

from msgspec import Struct

from coordinator.render import charts
from coordinator.service import Service
from coordinator.store.database import KEPT_OBSERVATIONS
from coordinator.store.records import Observation, TrainingRun
from coordinator.training import drift
from coordinator.web.console.rendering import page_of
from edge_sdk.errors import InputError

_CHARTED = 90


class DriftQuery(Struct):
    observation: int | None = None
    all_features: bool = False
    page: int = 1


def show(service: Service, view: DriftQuery) -> dict[str, Any]:
    database, live = service.database, service.database.release("live")
    history = [it for it in database.latest(Observation, KEPT_OBSERVATIONS) if it.rows]
    current = history[0] if history and live and history[0].release == live.number else None
    shown = current
    if view.observation is not None:
        shown = next((it for it in history if it.id == view.observation), None)
        if not shown:
            raise InputError(f"there is no observation {view.observation}")
    page = page_of(len(history), view.page)
    return {
        "live": live,
        "shown": shown,
        "is_past": shown is not current,
        "response": _response(service),
        "history": history[page.start : page.end],
        "page": page,
        "every_s": 3600 * service.settings.schedule.observe_hours,
        "limits": {
            "features": drift.FEATURE_LIMIT,
            "scores": drift.SCORE_LIMIT,
            "faithfulness": drift.FAITHFULNESS_LIMIT,
        },
        "figures": _figures(history[:_CHARTED][::-1]),
    }


def _response(service: Service) -> Literal["due", "running", "over"]:
    """Where the run stands that the latest drift calls for."""
    if service.scheduler.state.drift:
        return "due"
    return "running" if service.database.get(TrainingRun) else "over"


def _figures(observed: list[Observation]) -> dict[str, charts.Figure]:
    found = [it.drift for it in observed if it.drift]
    if not found:
        return {}
    shifts = {
        "Most shifted feature": [max(it.features.values()) for it in found],
        "Scores": [it.scores for it in found],
        "Faithfulness": [it.faithfulness for it in found],
    }
    flagged = {
        name: [it.actions[action] / it.rows for it in observed]
        for name, action in (("Alerts", "intrusion"), ("Referrals", "refer"))
    }
    return {
        "shifts": charts.by_time([it.time for it in observed if it.drift], shifts),
        "actions": charts.by_time([it.time for it in observed], flagged),
    }
