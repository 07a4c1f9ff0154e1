"""A release's trial on a small share of a large fleet."""

from collections.abc import Mapping
from math import ceil, sqrt
from random import sample

from coordinator.fleet.presence import GatewayPresence, added
from coordinator.settings import Releasing
from coordinator.store.records import Exposure, Trial
from edge_sdk.trust.bundle_file import ReleaseId

_JUMP = 2  # times the expected incidents
_PATIENCE = 4  # times the trial's length


def begin(
    members: Mapping[str, GatewayPresence], live: ReleaseId, rules: Releasing
) -> Trial | None:
    """Choose canaries among those that follow releases. None in a fleet too small for a trial."""
    online = {name: it.presence for name, it in members.items() if it.presence.online}
    # One that is pinned, or is saving its link, would not run it, and so would halt it.
    willing = [
        name
        for name, it in online.items()
        if it.release == live and {"trial", "release"}.isdisjoint(it.status.declines)
    ]
    if len(online) < rules.canary_from or not willing:
        return None
    canaries = sorted(sample(willing, ceil(rules.canary_share * len(willing))))
    return Trial(canaries, added(members[name].past for name in canaries), Exposure(), Exposure())


def watch(
    trial: Trial, release: ReleaseId, members: Mapping[str, GatewayPresence], elapsed: float
) -> None:
    """Add what the roster's last update showed."""
    during = [it.recent for it in members.values() if it.presence.release == release]
    others = [it.recent for it in members.values() if it.presence.release != release]
    trial.during, trial.others = added([trial.during, *during]), added([trial.others, *others])
    trial.watched_s += elapsed


def objection(
    trial: Trial, release: ReleaseId, members: Mapping[str, GatewayPresence], rules: Releasing
) -> str:
    """Why the release must halt; empty if nothing says so."""
    # An attack on the whole fleet raises the others too, and a noisy site was noisy before.
    expected = max(trial.others.rate, trial.before.rate) * trial.during.seconds
    # In simulated trials of 5 canaries among 50, chance passed this under once in 10,000 where
    # incidents came singly and a day of the canaries' past was known. With no past, or in bursts,
    # it did so in up to 8 of 100. A needless halt is the safe mistake.
    if trial.during.incidents > _JUMP * expected + 3 * sqrt(expected) + 3:
        raised = trial.during.incidents
        return f"its canaries raised {raised:,} incidents where {expected:,.0f} were expected"
    rejections = [it.presence for it in members.values() if it.presence.rejected == release]
    if 2 * len(rejections) >= len(trial.canaries):
        return f"{len(rejections)} of its canaries rejected it: {rejections[0].status.problem}"
    if trial.watched_s > _PATIENCE * 3600 * rules.canary_hours and not has_passed(trial, rules):
        return "too few of its canaries ran it"
    return ""


def has_passed(trial: Trial, rules: Releasing) -> bool:
    """It has lasted its time, and its canaries have run it for half of that."""
    length = 3600 * rules.canary_hours
    return trial.watched_s >= length and 2 * trial.during.seconds >= length * len(trial.canaries)
