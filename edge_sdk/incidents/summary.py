"""Sums up a run's incidents by device, worst first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from edge_sdk.incidents.events import SEVERITIES, Incident, Notice
from edge_sdk.incidents.reporter import TriageCounts
from edge_sdk.text import counted, printable


@dataclass
class _DeviceTotals:
    worst: tuple[int, float] = (0, 0)  # severity, then importance
    classes: Counter[str] = field(default_factory=Counter)


class DeviceSummary:
    """Give it each incident once."""

    def __init__(self) -> None:
        self._devices: defaultdict[str, _DeviceTotals] = defaultdict(_DeviceTotals)

    def add(self, incident: Incident) -> None:
        rank = SEVERITIES.index(incident.severity), incident.importance
        for name in incident.devices or ["unknown sources"]:
            totals = self._devices[name]
            totals.worst = max(totals.worst, rank)
            totals.classes[incident.what] += 1

    def lines(self, counts: TriageCounts, notices: Sequence[Notice]) -> Iterator[str]:
        yield f"{counted(counts.incidents, 'incident')} in {counted(counts.flows, 'flow')}"
        width = min(max(map(len, self._devices), default=0), 40)
        for name, totals in sorted(self._devices.items(), key=lambda d: d[1].worst, reverse=True):
            found = ", ".join(
                f"{what} ({count:,})" if count > 1 else what
                for what, count in totals.classes.most_common()
            )
            yield printable(f"  {name:{width}}  {SEVERITIES[totals.worst[0]]:8}  {found}")
        for reason, count in counts.suppressed.items():
            yield printable(f"{counted(count, 'flagged flow')} not reported: {reason}")
        yield from dict.fromkeys(map(str, notices))
