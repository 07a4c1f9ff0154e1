"""Connects a gateway to its fleet: tasks, releases and heartbeats. Detection never waits for it."""

import threading
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from edge_sdk.devices.sketch import SKETCH
from edge_sdk.devices.stored import decode_baseline
from edge_sdk.errors import BundleError, FedwardError, InputError, PinnedError
from edge_sdk.gateway.audit_log import AuditLog
from edge_sdk.gateway.detection_loop import DetectionLoop
from edge_sdk.gateway.device_types import DeviceTypes
from edge_sdk.gateway.inventory_sharing import TERMS_KEY, WITHDRAWAL, InventorySharer
from edge_sdk.gateway.link_budget import LinkBudget
from edge_sdk.gateway.local_network import ALARM, LocalNetwork
from edge_sdk.gateway.model_store import ModelStore
from edge_sdk.gateway.review_queue import ReviewQueue
from edge_sdk.gateway.sample import unpack_runs
from edge_sdk.gateway.state_folder import FLEET_SETTINGS, FLEET_STATE
from edge_sdk.gateway.trainer import Trainer
from edge_sdk.incidents.inventory import InventoryEntry, inventory
from edge_sdk.learn.observation import Unobserved
from edge_sdk.mqtt.broker import broker_of
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.messages import LABELS, HeartbeatStatus, IncidentReport, Terms
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.service.gateway_settings import GatewaySettings
from edge_sdk.service.key_files import load_fleet_secret, load_revocations, load_sharing
from edge_sdk.service.workers import Worker
from edge_sdk.storage import FileStore
from edge_sdk.trust.identity import Identity

if TYPE_CHECKING:
    from edge_sdk.gateway.sharing import Sharer

_GRACE_S = 60  # seconds offline before an alarm
_UNANSWERED = (
    "the coordinator does not answer: it is down or runs another version, or this gateway's key is"
    " revoked, or its invite had expired or been used"
)
_TRIAL_RUNS = 2
_LABEL_MARKS = 2**24  # so that the largest group's sum fits in 31 bits


class Membership:
    """Raises `InputError` if the broker's address, or a TLS or key file, cannot be used."""

    def __init__(
        self,
        settings: GatewaySettings,
        identity: Identity,
        models: ModelStore,
        detection: DetectionLoop,
        trainer: Trainer,
        audit_log: AuditLog,
        review_queue: ReviewQueue,
        network: LocalNetwork,
    ) -> None:
        assert settings.fleet
        fleet, database, health = settings.fleet, audit_log.database, audit_log.health
        self._fleet, self._network = fleet, network
        self._limits, self._database, self._models = settings.limits, database, models
        self._detection, self._trainer, self._health = detection, trainer, health
        self._link_budget = LinkBudget(settings.limits, database)
        broker = broker_of(fleet.broker, fleet.keys, identity, **fleet.tls_files)
        network.brokers = [(address.host, address.port) for address in broker.addresses]
        self._unobserved = Unobserved(min_rows=fleet.min_rows, epsilon=fleet.epsilon)
        detection.observe = self._unobserved.add
        self._online_at = time.monotonic()
        self._status_lock = threading.Lock()  # so that an older status never replaces a newer one
        self._participant: Participant | None = None
        self._reporter = Worker("fleet", self._report, health)
        settings_store = FileStore(settings.state / FLEET_SETTINGS) if fleet.settings else None
        path = settings.state / FLEET_STATE
        try:
            self._participant = Participant(
                identity,
                broker,
                work=self._work,
                on_release=self._install,
                on_answers=lambda: self.sharer.fetch_answers() if self.sharer else None,
                min_cohort=fleet.min_cohort,
                store=FileStore(path),
                release=models.release,
                heartbeat_s=self._link_budget.heartbeat_s,
                settings_store=settings_store,
                affords_settings=self._link_budget.affords_settings,
                on_settings=self._reporter.wake,
            )
        except (InputError, OSError) as error:
            # Resetting the file would lose revocations and evidence of a rewritten ledger.
            advice = "the gateway stays out of the fleet until that file is deleted"
            health.raise_alarm("damaged state", f"{path}: {error}; {advice}", of=path.name)

        self._certified_secret = load_fleet_secret(fleet.keys)
        self._device_types = DeviceTypes(fleet, self._fleet_secret, models, detection)
        self._device_types.apply_release()
        level = fleet.share or load_sharing(fleet.keys)
        # Events recorded at another sharing level, or in another fleet, are not sent.
        if database.value("sharing") != (terms := f"{level} {identity.authority.hex()}"):
            database.put("state", "sharing", terms)
            database.put("state", "shared", audit_log.size)
        if fleet.share_inventory and level == "counts":
            advice = "`share_inventory` needs `share` to be `pseudonymous` or `full`"
            health.raise_alarm("inventory", f"the inventory is not shared: {advice}")
        self.sharer: Sharer | None = None
        if self._participant and level != "counts":
            from edge_sdk.gateway import pseudonyms, sharing

            tokens = pseudonyms.Pseudonyms(identity.keys.secret, self._fleet_secret)
            devices = None
            if fleet.share_inventory or database.value(TERMS_KEY):
                entries = self._inventory if fleet.share_inventory else None
                devices = InventorySharer(
                    level, terms, entries, tokens, self._link_budget, database, health
                )
            self.sharer = sharing.Sharer(
                level, tokens, self._participant, audit_log, review_queue, devices
            )

    def start(self, stack: ExitStack) -> None:
        if self._participant:
            self._update_heartbeat()  # so that the first heartbeat is already accurate
            stack.enter_context(self._participant)
            stack.enter_context(self._reporter)
        if self.sharer:
            stack.enter_context(self.sharer)
        elif self._participant and self._database.value(TERMS_KEY):
            receipt = self._participant.share(IncidentReport(inventory=WITHDRAWAL))
            receipt.add_done_callback(lambda _: self._database.put("state", TERMS_KEY))

    def follow_settings(self) -> None:
        """Put the fleet's settings that have arrived into force."""
        if download := self._participant and self._participant.settings:
            self._network.follow_fleet(download.content)
            if cause := download.waiting:
                message = f"the fleet's latest settings are not fetched: {cause}"
                self._health.raise_alarm(ALARM, message, of="download")
            else:
                self._health.clear_alarm(ALARM, of="download")

    @property
    def connection_state(self) -> str:
        return "online" if self._participant and self._participant.online else "offline"

    @property
    def terms(self) -> Terms | None:
        return self._participant.terms if self._participant else None

    @property
    def refused(self) -> dict[str, int]:
        return dict(self._participant.refused.items()) if self._participant else {}

    def _inventory(self) -> list[InventoryEntry]:
        """It is made from a copy of the baseline, so that detection waits only for the copying."""
        baseline, site = decode_baseline(self._detection.encoded_baseline()), self._network.site
        site.configure(baseline, self._network.leases)
        return inventory(baseline, site.directory)

    def _fleet_secret(self) -> bytes:
        confirmed = self._participant.fleet_secret if self._participant else b""
        return self._certified_secret or confirmed

    def _work(self, task: Task) -> Contribution | None:
        self._report()
        if not self._link_budget.affords(task):
            raise FedwardError("its monthly link budget is nearly used up")
        if task.kind == SKETCH:
            return self._device_types.marks()
        if task.kind == LABELS:
            return Contribution(np.array([self._trainer.labels_mark() % _LABEL_MARKS]))
        return (self._unobserved.work if task.kind == "observe" else self._trainer.answer)(task)

    def _install(self, bundle: bytes) -> None:
        trial = unpack_runs(self._detection.sample.packed()[-_TRIAL_RUNS:])
        try:
            self._models.install_release(bundle, trial)
        except BundleError as error:
            is_pin = isinstance(error, PinnedError)
            message = f"a release was not installed: {error}"
            self._health.notify("release refused", message, "info" if is_pin else "medium")
            raise
        self._device_types.apply_release()
        self._update_heartbeat()  # or the next heartbeat would still report `no detector`
        self._trainer.learner.wake()  # the new release needs its own personalised copy

    def _report(self) -> float:
        assert self._participant
        participant, health, now = self._participant, self._health, time.monotonic()
        try:
            participant.revoke(load_revocations(self._fleet.keys))
            health.clear_alarm("keys")
        except (FedwardError, OSError) as error:
            health.raise_alarm("keys", str(error))
        self._device_types.apply_release()  # the secret may have come
        self.follow_settings()
        online = participant.online
        problem = participant.fault or ("" if online else _UNANSWERED)
        if online:
            self._online_at = now
        # An alarm is reported only once, so this one needs its own subject to reach the sinks.
        if participant.ledger_rewritten:
            health.raise_alarm("fleet", problem, of="ledger")
        else:
            health.clear_alarm("fleet", of="ledger")
            if not problem:
                health.clear_alarm("fleet")
            elif online or now - self._online_at > _GRACE_S:
                health.raise_alarm("fleet", problem)
        self._update_heartbeat()
        return self._limits.heartbeat_s / 4

    def _update_heartbeat(self) -> None:
        assert self._participant
        participant, health, counts = self._participant, self._health, self._detection.triage.counts
        with self._status_lock:
            # Only the kinds are sent: a problem's text may name a host or a file.
            problems = ", ".join(kind for kind in health.kinds if kind != "fleet")
            self._link_budget.read(participant.link_bytes, time.time())
            figures = self._detection.inference_us, counts.incidents, problems, counts.flows
            declines = self._link_budget.declines + (("trial",) if self._fleet.pin else ())
            outcome = self._network.fleet_settings
            status = HeartbeatStatus(
                *figures,
                declines,
                devices=self._detection.devices,
                settings=outcome.id,
                settings_declined=tuple(outcome.declined),
                training_bytes=self._link_budget.training_bytes,
            )
            participant.report(status)
