"""The records that the daemon stores and its API shows.

Field names are part of the database format and of the JSON. Times are seconds since 1970.
"""

from typing import Literal

from msgspec import Struct

from coordinator.training.drift import Drift
from coordinator.training.optimiser import Training
from edge_sdk.detect.bundle import Calibration
from edge_sdk.detect.costs import Costs
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId

Ranks = dict[str, list[int]]
"""For each feature, how often it was an alert's first to fifth reason."""

ReleaseState = Literal["refused", "waiting", "dropped", "canary", "halted", "live", "retired"]


class RoundRecord(Struct, kw_only=True):
    """One attempt at a round.

    Attributes:
        number: With `epoch`, identifies it in the ledger. None if it never ended.
        run: The training run that it served, of which it was training round `step`.
        problem: Why it failed; empty if it finished or is running.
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
        generated: Whether most gateways had only generated attacks. None if it was not recorded.
    """

    classes: tuple[str, ...]
    calibration: Calibration
    outputs: list[list[int]]
    confusion: list[list[int]]
    ranks: Ranks
    generated: bool | None = None


class Exposure(Struct):
    """The incidents that some gateways raised, and the gateway-seconds that they ran for."""

    incidents: int = 0
    seconds: float = 0

    def __add__(self, other: "Exposure") -> "Exposure":
        return Exposure(self.incidents + other.incidents, self.seconds + other.seconds)

    @property
    def rate(self) -> float:
        return self.incidents / self.seconds if self.seconds else 0


class Trial(Struct):
    """A canary trial: incidents at the canaries before and during it, and at the others.

    Attributes:
        bursts: Each canary's incidents in the current hour.
        burst_squares: The sum of the squares of those counts, over all hours.
    """

    canaries: list[str]
    before: Exposure
    during: Exposure
    others: Exposure
    watched_s: float = 0
    bursts: dict[str, int] = {}
    burst_squares: int = 0


class GateResult(Struct, frozen=True):
    """The release gate's figures, each the median group's. With no objections, it passes."""

    objections: list[str]
    cost: float  # expected cost per row
    rival_cost: float  # of the current release, or else of the best action that ignores the flow
    ece: float
    faithfulness: float | None


class ReleaseRecord(Struct, kw_only=True):
    """A candidate release and its state. It keeps its number whether or not it ships.

    Attributes:
        origin: Why it was made.
        model_of: The release that first held this model; its own number unless it is a copy.
        note: Why it is in its state, if there is a special reason.
        holds_next: An operator rolled back to it, so the next candidate needs approval.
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
    holds_next: bool = False

    @property
    def id(self) -> ReleaseId:
        return self.epoch, self.number


class TrackRecord(Struct, frozen=True):
    """What all gateways' heartbeats have counted since a release went live."""

    release: int = 0
    since: float = 0
    incidents: int = 0
    device_seconds: float = 0


class LastHeard(Struct, frozen=True):
    """A gateway's last heartbeat, if `time` is not None."""

    time: float | None = None
    release: ReleaseId = NO_RELEASE
    version: str = ""


class Roll(Struct, frozen=True):
    """What the presence table keeps across a restart."""

    heard: dict[str, LastHeard] = {}
    silent: set[str] = set()


class Observation(Struct, kw_only=True):
    """A release's results on recent traffic. The first is its baseline, and has no `drift`."""

    id: int
    time: float
    release: int
    rows: int
    actions: dict[str, int]
    faithfulness: float | None
    ranks: Ranks
    drift: Drift | None


class Controls(Struct):
    """The stored form of `FleetPolicy`. `policy` holds the settings last put in the ledger."""

    paused: bool = False
    approval: bool = False
    trainings_asked: int = 0
    costs: Costs = Costs()
    budget: int | None = None  # of referrals, where one was set in the console
    policy: dict[str, str] = {}


class TrainingRun(Struct):
    """Training or recalibration in progress.

    Attributes:
        training: None until the census is done, and in a recalibration.
        failures: All failed steps; `stuck` counts the consecutive ones.
        strikes: Consecutive rounds that each gateway declined or missed.
        rounds: Fewer than the plan's, if the gateways' link budgets could pay for no more.
    """

    number: int
    reason: str
    recalibrates: bool = False
    training: Training | None = None
    failures: int = 0
    stuck: int = 0
    strikes: dict[str, int] = {}
    rounds: int | None = None


class ScheduleState(Struct):
    """What earlier runs have covered, so that only a change starts another.

    Attributes:
        trained: Each gateway's count of flows when the last training began.
        labels: Each batch's sum of label marks at that time, by its members' names.
        observed: Each gateway's count of flows at the last observation.
        drift: The latest drift that needs a run.
        answered: The drifted quantities that have already caused a run.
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
