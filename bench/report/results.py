"""The format of a simulation's `report.json`."""

from typing import Literal

from msgspec import Struct

from edge_sdk.detect.reasons import Reason


class ReliabilityBin(Struct, frozen=True):
    """Test rows with a similar `p`, and the share of them that were attacks."""

    mean_p: float
    attack_share: float
    rows: int


class Scores(Struct, frozen=True):
    """The released int8 bundle on the test rows. Attack means `p` >= .5."""

    f1: float
    precision: float
    recall: float
    accuracy: float
    fpr: float
    auc: float | None  # None where the test rows are all of one kind
    ece: float
    class_accuracy: float
    float_f1: float  # the same weights and calibration, before int8 export
    actions: dict[str, int]
    classes: list[str]  # benign first; includes classes that only the test rows have
    confusion: list[list[int]]  # [true class][predicted class]
    roc: list[tuple[float, float]]  # (false-positive rate, true-positive rate)
    reliability: list[ReliabilityBin]


class TrainingRound(Struct, frozen=True):
    """One round. Bytes are MQTT payloads, totalled over the round's gateways."""

    number: int
    participants: int
    bytes_up: int
    bytes_down: int
    seconds: float
    loss: float | None  # of the weights that the round began with, on its gateways' held-out rows
    f1: float | None  # likewise, before calibration; gateways with `epsilon` report neither


class ExplainedAlert(Struct, frozen=True):
    row: int
    label: str
    predicted: str
    p: float
    faithfulness: float
    top: list[Reason]


class Report(Struct, frozen=True):
    synthetic: bool
    files: list[str]  # names only
    layout: str
    model: str
    parameters: int
    features: int
    gateways: int
    seed: int
    training_rows: int
    test_rows: int
    held_out: Literal["test file", "by time", "at random"]
    seconds: float
    test: Scores
    rounds: list[TrainingRound]
    faithfulness: float | None  # the fleet's mean insertion AUC on flagged held-out rows
    ranks: dict[str, list[int]]  # how often each feature held ranks 1 to 5, fleet-wide
    alerts: list[ExplainedAlert]
    objections: list[str] = []  # of the release gate; any of them would block a real release
    epsilon: float | None = None  # the largest privacy loss of any row, at a delta of 1e-5
    sums: list[tuple[str, ...]] = []  # the gateways in each sum of the run, in order
