"""Study `answers`: an analyst's answers to referrals, compared with random labels."""

from statistics import fmean

import numpy as np

from bench.evaluation import learners
from bench.evaluation.study import CannotRunError, Study, StudyResult, Subject, Table
from edge_sdk.learn.rows import fingerprints


def answers(subject: Subject) -> Study:
    needed = 2 * (learners.FIRST_LABELS + learners.ANSWERS)
    if len(np.unique(fingerprints(subject.data.training.features.cells))) < needed:
        raise CannotRunError(f"it needs {needed:,} distinct training rows")
    results = (yield {"site": subject.varied(learner="answers")})["site"]
    first, added = learners.FIRST_LABELS, learners.ANSWERS
    names = f"{first:,} labels", f"+ {added} at random", f"+ {added} answers"
    sets = {name: results.predictions(index) for index, name in enumerate(names)}
    rows = subject.evaluator.table(sets, "expected_cost", "referred", "f1", "fpr")
    _, at_random, answered = (row["expected_cost"].mean for row in rows.values())
    summary = (
        f"With answers on its least certain rows, one site's detector costs {answered:.4f} "
        f"per row. With as many labels on random rows, it costs {at_random:.4f}."
    )
    referred = fmean(result.facts["referred"] for result in results)
    note = (
        "The data's own labels stand in for the analyst. The cost rule had referred "
        f"{referred:.0f} of the rows asked."
    )
    table = Table("One site, starting from a few random labels", note, rows)
    return StudyResult("An analyst's answers", summary, {"figures": table})
