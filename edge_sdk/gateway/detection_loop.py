"""Turns the inputs' flows into incidents. It waits for no disk, sink or network."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.stored import encode_baseline
from edge_sdk.errors import FedwardError
from edge_sdk.features.grid import Cells
from edge_sdk.flows import Batch
from edge_sdk.flows.batches import chunks, select
from edge_sdk.flows.submitted import RecordLike
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.inputs import FlowSource, InterfaceSource, LogSource, SubmittedSource
from edge_sdk.gateway.learned_state import LearnedState
from edge_sdk.gateway.sample import Sample
from edge_sdk.incidents.devices import spelling
from edge_sdk.incidents.inventory import DeviceChange, change_device
from edge_sdk.incidents.reporter import IncidentWithRows
from edge_sdk.incidents.site import LoadedSite
from edge_sdk.incidents.triage import SitePolicy, Triage, TriageContext
from edge_sdk.service.gateway_settings import GatewaySettings
from edge_sdk.service.health import Health
from edge_sdk.service.workers import SocketWorker
from edge_sdk.text import counted

T = TypeVar("T")

_POLL_S = 0.2
_TICK_S = 1.0
_ANNOUNCEMENTS_WAIT_S = 30  # for the flows of their time, in a quiet feed
_STORE_LAG_S = 3
_MAX_FAILURES = 64
_RANK_S = 30
_REQUEST_WAIT_S = 20
_KNOWN_ROOM, _COSTLY_ROOM = 0.25, 0.5


class DetectionLoop:
    """Runs on its `thread`. Other threads may call `offer`, `with_baseline` and what uses that.

    Args:
        stack: Closes the inputs.
        context: Returns the snapshot for the next batch. It is called on the same thread.

    Attributes:
        observe: If it is set, it is called with every batch's cells.
        stepped_at: When it last made progress, on the monotonic clock.
        inference_us: The recent time to score a flow, features included.
        devices: How many were seen in the last day.
    """

    def __init__(
        self,
        settings: GatewaySettings,
        ensemble: Ensemble,
        database: GatewayDatabase,
        health: Health,
        stack: ExitStack,
        *,
        site: LoadedSite,
        referrals_today: int,
        context: Callable[[], TriageContext],
        publish: Callable[[list[IncidentWithRows]], None],
    ) -> None:
        self._settings, self._ensemble, self._database = settings, ensemble, database
        self._health, self._context, self._publish = health, context, publish
        self.learned = LearnedState(settings, ensemble, database, health)
        limits, naming = settings.limits, self.learned.naming
        self.sources: list[FlowSource] = []
        for each in settings.input:
            source = (
                LogSource(each, database, health, naming)
                if each.log
                else InterfaceSource(each, limits, health, naming)
            )
            self.sources.append(stack.enter_context(closing(source)))
        self._submitted = stack.enter_context(closing(SubmittedSource(limits, health, naming)))
        self.sources.append(self._submitted)
        rings = [each.fileno() for each in self.sources if isinstance(each, InterfaceSource)]
        self.thread = SocketWorker("detect", self.step, health, rings)
        self.triage = Triage(
            settings,
            site=site,
            explanations=limits.explanations,
            most_open=limits.open_incidents,
            referrals_today=referrals_today,
            live=True,
        )
        period_s = settings.learning.period_s
        self.sample = Sample(database, flows=limits.sample_flows, period_s=period_s)
        self.observe: Callable[[Cells], None] | None = None
        self.stepped_at = self._ticked_at = self._scored_at = time.monotonic()
        self.inference_us, self._store_kept_up_at = 0.0, self.stepped_at
        self._requests: deque[tuple[Callable[[Baseline], Any], Future[Any]]] = deque()
        self._rank_devices(settings)
        self.devices = ensemble.baseline.count_active()

    def offer(self, record: RecordLike) -> bool:
        """As `SubmittedSource.offer`."""
        taken = self._submitted.offer(record)
        self.thread.wake()
        return taken

    def with_baseline(self, use: Callable[[Baseline], T]) -> T:
        """Call `use` on the detection thread, between batches, and wait for the result."""
        result: Future[T] = Future()
        self._requests.append((use, result))
        self.thread.wake()
        if not wait([result], _REQUEST_WAIT_S).done and result.cancel():
            raise FedwardError("detection is busy or stopping: try again")
        return result.result()

    def encoded_baseline(self) -> bytes:
        return self.with_baseline(encode_baseline)

    def change_device(self, word: str, change: DeviceChange) -> str:
        """Forget a device or learn it afresh, and save that."""

        def apply(baseline: Baseline) -> str:
            done = change_device(baseline, self.triage.site.directory, word, change)
            self.learned.save_baseline(self.triage.counts.flows, always=True)
            return done

        return self.with_baseline(apply)

    def step(self) -> float:
        """Take one batch from each source. Returns how long the next step may wait."""
        now = self.stepped_at = time.monotonic()
        self.follow_context()
        self._serve_requests()
        if now - self._ticked_at >= _TICK_S:
            self._tick(now)
        ready = [source for source in self.sources if not self._must_wait(source)]
        for source in ready:
            self._process(source, source.poll())
        if any(source.busy for source in ready):
            return 0
        return _POLL_S if len(self.sources) > 1 else _TICK_S

    def finish(self) -> None:
        """Score the flows that are still queued, and close every incident."""
        self.follow_context()
        for source in self.sources:
            self._process(source, source.poll(final=True))
            while source.busy:
                self._process(source, source.poll(final=True))
            source.save_position(self._database)
        self._publish(self.triage.take_announcements(self._ensemble) + self.triage.close_all())
        self.sample.tick(final=True)
        self.learned.tick(self.triage.counts.flows, final=True)

    def follow_context(self) -> None:
        """Apply the latest settings and answers. What an undo changes in the baseline is saved."""
        self.triage.use(self._context())
        if retracted := self.triage.prepare(self._ensemble.baseline):
            self.learned.save_baseline(self.triage.counts.flows, always=True)
            message = f"a withdrawn answer takes {counted(retracted, 'behaviour')} off the baseline"
            self._health.notify("devices", message)

    def _serve_requests(self) -> None:
        while self._requests:
            use, result = self._requests.popleft()
            if result.set_running_or_notify_cancel():
                try:
                    self._ensemble.baseline.observer.catch_up(self._ensemble.baseline.clock)
                    result.set_result(use(self._ensemble.baseline))
                except Exception as error:
                    result.set_exception(error)

    def _process(self, source: FlowSource, batch: Batch | None) -> None:
        if not batch:
            return
        reports, failures = [], 0
        parts = list(chunks(batch, self._settings.limits.batch_flows))[::-1]
        while parts:
            part = parts.pop()
            try:
                reports += self._detect(part)
            except Exception as error:
                # Halving finds the flow that causes it, so that the others are still scored.
                failures, count = failures + 1, len(part["ts"])
                if count > 1 and failures < _MAX_FAILURES:
                    parts += select(part, slice(count // 2, None)), select(part, slice(count // 2))
                else:
                    message = f"flows from {source.name} could not be scored: {error!r}"
                    self._health.count_loss("fault", message, count)
        # Saved together, so that after a crash a log's incidents are neither lost nor repeated.
        with self._database.atomic:
            self._publish(reports)
            source.save_position(self._database)

    def _detect(self, part: Batch) -> list[IncidentWithRows]:
        began, self._scored_at = time.thread_time(), time.monotonic()
        scores = self._ensemble.score(part)
        each_us = 1e6 * (time.thread_time() - began) / len(scores.p)
        self.inference_us += (each_us - self.inference_us) * (0.1 if self.inference_us else 1)
        self.triage.use(self._context())
        reports = self.triage.take(part, scores)
        try:
            self.sample.add(part | {"action": self.triage.actions}, scores.cells)
            if self.observe:
                self.observe(scores.first_cells)
        except Exception as error:
            self._health.count_loss("fault", f"flows could not be sampled: {error!r}")
        return reports

    def _tick(self, now: float) -> None:
        elapsed, self._ticked_at = now - self._ticked_at, now
        self._publish(self.triage.elapse(elapsed))
        if now - self._scored_at >= _ANNOUNCEMENTS_WAIT_S:
            self._publish(self.triage.take_announcements(self._ensemble))
        notices, self.triage.notices = self.triage.notices, []
        for notice in notices:
            if notice.count:
                self._health.count_loss(notice.kind, notice.message, notice.count)
            else:
                self._health.notify(notice.kind, notice.message, notice.severity)
        self.devices = self._ensemble.baseline.count_active()
        self.sample.tick()
        self._health.tick()
        self._check_store()
        if now - self._ranked_at >= _RANK_S:
            self._rank_devices(self._context().policy)
        for source in self.sources:
            if self._must_wait(source):
                continue
            if source is not self._submitted or source.flows or len(self.sources) == 1:
                source.check(60 * self._settings.silence_minutes)
        self.learned.tick(self.triage.counts.flows)

    def _rank_devices(self, policy: SitePolicy) -> None:
        """In an overload, unknown sources' flows are shed first, and costly devices' last."""
        known = (each for device in self._ensemble.baseline.devices() for each in device.addresses)
        room = dict.fromkeys(known, _KNOWN_ROOM)
        for device in policy.device:
            is_costly = device.criticality in ("high", "critical")
            keys = map(spelling, filter(None, (device.address, device.mac, device.id)))
            room |= dict.fromkeys(keys, _COSTLY_ROOM if is_costly else _KNOWN_ROOM)
        self._submitted.extra_room, self._ranked_at = room, time.monotonic()

    def _must_wait(self, source: FlowSource) -> bool:
        return source.can_wait and self._database.is_behind

    def _check_store(self) -> None:
        if not self._database.is_behind:
            self._store_kept_up_at = self._ticked_at
            self._health.clear_alarm("backlog")
        elif self._ticked_at - self._store_kept_up_at > _STORE_LAG_S:
            message = (
                "events cannot be saved: logs are not read until they can, and other inputs'"
                " events may be missing from the audit log"
            )
            self._health.raise_alarm("backlog", message)
