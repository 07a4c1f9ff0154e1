"""Whether there is a reason to work. Heartbeats decide, so a resting fleet sends nothing else."""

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
    """The run to begin now, given the count of `flows` and mark of `labels` of each at hand."""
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
    if taught := [name for name, mark in labels.items() if state.labels.get(name, mark) != mark]:
        return TrainingRun(number, f"gateways with new labels: {len(taught):,}")
    is_old = _since(state.trained_at, now) >= schedule.refresh_days * _DAY
    if is_old and (newcomers or _busy(flows, state.trained)):
        return TrainingRun(number, "the gateways have new traffic")
    return TrainingRun(number, str(state.drift), recalibrates=True) if state.drift else None


def observers(
    state: ScheduleState, flows: Mapping[str, int], schedule: Schedule, now: float
) -> list[str]:
    """Whom to ask about their traffic now. A gateway with none is not sent the model in vain."""
    if _since(state.observed_at, now) < schedule.observe_hours * _HOUR:
        return []
    busy = _busy(flows, state.observed)
    return busy if len(busy) >= schedule.min_gateways else []


def _busy(flows: Mapping[str, int], before: Mapping[str, int]) -> list[str]:
    # A count starts again from 0 with its gateway.
    return [name for name, count in flows.items() if count and count != before.get(name)]


def _since(then: float, now: float) -> float:
    # A clock that is set back must not put the fleet to sleep until it has caught up.
    return abs(now - then)
