"""A gateway's part in its fleet. Whatever goes wrong here, detection goes on."""

import threading
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from edge_sdk.errors import BundleError, FedwardError, InputError
from edge_sdk.gateway.audit_log import AuditLog
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.detection_loop import DetectionLoop
from edge_sdk.gateway.link_budget import LinkBudget
from edge_sdk.gateway.model_store import PINNED, ModelStore
from edge_sdk.gateway.review_queue import ReviewQueue
from edge_sdk.gateway.sample import unpack_runs
from edge_sdk.gateway.settings import GatewaySettings
from edge_sdk.gateway.state_folder import FLEET_STATE
from edge_sdk.gateway.trainer import Trainer
from edge_sdk.learn.site import Unobserved
from edge_sdk.mqtt.broker import broker_of
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.member_state import REWRITTEN
from edge_sdk.protocol.messages import HeartbeatStatus, Terms
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import load_fleet_secret, load_revocations, load_sharing
from edge_sdk.service.workers import Worker
from edge_sdk.storage import FileStore
from edge_sdk.trust.identity import Identity

if TYPE_CHECKING:
    from edge_sdk.gateway.sharing import Sharer

_GRACE_S = 60  # offline, before that is worth a notice
_UNANSWERED = "the coordinator does not answer: it is down, or this gateway's key is revoked"
_TRIAL_RUNS = 2


class Membership:
    """Raises `InputError` if the broker's address, or a TLS or key file, cannot be used."""

    def __init__(
        self,
        settings: GatewaySettings,
        identity: Identity,
        store: GatewayDatabase,
        shelf: ModelStore,
        watch: DetectionLoop,
        trainer: Trainer,
        record: AuditLog,
        desk: ReviewQueue,
        health: Health,
    ) -> None:
        assert settings.fleet
        fleet = self._fleet = settings.fleet
        self._limits, self._store, self._shelf = settings.limits, store, shelf
        self._watch, self._trainer, self._health = watch, trainer, health
        self._meter = LinkBudget(settings.limits, store)
        broker = broker_of(fleet.broker, fleet.keys, identity, **fleet.tls_files)
        self.servers = [(address.host, address.port) for address in broker.addresses]
        self._unobserved = Unobserved(min_rows=fleet.min_rows, epsilon=fleet.epsilon)
        watch.observe = self._unobserved.add
        self._online_at, self._labels = time.monotonic(), 0
        self._telling = threading.Lock()  # so that older news never replaces newer
        self._participant: Participant | None = None
        path = settings.state / FLEET_STATE
        try:
            self._participant = Participant(
                identity,
                broker,
                work=self._work,
                on_release=self._install,
                min_cohort=fleet.min_cohort,
                store=FileStore(path),
                release=shelf.release,
                heartbeat_s=self._meter.heartbeat_s,
            )
        except (InputError, OSError) as error:
            # Starting afresh unasked would forget revocations and evidence of a rewritten ledger.
            advice = "the gateway stays out of the fleet until that file is deleted"
            health.raise_alarm("damaged state", f"{path}: {error}; {advice}", of=path.name)

        level = fleet.share or load_sharing(fleet.keys)
        # What was recorded under other terms, or in another fleet, was not meant for this one.
        if store.value("sharing") != (terms := f"{level} {identity.authority.hex()}"):
            store.put("state", "sharing", terms)
            store.put("state", "shared", record.size)
        self.sharer: Sharer | None = None
        if self._participant and level != "counts":
            from edge_sdk.gateway import pseudonyms, sharing

            tokens = pseudonyms.Pseudonyms(identity.keys.secret, load_fleet_secret(fleet.keys))
            parts = (self._participant, record, desk, store, health)
            self.sharer = sharing.Sharer(level, tokens, *parts)
            self._participant.on_verdicts = self.sharer.fetch_verdicts

    def __enter__(self) -> "Membership":
        with ExitStack() as stack:
            if self._participant:
                self._note_labels()
                self._tell()  # so that even the first heartbeat is true
                stack.enter_context(self._participant)
                stack.enter_context(Worker("labels", self._note_labels, self._health))
                stack.enter_context(Worker("fleet", self._report, self._health))
            if self.sharer:
                stack.enter_context(self.sharer)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def standing(self) -> str:
        return "online" if self._participant and self._participant.online else "offline"

    @property
    def terms(self) -> Terms | None:
        return self._participant.terms if self._participant else None

    @property
    def refused(self) -> dict[str, int]:
        return dict(self._participant.refused.items()) if self._participant else {}

    def _note_labels(self) -> float:
        self._labels = self._trainer.labels_mark()
        return self._limits.heartbeat_s

    def _work(self, task: Task) -> Contribution | None:
        self._report()
        if not self._meter.affords(task):
            raise FedwardError("it is saving what is left of its link this month")
        return (self._unobserved.work if task.kind == "observe" else self._trainer.answer)(task)

    def _install(self, bundle: bytes) -> None:
        trial = unpack_runs(self._watch.sample.packed()[-_TRIAL_RUNS:])
        try:
            self._shelf.install_release(bundle, trial)
        except BundleError as error:
            message = f"a release was not installed: {error}"
            self._health.notify(
                "release refused", message, "info" if PINNED in message else "medium"
            )
            raise
        self._tell()  # or the news of the release would still say that there is no detector
        self._trainer.learner.wake()  # the last release's personalised copy has just stood down

    def _report(self) -> float:
        assert self._participant
        participant, health, now = self._participant, self._health, time.monotonic()
        try:
            participant.revoke(load_revocations(self._fleet.keys))
            health.clear_alarm("keys")
        except (FedwardError, OSError) as error:
            health.raise_alarm("keys", str(error))
        online = participant.online
        # A pin is the operator's own choice. Only the coordinator needs to hear of it.
        problem = participant.link_problem if PINNED in participant.problem else participant.problem
        problem = problem or ("" if online else _UNANSWERED)
        if online:
            self._online_at = now
        # A standing problem is said only once, and must not keep this one from the sinks.
        if problem == REWRITTEN:
            health.raise_alarm("fleet", problem, of="ledger")
        else:
            health.clear_alarm("fleet", of="ledger")
            if not problem:
                health.clear_alarm("fleet")
            elif online or now - self._online_at > _GRACE_S:
                health.raise_alarm("fleet", problem)
        self._tell()
        return self._limits.heartbeat_s / 4

    def _tell(self) -> None:
        assert self._participant
        participant, health, counts = self._participant, self._health, self._watch.triage.counts
        with self._telling:
            # Only their kinds: a problem's text may name a host or a file.
            problems = ", ".join(kind for kind in health.kinds if kind != "fleet")
            self._meter.read(participant.link_bytes, time.time())
            figures = self._watch.inference_us, counts.incidents, problems, counts.flows
            declines = self._meter.declines + (("trial",) if self._fleet.pin else ())
            participant.report(HeartbeatStatus(*figures, declines, self._labels))
