"""A whole fleet on one machine: real gateways, keys and broker, from rows to a release."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from edge_sdk.transport import Broker
from tqdm import tqdm

from bench import scoring
from bench.dataset import Dataset
from bench.fleet import local_fleet
from bench.report import render
from bench.results import Report, TrainingRound
from coordinator.federation import Federation, Plan, Progress, Training
from edge_sdk.detect.detector import Detector
from edge_sdk.features.grid import Cells
from edge_sdk.learn.questions import FAITHFULNESS_BINS, Counts
from edge_sdk.protocol.release import sign_release


@dataclass(frozen=True)
class Outcome:
    bundle: bytes  # as a gateway received it
    training: Training
    rounds: list[TrainingRound]
    evaluation: Counts


def federate(
    data: Dataset,
    plan: Plan,
    *,
    gateways: int = 20,
    alpha: float = 0.5,
    broker: Broker | None = None,
) -> Outcome:
    """Deal the training rows to gateways, and run their fleet to its first release."""
    sites = data.sites(gateways, alpha=alpha, rng=np.random.default_rng(plan.seed))
    with (
        local_fleet([site.work for site in sites], broker) as fleet,
        tqdm(total=plan.rounds, desc="survey", unit="round", mininterval=1) as bar,
    ):
        federation = Federation(fleet.rounds, plan)
        training = federation.survey(fleet.names, data.layout, data.classes)
        bar.set_description("training")
        rounds = []
        for number in range(1, plan.rounds + 1):
            progress = federation.train(fleet.names, training)
            rounds.append(_summary(number, progress))
            bar.set_postfix(loss=f"{progress.loss:.4f}", refresh=False)
            bar.update()
        bar.set_description("calibrating")
        model, evaluation = federation.finish(fleet.names, training)
        fleet.rounds.publish(sign_release(fleet.identity, 1, model.encode()))
        fleet.rounds.wait_for_release()
        bar.set_description("released")
        return Outcome(fleet.releases[fleet.names[0]], training, rounds, evaluation)


def simulate(
    data: Dataset,
    plan: Plan,
    out: Path,
    *,
    gateways: int,
    broker: Broker | None,
    files: Sequence[Path],
    synthetic: bool,
) -> Report:
    """Write `model.fwb`, `report.json` and `report.html` into the folder `out`."""
    start = time.monotonic()
    outcome = federate(data, plan, gateways=gateways, broker=broker)
    (out / "model.fwb").write_bytes(outcome.bundle)

    detector = Detector.load(out / "model.fwb")
    verdicts = detector.judge(data.test.features)
    float_p = _float_probabilities(outcome.training, detector, data.test.features.cells)
    float_f1 = scoring.f1(data.test.labels, float_p)
    explained = outcome.evaluation["faithfulness"]
    midpoints = (np.arange(FAITHFULNESS_BINS) + 0.5) / FAITHFULNESS_BINS
    report = Report(
        synthetic=synthetic,
        files=[file.name for file in files],
        layout=data.layout.name,
        model=plan.architecture.name,
        parameters=len(outcome.training.weights),
        features=len(detector.scorer.players),
        gateways=gateways,
        seed=plan.seed,
        training_rows=len(data.training.labels),
        test_rows=len(verdicts),
        held_out=data.held_out,
        seconds=time.monotonic() - start,
        test=scoring.scores(verdicts, data.test.labels, data.classes, float_f1=float_f1),
        rounds=outcome.rounds,
        faithfulness=float(np.average(midpoints, weights=explained)) if explained.any() else None,
        ranks=dict(zip(detector.scorer.players, outcome.evaluation["ranks"].tolist(), strict=True)),
        alerts=scoring.explained_alerts(detector, verdicts, data.test),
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
