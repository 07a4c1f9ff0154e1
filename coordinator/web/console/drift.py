"""The drift page: recent observations, compared with their baselines."""

from typing import Any

from msgspec import Struct

from coordinator.render import charts
from coordinator.service import Service
from coordinator.store.records import Observation
from coordinator.training import drift

_OBSERVATIONS = 90


def show(service: Service, _: Struct) -> dict[str, Any]:
    observed = [
        each for each in service.database.latest(Observation, _OBSERVATIONS)[::-1] if each.rows
    ]
    measured = [each for each in observed if each.drift]
    found = [each.drift for each in measured if each.drift]
    shifts = {
        "Most shifted feature": [max(each.features.values()) for each in found],
        "Scores": [each.scores for each in found],
        "Faithfulness": [each.faithfulness for each in found],
    }
    flagged = {
        name: [each.actions[action] / each.rows for each in observed]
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
            "shifts": charts.by_time([each.time for each in measured], shifts),
            "actions": charts.by_time([each.time for each in observed], flagged),
        },
    }
