"""Studies `baselines` and `networks`: the detector beside standard classifiers."""

from bench.evaluation import baseline_models
from bench.evaluation.studies.detection import metric_tables
from bench.evaluation.study import Study, StudyResult, Subject, need_torch


def baselines(subject: Subject) -> Study:
    note = f"None is tuned, and the SVM sees at most {baseline_models.SVM_ROWS:,} rows."
    return _compare(subject, "Beside other detectors", baseline_models.CLASSIC, note)


def networks(subject: Subject) -> Study:
    need_torch()
    note = "Each is one half of cnn-lstm, in floats and not calibrated."
    return _compare(subject, "Beside a CNN and an LSTM", baseline_models.NETWORKS, note)


def _compare(subject: Subject, title: str, learners: tuple[str, ...], note: str) -> Study:
    results = yield {
        f"{subject.name}, federated": subject.experiment,
        f"{subject.name}, central": subject.varied(learner="central"),
        **{learner: subject.varied(learner=learner) for learner in learners},
    }
    rows = subject.compared(results)
    f1 = {key: row["f1"].mean for key, row in rows.items()}
    best = max(learners, key=f1.__getitem__)
    return StudyResult(
        title,
        f"Federated, {subject.name} scores F1 {next(iter(f1.values())):.4f}. The best of the "
        f"others, which train on the pooled rows, is {best} at {f1[best]:.4f}. {note}",
        metric_tables(rows),
    )
