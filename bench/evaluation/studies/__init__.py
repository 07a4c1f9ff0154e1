"""The registry of studies, and `evaluate`, which runs them."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from bench.evaluation.estimates import Evaluator
from bench.evaluation.executors import results_of
from bench.evaluation.experiments import Experiment, LabelledFiles, seeded
from bench.evaluation.studies import (
    alone,
    answers,
    baselines,
    canonical,
    cost,
    detection,
    explanations,
    leakage,
    new_class,
    personal,
    robustness,
    transfer,
)
from bench.evaluation.study import (
    CannotRunError,
    Evaluation,
    SeedResults,
    Study,
    StudyResult,
    Subject,
)
from edge_sdk.errors import InputError
from edge_sdk.features.extract import columns_of

STUDIES: dict[str, Callable[[Subject], Study]] = {
    "detection": detection.detection,
    "leakage": leakage.leakage,
    "baselines": baselines.baselines,
    "networks": baselines.networks,
    "alone": alone.alone,
    "canonical": canonical.canonical,
    "cost": cost.cost,
    "cost-steps": cost.cost_steps,
    "explanations": explanations.explanations,
    "skew": robustness.skew,
    "label-noise": robustness.label_noise,
    "input-noise": robustness.input_noise,
    "gateways": robustness.gateways,
    "transfer": transfer.transfer,
    "personal": personal.personal,
    "new-class": new_class.new_class,
    "answers": answers.answers,
}
USUAL = ("detection", "leakage", "baselines", "alone", "canonical", "cost")


def evaluate(
    run: Experiment,
    names: Sequence[str],
    executor: Executor,
    folder: Path,
    *,
    seeds: int,
    rounds: int | None = None,
    target: LabelledFiles | None = None,
    synthetic: bool = False,
) -> Evaluation:
    """Run the named studies, which may include the sets `usual` and `all`, and `detection`.

    Experiments' results are cached in `folder`, and any found there are reused.

    Raises:
        InputError: The data cannot be used, or does not suit a study that was named by itself.
    """
    sets = {"usual": USUAL, "all": tuple(STUDIES)}
    if unknown := [name for name in names if name not in STUDIES and name not in sets]:
        choices = ", ".join([*STUDIES, *sets])
        raise InputError(f"no study is called {unknown[0]!r}: choose from {choices}")
    wanted = {"detection"}.union(*(sets.get(name, [name]) for name in names))

    source = run.source
    data = source.read(run.recipe.plan.architecture)
    subject = Subject(run, data, Evaluator(data), rounds, target)
    if subject.evaluator.attack.all() or not subject.evaluator.attack.any():
        file = source.test or source.files[0]
        raise InputError(f"{file}: the test rows must be both benign and attacks")
    studies, needs, skipped = {}, {}, {}
    for name in filter(wanted.__contains__, STUDIES):
        try:
            needs[name] = next(study := STUDIES[name](subject))
            studies[name] = study
        except CannotRunError as error:
            if name in names:
                raise InputError(f"cannot run the study {name}: {error}") from None
            skipped[name] = str(error)
    warnings = leakage.warnings(data)
    for warning in warnings:
        logging.getLogger(__name__).warning("%s", warning)

    every = [each for need in needs.values() for each in need.values()]
    runs = {each: [seeded(each, seed) for seed in range(seeds)] for each in every}
    stored = results_of(chain(*runs.values()), executor, folder)
    results = {each: SeedResults(stored[one] for one in runs[each]) for each in every}
    findings: dict[str, StudyResult] = {}
    for name, study in studies.items():
        try:
            study.send({key: results[each] for key, each in needs[name].items()})
        except StopIteration as end:
            findings[name] = end.value
    return Evaluation(
        fedward=version("fedward"),
        synthetic=synthetic,
        files=[Path(file).name for file in (*source.files, source.test) if file],
        sha256=source.digest,
        layout=data.layout.name,
        features=list(dict.fromkeys(column.name for column in columns_of(data.layout))),
        training_rows=len(data.training.labels),
        test_rows=len(data.test.labels),
        held_out=data.held_out,
        recipe=run.recipe,
        seeds=seeds,
        warnings=warnings,
        skipped=skipped,
        studies=findings,
    )
