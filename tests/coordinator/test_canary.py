import numpy as np
import pytest

from coordinator.fleet.presence import GatewayPresence
from coordinator.fleet.sessions import Presence
from coordinator.releases import canary
from coordinator.settings import ReleaseSettings
from coordinator.store.records import Exposure, Trial
from edge_sdk.protocol.messages import HeartbeatStatus

LIVE = 1, 1


def member(*declines):
    return GatewayPresence(
        Presence(LIVE, False, True, 0, LIVE, status=HeartbeatStatus(declines=declines))
    )


def test_a_gateway_that_declines_releases_is_not_chosen_as_a_canary():
    members = {f"pinned-{n}": member("trial") for n in range(25)}
    members |= {f"metered-{n}": member("train", "release") for n in range(25)}
    assert canary.begin(members, LIVE, ReleaseSettings()) is None
    assert canary.begin(members | {"free": member("train")}, LIVE, ReleaseSettings()).canaries == [
        "free"
    ]


def halts(generator, *, per_day, burst, factor=1, affected=5, steps=12):
    """One six-hour trial at 5 of 50 gateways, with no known past. Burst sizes are geometric."""
    release, step_s = (1, 2), 6 * 3600 / steps
    rates = np.full((steps, 50), per_day / burst * step_s / 86_400)
    rates[:, :affected] *= factor
    bursts = generator.poisson(rates)
    counts = bursts + generator.negative_binomial(np.maximum(bursts, 1), 1 / burst) * (bursts > 0)
    members = {
        str(n): GatewayPresence(Presence(release, False, True, 0, release)) for n in range(5)
    }
    members["others"] = member()
    trial = Trial(list("01234"), Exposure(), Exposure(), Exposure())
    for row in counts.tolist():
        for n in range(5):
            members[str(n)].recent = Exposure(row[n], step_s)
        members["others"].recent = Exposure(sum(row[5:]), 45 * step_s)
        canary.watch(trial, release, members, step_s)
        if canary.objection(trial, release, members, ReleaseSettings()):
            return True
    return False


@pytest.mark.parametrize("burst", [1, 5, 20])
@pytest.mark.parametrize("per_day", [2, 10, 100])
def test_at_most_one_sound_release_in_a_hundred_is_halted(per_day, burst):
    generator = np.random.default_rng(0)
    assert sum(halts(generator, per_day=per_day, burst=burst) for _ in range(300)) <= 3


@pytest.mark.parametrize(
    "fault",
    [
        {"burst": 1, "factor": 5},
        {"burst": 5, "factor": 20},
        {"burst": 1, "factor": 100, "affected": 1},
    ],
)
def test_a_release_that_multiplies_incidents_is_halted(fault):
    generator = np.random.default_rng(0)
    assert sum(halts(generator, per_day=10, **fault) for _ in range(100)) >= 95
