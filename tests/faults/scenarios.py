"""What `fedward bench outages` does to a fleet, and what must come of it."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from edge_sdk.protocol.messages import STAGES, Stage

Blow = Literal["kill", "fill", "cut", "join", "revoke", "stranger", "replay", "oversize"]
Who = Literal["coordinator", "broker", "a third", "one", "all"]


@dataclass(frozen=True)
class Mishap:
    """Each of its rounds must finish or state a reason. Then one must finish with every gateway.

    Attributes:
        blow: Falls on `who` as the first request of `stage` is on its way. A full disk and a
            power cut are emulated.
        quirk: Of `who`, but it is the first gateway that is slow. A clock is set as they start.
        lost: With `twice` and `late`, a share of all messages. A late one takes up to a second.
        silent: The share of gateways whose answers stop at `stage`, or at any after the first.
        finishes: The share of its rounds that must finish.
        says: Words that the API must show among the reasons.
        counted: The reason under which a message must be refused.
    """

    name: str
    blow: Blow | None = None
    who: Who = "one"
    stage: Stage | None = None
    quirk: Literal["", "slow", "nan", "no rows", "1970"] = ""
    lost: float = 0
    twice: float = 0
    late: float = 0
    bytes_a_s: float = inf
    silent: float = 0
    rounds: int = 1
    finishes: float = 1
    says: str = ""
    counted: str = ""


CALM = Mishap("calm")

_AT_EACH_STAGE: list[tuple[str, Blow, Who]] = [
    ("kill -9 of the coordinator", "kill", "coordinator"),
    ("kill -9 of the broker", "kill", "broker"),
    ("kill -9 of a third of the gateways", "kill", "a third"),
    ("a full disk at the coordinator", "fill", "coordinator"),
    ("a full disk at a third of the gateways", "fill", "a third"),
    ("a power cut", "cut", "all"),
]

MISHAPS = [
    Mishap("a join, while one trains for three keep-alives", "join", "one", "advertise", "slow"),
    Mishap("10% lost", lost=0.1, rounds=5, finishes=0),
    Mishap("repeats and reordering", twice=0.3, late=0.3, rounds=3, counted="stale"),
    Mishap("links of 128 kbit/s", bytes_a_s=16_000),
    Mishap("no rows", quirk="no rows", says="nothing to give"),
    Mishap("NaN updates", quirk="nan", says="NaN"),
    Mishap("a stranger", "stranger", stage="share", counted="stranger"),
    Mishap("a replayed round", "replay", stage="mask", counted="stale"),
    Mishap("oversized payloads", "oversize", stage="mask", counted="oversized"),
    *(
        Mishap(f"{name}, at {stage}", blow, who, stage, finishes=0)
        for name, blow, who in _AT_EACH_STAGE
        for stage in STAGES
    ),
    # The clocks stay there, through the second release.
    Mishap("a power cut that sets clocks to 1970", "cut", "all", "mask", "1970", finishes=0),
    Mishap("revoked", "revoke", stage="advertise", finishes=0, says="revoked", counted="revoked"),
]

CROWD = [
    Mishap("30% silent from the announcement", stage="advertise", silent=0.3, rounds=4),
    Mishap("10% lost in mid-protocol", silent=0.1, rounds=20, finishes=0.95),
]
