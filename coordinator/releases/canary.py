"""Canary trials: a release runs on a small share of a large fleet before the rest get it."""

from collections.abc import Mapping
from math import ceil, sqrt
from random import sample

from coordinator.fleet.presence import GatewayPresence
from coordinator.settings import ReleaseSettings
from coordinator.store.records import Exposure, Trial
from edge_sdk.trust.bundle_file import ReleaseId

_INCIDENT_FACTOR = 2  # times the expected incidents
_TIMEOUT_FACTOR = 4  # times the trial's length
_BURST_S = 3600  # one canary's incidents in such a window count as one burst


def begin(
    members: Mapping[str, GatewayPresence], live: ReleaseId, rules: ReleaseSettings
) -> Trial | None:
    """Choose canaries among those that follow releases. None in a fleet too small for a trial."""
    online = {name: it.presence for name, it in members.items() if it.presence.online}
    # A gateway that is pinned or on a metered link would not run the release, failing the trial.
    eligible = [
        name
        for name, it in online.items()
        if it.release == live and {"trial", "release"}.isdisjoint(it.status.declines)
    ]
    if len(online) < rules.canary_from or not eligible:
        return None
    canaries = sorted(sample(eligible, ceil(rules.canary_share * len(eligible))))
    before = sum((members[name].past for name in canaries), Exposure())
    return Trial(canaries, before, Exposure(), Exposure())


def watch(
    trial: Trial, release: ReleaseId, members: Mapping[str, GatewayPresence], elapsed: float
) -> None:
    """Add the incidents and time of the presence table's last update."""
    if (trial.watched_s + elapsed) // _BURST_S > trial.watched_s // _BURST_S:
        trial.bursts = {}
    for name, it in members.items():
        if it.presence.release != release:
            trial.others += it.recent
            continue
        trial.during += it.recent
        if it.recent.incidents:
            before = trial.bursts.get(name, 0)
            trial.bursts[name] = before + it.recent.incidents
            trial.burst_squares += trial.bursts[name] ** 2 - before**2
    trial.watched_s += elapsed


def objection(
    trial: Trial, release: ReleaseId, members: Mapping[str, GatewayPresence], rules: ReleaseSettings
) -> str:
    """Why the release must halt; empty if there is no reason."""
    # An attack on the whole fleet raises the others' rate too, and a noisy site was noisy before.
    expected = max(trial.others.rate, trial.before.rate) * trial.during.seconds
    raised = trial.during.incidents
    # Bursts are independent, and the incidents within one are not. So the margin for chance is
    # counted in bursts, of the size that the average incident belongs to.
    burst = max(1, trial.burst_squares / max(1, raised))
    if raised > _INCIDENT_FACTOR * expected + 2 * sqrt(expected * burst) + 2 * burst + 1:
        return f"its canaries raised {raised:,} incidents where {expected:,.0f} were expected"
    rejections = [it.presence for it in members.values() if it.presence.rejected == release]
    if 2 * len(rejections) >= len(trial.canaries):
        return f"{len(rejections)} of its canaries rejected it: {rejections[0].status.problem}"
    is_overdue = trial.watched_s > _TIMEOUT_FACTOR * 3600 * rules.canary_hours
    if is_overdue and not has_passed(trial, rules):
        return "too few of its canaries ran it"
    return ""


def has_passed(trial: Trial, rules: ReleaseSettings) -> bool:
    """Whether the trial is over, and the canaries ran the release for at least half of it."""
    length = 3600 * rules.canary_hours
    return trial.watched_s >= length and 2 * trial.during.seconds >= length * len(trial.canaries)
