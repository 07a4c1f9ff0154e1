"""The learners: each way of training a detector that the studies compare."""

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
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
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
FIRST_LABELS, ANSWERS, _REVIEW_SESSIONS = 1000, 200, 4
_POOLED_BATCH = 512


def run_experiment(experiment: Experiment) -> ExperimentResult:
    data = experiment.source.read(experiment.recipe.plan.architecture)
    if experiment.label_noise:
        data = mislabelled(data, experiment.label_noise, _rng(experiment))
    return LEARNERS[experiment.learner](data, experiment)


def mislabelled(data: Dataset, share: float, rng: np.random.Generator) -> Dataset:
    """Flip a share of the training labels: attack to benign, and benign to a random attack."""
    labels = data.training.labels.copy()
    flipped = rng.choice(len(labels), round(share * len(labels)), replace=False)
    attacks = rng.choice(np.array(data.classes[1:], object), len(flipped))
    labels[flipped] = np.where(labels[flipped] == BENIGN, attacks, BENIGN)
    return replace(data, training=replace(data.training, labels=labels))


def site_splits(data: Dataset, experiment: Experiment) -> list[Split]:
    """Each site's rows, split as in the federated experiment with the same seed."""
    recipe = experiment.recipe
    return data.partition(recipe.gateways, alpha=recipe.alpha, rng=_rng(experiment))


def _federated(data: Dataset, experiment: Experiment) -> ExperimentResult:
    """Exactly what `fedward simulate` does."""
    with TemporaryDirectory() as folder:
        out, plan = Path(folder), experiment.recipe.plan
        report = simulate(data, plan, _setup(experiment), out, files=(), synthetic=False)
        model = Detector.load(out / "model.fwb").scorer.model
    return ExperimentResult([Predictions.by(model, data.test)], model, report)


def _central(data: Dataset, experiment: Experiment) -> ExperimentResult:
    """Train on the pooled rows, in larger batches, since one learner replaces a whole round."""
    plan = experiment.recipe.plan
    size = min(plan.local.batch_size * plan.per_round, max(_POOLED_BATCH, plan.local.batch_size))
    plan = structs.replace(plan, local=structs.replace(plan.local, batch_size=size))
    model = _train_one_site(data, data.training, plan)
    return ExperimentResult([Predictions.by(model, data.test)])


def _alone(data: Dataset, experiment: Experiment) -> ExperimentResult:
    """One set of predictions per site."""
    plan = _single_site_plan(experiment)
    parts = site_splits(data, experiment)
    return ExperimentResult([_train_and_predict(data, part, plan, data.test)[0] for part in parts])


def _new_class(data: Dataset, experiment: Experiment) -> ExperimentResult:
    """Predictions before and after the site of median size labels a class that none had."""
    plan, withheld = experiment.recipe.plan, data.training.labels == experiment.withheld
    parts = site_splits(replace(data, training=data.training.take(~withheld)), experiment)
    sites = [_site(data, part) for part in parts]

    before = _released(data, sites, plan)
    median_site = int(np.argsort([len(part.labels) for part in parts])[len(parts) // 2])
    found = _rng(experiment).permutation(np.flatnonzero(withheld))[:NEW_CLASS_ROWS]
    sites[median_site] = _site(data, parts[median_site], data.training.take(found))
    # Train from scratch, as a coordinator does: one site barely moves a converged network.
    after = _released(data, sites, structs.replace(plan, rounds=NEW_CLASS_ROUNDS))
    return ExperimentResult([Predictions.by(model, data.test) for model in (before, after)])


def _released(data: Dataset, sites: list[Site], plan: Plan) -> Model:
    with local_fleet([site.work for site in sites]) as fleet:
        return Detector.from_bytes(run_fleet(fleet, data, plan).bundle).scorer.model


def _answers(data: Dataset, experiment: Experiment) -> ExperimentResult:
    """Predictions from a site's first labels, then with random ones added, then with answers."""
    plan, costs = _single_site_plan(experiment), Costs()
    # An answer also covers a row's duplicates, so neither strategy labels a row twice.
    firsts = np.unique(fingerprints(data.training.features.cells), return_index=True)[1]
    pool = data.training.take(np.sort(firsts))
    shuffled = _rng(experiment).permutation(len(firsts))

    def train(rows: Any, *tests: Split) -> list[Predictions]:
        return _train_and_predict(data, pool.take(np.sort(rows)), plan, *tests)

    labelled, referred = shuffled[:FIRST_LABELS], 0
    before, traffic = train(labelled, data.test, pool)
    (at_random,) = train(shuffled[: FIRST_LABELS + ANSWERS], data.test)
    for _ in range(_REVIEW_SESSIONS):
        risk = np.minimum(traffic.p * costs.miss, (1 - traffic.p) * costs.false_alarm)
        risk[labelled] = -1
        asked = shuffled[np.argsort(-risk[shuffled], kind="stable")[: ANSWERS // _REVIEW_SESSIONS]]
        referred += int((costs.decide(traffic.p[asked]) == REFER).sum())
        labelled = np.append(labelled, asked)
        answered, traffic = train(labelled, data.test, pool)
    return ExperimentResult([before, at_random, answered], facts={"referred": referred})


def _explanations(data: Dataset, experiment: Experiment) -> ExperimentResult:
    """No predictions, only the results of `fedward bench explain`, which needs float weights."""
    timed = TimedDetector.federated(data, experiment.recipe.plan, _setup(experiment))
    facts = compare(timed, at_most=100, passes=5)
    return ExperimentResult([], timed.detector.scorer.model, facts=facts)


def _baseline(data: Dataset, experiment: Experiment) -> ExperimentResult:
    seed = experiment.recipe.plan.seed
    return ExperimentResult([baseline_models.predict(experiment.learner, data, seed)])


def _single_site_plan(experiment: Experiment) -> Plan:
    """The plan, cut to the number of rounds that one site of the fleet takes part in."""
    plan = experiment.recipe.plan
    turns = max(experiment.recipe.gateways // plan.per_round, 1)
    return structs.replace(plan, rounds=-(-plan.rounds // turns))


def _train_and_predict(data: Dataset, part: Split, plan: Plan, *tests: Split) -> list[Predictions]:
    """Train on one site's rows, and predict each of `tests`."""
    try:
        model = _train_one_site(data, part, plan)
    except (FleetError, InputError):
        # Its rows are all of one kind, or all alike, so predict its commonest label.
        label = np.bincount(label_indexes(part.labels, data.classes)).argmax()
        return [Predictions.of(np.full(len(t.labels), float(label > 0)), label) for t in tests]
    return [Predictions.by(model, each) for each in tests]


def _train_one_site(data: Dataset, part: Split, plan: Plan) -> Model:
    """Run the fleet's training steps on one site, with no masking and no proximal term."""
    site, names = _site(data, part), ["site"]

    def ask(task: Task, _: Sequence[str], **options: object) -> RoundResult:
        groups = []
        if answer := site.work(task):
            update = np.empty(0, np.float32) if answer.update is None else answer.update
            groups = [GroupSum(("site",), answer.counts.astype(np.int64), update, clipped=0)]
        return RoundResult(0, groups, seconds=0, gateways={}, left_out={})

    federation = Federation(ask, structs.replace(plan, local=structs.replace(plan.local, mu=0)))
    training = federation.train_weights(names, data.layout, data.classes)
    graph = export_graph(training.network, training.weights)
    return federation.finish(names, Model(training.schema, training.classes, graph))[0]


def _site(data: Dataset, *parts: Split) -> Site:
    cells = np.vstack([part.features.cells for part in parts])
    return Site(data.layout, cells, np.hstack([part.labels for part in parts]), min_rows=1)


def _setup(experiment: Experiment) -> Setup:
    return Setup(experiment.recipe.gateways, experiment.recipe.alpha)


def _rng(experiment: Experiment) -> np.random.Generator:
    return np.random.default_rng(experiment.recipe.plan.seed)


LEARNERS: dict[str, Callable[[Dataset, Experiment], ExperimentResult]] = {
    "federated": _federated,
    "central": _central,
    "alone": _alone,
    "new class": _new_class,
    "answers": _answers,
    "explanations": _explanations,
    **dict.fromkeys((*baseline_models.CLASSIC, *baseline_models.NETWORKS), _baseline),
}
