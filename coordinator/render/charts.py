"""The charts of reports and the console, as Plotly figures in plain dicts.

A page puts `to_json(figure)` in the `data-figure` attribute of a `.chart` element, and includes
fedward.css, plotly.js and charts.js. Plotly's Python classes would take a second to validate these.

Plotly reads a subset of HTML in labels, links included, so every name goes through `_escape`.
"""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from itertools import cycle, product
from typing import Any, Protocol

import msgspec

from edge_sdk.text import format_utc

Figure = dict[str, Any]

# charts.js looks these up in fedward.css, for the reader's theme.
_INK, _MUTED, _RULE, _GRID = "var(--ink)", "var(--muted)", "var(--edge)", "var(--grid)"
_TEAL, _RUST, _CARD = "var(--teal)", "var(--rust)", "var(--card)"
_SERIES = (_TEAL, "var(--amber)", "var(--violet)", _RUST)
_SHADES = tuple(f"var(--shade-{n})" for n in range(1, 6))  # strongest first
_FONT = "-apple-system, 'Segoe UI', Roboto, 'Liberation Sans', sans-serif"
_REFERENCE_LINE = {"mode": "lines", "line": {"color": _RULE, "dash": "dot"}, "hoverinfo": "skip"}

_LABEL_CHARACTERS = 28
ROOM_FOR_COUNTS = 12  # classes; with more, a cell has room only for a percentage


class _RoundFigures(Protocol):
    @property
    def participants(self) -> int: ...
    @property
    def bytes_up(self) -> int: ...
    @property
    def bytes_down(self) -> int: ...
    @property
    def loss(self) -> float | None: ...
    @property
    def f1(self) -> float | None: ...


def static(name: str) -> str:
    """The text of a file in `static`, or of the Plotly script, which is named `plotly.js`."""
    if name == "plotly.js":
        return (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    return (files("coordinator.render") / "static" / name).read_text("utf-8")


def to_json(figure: Figure) -> str:
    """Encode a figure. NaN becomes null, which Plotly draws as a gap."""
    return msgspec.json.encode(figure).decode()


def by_round(
    rounds: Sequence[int],
    series: Mapping[str, Sequence[float]],
    *,
    unit: str = "",
    from_zero: bool = True,
) -> Figure:
    """A line for each named series over the training rounds."""
    return _figure(
        _lines(_numbers(rounds), series, ",.4~r"),
        x=_axis("Round", showgrid=False, showline=True, dtick=1 if len(rounds) < 8 else None),
        y=_axis(ticksuffix=_escape(unit), rangemode="tozero" if from_zero else "normal"),
        height=230,
        hovermode="x unified",
        showlegend=len(series) > 1,
    )


def training(rounds: Mapping[int, _RoundFigures]) -> dict[str, Figure]:
    """Charts by round number: `bytes` per gateway, and `f1` and `loss` where reported."""
    kilobytes = {
        "Sent": [it.bytes_up / (it.participants or 1) / 1000 for it in rounds.values()],
        "Received": [it.bytes_down / (it.participants or 1) / 1000 for it in rounds.values()],
    }
    figures = {"bytes": by_round(list(rounds), kilobytes, unit=" kB")} if rounds else {}
    if reported := [(n, it.f1, it.loss) for n, it in rounds.items() if it.loss is not None]:
        numbers, f1, loss = zip(*reported, strict=True)
        figures["f1"] = by_round(numbers, {"F1": f1}, from_zero=False)
        figures["loss"] = by_round(numbers, {"Loss": loss})
    return figures


def by_time(times: Sequence[float], shares: Mapping[str, Sequence[float]]) -> Figure:
    """A line for each named series of shares, at these seconds since 1970."""
    return _figure(
        _lines([format_utc(time) for time in times], shares, ".2%"),
        x=_axis("UTC", showgrid=False, showline=True),
        y=_axis(tickformat=".2~%", rangemode="nonnegative"),
        height=250,
        hovermode="x unified",
        showlegend=True,
    )


def choice(outcomes: Mapping[Any, float], chosen: float, *, x: str) -> Figure:
    """The outcome at each value of a setting, with the `chosen` one marked."""
    (line,) = _lines(_numbers(outcomes), {"": list(outcomes.values())}, ",.4~r")
    mark = {"x": [chosen], "y": [float(outcomes[chosen])], "marker": {"color": _RUST, "size": 11}}
    return _figure(
        [line | {"mode": "lines"}, line | mark | {"mode": "markers", "cliponaxis": False}],
        x=_axis(_escape(x), showgrid=False, showline=True, hoverformat=",.3~r"),
        y=_axis(rangemode="tozero"),
        height=220,
    )


def shares_over_time(times: Sequence[float], shares: Mapping[str, Sequence[float]]) -> Figure:
    """A row for each name and a column for each time, stronger for a larger share."""
    moments = [format_utc(time) for time in times]
    heatmap = _shading([_numbers(row) for row in shares.values()]) | {
        "hovertext": [
            [
                f"{_escape(name)}<br>{it:.0%} at {at} UTC"
                for it, at in zip(row, moments, strict=True)
            ]
            for name, row in shares.items()
        ]
    }
    ticks = range(0, len(times), math.ceil(len(times) / 3))
    return _figure(
        [heatmap],
        x=_axis(
            tickvals=list(ticks),
            ticktext=[moments[n].replace(" ", "<br>") for n in ticks],
            autotickangles=[0, -90],
            showgrid=False,
        ),
        y=_names_axis(list(shares), autorange="reversed"),
        height=110 + 26 * len(shares),
    )


def series(
    points: Mapping[str, Sequence[tuple[float, float]]],
    *,
    x: str,
    y: str,
    dots: bool = False,
    log_x: bool = False,
) -> Figure:
    """A line, or else dots, for each named series of (x, y) points."""
    # Past the last colour, dashes and shapes distinguish the series.
    styles = product((("solid", "circle"), ("dash", "diamond"), ("dot", "square")), _SERIES)
    traces = [
        {
            "name": _escape(name),
            "x": _numbers(value for value, _ in pairs),
            "y": _numbers(value for _, value in pairs),
            "mode": "markers" if dots else "lines",
            "line": {"color": colour, "width": 2, "dash": dash},
            "marker": {"color": colour, "symbol": shape, "size": 6 if len(pairs) > 1 else 12},
            "opacity": 0.6 if dots and len(pairs) > 1 else 1,
            "xhoverformat": ",.4~r",
            "yhoverformat": ",.4~r",
        }
        for (name, pairs), ((dash, shape), colour) in zip(points.items(), cycle(styles))
    ]
    scale = {"type": "log", "dtick": "D2", "minorloglabels": "complete"} if log_x else {}
    return _figure(
        traces,
        x=_axis(_escape(x), exponentformat="none", **scale),
        y=_axis(_escape(y), exponentformat="none"),
        showlegend=len(points) > 1,
    )


def confusion(classes: Sequence[str], counts: Sequence[Sequence[int]]) -> Figure:
    """`counts[true][predicted]`, shaded by share of the true class so that rare classes show."""
    shares = [[float(count / (sum(row) or 1)) for count in row] for row in counts]
    if len(classes) <= ROOM_FOR_COUNTS:
        cells = [[f"{count:,}" if count else "" for count in row] for row in counts]
    else:
        cells = [[_whole_percent(share) for share in row] for row in shares]
    heatmap = _shading(shares) | {
        "text": cells,
        "texttemplate": "%{text}",
        "textfont": {"size": 11 if len(classes) <= ROOM_FOR_COUNTS else 9},
        "hovertext": [
            [
                f"{count:,} of {sum(row):,} {_escape(true)}<br>predicted as {_escape(predicted)}"
                for predicted, count in zip(classes, row, strict=True)
            ]
            for true, row in zip(classes, counts, strict=True)
        ],
    }
    return _figure(
        [heatmap],
        x=_names_axis(
            classes, "Predicted class", autotickangles=[0, -45, -90], ticklabeloverflow="allow"
        ),
        y=_names_axis(classes, "True class", autorange="reversed"),
        height=220 + 22 * len(classes),
    )


def roc(points: Sequence[tuple[float, float]], chosen: tuple[float, float]) -> Figure:
    """(False-positive rate, true-positive rate) at each threshold, and at the one in use.

    The first is on a log axis, because on a busy network only rates under 1% are usable.
    """
    lowest = min((fpr for fpr, _ in (*points, chosen) if fpr > 0), default=1)
    edge = min(math.floor(math.log10(lowest)), -3)

    def trace(name: str, pairs: Sequence[tuple[float, float]], **style: Any) -> Figure:
        return {
            "name": name,
            "x": _numbers(max(fpr, 10**edge) for fpr, _ in pairs),
            "y": _numbers(tpr for _, tpr in pairs),
            "customdata": _numbers(fpr for fpr, _ in pairs),
            "hovertemplate": "%{y:.2%} caught<br>%{customdata:.3%} false alarms<extra></extra>",
            "mode": "lines",
            "cliponaxis": False,
        } | style

    chance = [(rate, rate) for rate in (10 ** (edge * step / 40) for step in range(41))]
    powers = range(edge, 1)
    return _figure(
        [
            trace("Detector", sorted(points), line={"color": _TEAL, "width": 2.5, "shape": "hv"}),
            trace("At p = 0.5", [chosen], mode="markers", marker={"color": _RUST, "size": 10}),
            trace("Guessing", chance, **_REFERENCE_LINE),
        ],
        x=_axis(
            "False alarms, as a share of benign",
            type="log",
            range=[edge, 0.02],
            tickvals=[10**power for power in powers],
            ticktext=[f"{10**power:.{max(-power - 2, 0)}%}" for power in powers],
        ),
        y=_axis("Attacks caught", range=[0, 1.03], tickformat=".0%"),
        showlegend=True,
    )


def reliability(
    mean_p: Sequence[float], attack_share: Sequence[float], rows: Sequence[int]
) -> Figure:
    """Predicted probability against observed frequency, with larger dots for fuller bins."""
    most = max(rows, default=0) or 1
    bins = {
        "name": "Detector",
        "x": _numbers(mean_p),
        "y": _numbers(attack_share),
        "customdata": _numbers(rows),
        "hovertemplate": "p %{x:.1%}, actual %{y:.1%}<br>%{customdata:,} rows<extra></extra>",
        "mode": "markers",
        "marker": {"color": _TEAL, "size": [5 + 19 * math.sqrt(n / most) for n in rows]},
        "cliponaxis": False,
    }
    ideal = {"name": "Perfectly calibrated", "x": [0, 1], "y": [0, 1], **_REFERENCE_LINE}
    percent = {"range": [-0.04, 1.04], "tickformat": ".0%"}
    return _figure(
        [bins, ideal],
        x=_axis("Predicted probability of attack", **percent),
        y=_axis("Share that were attacks", **percent),
        showlegend=True,
    )


def rank_histogram(
    ranks: Mapping[str, Sequence[int]], *, features: int = 12, of: str = "Alerts"
) -> Figure:
    """How often the commonest features were an alert's first to fifth reason."""
    names = sorted((n for n in ranks if any(ranks[n])), key=lambda n: -sum(ranks[n]))[:features]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": place,
            "x": _numbers(ranks[name][rank] for name in names),
            "y": list(range(len(names))),
            "marker": {"color": _SHADES[rank]},
            "hoverinfo": "text",
            "hovertext": [
                f"{_escape(n)}<br>{place} reason {ranks[n][rank]:,} times" for n in names
            ],
        }
        for rank, place in enumerate(("1st", "2nd", "3rd", "4th", "5th"))
    ]
    return _figure(
        traces,
        x=_axis(f"{of} explained"),
        y=_names_axis(names, autorange="reversed"),
        height=110 + 26 * len(names),
        barmode="stack",
        bargap=0.3,
        showlegend=True,
    )


def _lines(x: Sequence[object], series: Mapping[str, Sequence[float]], hover: str) -> list[Figure]:
    return [
        {
            "name": _escape(name),
            "x": x,
            "y": _numbers(values),
            "mode": "lines+markers" if len(x) <= 60 else "lines",
            "line": {"color": colour, "width": 2},
            "marker": {"size": 4},
            "yhoverformat": hover,
        }
        for (name, values), colour in zip(series.items(), cycle(_SERIES))
    ]


def _shading(shares: list[list[float]]) -> Figure:
    return {
        "type": "heatmap",
        "z": shares,
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, "var(--wash)"], [1e-9, _SHADES[4]], [0.3, _SHADES[3]], [1, _TEAL]],
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
        "hoverinfo": "text",
    }


def _figure(traces: list[Figure], *, x: Figure, y: Figure, **layout: Any) -> Figure:
    defaults = {
        "xaxis": x,
        "yaxis": y,
        "height": 320,
        "margin": {"l": 8, "r": 16, "t": 8, "b": 8},
        "font": {"family": _FONT, "size": 12, "color": _MUTED},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "hoverlabel": {"bgcolor": _CARD, "bordercolor": _RULE, "font": {"color": _INK}},
        "dragmode": False,
        "showlegend": False,
        "legend": {
            "orientation": "h",
            "traceorder": "normal",
            "x": 0,
            "y": 1.02,
            "yanchor": "bottom",
        },
    }
    return {"data": traces, "layout": defaults | layout}


def _axis(title: str = "", **settings: Any) -> Figure:
    return {
        "title": {"text": title, "standoff": 10, "font": {"size": 12}},
        "automargin": True,
        "fixedrange": True,
        "zeroline": False,
        "gridcolor": _GRID,
        "linecolor": _RULE,
        "ticks": "",
        "ticklabelstandoff": 4,
    } | settings


def _names_axis(names: Sequence[str], title: str = "", **settings: Any) -> Figure:
    """Names at positions 0, 1, ..., so that two names that shorten alike stay separate."""
    half = _LABEL_CHARACTERS // 2
    # Shorten in the middle, since related names tend to differ at the start or the end.
    short = [n if len(n) <= _LABEL_CHARACTERS else f"{n[:half]}…{n[1 - half :]}" for n in names]
    return _axis(
        title,
        tickvals=list(range(len(names))),
        ticktext=[_escape(name) for name in short],
        tickfont={"color": _INK},
        showgrid=False,
        **settings,
    )


def _whole_percent(share: float) -> str:
    if share == 0:
        return ""
    return _escape("<1") if share < 0.01 else str(int(share * 100))


def _numbers(values: Iterable[float]) -> list[float]:
    return [float(value) for value in values]


def _escape(name: str) -> str:
    # Plotly decodes &amp;, &lt; and &gt;, but would show &quot; as it stands.
    return html.escape(name, quote=False)
