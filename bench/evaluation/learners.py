"""What a worker does with a run: fedward's detector, trained in each way that studies compare."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from msgspec import structs

from bench.data.dataset import Dataset, Split
from bench.evaluation import baseline_models
from bench.evaluation.experiments import Experiment, ExperimentResult, Predictions
from bench.fleet import local_fleet
from bench.peers.comparison import TimedDetector, compare
from bench.simulation import Setup, run_fleet, simulate
from coordinator.training.federation import Federation, Plan
from coordinator.training.round_result import RoundResult
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import REFER, Costs
from edge_sdk.detect.detector import Detector
from edge_sdk.errors import FleetError, InputError
from edge_sdk.flows.layout import BENIGN
from edge_sdk.learn.rows import fingerprints, label_indexes
from edge_sdk.learn.site import Site
from edge_sdk.models.export import export_graph
from edge_sdk.protocol.tasks import GroupSum, Task

NEW_CLASS_ROWS, NEW_CLASS_ROUNDS = 500, 10
FIRST_LABELS, ANSWERS, _SITTINGS = 1000, 200, 4
_POOLED_BATCH = 512


def perform(run: Experiment) -> ExperimentResult:
    data = run.source.read(run.recipe.plan.architecture)
    if run.label_noise:
        data = mislabelled(data, run.label_noise, _rng(run))
    return LEARNERS[run.learner](data, run)


def mislabelled(data: Dataset, share: float, rng: np.random.Generator) -> Dataset:
    """A share of the training rows turned round: attacks to benign, and benign to any attack."""
    labels = data.training.labels.copy()
    turned = rng.choice(len(labels), round(share * len(labels)), replace=False)
    attacks = rng.choice(np.array(data.classes[1:], object), len(turned))
    labels[turned] = np.where(labels[turned] == BENIGN, attacks, BENIGN)
    return replace(data, training=replace(data.training, labels=labels))


def dealt(data: Dataset, run: Experiment) -> list[Split]:
    """The sites' rows, as the federated run with the same seed deals them."""
    return data.deal(run.recipe.gateways, alpha=run.recipe.alpha, rng=_rng(run))


def _federated(data: Dataset, run: Experiment) -> ExperimentResult:
    """Exactly what `fedward simulate` does."""
    with TemporaryDirectory() as folder:
        out = Path(folder)
        report = simulate(data, run.recipe.plan, _setup(run), out, files=(), synthetic=False)
        model = Detector.load(out / "model.fwb").scorer.model
    return ExperimentResult([Predictions.by(model, data.test)], model, report)


def _central(data: Dataset, run: Experiment) -> ExperimentResult:
    """All rows in one place, in larger batches, since one learner stands in for a whole round."""
    plan = run.recipe.plan
    size = min(plan.local.batch_size * plan.per_round, max(_POOLED_BATCH, plan.local.batch_size))
    plan = structs.replace(plan, local=structs.replace(plan.local, batch_size=size))
    return ExperimentResult(
        [Predictions.by(_train_in_one_place(data, data.training, plan), data.test)]
    )


def _alone(data: Dataset, run: Experiment) -> ExperimentResult:
    """A prediction for each site."""
    plan = _one_sites_share(run)
    return ExperimentResult(
        [_taught_by(data, part, plan, data.test)[0] for part in dealt(data, run)]
    )


def _new_class(data: Dataset, run: Experiment) -> ExperimentResult:
    """Predictions before and after the site of median size labels a class that none had."""
    plan, withheld = run.recipe.plan, data.training.labels == run.withheld
    parts = dealt(replace(data, training=data.training.take(~withheld)), run)
    sites = [_site(data, part) for part in parts]

    before = _released(data, sites, plan)
    finder = int(np.argsort([len(part.labels) for part in parts])[len(parts) // 2])
    own = parts[finder]
    found = data.training.take(_rng(run).permutation(np.flatnonzero(withheld))[:NEW_CLASS_ROWS])
    sites[finder] = Site(
        data.layout,
        np.vstack([own.features.cells, found.features.cells]),
        np.hstack([own.labels, found.labels]),
        min_rows=1,
    )
    # Afresh, as a coordinator does: a settled network is too sure of itself for one site to move.
    after = _released(data, sites, structs.replace(plan, rounds=NEW_CLASS_ROUNDS))
    return ExperimentResult([Predictions.by(model, data.test) for model in (before, after)])


def _released(data: Dataset, sites: list[Site], plan: Plan) -> Model:
    with local_fleet([site.work for site in sites]) as fleet:
        return Detector.from_bytes(run_fleet(fleet, data, plan).bundle).scorer.model


def _answers(data: Dataset, run: Experiment) -> ExperimentResult:
    """Predictions from a site's first labels, then with random ones added, then with answers."""
    plan, costs = _one_sites_share(run), Costs()
    # An answer quiets its repeats, so neither side spends a label on a row twice.
    firsts = np.unique(fingerprints(data.training.features.cells), return_index=True)[1]
    pool = data.training.take(np.sort(firsts))
    shuffled = _rng(run).permutation(len(firsts))

    def taught(rows: Any, *judged: Split) -> list[Predictions]:
        return _taught_by(data, pool.take(np.sort(rows)), plan, *judged)

    labelled, referred = shuffled[:FIRST_LABELS], 0
    before, traffic = taught(labelled, data.test, pool)
    (at_random,) = taught(shuffled[: FIRST_LABELS + ANSWERS], data.test)
    for _ in range(_SITTINGS):
        at_stake = np.minimum(traffic.p * costs.miss, (1 - traffic.p) * costs.false_alarm)
        at_stake[labelled] = -1
        asked = shuffled[np.argsort(-at_stake[shuffled], kind="stable")[: ANSWERS // _SITTINGS]]
        referred += int((costs.decide(traffic.p[asked]) == REFER).sum())
        labelled = np.append(labelled, asked)
        answered, traffic = taught(labelled, data.test, pool)
    return ExperimentResult([before, at_random, answered], facts={"referred": referred})


def _explanations(data: Dataset, run: Experiment) -> ExperimentResult:
    """No predictions: what `fedward bench explain` finds, which needs the float weights."""
    subject = TimedDetector.federated(data, run.recipe.plan, _setup(run))
    detector = subject.detector
    return ExperimentResult(
        [], detector.scorer.model, facts=compare(subject, at_most=100, passes=5)
    )


def _baseline(data: Dataset, run: Experiment) -> ExperimentResult:
    return ExperimentResult([baseline_models.predict(run.learner, data, run.recipe.plan.seed)])


def _one_sites_share(run: Experiment) -> Plan:
    """As many rounds as a site takes part in, in the fleet."""
    plan = run.recipe.plan
    turns = max(run.recipe.gateways // plan.per_round, 1)
    return structs.replace(plan, rounds=-(-plan.rounds // turns))


def _taught_by(data: Dataset, part: Split, plan: Plan, *judged: Split) -> list[Predictions]:
    """What one site's own detector says of each of `judged`."""
    try:
        model = _train_in_one_place(data, part, plan)
    except (FleetError, InputError):
        # Its rows are all of one kind, or all alike, so it can only give its commonest label.
        label = np.bincount(label_indexes(part.labels, data.classes)).argmax()
        return [Predictions.of(np.full(len(j.labels), float(label > 0)), label) for j in judged]
    return [Predictions.by(model, each) for each in judged]


def _train_in_one_place(data: Dataset, part: Split, plan: Plan) -> Model:
    """The fleet's own steps, with one site that answers directly and is held to no one."""
    site, names = _site(data, part), ["site"]

    def ask(task: Task, _: Sequence[str], group_size: int) -> RoundResult:
        groups = []
        if answer := site.work(task):
            update = np.empty(0, np.float32) if answer.update is None else answer.update
            groups = [GroupSum(("site",), answer.counts.astype(np.int64), update, clipped=0)]
        return RoundResult(0, groups, seconds=0, gateways={}, left_out={})

    federation = Federation(ask, structs.replace(plan, local=structs.replace(plan.local, mu=0)))
    training = federation.train_weights(names, data.layout, data.classes)
    graph = export_graph(training.network, training.weights)
    return federation.finish(names, Model(training.schema, training.classes, graph))[0]


def _site(data: Dataset, part: Split) -> Site:
    return Site(data.layout, part.features.cells, part.labels, min_rows=1)


def _setup(run: Experiment) -> Setup:
    return Setup(run.recipe.gateways, run.recipe.alpha)


def _rng(run: Experiment) -> np.random.Generator:
    return np.random.default_rng(run.recipe.plan.seed)


LEARNERS: dict[str, Callable[[Dataset, Experiment], ExperimentResult]] = {
    "federated": _federated,
    "central": _central,
    "alone": _alone,
    "new class": _new_class,
    "answers": _answers,
    "explanations": _explanations,
    **dict.fromkeys((*baseline_models.CLASSIC, *baseline_models.NETWORKS), _baseline),
}
