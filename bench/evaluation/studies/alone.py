"""Study `alone`: each site training by itself, compared with the fleet."""

from itertools import chain

import numpy as np

from bench.evaluation.estimates import Estimate
from bench.evaluation.experiments import seeded
from bench.evaluation.learners import site_splits
from bench.evaluation.study import Plot, Row, Study, StudyResult, Subject, Table


def alone(subject: Subject) -> Study:
    results = yield {"fleet": subject.experiment, "alone": subject.varied(learner="alone")}
    evaluator, names = subject.evaluator, ("f1", "fpr", "class_accuracy")
    ranked, sizes = [], list[tuple[float, float]]()
    unseen: dict[str, list[tuple[float, float]]] = {}
    together = results["fleet"].predictions()
    for seed, (fleet, sites) in enumerate(zip(together, results["alone"], strict=True)):
        parts = site_splits(subject.data, seeded(subject.experiment, seed))
        figures = list(map(evaluator.figures, sites.predictions))
        ranked.append(sorted(figures, key=lambda site: site["f1"]))
        sizes += [(len(p.labels), site["f1"]) for p, site in zip(parts, figures, strict=True)]
        for part, own in zip(parts, sites.predictions, strict=True):
            for label in set(subject.data.classes[1:]) - set(part.labels.tolist()):
                if (rows := evaluator.truth == evaluator.classes.index(label)).any():
                    caught = (own.p[rows] >= 0.5).mean(), (fleet.p[rows] >= 0.5).mean()
                    unseen.setdefault(label, []).append(caught)

    # With an even number of sites, the better of the middle two.
    places = {"best site": -1, "median site": len(ranked[0]) // 2, "worst site": 0}
    table = {"the fleet": evaluator.estimates(together, *names)}
    for row, place in places.items():
        table[row] = {name: Estimate.of(sites[place][name] for sites in ranked) for name in names}
    fleet_f1 = table["the fleet"]["f1"].mean
    result = StudyResult(
        "Federated against local training",
        f"Together the sites score F1 {fleet_f1:.4f}. Alone, with the same detector and its own "
        f"rows, the median site scores {table['median site']['f1'].mean:.4f}.",
    )
    result.tables["figures"] = Table("Ranked by F1", "All are tested on the same rows.", table)
    if unseen:
        cases = dict(sorted(unseen.items())) | {"all of these": list(chain(*unseen.values()))}
        result.tables["unseen"] = Table(
            "Attacks that a site never saw",
            "The share caught, averaged over each site and seed that has no row of the class.",
            {label: _caught(pairs) for label, pairs in cases.items()},
        )
    fleet_rows = sum(size for size, _ in sizes) / len(ranked)
    result.plots["sites"] = Plot(
        "Each site alone",
        "A site whose rows are all of one kind always predicts that kind.",
        "Rows that the site holds",
        "F1",
        {"a site": sizes, "the fleet": [(fleet_rows, fleet_f1)]},
        dots=True,
        log_x=True,
    )
    return result


def _caught(pairs: list[tuple[float, float]]) -> Row:
    own, together = np.mean(pairs, axis=0).tolist()
    return {"cases": len(pairs), "alone": own, "federated": together}
