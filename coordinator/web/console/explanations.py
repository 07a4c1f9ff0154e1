"""The explanations page: which features decide the fleet's alerts, and how that changes."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from coordinator.render import charts
from coordinator.service import Service
from coordinator.store.records import Observation, Ranks, ReleaseRecord
from edge_sdk.incidents.wording import wording

_HISTOGRAMS, _FEATURES = 30, 12


class TimeQuery(Struct):
    """`held_out` shows each release on its test flows, in place of the fleet's real alerts."""

    at: float | None = None
    held_out: bool = False


class _Histogram(NamedTuple):
    time: float
    release: int
    ranks: Ranks
    faithfulness: float | None

    @property
    def alerts(self) -> int:
        return sum(counts[0] for counts in self.ranks.values())

    @property
    def leader(self) -> str:
        return max(self.ranks, key=lambda name: self.ranks[name][0])


def show(service: Service, view: TimeQuery) -> dict[str, Any]:
    if view.held_out:
        histograms = [
            _Histogram(it.time, it.number, it.evaluation.ranks, it.ruling.faithfulness)
            for it in service.database.latest(ReleaseRecord, _HISTOGRAMS)
            if it.number == it.model_of and it.state in ("live", "retired")
        ]
    else:
        histograms = [
            _Histogram(it.time, it.release, it.ranks, it.faithfulness)
            for it in service.database.latest(Observation, _HISTOGRAMS)
        ]
    latest = [it for it in histograms if it.alerts]
    if not latest:
        return {"histograms": [], "figures": {}}
    shown = next((it for it in latest if it.time == view.at), None)
    ranks: Ranks = {}
    for histogram in [shown] if shown else latest:
        for name, counts in histogram.ranks.items():
            heading = wording(name).heading
            ranks[heading] = np.add(ranks.get(heading, 0), counts).tolist()
    figures = {
        "ranks": charts.rank_histogram(
            ranks, features=_FEATURES, of="Test flows" if view.held_out else "Alerts"
        ),
        "history": _history(latest[::-1]),
    }
    return {"shown": shown, "histograms": latest, "figures": figures}


def _history(histograms: list[_Histogram]) -> charts.Figure:
    shares = [
        Counter({name: sum(counts) / it.alerts for name, counts in it.ranks.items()})
        for it in histograms
    ]
    commonest = sum(shares, Counter[str]()).most_common(_FEATURES)
    return charts.shares_over_time(
        [it.time for it in histograms],
        {wording(name).heading: [each[name] for each in shares] for name, _ in commonest},
    )
