"""Study `transfer`: the detector on another network's data."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from bench.evaluation.column_mapping import canonical_columns
from bench.evaluation.estimates import Evaluator
from bench.evaluation.experiments import Predictions
from bench.evaluation.study import CannotRunError, Study, StudyResult, Subject, Table
from edge_sdk.learn.personal import personalise, recalibrate
from edge_sdk.learn.rows import Rows, label_indexes


def transfer(subject: Subject) -> Study:
    if not subject.target:
        raise CannotRunError("it needs other data to transfer to: name it with --transfer-to")
    source, target = subject.experiment.source, subject.target
    architecture = subject.experiment.recipe.plan.architecture
    data, shared = target.read(architecture), "all their columns"
    if data.layout != subject.data.layout:
        offered = canonical_columns(data)
        if not (columns := tuple(c for c in canonical_columns(subject.data) if c in offered)):
            raise CannotRunError(f"{target.files[0]} shares no known column with {source.files[0]}")
        source, target = replace(source, columns=columns), replace(target, columns=columns)
        data, shared = target.read(architecture), ", ".join(columns)
    results = yield {"here": subject.varied(source=source), "there": subject.varied(source=target)}

    models = [result.model for result in results["here"] if result.model]
    cells, labels = data.training.features.cells, data.training.labels
    rows = Rows(cells, label_indexes(labels, data.classes))
    variants = {
        "as it is": models,
        "recalibrated": [recalibrate(model, rows) for model in models],
        "personalised": [
            own.model if (own := personalise(model, cells, labels)) else model for model in models
        ],
    }
    # The two sets name their attacks differently, so any attack counts as the first class.
    sets = {
        name: [Predictions.of(Predictions.by(model, data.test).p, 1) for model in each]
        for name, each in variants.items()
    }
    sets["trained there"] = results["there"].predictions()
    sets["always alarming"] = [Predictions.of(np.ones(len(data.test.labels)), 1)]
    figures = Evaluator(data).table(sets, "f1", "accuracy", "fpr", "auc", "expected_cost")
    before, after = (figures[name]["f1"].mean for name in ("as it is", "recalibrated"))
    summary = (
        f"On {Path(target.files[0]).name}, the detector scores F1 {before:.3f}, and {after:.3f} "
        f"once recalibrated. The two sets share {shared}."
    )
    note = "Recalibrating and personalising use its training rows."
    table = Table("On the other set's test rows", note, figures)
    return StudyResult("On another network", summary, {"figures": table})
