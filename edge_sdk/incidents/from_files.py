"""Incidents from files, as `fedward detect` finds them."""

from collections.abc import Iterable, Iterator

from edge_sdk.detect.detector import Detector
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.flows import FLOWS, read_flows
from edge_sdk.flows.reader import Source
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.triage import IncidentWithRows, Triage


def incidents_in(files: Iterable[Source], detector: Detector, triage: Triage) -> Iterator[Incident]:
    """Each incident once, as it closes. The files are one stream, in the order given."""
    ensemble = Ensemble({"model": detector})
    for file in files:
        for batch in read_flows(file, FLOWS):
            yield from _closed(triage.take(batch, ensemble.score(batch)))
    yield from _closed(triage.close_all())


def _closed(findings: list[IncidentWithRows]) -> list[Incident]:
    closed = (incident for incident, _ in findings if incident.state == "closed")
    return sorted(closed, key=lambda incident: incident.last)
