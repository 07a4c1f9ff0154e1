"""Trains a fleet on one machine from labelled rows, and writes its release and report."""

import sqlite3
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
from tqdm import tqdm

from bench.data.dataset import Dataset, Split
from bench.fleet import LocalFleet, local_fleet
from bench.harness.unmasked_fleet import UnmaskedFleet
from bench.report import scoring
from bench.report.page import render
from bench.report.results import Report, TrainingRound
from coordinator.releases.release_gate import check_release
from coordinator.store.ledger import RoundEntry
from coordinator.store.records import GateResult
from coordinator.training.aggregation import total
from coordinator.training.federation import Federation, Progress
from coordinator.training.optimiser import Training
from coordinator.training.plan import Plan
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import Costs
from edge_sdk.detect.detector import Detector
from edge_sdk.errors import FleetError
from edge_sdk.features.grid import Cells
from edge_sdk.learn.queries import Counts, mean_faithfulness
from edge_sdk.learn.site import Site
from edge_sdk.mqtt.broker import Broker
from edge_sdk.privacy.budget import RowBudget, SiteBudget
from edge_sdk.trust.bundle_file import sign_release


@dataclass(frozen=True)
class Setup:
    """The fleet to simulate.

    Attributes:
        alpha: The concentration of the Dirichlet draw that partitions each class.
        epsilon: Each gateway's budget for record-level privacy.
        broker: None starts the embedded broker.
        site_epsilon: Each gateway's budget for site-level privacy.
    """

    gateways: int = 20
    alpha: float = 0.5
    epsilon: float | None = None
    broker: Broker | None = None
    site_epsilon: float | None = None


@dataclass(frozen=True)
class Outcome:
    bundle: bytes  # as a gateway received it
    training: Training
    rounds: list[TrainingRound]
    evaluation: Counts
    gate_result: GateResult
    sums: list[tuple[str, ...]]  # the members of every sum, from the ledger
    epsilon: float | None = None  # the largest privacy loss of any row


@contextmanager
def _sites(data: Dataset, setup: Setup, seed: int) -> Iterator[list[Site]]:
    """A site for each gateway, with its share of the training rows and its own privacy budget."""
    with ExitStack() as stack:

        def database() -> sqlite3.Connection:
            connection = sqlite3.connect(":memory:", check_same_thread=False)
            return stack.enter_context(closing(connection))

        def site(part: Split) -> Site:
            rows = None if setup.epsilon is None else RowBudget(database(), setup.epsilon)
            whole = SiteBudget(database(), setup.site_epsilon) if setup.site_epsilon else None
            cells, labels = part.features.cells, part.labels
            return Site(data.layout, cells, labels, min_rows=1, budget=rows, site_budget=whole)

        rng = np.random.default_rng(seed)
        yield list(map(site, data.partition(setup.gateways, alpha=setup.alpha, rng=rng)))


def _epsilon_spent(sites: Sequence[Site]) -> float | None:
    """The largest privacy loss of any row or site, or None without differential privacy."""
    rows = [s.budget.accountant.epsilon(s.budget.most_spent) for s in sites if s.budget]
    whole = [budget.accountant.epsilon(budget.spent) for s in sites if (budget := s.site_budget)]
    return max(rows + whole, default=None)


def federate(data: Dataset, plan: Plan, setup: Setup = Setup()) -> Outcome:
    """Partition the training rows among gateways, and run their fleet to its first release."""
    with (
        _sites(data, setup, plan.seed) as sites,
        local_fleet([site.work for site in sites], setup.broker) as fleet,
    ):
        return replace(run_fleet(fleet, data, plan), epsilon=_epsilon_spent(sites))


def train_unmasked(data: Dataset, plan: Plan, setup: Setup) -> tuple[Model, float | None]:
    """The model and the privacy loss of the same training, without masks or a broker."""
    with _sites(data, setup, plan.seed) as sites:
        fleet = UnmaskedFleet([site.work for site in sites])
        trained = Federation(fleet.run, plan).train_model(fleet.names, data.layout, data.classes)
        return trained.model, _epsilon_spent(sites)


def run_fleet(fleet: LocalFleet, data: Dataset, plan: Plan) -> Outcome:
    """Survey, train, calibrate and release. The gate's result is reported but not enforced."""
    federation = Federation(fleet.rounds.run, plan)
    rounds: list[TrainingRound] = []
    # In a log file each update is a new line, so updates are rare there.
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(total=plan.rounds, desc="training", unit="round", mininterval=interval) as bar:

        def on_round(progress: Progress) -> None:
            rounds.append(_summary(len(rounds) + 1, progress))
            if progress.loss is not None:
                bar.set_postfix(loss=f"{progress.loss:.4f}", refresh=False)
            bar.update()

        training, model, groups = federation.train_model(
            fleet.names, data.layout, data.classes, on_round=on_round
        )
    gate_result = check_release(model, None, groups, costs=Costs())
    fleet.rounds.publish(sign_release(fleet.identity, 1, model.encode()))
    if waiting := fleet.rounds.wait_for_release(fleet.names):
        raise FleetError(f"the release did not reach {waiting[0]}")
    entries = (entry for entry, _ in fleet.rounds.ledger.entries("round", 0))
    sums = [each for it in entries for each in msgspec.json.decode(it, type=RoundEntry).groups]
    bundle = fleet.releases[fleet.names[0]]
    return Outcome(bundle, training, rounds, total(groups), gate_result, sums)


def simulate(
    data: Dataset,
    plan: Plan,
    setup: Setup,
    out: Path,
    *,
    files: Sequence[Path],
    synthetic: bool,
) -> Report:
    """Write `model.fwb`, `report.json` and `report.html` into the folder `out`."""
    start = time.monotonic()
    outcome = federate(data, plan, setup)
    (out / "model.fwb").write_bytes(outcome.bundle)

    detector = Detector.load(out / "model.fwb")
    verdicts = detector.judge(data.test.features)
    float_p = _float_probabilities(outcome.training, detector, data.test.features.cells)
    float_f1 = scoring.f1(data.test.labels, float_p)
    report = Report(
        synthetic=synthetic,
        files=[file.name for file in files],
        layout=data.layout.name,
        model=plan.architecture.name,
        parameters=len(outcome.training.weights),
        features=len(detector.scorer.features),
        gateways=setup.gateways,
        seed=plan.seed,
        training_rows=len(data.training.labels),
        test_rows=len(verdicts),
        held_out=data.held_out,
        seconds=time.monotonic() - start,
        test=scoring.scores(verdicts, data.test.labels, data.classes, float_f1=float_f1),
        rounds=outcome.rounds,
        faithfulness=mean_faithfulness(outcome.evaluation),
        ranks=dict(
            zip(detector.scorer.features, outcome.evaluation["ranks"].tolist(), strict=True)
        ),
        alerts=scoring.explained_alerts(detector, verdicts, data.test),
        objections=outcome.gate_result.objections,
        epsilon=outcome.epsilon,
        sums=outcome.sums,
    )
    (out / "report.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    (out / "report.html").write_text(render(report), encoding="utf-8")
    return report


def _summary(number: int, progress: Progress) -> TrainingRound:
    result = progress.answer.result
    return TrainingRound(
        number=number,
        participants=progress.answer.gateways,
        bytes_up=result.bytes_up,
        bytes_down=result.bytes_down,
        seconds=result.seconds,
        loss=progress.loss,
        f1=progress.f1,
    )


def _float_probabilities(training: Training, detector: Detector, cells: Cells) -> np.ndarray:
    scorer = detector.scorer
    logits = [
        training.network.logits(training.weights, scorer.encoder.encode(block))[:, 0]
        for block in np.array_split(cells, len(cells) // 4096 + 1)
    ]
    return scorer.model.calibration.probability(np.concatenate(logits))
