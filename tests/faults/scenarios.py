"""The faults that are injected into a fleet, and the outcome that each must have."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from edge_sdk.protocol.messages import STAGES, Stage

Fault = Literal["kill", "fill", "cut", "join", "revoke", "stranger", "replay", "oversize"]
Target = Literal["coordinator", "broker", "a third", "half", "one", "all"]


@dataclass(frozen=True)
class FaultScenario:
    """Each round must finish or state a reason. A later round must then include every gateway.

    Attributes:
        fault: Injected into `target` while the first request of `stage` is in transit. A full
            disk and a power cut are emulated.
        behaviour: How `target` misbehaves, except that "slow" applies to the first gateway. The
            clock is set to 1970 when a process starts.
        lost: The share of messages that are dropped.
        duplicated: The share of messages that are delivered twice.
        delayed: The share of messages that arrive up to a second late.
        silent: The share of gateways that stop answering at `stage`, or without one at a random
            stage after the first.
        min_finished: The share of rounds that must finish.
        expected_reason: Text that the API must show among the reasons.
        refused_as: The cause under which at least one refused message must be counted.
    """

    name: str
    fault: Fault | None = None
    target: Target = "one"
    stage: Stage | None = None
    behaviour: Literal["", "slow", "nan", "no rows", "1970"] = ""
    lost: float = 0
    duplicated: float = 0
    delayed: float = 0
    bytes_per_s: float = inf
    silent: float = 0
    rounds: int = 1
    min_finished: float = 1
    expected_reason: str = ""
    refused_as: str = ""


NO_FAULT = FaultScenario("calm")

_AT_EACH_STAGE: list[tuple[str, Fault, Target]] = [
    ("kill -9 of the coordinator", "kill", "coordinator"),
    ("kill -9 of the broker", "kill", "broker"),
    ("kill -9 of a third of the gateways", "kill", "a third"),
    ("a full disk at the coordinator", "fill", "coordinator"),
    ("a full disk at a third of the gateways", "fill", "a third"),
    ("a power cut", "cut", "all"),
]

SCENARIOS = [
    FaultScenario(
        "a join, while one trains for three keep-alives", "join", "half", "advertise", "slow"
    ),
    FaultScenario("10% lost", lost=0.1, rounds=5, min_finished=0),
    FaultScenario(
        "repeats and reordering", duplicated=0.3, delayed=0.3, rounds=3, refused_as="stale"
    ),
    FaultScenario("links of 128 kbit/s", bytes_per_s=16_000),
    FaultScenario("no rows", behaviour="no rows", expected_reason="nothing to give"),
    FaultScenario("NaN updates", behaviour="nan", expected_reason="NaN"),
    FaultScenario("a stranger", "stranger", stage="share", refused_as="stranger"),
    FaultScenario("a replayed round", "replay", stage="mask", refused_as="stale"),
    FaultScenario("oversized payloads", "oversize", stage="mask", refused_as="oversized"),
    *(
        FaultScenario(f"{name}, at {stage}", fault, target, stage, min_finished=0)
        for name, fault, target in _AT_EACH_STAGE
        for stage in STAGES
    ),
    # The clocks stay at 1970 until after the second release.
    FaultScenario(
        "a power cut that sets clocks to 1970", "cut", "all", "mask", "1970", min_finished=0
    ),
    FaultScenario(
        "revoked",
        "revoke",
        stage="advertise",
        min_finished=0,
        expected_reason="revoked",
        refused_as="revoked",
    ),
]

DROPOUT_SCENARIOS = [
    FaultScenario("30% silent from the announcement", stage="advertise", silent=0.3, rounds=4),
    FaultScenario("10% lost in mid-protocol", silent=0.1, rounds=20, min_finished=0.95),
]
