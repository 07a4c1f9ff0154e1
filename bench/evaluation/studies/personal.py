"""Study `personal`: each site's own refit of the fleet's release."""

import numpy as np

from bench.evaluation import learners
from bench.evaluation.experiments import Predictions, seeded
from bench.evaluation.study import Row, Study, StudyResult, Subject, Table
from edge_sdk.learn.personal import personalise
from edge_sdk.learn.rows import label_indexes


def personal(subject: Subject) -> Study:
    results = (yield {"detector": subject.experiment})["detector"]
    data, evaluator = subject.data, subject.evaluator
    sizes = np.bincount(evaluator.truth, minlength=len(evaluator.classes)).clip(1)
    kept, pairs = 0, []
    for seed, result in enumerate(results):
        assert result.model
        for part in learners.site_splits(data, seeded(subject.experiment, seed)):
            release = result.predictions[0]
            own = personalise(result.model, part.features.cells, part.labels)
            kept += own is not None
            held = np.bincount(label_indexes(part.labels, evaluator.classes), minlength=len(sizes))
            mix = (held / sizes)[evaluator.truth]
            sides = release, Predictions.by(own.model, data.test) if own else release
            pairs.append([[evaluator.cost(side, w) for w in (mix, None)] for side in sides])
    names, means = ("the fleet's release", "after personalising"), np.mean(pairs, 0).tolist()
    rows: dict[str, Row] = {
        name: {"cost_on_its_own_mix": own_mix, "cost_on_all_classes": everything}
        for name, (own_mix, everything) in zip(names, means, strict=True)
    }
    summary = (
        f"In {kept} of {len(pairs)} cases, a site's refit of the last layer and the calibration "
        "cost clearly less on its held-out rows, and was kept."
    )
    note = "For a site's own mix, test rows are weighted to its shares of the classes."
    table = Table("Cost per test row, averaged over sites and seeds", note, rows)
    return StudyResult("Personalised detectors", summary, {"figures": table})
