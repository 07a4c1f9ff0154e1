"""Study `transfer`: the detector on another network's data."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from bench.evaluation.column_mapping import canonical_columns
from bench.evaluation.estimates import Evaluator
from bench.evaluation.experiments import Predictions
from bench.evaluation.study import (
    Study,
    StudyResult,
    StudyUnavailableError,
    Subject,
    Table,
    predictions_of,
)
from edge_sdk.learn.personal import personalise, recalibrate
from edge_sdk.learn.rows import Rows, label_indexes


def transfer(subject: Subject) -> Study:
    if not subject.target:
        raise StudyUnavailableError(
            "it needs other data to transfer to: name it with --transfer-to"
        )
    source, target, architecture = (
        subject.experiment.source,
        subject.target,
        subject.experiment.recipe.plan.architecture,
    )
    target_data, shared = target.read(architecture), "all their columns"
    if target_data.layout != subject.data.layout:
        offered = canonical_columns(target_data)
        if not (columns := tuple(c for c in canonical_columns(subject.data) if c in offered)):
            raise StudyUnavailableError(
                f"{target.files[0]} shares no known column with {source.files[0]}"
            )
        source, target = replace(source, columns=columns), replace(target, columns=columns)
        target_data, shared = target.read(architecture), ", ".join(columns)
    results = yield {"here": subject.varied(source=source), "there": subject.varied(source=target)}

    models = [result.model for result in results["here"] if result.model]
    cells, labels = target_data.training.features.cells, target_data.training.labels
    rows = Rows(cells, label_indexes(labels, target_data.classes))
    variants = {
        "as it is": models,
        "recalibrated": [recalibrate(model, rows) for model in models],
        "personalised": [
            own.model if (own := personalise(model, cells, labels)) else model for model in models
        ],
    }
    sets = {
        name: [Predictions.by(m, target_data.test) for m in each] for name, each in variants.items()
    }
    # The two sets name their attacks differently, so any attack counts as the first.
    sets = {name: [Predictions.of(s.p, 1) for s in each] for name, each in sets.items()}
    evaluator = Evaluator(target_data)
    sets["trained there"] = predictions_of(results["there"])
    sets["always alarming"] = [Predictions.of(np.ones(len(evaluator.truth)), 1)]
    names = ("f1", "accuracy", "fpr", "auc", "expected_cost")
    table = {name: evaluator.estimates(seeds, *names) for name, seeds in sets.items()}
    return StudyResult(
        "On another network",
        f"On {Path(target.files[0]).name}, the detector scores F1 "
        f"{table['as it is']['f1'].mean:.3f}, and {table['recalibrated']['f1'].mean:.3f} once "
        f"recalibrated. The two sets share {shared}.",
        {
            "figures": Table(
                "On the other set's test rows",
                "Recalibrating and personalising use its training rows.",
                table,
            )
        },
    )
