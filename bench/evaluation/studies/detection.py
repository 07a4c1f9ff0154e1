"""Study `detection`: the federated detector's metrics, overall and per class."""

from statistics import fmean

import numpy as np

from bench.evaluation.estimates import Estimate, Estimates, by_class, wilson_upper_bound
from bench.evaluation.study import Plot, Row, Study, StudyResult, Subject, Table

_ATTACK_RATES = {"1 in 100": 1e-2, "1 in 1,000": 1e-3, "1 in 10,000": 1e-4}


def detection(subject: Subject) -> Study:
    results = (yield {"detector": subject.experiment})["detector"]
    evaluator, name = subject.evaluator, subject.name
    reports = [result.report for result in results if result.report]
    figures = evaluator.estimates(results.predictions())
    classes = [by_class(evaluator.confusion(seed)) for seed in results.predictions()]
    sizes = np.bincount(evaluator.truth, minlength=len(evaluator.classes)).tolist()
    fpr, recall = figures["fpr"].mean, figures["recall"].mean
    sent, received, turns = (
        fmean(sum(getattr(round_, total) for round_ in report.rounds) for report in reports)
        for total in ("bytes_up", "bytes_down", "participants")
    )
    summary = (
        f"Federated and released as int8, {name} scores F1 {figures['f1'].mean:.4f}; the same "
        f"weights in floats score {fmean(report.test.float_f1 for report in reports):.4f}."
    )
    if refused := [report for report in reports if report.objections]:
        summary += (
            f" A running fleet would not release {len(refused)} of {len(reports)}: "
            f"at seed {refused[0].seed}, {refused[0].objections[0]}."
        )
    tables = metric_tables({name: figures})
    result = StudyResult("Detection", summary, tables, scores=reports[0].test)
    tables["false_alarms"] = Table(
        "In a million flows, at realistic attack rates",
        "Real traffic is nearly all benign. These apply the test's rates to it, "
        "before alarms merge into incidents. “At most” is the top of a 95% interval.",
        {
            f"attacks are {words}": {
                "false_alarms": round(1e6 * (1 - rate) * fpr),
                "at_most": round(1e6 * (1 - rate) * wilson_upper_bound(fpr, sizes[0])),
                "attacks_caught": round(1e6 * rate * recall),
                "precision": rate * recall / (rate * recall + (1 - rate) * fpr or 1),
            }
            for words, rate in _ATTACK_RATES.items()
        },
    )
    per_class: dict[str, Row] = {
        label: {"rows": sizes[index]}
        | {key: Estimate.of(seed[key][index] for seed in classes) for key in classes[0]}
        for index, label in enumerate(evaluator.classes)
        if sizes[index]
    }
    note = "Precision, recall and F1 are for predicting the exact class."
    tables["classes"] = Table("Metrics per class", note, per_class)
    traffic = {
        "parameters": reports[0].parameters,
        "bytes_up_a_parameter": sent / turns / reports[0].parameters,
        "megabytes_a_gateway": (sent + received) / reports[0].gateways / 1e6,
    }
    note = "MQTT payloads, with the keys and shares that masking needs."
    tables["traffic"] = Table("Training traffic", note, {name: traffic})
    curves: dict[str, list[tuple[float, float]]] = {
        f"seed {report.seed}": [(r.number, r.f1) for r in report.rounds if r.f1]
        for report in reports
    }
    note = "On rows that each round's gateways hold out. If a curve is still rising, add rounds."
    result.plots["convergence"] = Plot("F1 by round", note, "Round", "F1", curves)
    return result


def metric_tables(rows: Estimates) -> dict[str, Table]:
    """Every metric of each detector in `rows`, over two tables."""

    def columns(*names: str) -> dict[str, Row]:
        return {key: {name: row[name] for name in names} for key, row in rows.items()}

    return {
        "figures": Table(
            "Attack or benign",
            "A probability of 0.5 or more counts as an alarm.",
            columns("f1", "accuracy", "precision", "recall", "fpr", "auc"),
        ),
        "beyond": Table(
            "Classes, calibration and cost",
            "Cost is per row: 5 for a miss, 1 for a false alarm and 0.25 for a referral.",
            columns("class_accuracy", "macro_f1", "ece", "uce", "expected_cost", "referred"),
        ),
    }
