"""What the daemon stores, and its API shows. Times are seconds since 1970."""

from typing import Literal

import msgspec
from msgspec import Struct

from coordinator.training.drift import Drift
from coordinator.training.federation import Training
from edge_sdk.detect.bundle import Calibration
from edge_sdk.detect.costs import Costs

Ranks = dict[str, list[int]]
"""For each feature, how often it was an alert's first to fifth reason."""

ReleaseState = Literal["refused", "waiting", "dropped", "canary", "halted", "live", "retired"]


class RoundRecord(Struct, kw_only=True):
    """One attempt at a round.

    Attributes:
        number: With `epoch`, its name in the ledger. None if it never came to an end.
        run: The training run that it served, of which it was training round `step`.
        problem: Why it gave nothing; empty if it gave a sum, or is running.
        stage_seconds: The slowest gateway's, for each stage.
        loss: With `f1`, of the weights that it began with, on held-out rows.
    """

    id: int
    time: float
    kind: str
    epoch: int
    number: int | None = None
    state: Literal["running", "finished", "failed"] = "running"
    problem: str = ""
    run: int | None = None
    step: int | None = None
    invited: int
    participants: int = 0
    seconds: float = 0
    stage_seconds: dict[str, float] = {}
    bytes_up: int = 0
    bytes_down: int = 0
    loss: float | None = None
    f1: float | None = None


class Participation(Struct):
    """One gateway's part in a round. `left_out` is empty if it is in a sum."""

    bytes_up: int
    bytes_down: int
    stage_seconds: dict[str, float]
    left_out: str


class HeldOutEvaluation(Struct):
    """A model on the fleet's held-out rows.

    Attributes:
        outputs: Benign, then attack rows, by the byte of the model's first output. The
            probability of each byte is `calibration.probability(LOGITS)`.
        confusion: Rows by true class, then by predicted class.
    """

    classes: tuple[str, ...]
    calibration: Calibration
    outputs: list[list[int]]
    confusion: list[list[int]]
    ranks: Ranks


class Exposure(Struct):
    """Incidents that some gateways raised, in so many gateway-seconds."""

    incidents: int = 0
    seconds: float = 0

    @property
    def rate(self) -> float:
        return self.incidents / self.seconds if self.seconds else 0


class Trial(Struct):
    """A release on its canaries, beside their own past and the other gateways' present."""

    canaries: list[str]
    before: Exposure
    during: Exposure
    others: Exposure
    watched_s: float = 0


class GateResult(msgspec.Struct, frozen=True):
    """The gate's figures, each the median group's, and its objections. With none, it ships."""

    objections: list[str]
    cost: float  # expected, a row
    rival_cost: float  # of the current release, or else of the best action taken blindly
    ece: float
    faithfulness: float | None


class ReleaseRecord(Struct, kw_only=True):
    """A candidate, and what became of it. It keeps its number whether or not it ships.

    Attributes:
        origin: Why it was made.
        model_of: The release that first held this model; its own number unless it is a copy.
        note: Why it is in its state, where that needs saying.
    """

    number: int
    epoch: int
    time: float
    state: ReleaseState
    origin: str
    model_of: int
    run: int | None = None
    note: str = ""
    ruling: GateResult
    evaluation: HeldOutEvaluation
    trial: Trial | None = None


class Observation(Struct, kw_only=True):
    """What a release made of recent traffic. The first of each is its baseline: no `drift`."""

    id: int
    time: float
    release: int
    rows: int
    actions: dict[str, int]
    faithfulness: float | None
    ranks: Ranks
    drift: Drift | None


class Controls(Struct):
    """The operator's switches. `policy` is the settings that the ledger last recorded."""

    paused: bool = False
    approval: bool = False
    trainings_asked: int = 0
    costs: Costs = Costs()
    budget: int | None = None  # of referrals, where one was set in the console
    policy: dict[str, str] = {}


class TrainingRun(Struct):
    """Training or recalibration in progress.

    Attributes:
        training: None until the survey is done, and in a recalibration.
        failures: Steps that have failed, in all; `stuck` counts those in a row.
        strikes: Rounds in a row that each gateway declined or missed.
    """

    number: int
    reason: str
    recalibrates: bool = False
    training: Training | None = None
    failures: int = 0
    stuck: int = 0
    strikes: dict[str, int] = {}


class ScheduleState(Struct):
    """What the fleet has already dealt with, so that only news makes it work again.

    Attributes:
        trained: Each gateway's count of flows when the last training began.
        labels: The mark of each one's labels then.
        observed: Their counts of flows at the last observation.
        drift: The latest finding that calls for work; `answered` is what has had its work.
    """

    runs: int = 0
    trainings_asked: int = 0
    ended_at: float = 0
    outcome: str = ""
    trained_at: float = 0
    trained: dict[str, int] = {}
    labels: dict[str, int] = {}
    observed_at: float = 0
    observed: dict[str, int] = {}
    drift: Drift | None = None
    answered: list[str] = []
