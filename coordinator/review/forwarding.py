"""Forwards shared incidents to the operator's sinks."""

from msgspec.structs import replace

from coordinator.review.cases import Cases
from edge_sdk.incidents.events import Incident
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Worker
from edge_sdk.sinks.outlets import Outlet
from edge_sdk.sinks.settings import Sink

_FILE_BYTES = 100_000_000
_REMEMBERED_INCIDENTS = 20_000
_POLL_S, _RETRY_S = 0.5, 5.0


class CaseForwarder(Worker):
    """Feeds one sink, at least once, from where it last left off, while its `with` block lasts.

    A sink that was down gets each incident as it now stands, and not the states in between.
    """

    def __init__(self, cases: Cases, sink: Sink) -> None:
        super().__init__("sink", self._forward, Health())
        self._cases, self._name = cases, str(sink)
        self._outlet = Outlet(sink, most_bytes=_FILE_BYTES)
        self._announced: dict[tuple[str, str], None] = {}

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._outlet.close()

    @property
    def problems(self) -> list[str]:
        return self._health.problems

    def _forward(self) -> float:
        events, mark = self._cases.unforwarded(self._name)
        if not events:
            return _POLL_S
        keys = [
            (it.gateway, it.about.id if isinstance(it.about, Incident) else "") for it in events
        ]
        events = [
            replace(event, is_first=key not in self._announced)
            for event, key in zip(events, keys, strict=True)
        ]
        try:
            refused = self._outlet.write(events)
        except OSError as error:
            self._health.raise_alarm(
                "sink down", f"{self._name} is down: {error.strerror or error}"
            )
            return _RETRY_S
        if refused:
            message = f"{self._name} cannot take an event: {refused[0]}"
            self._health.count_loss("event refused", message, len(refused))
        self._announced |= dict.fromkeys(keys)
        while len(self._announced) > _REMEMBERED_INCIDENTS:
            del self._announced[next(iter(self._announced))]
        self._cases.forwarded(self._name, mark)
        self._health.clear_alarm("sink down")
        return 0
