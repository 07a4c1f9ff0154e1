"""Turns the inputs' flows into incidents. It waits for no disk, sink or network."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.devices.baseline import Baseline
from edge_sdk.features.grid import Cells
from edge_sdk.flows import Batch
from edge_sdk.flows.batches import chunks, select
from edge_sdk.gateway.baseline_store import BaselineStore
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.inputs import FlowSource, SubmittedSource
from edge_sdk.gateway.name_store import NameStore
from edge_sdk.gateway.sample import Sample
from edge_sdk.incidents.devices import spelling
from edge_sdk.incidents.inventory import DeviceChange, change_device
from edge_sdk.incidents.reporter import IncidentWithRows
from edge_sdk.incidents.site import LoadedSite
from edge_sdk.incidents.triage import SitePolicy, Triage, TriageContext
from edge_sdk.service.gateway_settings import GatewaySettings
from edge_sdk.service.health import Health
from edge_sdk.text import counted

_POLL_S = 0.2
_TICK_S = 1.0
_ANNOUNCEMENTS_WAIT_S = 30  # for the flows of their time, in a quiet feed
_STORE_LAG_S = 3
_MAX_FAILURES = 64
_RANK_S = 30
_KNOWN_ROOM, _COSTLY_ROOM = 0.25, 0.5


class DetectionLoop:
    """Call `step` from one thread.

    Args:
        context: Returns the snapshot for the next batch. It is called on the same thread.
        observe: Called with every batch's cells.

    Attributes:
        stepped_at: When it last made progress, on the monotonic clock.
        baseline_requests: Any thread may append a function of the baseline, and await its result.
        inference_us: The recent time to score a flow, features included.
        devices: How many were seen in the last day.
    """

    def __init__(
        self,
        settings: GatewaySettings,
        sensors: Sequence[FlowSource],
        ensemble: Ensemble,
        database: GatewayDatabase,
        health: Health,
        *,
        name_store: NameStore,
        site: LoadedSite,
        referrals_today: int,
        context: Callable[[], TriageContext],
        publish: Callable[[list[IncidentWithRows]], None],
        observe: Callable[[Cells], None] | None,
    ) -> None:
        limits = settings.limits
        self.submitted = SubmittedSource(
            health,
            name_store.options,
            queue_flows=limits.queue_flows,
            batch_flows=limits.batch_flows,
        )
        self.sources = [*sensors, self.submitted]
        self.triage = Triage(
            settings,
            site=site,
            explanations=limits.explanations,
            most_open=limits.open_incidents,
            referrals_today=referrals_today,
            live=True,
        )
        period_s = 3600 * settings.learning.hours
        self.sample = Sample(database, flows=limits.sample_flows, period_s=period_s)
        self.stepped_at = self._ticked_at = self._scored_at = time.monotonic()
        self.inference_us, self._store_kept_up_at = 0.0, self.stepped_at
        self._settings, self._ensemble, self._database = settings, ensemble, database
        self._health, self._context, self._publish, self._observe = (
            health,
            context,
            publish,
            observe,
        )
        self._name_store = name_store
        self.baseline_requests: deque[tuple[Callable[[Baseline], Any], Future[Any]]] = deque()
        self.baseline_store = BaselineStore(settings, ensemble, database, health)
        self._rank_devices(settings)
        self.devices = ensemble.baseline.count_active()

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
        self.baseline_store.tick(self.triage.counts.flows, final=True)
        self._name_store.tick(self._ensemble.baseline, final=True)

    def follow_context(self) -> None:
        """Apply the latest settings and answers. What an undo changes in the baseline is saved."""
        self.triage.use(self._context())
        if retracted := self.triage.prepare(self._ensemble.baseline):
            self.baseline_store.save_now(self.triage.counts.flows)
            message = f"a withdrawn answer takes {counted(retracted, 'behaviour')} off the baseline"
            self._health.notify("devices", message)

    def change_device(self, word: str, change: DeviceChange) -> str:
        """Forget a device or learn it afresh, and save that."""
        done = change_device(self._ensemble.baseline, self.triage.site.directory, word, change)
        self.baseline_store.save_now(self.triage.counts.flows)
        return done

    def _serve_requests(self) -> None:
        while self.baseline_requests:
            use, result = self.baseline_requests.popleft()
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
            if self._observe:
                self._observe(scores.first_cells)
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
            if source is not self.submitted or source.flows or len(self.sources) == 1:
                source.check(60 * self._settings.silence_minutes)
        self.baseline_store.tick(self.triage.counts.flows)
        self._name_store.tick(self._ensemble.baseline)

    def _rank_devices(self, policy: SitePolicy) -> None:
        """In an overload, unknown sources' flows are shed first, and costly devices' last."""
        known = (each for device in self._ensemble.baseline.devices() for each in device.addresses)
        room = dict.fromkeys(known, _KNOWN_ROOM)
        for device in policy.device:
            is_costly = device.criticality in ("high", "critical")
            keys = map(spelling, filter(None, (device.address, device.mac, device.id)))
            room |= dict.fromkeys(keys, _COSTLY_ROOM if is_costly else _KNOWN_ROOM)
        self.submitted.extra_room, self._ranked_at = room, time.monotonic()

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
