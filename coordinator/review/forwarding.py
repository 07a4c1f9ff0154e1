"""Forwards shared incidents to the operator's sinks."""

from coordinator.review.cases import Cases
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Worker
from edge_sdk.sinks.outlets import Sink, open_outlet

_FILE_BYTES = 100_000_000
_POLL_S, _RETRY_S = 0.5, 5.0


class CaseForwarder(Worker):
    """Feeds one sink, at least once, from where it last left off, while its `with` block lasts.

    A sink that was down gets each incident as it now stands, and not the states in between.
    """

    def __init__(self, cases: Cases, sink: Sink) -> None:
        super().__init__("sink", self._forward, Health())
        self._cases, self._name = cases, str(sink)
        self._outlet = open_outlet(sink, most_bytes=_FILE_BYTES)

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
        try:
            self._outlet.write(events)
        except OSError as error:
            self._health.raise_alarm(
                "sink down", f"{self._name} is down: {error.strerror or error}"
            )
            return _RETRY_S
        self._cases.forwarded(self._name, mark)
        self._health.clear_alarm("sink down")
        return 0
