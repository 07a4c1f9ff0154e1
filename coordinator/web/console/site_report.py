"""The site report: one page that needs no server, script or other file."""

from collections import Counter, defaultdict
from typing import NamedTuple
from urllib.parse import quote

from coordinator.render import charts
from coordinator.render.site_map import site_map, type_name
from coordinator.web.console.rendering import render
from edge_sdk.flows import FeedSummary
from edge_sdk.incidents.events import SEVERITIES, Incident
from edge_sdk.incidents.inventory import InventoryEntry

LISTED_INCIDENTS = 500
_TIMELINE_ROWS = 20
_STYLES = ("fedward.css", "console.css", "site_report.css")


class SiteState(NamedTuple):
    """What a report shows.

    Attributes:
        source: Where it came from, in words.
        feeds: What each input held.
        problems: What the site should fix, apart from the feeds' faults.
        notes: What was suppressed, lost or left out, in a sentence each.
        answers: By an incident's id, what an analyst said of it.
    """

    name: str
    source: str
    devices: list[InventoryEntry]
    incidents: list[Incident]
    feeds: dict[str, FeedSummary]
    problems: list[str]
    notes: list[str]
    answers: dict[str, str]


def site_report(site: SiteState) -> str:
    worst_first = sorted(
        site.incidents,
        key=lambda it: (it.id not in site.answers, SEVERITIES.index(it.severity), it.importance),
        reverse=True,
    )
    waiting = [each for each in worst_first if each.id not in site.answers]
    by_type = defaultdict(list)
    for device in site.devices:
        by_type[type_name(device)].append(device)
    return render(
        "site_report.html",
        site=site,
        styles=[charts.static(name) for name in _STYLES],
        icon=f"data:image/svg+xml,{quote(charts.static('icon.svg'))}",
        incidents=worst_first[:LISTED_INCIDENTS],
        intrusions=sum(each.action == "intrusion" for each in waiting),
        referrals=sum(each.action == "refer" for each in waiting),
        incidents_at=Counter(address for each in waiting for address in each.addresses),
        timeline=_timeline(worst_first[:LISTED_INCIDENTS], site.devices),
        map=site_map(site.devices, waiting),
        types=sorted(by_type.items(), key=lambda it: (not it[0], -len(it[1]), it[0])),
        flows=sum(feed.flows for feed in site.feeds.values()),
        problems=[
            *site.problems,
            *(fault for feed in site.feeds.values() for fault in feed.faults.values()),
        ],
    )


class _Timeline(NamedTuple):
    first: float
    last: float
    rows: dict[str, list[Incident]]

    def percent(self, time: float) -> float:
        return round(100 * (time - self.first) / (self.last - self.first or 1), 2)


def _timeline(worst_first: list[Incident], devices: list[InventoryEntry]) -> _Timeline:
    rows: dict[str, list[Incident]] = {}
    for incident in worst_first:
        several = len(incident.devices) > 1
        name = "several devices" if several else incident.host or "unknown sources"
        if name not in rows and len(rows) >= _TIMELINE_ROWS:
            name = "other devices"
        rows.setdefault(name, []).append(incident)
    last = max([*(it.last for it in worst_first), *(it.last_seen for it in devices)], default=0)
    return _Timeline(min([last - 60, *(it.first for it in worst_first)]), last, rows)
