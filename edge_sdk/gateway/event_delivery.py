"""Delivers each incident and notice to the audit log, the sinks, the callbacks and subscribers."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from edge_sdk.gateway.audit_log import AuditLog, AuditReader
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.settings import MB, GatewaySettings
from edge_sdk.incidents.events import Incident, Notice
from edge_sdk.protocol.backoff import retry_wait_s
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Forwarder, Worker
from edge_sdk.sinks.outlets import Outlet, open_outlet

_SAVE_S, _SAVE_RETRY_S = 1800, 5
_CHECKPOINT_S = 3600


class EventFanOut:
    """Any thread may `publish`, which waits for no reader.

    Args:
        callbacks: The host program's function for `Incident` and for `Notice`, if it has one.

    Attributes:
        readers: The threads that follow the audit log: one per sink, and any that are added.
        subscribers: The control socket's clients that have asked for events.
    """

    def __init__(
        self,
        settings: GatewaySettings,
        audit_log: AuditLog,
        database: GatewayDatabase,
        health: Health,
        callbacks: Mapping[Any, Callable[..., object] | None],
    ) -> None:
        self._audit_log, self._database, self._health = audit_log, database, health
        self._callbacks = {kind: callback for kind, callback in callbacks.items() if callback}
        self._caller: Forwarder[Incident | Notice] = Forwarder(
            "callback", lambda event: self._callbacks[type(event)](event), health
        )
        self._saver, self._checkpoint_at = Worker("store", self._save, health), time.monotonic()
        most_bytes = int(settings.limits.store_mb * MB / 2)
        self._sinks = [
            SinkFeeder(
                str(sink), open_outlet(sink, most_bytes=most_bytes), audit_log, database, health
            )
            for sink in settings.sinks
        ]
        self.readers: list[AuditReader] = [*self._sinks]
        self.subscribers: set[Forwarder[object]] = set()

    def start(self, stack: ExitStack) -> None:
        """Threads stop in reverse order, so final events still reach the sinks and the disk."""
        stack.callback(self._database.commit)
        for worker in (*self._sinks, self._caller):
            stack.enter_context(worker)
        stack.callback(self._publish_final_events)
        stack.enter_context(self._saver)

    def publish(self, *events: Incident | Notice) -> None:
        if not events:
            return
        for event in events:
            if type(event) in self._callbacks:
                self._caller.send(event)
            for subscriber in list(self.subscribers):
                subscriber.send(event)
        self._audit_log.append(*events)
        for worker in (*self.readers, self._saver):
            worker.wake()

    def _save(self) -> float:
        """Events are saved at once. Other state waits for them or a timer, to limit flash wear."""
        saved = self._database.commit()
        if time.monotonic() - self._checkpoint_at >= _CHECKPOINT_S:
            self._checkpoint_at = time.monotonic()
            self.publish(*self._audit_log.checkpoint())
        return _SAVE_S if saved else _SAVE_RETRY_S

    def _publish_final_events(self) -> None:
        self._health.tick(final=True)
        self._health.notify("stopped", "the gateway has stopped")
        self.publish(*self._audit_log.checkpoint())


class SinkFeeder(AuditReader):
    """Writes each event to one sink, at least once."""

    def __init__(
        self,
        name: str,
        outlet: Outlet,
        audit_log: AuditLog,
        database: GatewayDatabase,
        health: Health,
    ) -> None:
        super().__init__("sink", name, f"sink {name}", audit_log, database, health)
        self._outlet, self._failures = outlet, 0

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._outlet.close()

    def _catch_up(self) -> float | None:
        while self.behind > 0:
            events, missed, end = self._audit_log.since(self._next)
            try:
                self._outlet.write(events)
            except OSError as error:
                cause = error.strerror or error
                self._health.raise_alarm("sink down", f"{self.name} is down: {cause}", of=self.name)
                if missed and not self._database.get("record", self._next):
                    self._move_to(end - len(events))
                    self._count_missed(missed)
                self._failures += 1
                return retry_wait_s(self._failures - 1, first_s=0.5, longest_s=30)
            self._move_to(end)
            self._count_missed(missed)
            self._failures = 0
            self._health.clear_alarm("sink down", of=self.name)
        return None
