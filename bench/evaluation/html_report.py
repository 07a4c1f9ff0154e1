"""An evaluation as one HTML page that loads nothing from elsewhere."""

from bench.evaluation.estimates import BOOTSTRAPS
from bench.evaluation.study import Evaluation, Table
from bench.report.page import render_page, score_figures
from coordinator.render import charts

_HEADINGS = {
    "f1": "F1",
    "macro_f1": "Macro F1",
    "fpr": "False-positive rate",
    "fpr_before": "False-positive rate before",
    "fpr_after": "False-positive rate after",
    "auc": "AUC",
    "insertion_auc": "Insertion AUC",
    "ece": "ECE",
    "uce": "UCE",
    "bytes_up_a_parameter": "Bytes up per parameter",
    "megabytes_a_gateway": "Megabytes per gateway",
}


def render(evaluation: Evaluation) -> str:
    """The page, to be saved as UTF-8. Names from the user's files stay text, in charts too."""
    scores = evaluation.studies["detection"].scores
    assert scores
    figures = score_figures(scores) | {
        f"{name}-{key}": charts.series(
            plot.series, x=plot.x, y=plot.y, dots=plot.dots, log_x=plot.log_x
        )
        for name, study in evaluation.studies.items()
        for key, plot in study.plots.items()
    }
    return render_page(
        "evaluation.html",
        figures,
        {"columns": _columns, "number": _number},
        evaluation=evaluation,
        bootstraps=BOOTSTRAPS,
    )


def _columns(table: Table) -> dict[str, str]:
    keys = (key for row in table.rows.values() for key in row)
    return {key: _HEADINGS.get(key, key.replace("_", " ").capitalize()) for key in keys}


def _number(value: float) -> str:
    text = f"{value:,}" if isinstance(value, int) else f"{value:,.{4 if abs(value) <= 1 else 2}f}"
    return text.replace("-", "\N{MINUS SIGN}")
