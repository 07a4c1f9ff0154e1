"""Studies of how well the detector does, and beside what."""

from itertools import chain
from statistics import fmean

import numpy as np
from msgspec import structs

from bench.evaluation import baseline_models as others
from bench.evaluation.column_mapping import canonical_columns
from bench.evaluation.estimates import Estimate, at_most, by_class
from bench.evaluation.experiments import seeded
from bench.evaluation.learners import dealt
from bench.evaluation.study import (
    Plot,
    Row,
    Study,
    StudyResult,
    Subject,
    Table,
    UnsuitedError,
    need_torch,
    nth,
)
from edge_sdk.flows.layout import FLOWS

BRIEF = ("f1", "fpr", "class_accuracy", "ece", "expected_cost")
_DETECTION = ("f1", "accuracy", "precision", "recall", "fpr", "auc")
_BEYOND = ("class_accuracy", "macro_f1", "ece", "uce", "expected_cost", "referred")
_ATTACK_RATES = {"1 in 100": 1e-2, "1 in 1,000": 1e-3, "1 in 10,000": 1e-4}


def detection(subject: Subject) -> Study:
    results = (yield {"detector": subject.run})["detector"]
    judge, name = subject.judge, subject.name
    reports = [result.report for result in results if result.report]
    figures = judge.estimates(nth(results))
    classes = [by_class(judge.confusion(seed)) for seed in nth(results)]
    sizes = np.bincount(judge.truth, minlength=len(judge.classes)).tolist()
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
    return StudyResult(
        "Detection",
        summary,
        {
            "figures": _wide({name: figures}, _DETECTION),
            "beyond": _wide({name: figures}, _BEYOND),
            "false_alarms": Table(
                "In a million flows, at realistic attack rates",
                "Real traffic is nearly all benign. These carry the test's rates over to it, "
                "before alarms merge into incidents. “At most” is the top of a 95% interval.",
                {
                    f"attacks are {words}": {
                        "false_alarms": round(1e6 * (1 - rate) * fpr),
                        "at_most": round(1e6 * (1 - rate) * at_most(fpr, sizes[0])),
                        "attacks_caught": round(1e6 * rate * recall),
                        "precision": rate * recall / (rate * recall + (1 - rate) * fpr or 1),
                    }
                    for words, rate in _ATTACK_RATES.items()
                },
            ),
            "classes": Table(
                "Class by class",
                "Precision, recall and F1 are of naming the class.",
                {
                    label: {"rows": sizes[index]}
                    | {key: Estimate.of(seed[key][index] for seed in classes) for key in classes[0]}
                    for index, label in enumerate(judge.classes)
                    if sizes[index]
                },
            ),
            "traffic": Table(
                "What training sends",
                "MQTT payloads, with the keys and shares that masking needs.",
                {
                    name: {
                        "parameters": reports[0].parameters,
                        "bytes_up_a_parameter": sent / turns / reports[0].parameters,
                        "megabytes_a_gateway": (sent + received) / reports[0].gateways / 1e6,
                    }
                },
            ),
        },
        {
            "convergence": Plot(
                "F1 by round",
                "On rows that each round's gateways hold out. A curve still rising at the end "
                "calls for more rounds.",
                "Round",
                "F1",
                {
                    f"seed {report.seed}": [(r.number, r.f1) for r in report.rounds if r.f1]
                    for report in reports
                },
            )
        },
        reports[0].test,
    )


def baselines(subject: Subject) -> Study:
    note = f"None is tuned, and the SVM sees at most {others.SVM_ROWS:,} rows."
    return _beside(subject, "Beside other detectors", others.CLASSIC, note)


def networks(subject: Subject) -> Study:
    need_torch()
    note = "Each is one half of cnn-lstm, in floats and not calibrated."
    return _beside(subject, "Beside a CNN and an LSTM", others.NETWORKS, note)


def _beside(subject: Subject, title: str, learners: tuple[str, ...], note: str) -> Study:
    results = yield {
        f"{subject.name}, federated": subject.run,
        f"{subject.name}, central": subject.varied(learner="central"),
        **{learner: subject.varied(learner=learner) for learner in learners},
    }
    rows = {key: subject.judge.estimates(nth(seeds)) for key, seeds in results.items()}
    f1 = {key: row["f1"].mean for key, row in rows.items()}
    best = max(learners, key=f1.__getitem__)
    return StudyResult(
        title,
        f"Federated, {subject.name} scores F1 {next(iter(f1.values())):.4f}. The best of the "
        f"others, which have all rows in one place, is {best} at {f1[best]:.4f}. {note}",
        {"figures": _wide(rows, _DETECTION), "beyond": _wide(rows, _BEYOND)},
    )


def alone(subject: Subject) -> Study:
    results = yield {"fleet": subject.run, "alone": subject.varied(learner="alone")}
    judge, names = subject.judge, ("f1", "fpr", "class_accuracy")
    ranked, sizes = [], list[tuple[float, float]]()
    unseen: dict[str, list[tuple[float, float]]] = {}
    for seed, (fleet, sites) in enumerate(
        zip(nth(results["fleet"]), results["alone"], strict=True)
    ):
        parts = dealt(subject.data, seeded(subject.run, seed))
        figures = list(map(judge.figures, sites.predictions))
        ranked.append(sorted(figures, key=lambda site: site["f1"]))
        sizes += [(len(p.labels), site["f1"]) for p, site in zip(parts, figures, strict=True)]
        for part, own in zip(parts, sites.predictions, strict=True):
            for label in set(subject.data.classes[1:]) - set(part.labels.tolist()):
                if (rows := judge.truth == judge.classes.index(label)).any():
                    caught = (own.p[rows] >= 0.5).mean(), (fleet.p[rows] >= 0.5).mean()
                    unseen.setdefault(label, []).append(caught)

    # With an even number of sites, the better of the middle two.
    places = {"best site": -1, "median site": len(ranked[0]) // 2, "worst site": 0}
    table = {"the fleet": judge.estimates(nth(results["fleet"]), *names)} | {
        words: {name: Estimate.of(sites[place][name] for sites in ranked) for name in names}
        for words, place in places.items()
    }
    together = table["the fleet"]["f1"].mean
    tables = {"figures": Table("Ranked by F1", "All are tested on the same rows.", table)}
    if unseen:
        cases = dict(sorted(unseen.items())) | {"all of these": list(chain(*unseen.values()))}
        tables["unseen"] = Table(
            "Attacks that a site never saw",
            "The share caught, averaged over each site and seed that was dealt none of the class.",
            {label: _caught(pairs) for label, pairs in cases.items()},
        )
    rows_held = [size for size, _ in sizes]
    return StudyResult(
        "Is it worth federating?",
        f"Together the sites score F1 {together:.4f}. Alone, with the same detector and its own "
        f"rows, the median site scores {table['median site']['f1'].mean:.4f}.",
        tables,
        {
            "sites": Plot(
                "Each site alone",
                "A site whose rows are all of one kind can only repeat that answer.",
                "Rows that the site holds",
                "F1",
                {
                    "a site": sizes,
                    "the fleet": [(float(sum(rows_held)) / len(ranked), together)],
                },
                dots=True,
                log_x=True,
            )
        },
    )


def canonical(subject: Subject) -> Study:
    if subject.data.layout == FLOWS:
        raise UnsuitedError("these rows are canonical flows already")
    if not (columns := canonical_columns(subject.data)):
        raise UnsuitedError("fedward does not know which of this table's columns a sensor gives")
    source = structs.replace(subject.run.source, columns=columns)
    results = yield {"the table's columns": subject.run, "canonical": subject.varied(source=source)}
    rows = subject.compared(results, *BRIEF)
    return StudyResult(
        "On what a gateway sees",
        f"On the columns that a sensor gives too ({', '.join(columns)}), F1 is "
        f"{rows['canonical']['f1'].mean:.4f}. A gateway would add each host's recent history.",
        {"figures": Table("The same rows, with each set of columns", "", rows)},
    )


def _wide(rows: dict[str, dict[str, Estimate]], names: tuple[str, ...]) -> Table:
    title, note = "Attack or benign", "A probability of 0.5 or more counts as an alarm."
    if names == _BEYOND:
        title = "Classes, calibration and cost"
        note = "Cost is for each row: 5 for a miss, 1 for a false alarm and 0.25 for a referral."
    return Table(title, note, {key: {n: row[n] for n in names} for key, row in rows.items()})


def _caught(pairs: list[tuple[float, float]]) -> Row:
    own, together = np.mean(pairs, axis=0).tolist()
    return {"cases": len(pairs), "alone": own, "federated": together}
