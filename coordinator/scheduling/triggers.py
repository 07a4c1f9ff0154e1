"""Decides whether a run or an observation is due."""

from collections.abc import Mapping

from coordinator.settings import Schedule
from coordinator.store.records import Controls, ScheduleState, TrainingRun

_HOUR, _DAY = 3600, 86_400
_NEWCOMER_SHARE = 0.1


def next_run(
    state: ScheduleState,
    controls: Controls,
    flows: Mapping[str, int],
    labels: Mapping[str, int],
    schedule: Schedule,
    *,
    has_model: bool,
    now: float,
) -> TrainingRun | None:
    """The run to begin now, given each ready gateway's flow count and each batch's labels."""
    number = state.runs + 1
    if controls.trainings_asked > state.trainings_asked:
        return TrainingRun(number, "the operator asked for it")
    if not state.runs:
        return TrainingRun(number, "the fleet has no release")
    if _since(state.ended_at, now) < schedule.rest_hours * _HOUR:
        return None
    if not has_model:
        return TrainingRun(number, "the fleet has no release")
    if state.drift and state.drift.needs_training:
        return TrainingRun(number, str(state.drift))
    newcomers = flows.keys() - state.trained.keys()
    if len(newcomers) >= _NEWCOMER_SHARE * len(flows):
        return TrainingRun(number, f"new gateways: {len(newcomers):,}")
    if relabelled := [
        batch for batch, mark in labels.items() if state.labels.get(batch, mark) != mark
    ]:
        return TrainingRun(number, f"batches with new labels: {len(relabelled):,}")
    is_old = _since(state.trained_at, now) >= schedule.refresh_days * _DAY
    if is_old and (newcomers or _busy(flows, state.trained)):
        return TrainingRun(number, "the gateways have new traffic")
    return TrainingRun(number, str(state.drift), recalibrates=True) if state.drift else None


def observers(
    state: ScheduleState, flows: Mapping[str, int], schedule: Schedule, now: float
) -> list[str]:
    """The gateways to observe now. One with no new traffic is not sent the model."""
    if _since(state.observed_at, now) < schedule.observe_hours * _HOUR:
        return []
    busy = _busy(flows, state.observed)
    return busy if len(busy) >= schedule.min_gateways else []


def _busy(flows: Mapping[str, int], before: Mapping[str, int]) -> list[str]:
    # A gateway's count returns to 0 when it restarts, so any difference means new flows.
    return [name for name, count in flows.items() if count and count != before.get(name)]


def _since(then: float, now: float) -> float:
    # A clock that is set back must not delay all work until it has caught up.
    return abs(now - then)
