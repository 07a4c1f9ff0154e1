"""Feeds each sink from the audit log, so that a slow sink delays only itself."""

from edge_sdk.gateway.audit_log import AuditLog
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.protocol.backoff import retry_wait_s
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Worker
from edge_sdk.sinks.outlets import Outlet


class SinkFeeder(Worker):
    """Feeds a sink from the audit record, at least once, from where it last left off."""

    def __init__(
        self, name: str, outlet: Outlet, record: AuditLog, store: GatewayDatabase, health: Health
    ) -> None:
        super().__init__("sink", self._catch_up, health)
        self.name = name
        self._outlet, self._record, self._store = outlet, record, store
        self._next = min(store.value(f"sink {name}", record.size), record.size)
        self._failures = 0
        store.put("state", f"sink {name}", self._next)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._outlet.close()

    @property
    def behind(self) -> int:
        return self._record.size - self._next

    def _catch_up(self) -> float | None:
        while self.behind > 0:
            events, gone, end = self._record.since(self._next)
            try:
                self._outlet.write(events)
            except OSError as error:
                cause = error.strerror or error
                self._health.raise_alarm("sink down", f"{self.name} is down: {cause}", of=self.name)
                if gone and not self._store.get("record", self._next):
                    self._skip(end - len(events), gone)
                self._failures += 1
                return retry_wait_s(self._failures - 1, first_s=0.5, longest_s=30)
            self._skip(end, gone)
            self._failures = 0
            self._health.clear_alarm("sink down", of=self.name)
        return None

    def _skip(self, to: int, gone: int) -> None:
        self._next = to
        self._store.put("state", f"sink {self.name}", to)
        if gone:
            self._health.count_loss(
                "spool full", f"{self.name} missed events while it was down", gone
            )
