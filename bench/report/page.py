"""Renders a simulation's report as one self-contained HTML page."""

import base64
import hashlib
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from bench.report.results import Report, Scores
from coordinator.render import charts, templates
from edge_sdk.flows.layout import FLOWS
from edge_sdk.incidents import wording
from edge_sdk.text import format_number

__all__ = ["render", "render_page", "score_figures"]

_MAX_CLASSES = 25


class _ClassCounts(NamedTuple):
    name: str
    rows: int
    correct: int
    called_benign: int


def render(report: Report) -> str:
    """The page, to be saved as UTF-8. Names from the user's files stay text, in charts too."""
    test = report.test
    classes = [
        _ClassCounts(name, sum(row), row[index], row[0])
        for index, (name, row) in enumerate(zip(test.classes, test.confusion, strict=True))
    ]
    participants = sum(round_.participants for round_ in report.rounds)
    sent = sum(round_.bytes_up for round_ in report.rounds)
    received = sum(round_.bytes_down for round_ in report.rounds)
    return render_page(
        "report.html",
        _figures(report),
        {
            "plain": partial(_display_name, layout=report.layout),
            "reading": partial(_display_value, layout=report.layout),
        },
        report=report,
        classes=classes,
        benign=classes[0].rows,
        attacks=sum(class_.rows for class_ in classes[1:]),
        sent=sent,
        received=received,
        upload=sent / (participants or 1),
        download=received / (participants or 1),
    )


def render_page(
    template: str,
    figures: Mapping[str, charts.Figure],
    filters: Mapping[str, Callable[..., object]],
    **values: object,
) -> str:
    """Render a template that extends page.html. Its macros draw `figures` by name."""
    pages = templates.environment("bench", {"digest": _digest, **filters})
    return pages.get_template(template).render(
        figures={name: charts.to_json(figure) for name, figure in figures.items()},
        room_for_counts=charts.ROOM_FOR_COUNTS,
        stylesheet=charts.static("fedward.css"),
        scripts=(charts.static("plotly.js"), charts.static("charts.js")),
        **values,
    )


def score_figures(test: Scores) -> dict[str, charts.Figure]:
    """The charts of one detector on the test rows."""
    bins = [bin_ for bin_ in test.reliability if bin_.rows]
    figures = {
        "confusion": charts.confusion(*_largest_classes(test)),
        "reliability": charts.reliability(
            [b.mean_p for b in bins], [b.attack_share for b in bins], [b.rows for b in bins]
        ),
    }
    if test.auc is not None:
        figures["roc"] = charts.roc(test.roc, (test.fpr, test.recall))
    return figures


def _figures(report: Report) -> dict[str, charts.Figure]:
    """Every chart for which the run has data."""
    figures, rounds = score_figures(report.test), report.rounds
    if any(map(any, report.ranks.values())):
        figures["ranks"] = charts.rank_histogram(
            {_display_name(name, report.layout): counts for name, counts in report.ranks.items()}
        )
    if rounds:
        seconds = {"Time": [r.seconds for r in rounds]}
        figures["seconds"] = charts.by_round([r.number for r in rounds], seconds, unit=" s")
    return figures | charts.training({r.number: r for r in rounds})


def _largest_classes(test: Scores) -> tuple[list[str], list[list[int]]]:
    """The confusion matrix, with the rarest attacks merged where there are too many to draw."""
    if len(test.classes) <= _MAX_CLASSES:
        return test.classes, test.confusion
    counts = np.array(test.confusion)
    by_size = 1 + np.argsort(-counts[1:].sum(axis=1), kind="stable")
    kept = [0, *sorted(by_size[: _MAX_CLASSES - 2])]
    place = np.full(len(counts), len(kept))
    place[kept] = range(len(kept))
    merged = np.zeros((_MAX_CLASSES, _MAX_CLASSES), dtype=np.int64)
    np.add.at(merged, np.ix_(place, place), counts)
    names = [test.classes[index] for index in kept]
    return [*names, f"{len(counts) - len(kept)} rarer classes"], merged.tolist()


def _digest(script: str) -> str:
    """The hash by which a Content-Security-Policy allows an inline script."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _display_name(feature: str, layout: str) -> str:
    """A flow feature's heading. A table's columns keep their own names."""
    return wording.wording(feature).heading if layout == FLOWS.name else feature


def _display_value(value: float | str | None, feature: str, layout: str) -> str:
    """A feature's value, formatted for reading. Only canonical flows have known units."""
    if layout == FLOWS.name or isinstance(value, str | None) or math.isnan(value):
        return templates.reading(value, feature)
    is_port = {"port", "sport", "dport", "dsport"} & set(re.split(r"[\W_]+", feature.lower()))
    if is_port and value == 0:
        return templates.NO_PORT
    return f"{value:.0f}" if is_port and float(value).is_integer() else format_number(value)
