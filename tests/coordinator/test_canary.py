from coordinator.fleet.presence import GatewayPresence
from coordinator.fleet.sessions import Presence
from coordinator.releases import canary
from coordinator.settings import ReleaseSettings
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
