"""Delivers each incident and notice to the audit log, the sinks, the callbacks and subscribers."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any

from edge_sdk.errors import describe_error
from edge_sdk.gateway.audit_log import PAGE, AuditLog, AuditReader
from edge_sdk.gateway.retention import FILE_SINKS_SHARE
from edge_sdk.incidents.events import Incident, Notice
from edge_sdk.protocol.backoff import retry_wait_s
from edge_sdk.service.gateway_settings import MB, GatewaySettings
from edge_sdk.service.queues import SheddingQueue, importance
from edge_sdk.service.workers import Forwarder, Worker
from edge_sdk.sinks.formats import Event
from edge_sdk.sinks.outlets import Outlet
from edge_sdk.sinks.settings import Sink
from edge_sdk.text import counted

SAVE_S, _SAVE_RETRY_S = 1800, 2
_CHECKPOINT_S = 3600
_STOP_S = 10  # for a slow sink to catch up; it gets the rest after the next start
_MAX_UNLOGGED = 1024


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
        callbacks: Mapping[Any, Callable[..., object] | None],
    ) -> None:
        health = self._health = audit_log.health
        self._audit_log, self._database = audit_log, audit_log.database
        self._callbacks = given = {kind: each for kind, each in callbacks.items() if each}
        self._caller: Forwarder[Incident | Notice] = Forwarder(
            "callback", lambda event: given[type(event)](event), health
        )
        self._saver, self._checkpoint_at = Worker("store", self._save, health), time.monotonic()
        self._save_failed_at = -float("inf")
        self._sinks = {key: SinkFeeder(*key, audit_log) for key in _sink_sizes(settings)}
        self.readers: list[AuditReader] = [*self._sinks.values()]
        self.subscribers: set[Forwarder[object]] = set()

    def start(self, stack: ExitStack) -> None:
        """Threads stop in reverse order, so final events still reach the sinks and the disk."""
        stack.callback(self._database.commit)
        for feeder in self._sinks.values():
            feeder.__enter__()
        stack.callback(self._stop_sinks)
        stack.enter_context(self._caller)
        stack.callback(self._publish_final_events)
        stack.enter_context(self._saver)
        if self._database.value("running", 0):
            message = "the last run did not stop cleanly: events that it had not saved are missing"
            self._health.notify("gap", message, "medium")
        self._database.put("state", "running", 1)

    def use_sinks(self, settings: GatewaySettings) -> None:
        """A sink keeps its position if its destination and format stay the same."""
        wanted, names = _sink_sizes(settings), set(map(str, settings.sinks))
        # New sinks are opened first, so that no event falls between a sink and its replacement.
        old_names = {feeder.name for feeder in self._sinks.values()}
        self._add_sinks(key for key in wanted if str(key[0]) not in old_names)
        for key in self._sinks.keys() - wanted:
            feeder = self._sinks.pop(key)
            feeder.__exit__()
            self.readers = [each for each in self.readers if each is not feeder]
            for kind in "sink down", "spool full":
                self._health.clear_alarm(kind, of=feeder.name)
            if feeder.name not in names:
                feeder.forget()
        self._add_sinks(key for key in wanted if key not in self._sinks)

    def publish(self, *events: Incident | Notice) -> None:
        if not events:
            return
        for event in events:
            if type(event) in self._callbacks:
                self._caller.send(event)
            for subscriber in list(self.subscribers):
                subscriber.send(event)
            if left_out := self._audit_log.append(event):
                for reader in self.readers:
                    reader.offer(left_out)
        for worker in (*self.readers, self._saver):
            worker.wake()

    def _add_sinks(self, keys: Iterable[tuple[Sink, int]]) -> None:
        for key in keys:
            feeder = self._sinks[key] = SinkFeeder(*key, self._audit_log)
            self.readers = [*self.readers, feeder]
            feeder.__enter__()

    def _stop_sinks(self) -> None:
        for feeder in self._sinks.values():
            feeder.__exit__()

    def _save(self) -> float:
        """Events are saved at once. Other state waits for them or a timer, to limit flash wear."""
        if self._save_failed_at + _SAVE_RETRY_S > time.monotonic():
            return _SAVE_RETRY_S  # an attempt per event would keep the sinks from the database
        if not self._database.commit():
            self._save_failed_at = time.monotonic()
            return _SAVE_RETRY_S
        self._audit_log.record_gap()
        if time.monotonic() - self._checkpoint_at >= _CHECKPOINT_S:
            self._checkpoint_at = time.monotonic()
            self.publish(*self._audit_log.checkpoint())
        return SAVE_S

    def _publish_final_events(self) -> None:
        self._database.commit()
        self._audit_log.record_gap()
        self._health.tick(final=True)
        self._database.put("state", "running")
        self._health.notify("stopped", "the gateway has stopped")
        self.publish(*self._audit_log.checkpoint())


def _sink_sizes(settings: GatewaySettings) -> list[tuple[Sink, int]]:
    """Each sink, with the size at which its file is rotated.

    Files in the state folder share a part of `store_mb`, with their rotated copies.
    """
    inside = [each for each in settings.sinks if each.file and settings.state in each.file.parents]
    most_bytes = settings.limits.store_mb * MB / 2
    return [
        (sink, int(most_bytes * FILE_SINKS_SHARE / len(inside) if sink in inside else most_bytes))
        for sink in settings.sinks
    ]


class SinkFeeder(AuditReader):
    """Writes each event to one sink, at least once."""

    def __init__(self, sink: Sink, most_bytes: int, audit_log: AuditLog) -> None:
        super().__init__("sink", str(sink), f"sink {sink}", audit_log)
        self._outlet = Outlet(sink, most_bytes=most_bytes)
        self._failures, self._retry_at, self._give_up_at = 0, 0.0, float("inf")
        # Events that the log left out, each with the index of the entry that it precedes.
        self._unlogged: SheddingQueue[tuple[int, Event]] = SheddingQueue(_MAX_UNLOGGED)
        self._taken: list[tuple[int, Event]] = []

    def __exit__(self, *_: object) -> None:
        self._give_up_at = time.monotonic() + _STOP_S
        super().__exit__()
        self._outlet.close()

    def forget(self) -> None:
        """For a sink that has been stopped, and removed from the settings."""
        self._database.put("state", self._key)
        if behind := self.behind:
            message = f"{self.name} was removed with {counted(behind, 'event')} unsent"
            self._health.notify("spool full", message, "medium", behind)

    @property
    def behind(self) -> int:
        return super().behind + len(self._unlogged) + len(self._taken)

    def offer(self, event: Event) -> None:
        if not self._unlogged.add((self._audit_log.size, event), importance(event.about)):
            self._count_missed(1)

    def _catch_up(self) -> float | None:
        if (wait_s := self._retry_at - time.monotonic()) > 0 and not self.stopping:
            return wait_s
        while self.behind > 0 and time.monotonic() < self._give_up_at:
            try:
                self._write_page()
            except OSError as error:
                message = f"{self.name} is down: {describe_error(error)}"
                self._health.raise_alarm("sink down", message, of=self.name)
                if super().behind and not self._database.get("record", self._next):
                    message = f"{self.name} is still down, and its oldest events are being deleted"
                    self._health.raise_alarm("spool full", message, of=self.name)
                wait_s = retry_wait_s(self._failures, first_s=0.5, longest_s=30)
                self._failures, self._retry_at = self._failures + 1, time.monotonic() + wait_s
                return wait_s
        return None

    def _write_page(self) -> None:
        self._taken = self._taken or self._unlogged.take(PAGE)
        if due := [event for index, event in self._taken if index <= self._next]:
            self._write(due)
            del self._taken[: len(due)]
            return
        most = min(self._taken[0][0] - self._next, PAGE) if self._taken else PAGE
        events, missed, end = self._audit_log.since(self._next, most)
        if events:
            self._write(events)
        else:
            # The store keeps incidents by importance, so the important ones outlast their entries.
            stored = self._audit_log.stored_incidents(self._next, end)
            while events := list(islice(stored, PAGE)):
                self._write(events)
                missed -= len(events)
        self._move_to(end)
        self._count_missed(max(missed, 0))

    def _write(self, events: list[Event]) -> None:
        if refused := self._outlet.write(events):
            message = f"{self.name} cannot take an event: {refused[0]}"
            self._health.count_loss("event refused", message, len(refused))
        self._failures = 0
        self._health.clear_alarm("sink down", of=self.name)
        self._health.clear_alarm("spool full", of=self.name)
