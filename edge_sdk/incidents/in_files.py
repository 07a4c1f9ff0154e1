"""Finds the incidents in files, without a gateway."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from edge_sdk.detect.detector import Detector
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.devices.baseline import Baseline
from edge_sdk.flows import Feed
from edge_sdk.flows.batches import even_chunks
from edge_sdk.flows.flow_file import Source
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.reporter import IncidentWithRows
from edge_sdk.incidents.triage import Triage


def incidents_in(
    files: Sequence[Source],
    detector: Detector,
    triage: Triage,
    baseline: Baseline | None = None,
    *,
    feed: Feed | None = None,
) -> Iterator[Incident]:
    """Each incident once, as it closes. The files are one stream, in the order given.

    A `feed` that is given must pass its announcements to `baseline`.
    """
    ensemble = Ensemble({"model": detector}, baseline)
    triage.prepare(ensemble.baseline)
    feed = feed or Feed(on_announcement=ensemble.baseline.observe)
    # Grouping depends a little on where batches end. A pipe's flows cannot wait for a full one.
    is_pipe = any(file == "-" or Path(file).is_fifo() for file in files)
    batches = feed.read_all(files)
    for batch in batches if is_pipe else even_chunks(batches):
        yield from _closed(triage.take(batch, ensemble.score(batch)))
    yield from _closed(triage.take_announcements(ensemble))
    yield from _closed(triage.close_all())


def _closed(reports: list[IncidentWithRows]) -> list[Incident]:
    closed = (incident for incident, _ in reports if incident.state == "closed")
    return sorted(closed, key=lambda incident: incident.last)
