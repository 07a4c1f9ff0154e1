"""The drift page: recent observations, compared with their baselines."""

from typing import Any

from msgspec import Struct

from coordinator.render import charts
from coordinator.service import Service
from coordinator.store.records import Observation
from coordinator.training import drift

_OBSERVATIONS = 90


def show(service: Service, _: Struct) -> dict[str, Any]:
    observed = [it for it in service.database.latest(Observation, _OBSERVATIONS)[::-1] if it.rows]
    measured = [it for it in observed if it.drift]
    found = [it.drift for it in measured if it.drift]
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
        "observed": observed,
        "latest": measured[-1] if measured else None,
        "every_s": 3600 * service.settings.schedule.observe_hours,
        "limits": {
            "features": drift.FEATURE_LIMIT,
            "scores": drift.SCORE_LIMIT,
            "faithfulness": drift.FAITHFULNESS_LIMIT,
        },
        "figures": {
            "shifts": charts.by_time([it.time for it in measured], shifts),
            "actions": charts.by_time([it.time for it in observed], flagged),
        },
    }
