"""Study `answers`: an analyst's answers to referrals, compared with random labels."""

from statistics import fmean

import numpy as np

from bench.evaluation import learners
from bench.evaluation.study import (
    Study,
    StudyResult,
    StudyUnavailableError,
    Subject,
    Table,
    predictions_of,
)
from edge_sdk.learn.rows import fingerprints


def answers(subject: Subject) -> Study:
    needed = 2 * (learners.FIRST_LABELS + learners.ANSWERS)
    if len(np.unique(fingerprints(subject.data.training.features.cells))) < needed:
        raise StudyUnavailableError(f"it needs {needed:,} distinct training rows")
    results = (yield {"site": subject.varied(learner="answers")})["site"]
    names = (
        f"{learners.FIRST_LABELS:,} labels",
        f"+ {learners.ANSWERS} at random",
        f"+ {learners.ANSWERS} answers",
    )
    rows = {
        name: subject.evaluator.estimates(
            predictions_of(results, index), "expected_cost", "referred", "f1", "fpr"
        )
        for index, name in enumerate(names)
    }
    _, at_random, answered = (row["expected_cost"].mean for row in rows.values())
    return StudyResult(
        "An analyst's answers",
        f"With answers on its least certain rows, one site's detector costs {answered:.4f} "
        f"per row. With as many labels on random rows, it costs {at_random:.4f}.",
        {
            "figures": Table(
                "One site, starting from a few random labels",
                "The data's own labels stand in for the analyst. The cost rule had referred "
                f"{fmean(result.facts['referred'] for result in results):.0f} of the rows asked.",
                rows,
            )
        },
    )
