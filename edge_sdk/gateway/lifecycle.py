"""Assembles, starts and stops a gateway, embedded in firmware or run as `fedward gateway`."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING

from msgspec.structs import replace

from edge_sdk.errors import FedwardError, InputError
from edge_sdk.flows.submitted import RecordLike
from edge_sdk.gateway import control_socket
from edge_sdk.gateway.audit_log import AuditLog, own_identity
from edge_sdk.gateway.control_socket import ControlSocket
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.detection_loop import DetectionLoop
from edge_sdk.gateway.event_delivery import EventFanOut
from edge_sdk.gateway.local_network import LocalNetwork
from edge_sdk.gateway.model_store import ModelStore
from edge_sdk.gateway.review_queue import ReviewQueue
from edge_sdk.gateway.status import GatewayStatus
from edge_sdk.gateway.trainer import Trainer
from edge_sdk.incidents.events import Incident, Notice
from edge_sdk.incidents.reporter import IncidentWithRows
from edge_sdk.incidents.rulings import withdrawn
from edge_sdk.incidents.triage import TriageContext
from edge_sdk.service.gateway_settings import GatewaySettings, load_settings
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import load_identity
from edge_sdk.storage import lock_folder
from edge_sdk.text import counted

if TYPE_CHECKING:
    from edge_sdk.gateway.membership import Membership


class Gateway:
    """Watches its inputs and submitted flows for as long as its `with` block lasts.

    Detection never waits for the disk, a sink, a callback, the broker or training. Leaving the
    block scores what was submitted, closes the open incidents, and stops every thread.

    Args:
        on_incident: Called as each incident opens, is updated and closes.
        on_notice: Called with each notice about the gateway itself. Both are called in order,
            on one dedicated thread.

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
        self._callbacks = {Incident: on_incident, Notice: on_notice}
        self._path: Path | None = None
        self._running, self._submitting, self._reloading = False, RLock(), RLock()

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str],
        *,
        on_incident: Callable[[Incident], object] | None = None,
        on_notice: Callable[[Notice], object] | None = None,
    ) -> "Gateway":
        """A gateway with the settings of a TOML file. A wrong one raises `InputError`."""
        gateway = cls(load_settings(path), on_incident=on_incident, on_notice=on_notice)
        gateway._path = Path(path).absolute()
        return gateway

    def __enter__(self) -> "Gateway":
        with ExitStack() as stack:
            stack.enter_context(lock_folder(self.settings.state))
            parts: set[str] = set()
            stack.callback(self._release, parts)
            before = set(vars(self))
            self._assemble(stack)
            parts |= vars(self).keys() - before
            self._start(stack)
            self._stack, self._running = stack.pop_all(), True
        return self

    def __exit__(self, *_: object) -> None:
        with self._reloading, self._submitting:
            self._running = False
        self._stack.close()

    def submit(self, flow: RecordLike) -> bool:
        """Queue a flow: a `Flow`, a dict or a JSON line. It returns at once, from any thread.

        It takes a `LookUp` or an `Announcement` in the same ways, with its `type` in JSON.

        Returns:
            False if the queue is full. The flow is then shed, which is counted and reported.

        Raises:
            InputError: A field is missing, of the wrong type or out of range.
        """
        with self._submitting:  # so that a flow that is taken is also scored before the stop
            self._require_running()
            return self._detection.offer(flow)

    def reload(self) -> list[str]:
        """Read the settings file again, and apply its devices, rules, costs and sinks.

        Returns:
            The keys that have changed too, but need a restart.

        Raises:
            InputError: The file is wrong. The old settings stay in force.
        """
        with self._reloading:
            self._require_running()
            if not self._path:
                raise FedwardError("the gateway has no file to reload: make it with `from_config`")
            # Until the running settings equal the file's, that is a problem in `status`.
            health = self._health
            try:
                settings, waiting = self.settings.reloaded(load_settings(self._path))
                self._network.follow(settings)
            except InputError as error:
                health.raise_alarm("settings", f"the old settings stay in force: {error}")
                raise
            health.clear_alarm("settings")
            devices, sinks = len(settings.device), len(settings.sinks)
            contents = f"{counted(devices, 'device')} and {counted(sinks, 'sink')}"
            health.notify("reloaded", f"{self._path} was reloaded, with {contents}")
            if waiting:
                message = f"a restart is needed to change {', '.join(waiting)}"
                health.raise_alarm("settings", message)
            self.settings = settings
            self._events.use_sinks(settings)
            return waiting

    def status(self) -> GatewayStatus:
        self._require_running()
        return self._status()

    @property
    def stalled_s(self) -> float:
        """Seconds since detection last made progress, for a watchdog. Normally under two."""
        return time.monotonic() - self._detection.stepped_at if self._running else 0

    def _assemble(self, stack: ExitStack) -> None:
        settings, fleet = self.settings, self.settings.fleet
        self._early_notices: list[Notice] | None = []
        health = self._health = Health(self._publish_notice)
        self._started_at, self._effective_settings = time.monotonic(), settings
        database = self._database = GatewayDatabase(settings.state, settings.limits, health)
        stack.callback(database.close)
        own = own_identity(settings.state, health)
        member = load_identity(fleet.keys, "gateway") if fleet else None
        audit_log = self._audit_log = AuditLog(database, member or own, settings.name, health)
        models = self._models = ModelStore(settings, settings.load_authority(), own, health)
        self._events = EventFanOut(settings, audit_log, self._callbacks)
        review_queue = self._review_queue = ReviewQueue(database, self._events.publish)
        network = self._network = LocalNetwork(settings, health)
        # Before the fleet is joined, so that these are shared at the last run's sharing level.
        left_open, referrals_today = review_queue.resume()
        self._events.publish(*left_open)
        detection = self._detection = DetectionLoop(
            settings,
            models.ensemble,
            database,
            health,
            stack,
            site=network.site,
            referrals_today=referrals_today,
            context=self._triage_context,
            publish=self._publish_incidents,
        )
        trainer = self._trainer = Trainer(
            lambda: self._effective_settings, database, detection, review_queue, models, health
        )
        self._membership: Membership | None = None
        self._followed: tuple[object, object] = settings, None
        if member:
            from edge_sdk.gateway import membership  # megabytes that only a fleet member needs

            self._membership = membership.Membership(
                settings, member, models, detection, trainer, audit_log, review_queue, network
            )
            if self._membership.sharer:
                self._events.readers.append(self._membership.sharer)

    def _start(self, stack: ExitStack) -> None:
        """Threads stop in reverse order, so final events still reach the sinks."""
        health, events = self._health, self._events
        events.start(stack)
        # The socket outlasts detection, so that subscribers see the incidents close. Any flows
        # that it reads meanwhile are scored once it has stopped.
        stack.callback(self._detection.finish)
        path, offer = self.settings.socket_path, self._detection.offer
        ControlSocket(path, offer, self._serve, events.subscribers, health).start(stack)
        health.notify("started", "the gateway has started")
        early, self._early_notices = self._early_notices or [], None
        events.publish(*early)
        self._follow_terms()  # before the learner starts, since it personalises by the costs
        self._network.load_leases()
        if self._membership:
            self._membership.follow_settings()
        stack.callback(self._detection.finish)
        stack.enter_context(self._detection.thread)
        stack.enter_context(self._network.refresher)
        stack.enter_context(self._trainer.learner)
        if self._membership:
            self._membership.start(stack)
        stack.callback(self._trainer.stop)

    def _release(self, parts: set[str]) -> None:
        """The parts refer back to the gateway, so keeping them would leave a reference cycle."""
        if parts:
            self._health.publish = lambda _: None
        for name in parts:
            delattr(self, name)

    def _require_running(self) -> None:
        if not self._running:
            raise FedwardError("the gateway is not running: use it inside its `with` block")

    def _triage_context(self) -> TriageContext:
        """Called on the detection thread, between batches. Each part has one writer."""
        self._follow_terms()
        network, rulings = self._network, self._review_queue.rulings
        return TriageContext(
            self._effective_settings, network.own_traffic, rulings, network.leases, network.site
        )

    def _follow_terms(self) -> None:
        settings, terms = self.settings, self._membership.terms if self._membership else None
        if self._followed[0] is settings and self._followed[1] is terms:
            return
        old, new = self._effective_settings, settings.under(terms)
        self._effective_settings, self._followed = new, (settings, terms)
        if (new.costs, new.referrals_a_day) != (old.costs, old.referrals_a_day):
            whose = "the fleet's" if terms and settings.left_to_fleet else "its own"
            costs = f"a miss costs {new.costs.miss / new.costs.false_alarm:g} false alarms"
            budget = f"{new.referrals_a_day:,} referrals per day come first in review"
            self._health.notify("terms", f"by {whose} terms, {costs}, and {budget}")

    def _publish_incidents(self, reports: list[IncidentWithRows]) -> None:
        with self._database.atomic:
            for report in reports:
                self._review_queue.add(report)
                self._events.publish(report.incident)

    def _publish_notice(self, notice: Notice) -> None:
        """Notices are held until the gateway has started, since the first precede the audit log."""
        if (early := self._early_notices) is None:
            self._events.publish(notice)
        else:
            early.append(notice)

    def _serve(self, request: control_socket.Request, user: str) -> object:
        def signed(name: str) -> str:
            return f"{name[:200]} (as {user})" if name and name != user else user

        rulings = self._review_queue.rulings
        match request:
            case control_socket.AskStatus():
                return self._status()
            case control_socket.AskAudit():
                return self._audit_log.verify()
            case control_socket.AskBaseline():
                return {"type": "baseline", "baseline": self._detection.encoded_baseline()}
            case control_socket.ChangeDevice(change, device):
                done = self._detection.change_device(device, change)
                self._health.notify("devices", f"{user}: {done}")
                return {"type": "device", "message": done}
            case control_socket.AskCases(answered, most, only):
                budget = self._effective_settings.referrals_a_day
                cases = self._review_queue.cases(
                    answered=answered, most=most, only=only, referrals_a_day=budget
                )
            case control_socket.AskCase(id_):
                cases = [self._review_queue.case(id_)]
            case control_socket.GiveAnswer(id_, answer, scope):
                answer = replace(answer, by=signed(answer.by))
                cases = [self._review_queue.answer(id_, answer, scope)]
            case control_socket.Undo(id_, by):
                cases = [self._review_queue.undo(id_, signed(by))]
        if withdrawn(rulings, self._review_queue.rulings):
            # Else a kill after the reply would leave the behaviour known, and never reported.
            with suppress(FedwardError):
                self._detection.with_baseline(lambda _: self._detection.follow_context())
            self._database.commit()
        return {"type": "cases", "cases": cases}

    def _status(self) -> GatewayStatus:
        detection, counts = self._detection, self._detection.triage.counts
        return GatewayStatus(
            name=self.settings.name,
            problems=self._health.problems,
            uptime_s=round(time.monotonic() - self._started_at),
            detectors=self._models.numbers,
            inputs={source.name: source.flows for source in detection.sources},
            feeds={source.name: source.summary.snapshot() for source in detection.sources},
            flows=counts.flows,
            flagged=counts.flagged,
            incidents=counts.incidents,
            open_incidents=detection.triage.open,
            referrals_over_budget=counts.referrals_over_budget,
            suppressed=dict(counts.suppressed),
            lost={kind: count for kind, count in dict(self._health.lost).items() if count},
            sinks={reader.name: reader.behind for reader in self._events.readers},
            inference_us=round(detection.inference_us, 2),
            watched_hours=round(detection.sample.watched_s / 3600, 2),
            fleet=self._membership.connection_state if self._membership else "none",
            refused=self._membership.refused if self._membership else {},
            fleet_settings=self._network.fleet_settings,
        )
