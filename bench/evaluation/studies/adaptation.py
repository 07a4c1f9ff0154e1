"""Studies of what a detector learns once it is in use: a site, a network, an attack, an answer."""

from pathlib import Path
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from bench.evaluation import learners
from bench.evaluation.column_mapping import canonical_columns
from bench.evaluation.estimates import Estimate, Judge
from bench.evaluation.experiments import Predictions, seeded
from bench.evaluation.study import Row, Study, StudyResult, Subject, Table, UnsuitedError, nth
from edge_sdk.detect.costs import PASS, Costs
from edge_sdk.flows.layout import BENIGN
from edge_sdk.learn.personal import personalise, recalibrate
from edge_sdk.learn.rows import Rows, fingerprints, label_indexes


def transfer(subject: Subject) -> Study:
    if not subject.target:
        raise UnsuitedError("it needs other data to transfer to: name it with --transfer-to")
    source, target, architecture = (
        subject.run.source,
        subject.target,
        subject.run.recipe.plan.architecture,
    )
    there, shared = target.read(architecture), "all their columns"
    if there.layout != subject.data.layout:
        offered = canonical_columns(there)
        if not (columns := tuple(c for c in canonical_columns(subject.data) if c in offered)):
            raise UnsuitedError(f"{target.files[0]} shares no known column with {source.files[0]}")
        source, target = replace(source, columns=columns), replace(target, columns=columns)
        there, shared = target.read(architecture), ", ".join(columns)
    results = yield {"here": subject.varied(source=source), "there": subject.varied(source=target)}

    models = [result.model for result in results["here"] if result.model]
    cells, labels = there.training.features.cells, there.training.labels
    rows = Rows(cells, label_indexes(labels, there.classes))
    variants = {
        "as it is": models,
        "recalibrated": [recalibrate(model, rows) for model in models],
        "personalised": [
            own.model if (own := personalise(model, cells, labels)) else model for model in models
        ],
    }
    sets = {name: [Predictions.by(m, there.test) for m in each] for name, each in variants.items()}
    # The two sets name their attacks differently, so any attack counts as the first.
    sets = {name: [Predictions.of(s.p, 1) for s in each] for name, each in sets.items()}
    judge = Judge(there)
    sets["trained there"] = nth(results["there"])
    sets["always alarming"] = [Predictions.of(np.ones(len(judge.truth)), 1)]
    names = ("f1", "accuracy", "fpr", "auc", "expected_cost")
    table = {name: judge.estimates(seeds, *names) for name, seeds in sets.items()}
    return StudyResult(
        "On another network",
        f"Carried to {Path(target.files[0]).name}, the detector scores F1 "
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


def personal(subject: Subject) -> Study:
    results = (yield {"detector": subject.run})["detector"]
    data, judge = subject.data, subject.judge
    sizes = np.bincount(judge.truth, minlength=len(judge.classes)).clip(1)
    kept, pairs = 0, []
    for seed, result in enumerate(results):
        assert result.model
        for part in learners.dealt(data, seeded(subject.run, seed)):
            release = result.predictions[0]
            own = personalise(result.model, part.features.cells, part.labels)
            kept += own is not None
            held = np.bincount(label_indexes(part.labels, judge.classes), minlength=len(sizes))
            mix = (held / sizes)[judge.truth]
            sides = release, Predictions.by(own.model, data.test) if own else release
            pairs.append([[judge.cost(side, w) for w in (mix, None)] for side in sides])
    rows: dict[str, Row] = {
        name: {"cost_on_its_own_mix": own_mix, "cost_on_all_classes": everything}
        for name, (own_mix, everything) in zip(
            ("the fleet's release", "after personalising"), np.mean(pairs, 0).tolist(), strict=True
        )
    }
    return StudyResult(
        "A copy for each site",
        f"In {kept} of {len(pairs)} cases, a site's refit of the last layer and the calibration "
        "cost clearly less on its held-out rows, and was kept.",
        {
            "figures": Table(
                "Cost a test row, averaged over sites and seeds",
                "For a site's own mix, test rows are weighted to its shares of the classes.",
                rows,
            )
        },
    )


def new_class(subject: Subject) -> Study:
    judge = subject.judge
    held = set(subject.data.training.labels.tolist()) & set(subject.data.test.labels.tolist())
    if len(labels := [label for label in subject.data.classes[1:] if label in held]) < 2:
        raise UnsuitedError("it needs two classes of attack at least")
    runs = {label: subject.varied(learner="new class", withheld=label) for label in labels}
    results = yield {BENIGN: subject.run, **runs}
    usual, rows = nth(results.pop(BENIGN)), {}
    for label, seeds in results.items():
        index = judge.classes.index(label)
        before, after, own = nth(seeds), nth(seeds, 1), judge.truth == index
        rows[label] = {
            "caught_before": Estimate.of((s.p[own] >= 0.5).mean() for s in before),
            "caught_after": Estimate.of((s.p[own] >= 0.5).mean() for s in after),
            "caught_if_always_known": Estimate.of((s.p[own] >= 0.5).mean() for s in usual),
            "flagged_after": Estimate.of((Costs().decide(s.p[own]) != PASS).mean() for s in after),
            "named_after": Estimate.of((s.classes[own] == index).mean() for s in after),
            "fpr_before": Estimate.of(judge.figures(s)["fpr"] for s in before),
            "fpr_after": Estimate.of(judge.figures(s)["fpr"] for s in after),
        }
    worst = min(rows, key=lambda label: rows[label]["caught_after"].mean)
    return StudyResult(
        "An attack that one site labels",
        f"A fleet trains without a class. Then one site labels up to {learners.NEW_CLASS_ROWS} "
        f"rows of it, and {learners.NEW_CLASS_ROUNDS} rounds later every site has the new release. "
        f"The class that it catches least is {worst}, at {rows[worst]['caught_after'].mean:.1%}.",
        {
            "classes": Table(
                "Each class in turn", "Shares of its test rows. Flagged includes referred.", rows
            )
        },
    )


def answers(subject: Subject) -> Study:
    needed = 2 * (learners.FIRST_LABELS + learners.ANSWERS)
    if len(np.unique(fingerprints(subject.data.training.features.cells))) < needed:
        raise UnsuitedError(f"it needs {needed:,} distinct training rows")
    results = (yield {"site": subject.varied(learner="answers")})["site"]
    names = (
        f"{learners.FIRST_LABELS:,} labels",
        f"+ {learners.ANSWERS} at random",
        f"+ {learners.ANSWERS} answers",
    )
    rows = {
        name: subject.judge.estimates(nth(results, index), "expected_cost", "referred", "f1", "fpr")
        for index, name in enumerate(names)
    }
    _, at_random, answered = (row["expected_cost"].mean for row in rows.values())
    return StudyResult(
        "What an analyst's answers are worth",
        f"With answers on the rows that it doubts most, one site's detector costs {answered:.4f} "
        f"a row. With as many labels on random rows, it costs {at_random:.4f}.",
        {
            "figures": Table(
                "One site, starting from a few random labels",
                "The data's own labels stand in for the analyst. The cost rule had referred "
                f"{fmean(result.facts['referred'] for result in results):.0f} of the rows asked.",
                rows,
            )
        },
    )
