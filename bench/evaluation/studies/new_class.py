"""Study `new-class`: a class of attack that only one site labels."""

from bench.evaluation import learners
from bench.evaluation.estimates import Estimate
from bench.evaluation.study import CannotRunError, Study, StudyResult, Subject, Table
from edge_sdk.detect.costs import PASS, Costs
from edge_sdk.flows.layout import BENIGN


def new_class(subject: Subject) -> Study:
    evaluator = subject.evaluator
    held = set(subject.data.training.labels.tolist()) & set(subject.data.test.labels.tolist())
    if len(labels := [label for label in subject.data.classes[1:] if label in held]) < 2:
        raise CannotRunError("it needs two classes of attack at least")
    runs = {label: subject.varied(learner="new class", withheld=label) for label in labels}
    results = yield {BENIGN: subject.experiment, **runs}
    usual, rows = results.pop(BENIGN).predictions(), {}
    for label, seeds in results.items():
        index = evaluator.classes.index(label)
        before, after, own = seeds.predictions(0), seeds.predictions(1), evaluator.truth == index
        rows[label] = {
            "caught_before": Estimate.of((s.p[own] >= 0.5).mean() for s in before),
            "caught_after": Estimate.of((s.p[own] >= 0.5).mean() for s in after),
            "caught_if_always_known": Estimate.of((s.p[own] >= 0.5).mean() for s in usual),
            "flagged_after": Estimate.of((Costs().decide(s.p[own]) != PASS).mean() for s in after),
            "named_after": Estimate.of((s.classes[own] == index).mean() for s in after),
            "fpr_before": Estimate.of(evaluator.figures(s)["fpr"] for s in before),
            "fpr_after": Estimate.of(evaluator.figures(s)["fpr"] for s in after),
        }
    worst = min(rows, key=lambda label: rows[label]["caught_after"].mean)
    summary = (
        f"A fleet trains without a class. Then one site labels up to {learners.NEW_CLASS_ROWS} "
        f"rows of it, and {learners.NEW_CLASS_ROUNDS} rounds later every site has the new release. "
        f"The class that it catches least is {worst}, at {rows[worst]['caught_after'].mean:.1%}."
    )
    table = Table("Each class in turn", "Shares of its test rows. Flagged includes referred.", rows)
    return StudyResult("An attack that one site labels", summary, {"classes": table})
