"""A whole gateway, to embed in firmware or to run as `fedward gateway`."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import msgspec

from edge_sdk.errors import FedwardError, InputError
from edge_sdk.flows.flow import Flow, FlowLike, parse_flow
from edge_sdk.gateway import requests
from edge_sdk.gateway.audit_log import AuditLog, own_identity
from edge_sdk.gateway.control_socket import ControlSocket
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.detection_loop import DetectionLoop
from edge_sdk.gateway.inputs import open_source
from edge_sdk.gateway.local_network import leases_in, own_traffic
from edge_sdk.gateway.model_store import ModelStore
from edge_sdk.gateway.requests import GatewayStatus
from edge_sdk.gateway.review_queue import ReviewQueue
from edge_sdk.gateway.settings import MB, GatewaySettings, load_settings
from edge_sdk.gateway.sink_feeder import SinkFeeder
from edge_sdk.gateway.trainer import Trainer
from edge_sdk.incidents.events import Incident, Notice
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.triage import IncidentWithRows
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import load_identity
from edge_sdk.service.workers import Forwarder, Worker
from edge_sdk.sinks.outlets import open_outlet
from edge_sdk.storage import lock_folder

if TYPE_CHECKING:
    from edge_sdk.gateway.membership import Membership
    from edge_sdk.gateway.sharing import Sharer

__all__ = ["Gateway", "Incident", "Notice"]

_SAVE_S = 1800
_CHECKPOINT_S = 3600
_LOOK_AROUND_S = 30


class Gateway:
    """Watches its inputs and submitted flows for as long as its `with` block lasts.

    Detection never waits for the disk, a sink, a callback, the broker or training. Leaving the
    block scores what was submitted, closes the open incidents, and stops every thread.

    Args:
        on_incident: Called as each incident opens, is updated and closes.
        on_notice: Called with what the gateway says about itself. Both are called on one thread
            of their own, in order.

    Raises:
        InputError: On entering: an input, a key or the state folder cannot be used.
        BundleError: On entering: `model` cannot be used, and there is no other detector.
    """

    def __init__(
        self,
        settings: GatewaySettings,
        *,
        on_incident: Callable[[Incident], object] | None = None,
        on_notice: Callable[[Notice], object] | None = None,
    ) -> None:
        self.settings = settings
        self._on_incident, self._on_notice = on_incident, on_notice
        self._running = False

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str],
        *,
        on_incident: Callable[[Incident], object] | None = None,
        on_notice: Callable[[Notice], object] | None = None,
    ) -> "Gateway":
        """A gateway with the settings of a TOML file. A wrong one raises `InputError`."""
        return cls(load_settings(path), on_incident=on_incident, on_notice=on_notice)

    def __enter__(self) -> "Gateway":
        with ExitStack() as stack:
            stack.enter_context(lock_folder(self.settings.state))
            self._assemble(stack)
            self._start(stack)
            self._stack, self._running = stack.pop_all(), True
        return self

    def __exit__(self, *_: object) -> None:
        self._running = False
        self._stack.close()

    def submit(self, flow: FlowLike) -> bool:
        """Queue a flow: a `Flow`, a dict or a JSON line. It returns at once, from any thread.

        Returns:
            False if the queue is full. The flow is then shed, which is counted and reported.

        Raises:
            InputError: A field is missing, of the wrong type or out of range.
        """
        self._demand_running()
        return self._offer(parse_flow(flow))

    def status(self) -> GatewayStatus:
        self._demand_running()
        return self._status()

    @property
    def stalled_s(self) -> float:
        """Seconds since detection last made progress, for a watchdog. Normally under two."""
        return time.monotonic() - self._watch.stepped_at

    def _assemble(self, stack: ExitStack) -> None:
        settings, fleet = self.settings, self.settings.fleet
        health = self._health = Health()
        self._started_at = self._checkpoint_at = time.monotonic()
        store = self._store = GatewayDatabase(settings.state, settings.limits, health)
        stack.callback(store.close)
        own = own_identity(settings.state, health)
        member = load_identity(fleet.keys, "gateway") if fleet else None
        self._record = AuditLog(store, member or own, settings.name, health)
        self._shelf = ModelStore(settings, member.authority if member else None, own, health)
        self._desk = ReviewQueue(store, self._answered)
        sensors = [
            stack.enter_context(closing(open_source(each, store, health)))
            for each in settings.input
        ]
        self._watch = DetectionLoop(
            settings, sensors, self._shelf.panel, store, health, self._publish
        )
        self._detector = Worker("detect", self._detect, health)
        self._keeper = Worker("store", self._save, health)
        self._callbacks = Forwarder("callback", self._call_back, health)
        self._door = ControlSocket(settings.socket_path, self._offer, self._serve, health)
        most_bytes = int(settings.limits.store_mb * MB / 2)
        self._spoolers = [
            SinkFeeder(
                str(sink), open_outlet(sink, most_bytes=most_bytes), self._record, store, health
            )
            for sink in settings.sinks
        ]
        self._own_traffic: list[Rule] = []
        self._trainer = Trainer(
            settings, store, self._watch.sample, self._desk, self._shelf, health
        )
        self._membership: Membership | None = None
        self._terms: object = None
        self._readers: list[SinkFeeder | Sharer] = [*self._spoolers]
        # Before the fleet is joined, so that these count as recorded under the last run's sharing.
        left_open, self._watch.triage.referrals_today = self._desk.resume()
        self._announce(*left_open)
        if member:
            from edge_sdk.gateway import membership  # megabytes that a lone gateway does without

            parts = (store, self._shelf, self._watch, self._trainer, self._record, self._desk)
            self._membership = membership.Membership(settings, member, *parts, health)
            if sharer := self._membership.sharer:
                self._readers.append(sharer)

    def _start(self, stack: ExitStack) -> None:
        """They stop in the opposite order, so that each is there for the last words of the next."""
        health = self._health
        stack.callback(self._store.commit)
        for worker in (*self._spoolers, self._callbacks):
            stack.enter_context(worker)
        stack.callback(self._sign_off)
        stack.enter_context(self._keeper)
        stack.enter_context(self._door)
        health.notify("started", "the gateway has started")
        health.announce_to(self._announce)
        self._apply_rules()
        self._follow_terms()  # before the learner starts, which personalises by the costs
        if self.settings.leases:
            self._read_leases()
        stack.callback(self._watch.finish)
        stack.enter_context(self._detector)
        stack.enter_context(Worker("surroundings", self._look_around, health))
        stack.enter_context(self._trainer.learner)
        if self._membership:
            stack.enter_context(self._membership)
        stack.callback(self._trainer.stop)

    def _sign_off(self) -> None:
        self._health.tick(final=True)
        self._health.notify("stopped", "the gateway has stopped")
        if checkpoint := self._record.checkpoint():
            self._announce(checkpoint)

    def _demand_running(self) -> None:
        if not self._running:
            raise FedwardError("the gateway is not running: use it inside its `with` block")

    def _detect(self) -> float:
        self._follow_terms()
        return self._watch.step()

    def _follow_terms(self) -> None:
        if not self._membership or (terms := self._membership.terms) is self._terms:
            return
        self._terms = terms
        if (new := self.settings.under(terms)) != self._trainer.settings:
            self._watch.triage.decide_by(new)
            self._trainer.settings = new
            whose = "the fleet's" if terms else "its own"
            costs = f"a miss costs {new.costs.miss / new.costs.false_alarm:g} false alarms"
            budget = f"at most {new.referrals_a_day:,} incidents are referred a day"
            self._health.notify("terms", f"by {whose} terms, {costs}, and {budget}")

    def _offer(self, flow: Flow) -> bool:
        taken = self._watch.submitted.offer(flow)
        self._detector.wake()
        return taken

    def _publish(self, findings: list[IncidentWithRows]) -> None:
        with self._store.together:
            for finding in findings:
                self._desk.file(finding)
            self._announce(*(finding.incident for finding in findings))

    def _announce(self, *subjects: Incident | Notice) -> None:
        if not subjects:
            return
        for subject in subjects:
            if self._on_incident if isinstance(subject, Incident) else self._on_notice:
                self._callbacks.send(subject)
            self._door.broadcast(subject)
        self._record.append(*subjects)
        for worker in (*self._readers, self._keeper):
            worker.wake()

    def _call_back(self, subject: Incident | Notice) -> None:
        if isinstance(subject, Incident) and self._on_incident:
            self._on_incident(subject)
        elif isinstance(subject, Notice) and self._on_notice:
            self._on_notice(subject)

    def _save(self) -> float:
        """Events are saved at once. All else can wait, to spare the flash."""
        saved = self._store.commit()
        if time.monotonic() - self._checkpoint_at >= _CHECKPOINT_S:
            self._checkpoint_at = time.monotonic()
            if checkpoint := self._record.checkpoint():
                self._announce(checkpoint)
        return _SAVE_S if saved else 5

    def _look_around(self) -> float:
        servers = [sink.server[1:] for sink in self.settings.sinks if sink.syslog]
        if self._membership:
            servers += self._membership.servers
        # Kept through an outage of the name server, when the gateway's retries look worst.
        self._own_traffic = list(dict.fromkeys([*own_traffic(servers), *self._own_traffic]))[:64]
        self._apply_rules()
        self._read_leases()
        return _LOOK_AROUND_S

    def _read_leases(self) -> None:
        path = self.settings.leases
        if path and (leases := leases_in(path, self._health)) is not None:
            self._watch.triage.directory.leases = leases

    def _apply_rules(self) -> None:
        triage = self._watch.triage
        with self._store.together:
            triage.allowed = [*self._own_traffic, *self._desk.allowed]
            triage.confirmed = self._desk.confirmed

    def _answered(self, notice: Notice) -> None:
        self._apply_rules()
        self._announce(notice)

    def _serve(self, untrusted: dict[str, Any], user: str) -> object:
        try:
            request: requests.Request = msgspec.convert(untrusted, requests.Request)
        except msgspec.ValidationError as error:
            raise InputError(f"not a request: {error}") from None

        def signed(name: str) -> str:
            return f"{name[:200]} (as {user})" if name and name != user else user

        match request:
            case requests.AskStatus():
                return self._status()
            case requests.AskAudit():
                return self._record.verify()
            case requests.AskCases(answered, most):
                cases = self._desk.cases(answered=answered, most=most)
            case requests.AskCase(id_):
                cases = [self._desk.case(id_)]
            case requests.GiveAnswer(id_, answer):
                answer = msgspec.structs.replace(answer, by=signed(answer.by))
                cases = [self._desk.answer(id_, answer)]
            case requests.Undo(id_, by):
                cases = [self._desk.undo(id_, signed(by))]
        return {"type": "cases", "cases": cases}

    def _status(self) -> GatewayStatus:
        watch, counts = self._watch, self._watch.triage.counts
        return GatewayStatus(
            name=self.settings.name,
            problems=self._health.problems,
            uptime_s=round(time.monotonic() - self._started_at),
            detectors=self._shelf.numbers,
            inputs={source.name: source.flows for source in watch.sources},
            flows=counts.flows,
            flagged=counts.flagged,
            incidents=counts.incidents,
            open_incidents=watch.triage.open,
            referrals_over_budget=counts.referrals_over_budget,
            suppressed=dict(counts.suppressed),
            lost={kind: count for kind, count in dict(self._health.lost).items() if count},
            sinks={reader.name: reader.behind for reader in self._readers},
            inference_us=round(watch.inference_us, 2),
            watched_hours=round(watch.sample.watched_s / 3600, 2),
            fleet=self._membership.standing if self._membership else "none",
            refused=self._membership.refused if self._membership else {},
        )
