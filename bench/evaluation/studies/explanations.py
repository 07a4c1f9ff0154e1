"""Study `explanations`: the faithfulness and latency of each explanation method."""

import numpy as np
from numpy.typing import NDArray

from bench.evaluation.estimates import Estimate, Estimates
from bench.evaluation.study import Plot, Row, Study, StudyResult, Subject, Table
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.grid import Cells

_EXPLAINED = 500


def explanations(subject: Subject) -> Study:
    results = (yield {"methods": subject.varied(learner="explanations")})["methods"]
    facts, model = [result.facts for result in results], results[0].model
    assert model
    rows: Estimates = {}
    latencies = {}
    for method in facts[0]["insertion_auc"]:
        area = Estimate.of(f["insertion_auc"][method] for f in facts)
        rows[method] = {"insertion_auc": area}
        if (key := f"{method}_us") in facts[0]["one_explanation"]:
            time = Estimate.of(f["one_explanation"][key] / 1e3 for f in facts)
            rows[method]["milliseconds"], latencies[method] = time, [(time.mean, area.mean)]

    scorer = Scorer(model)
    cells = sample_rows(subject.data.test.features.cells)
    p = scorer.probabilities[scorer.outputs(cells)[:, 0]]
    confidence, faithfulness = np.maximum(p, 1 - p), faithfulness_of(scorer, cells)
    r = None
    if np.ptp(confidence) and np.ptp(faithfulness):
        r = float(np.corrcoef(confidence, faithfulness)[0, 1])
    correlation: dict[str, Row] = {"fedward": {"rows": len(cells), "correlation": r}}
    result = StudyResult(
        "Explanations",
        f"On flagged rows, fedward's explanations have an insertion AUC of "
        f"{rows['fedward']['insertion_auc'].mean:.3f}, and a random ranking has "
        f"{rows['random']['insertion_auc'].mean:.3f}.",
    )
    result.tables["methods"] = Table("Each method", "Times are rough: runs share the CPU.", rows)
    result.tables["confidence"] = Table("Faithfulness and confidence", "Pearson's r.", correlation)
    result.plots["insertion"] = Plot(
        "Insertion curves",
        "Features are inserted into a typical benign row, the most important first.",
        "Features inserted",
        "Probability of the verdict",
        {name: list(enumerate(curve)) for name, curve in facts[0]["insertion_curve"].items()},
    )
    result.plots["latency"] = Plot(
        "Faithfulness against latency",
        "The top left corner is best.",
        "Milliseconds per explanation",
        "Insertion AUC",
        latencies,
        dots=True,
        log_x=True,
    )
    result.plots["confidence"] = Plot(
        "Faithfulness against confidence",
        "A dot for each of a sample of test rows, flagged or not.",
        "Probability of the verdict",
        "Insertion AUC",
        {"rows": list(zip(confidence.tolist(), faithfulness.tolist(), strict=True))},
        dots=True,
    )
    return result


def sample_rows(cells: Cells) -> Cells:
    return cells[np.random.default_rng(0).permutation(len(cells))[:_EXPLAINED]]


def faithfulness_of(scorer: Scorer, cells: Cells) -> NDArray[np.float64]:
    return np.array([scorer.attribute(row).faithfulness for row in cells])
