"""Runs a gateway's protocol state machine over MQTT, with threads for the slow jobs."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack

from msgspec import convert
from msgspec.structs import astuple
from nacl.public import SealedBox

from edge_sdk.errors import FedwardError, PinnedError
from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.connection import Connection, down_topic, up_topic
from edge_sdk.protocol.member import AnswersWaiting, Install, Member, Output, Work
from edge_sdk.protocol.member_state import StateStore, VolatileStore
from edge_sdk.protocol.messages import HeartbeatStatus, IncidentReport, Receipt, Terms
from edge_sdk.protocol.tasks import Contribution, TaskHandler
from edge_sdk.service.event_loop import EventLoop
from edge_sdk.text import one_line
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId
from edge_sdk.trust.identity import Identity, Revocations
from edge_sdk.trust.refusal import Reason

log = logging.getLogger(__name__)


class Participant:
    """Takes part in rounds and receives releases, for as long as its `with` block lasts.

    Entering does not wait for the broker or the coordinator: either may come and go. Leaving
    waits for a running `work` or `on_release`, so make a long `work` return first.

    Args:
        work: Computes the answer to a task, off the network thread, one task at a time. It may
            take minutes. To decline it returns None, or raises a `FedwardError`, whose message
            the coordinator is told. Of any other error the coordinator learns only the type.
        on_release: Given each later bundle, off the network thread, once its signature and its
            place in the ledger are checked. To reject it until the next start, raise a
            `FedwardError`. After any other error the bundle is delivered again.
        on_answers: Called on the network thread when analysts' answers wait for a `share`.
        min_cohort: The fewest gateways that this one will be summed with, itself included.
        store: Keeps the epoch, round, revocation list, checkpoint and highest release across
            restarts. A deployed gateway needs one: see `edge_sdk.storage.FileStore`.
        release: The fleet's release that the gateway is running, as `Release.id`. If that is
            behind the one meant for it, it catches up by itself.
        heartbeat_s: Seconds between heartbeats. Missing three makes a gateway offline.
        settings_store: Keeps the fleet's settings. Without one, they are not fetched.
        affords_settings: Whether the link can spare this many bytes for them.
        on_settings: Called on the network thread when they arrive, end, or must wait.
        loop: With `executor`, lets many participants in one process share threads.

    Raises:
        InputError: A setting or TLS file is unusable, or the store is damaged or too new.
    """

    def __init__(
        self,
        identity: Identity,
        broker: Broker,
        *,
        work: TaskHandler,
        on_release: Callable[[bytes], None],
        on_answers: Callable[[], None] = lambda: None,
        min_cohort: int = 3,
        store: StateStore | None = None,
        release: ReleaseId = NO_RELEASE,
        heartbeat_s: float = 60.0,
        settings_store: StateStore | None = None,
        affords_settings: Callable[[int], bool] = lambda _: True,
        on_settings: Callable[[], None] = lambda: None,
        loop: EventLoop | None = None,
        executor: Executor | None = None,
    ) -> None:
        self._member = Member(
            identity,
            store or VolatileStore(),
            min_cohort=min_cohort,
            heartbeat_s=heartbeat_s,
            release=release,
            settings_store=settings_store,
            affords_settings=affords_settings,
        )
        self.settings, self._on_settings = self._member.settings, on_settings
        self._identity, self._broker, self._heartbeat_s = identity, broker, heartbeat_s
        self._work, self._on_release, self._on_answers = work, on_release, on_answers
        self._shared_loop, self._shared_executor = loop, executor
        self._topic = up_topic(identity.fleet, identity.name)
        self._link: Connection | None = None
        self._receipt: Future[Receipt] = Future()
        self._refused_for_pin: ReleaseId | None = None

    def __enter__(self) -> "Participant":
        fleet, name, member = self._identity.fleet, self._identity.name, self._member
        with ExitStack() as stack:
            # Two threads, so that a release never waits behind training.
            self._executor = self._shared_executor or stack.enter_context(
                ThreadPoolExecutor(2, "fedward-work")
            )
            self._loop = self._shared_loop or stack.enter_context(EventLoop())
            self._link = Connection(
                self._loop,
                self._broker,
                f"{fleet}-{name}",
                [down_topic(fleet, name), down_topic(fleet)],
                on_connect=lambda: self._act(member.connected(time.monotonic())),
                on_message=self._receive,
                on_tick=lambda: self._act(member.tick(time.monotonic())),
                heartbeat_s=self._heartbeat_s,
            )
            self._loop.soon(self._link.open)
            stack.callback(self._loop.call, self._link.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def online(self) -> bool:
        """Whether the broker is connected and the coordinator is answering heartbeats."""
        return bool(self._link and self._link.connected and self._member.heartbeat_timer.heard)

    @property
    def problem(self) -> str:
        """One line on what keeps the gateway from following the fleet; empty if nothing does."""
        return self._member.problem or self.fault

    @property
    def fault(self) -> str:
        """The same, leaving out a release that `on_release` refused with a `PinnedError`."""
        member, no_broker = self._member, self._link and self._link.problem
        is_pinned = member.installer.rejected == self._refused_for_pin
        problem = member.state_problem if is_pinned else member.problem
        return problem or self._link_warning or (f"no broker at {no_broker}" if no_broker else "")

    @property
    def _link_warning(self) -> str:
        return self._link.warning if self._link else ""

    @property
    def ledger_rewritten(self) -> bool:
        return bool(self._member.state.stored.contradiction)

    @property
    def link_bytes(self) -> int:
        """Sent and received since the start, with an estimate of what TCP, TLS and MQTT add."""
        return round(self._link.bytes) if self._link else 0

    @property
    def refused(self) -> dict[Reason, int]:
        """How many messages were dropped, by reason."""
        return dict(self._member.refused)

    @property
    def terms(self) -> Terms | None:
        """The fleet's costs and referral budget, if it has published any."""
        return self._member.state.stored.terms

    @property
    def fleet_secret(self) -> bytes:
        """The gateways' common secret from this gateway's confirmation; empty without one."""
        held = self._member.state.confirmation
        return SealedBox(self._identity.keys.boxing).decrypt(held.for_gateways) if held else b""

    def report(self, status: HeartbeatStatus) -> None:
        """Set what the next heartbeats say. It returns at once, from any thread."""
        # Structs check their fields only when decoded, so check now what the coordinator will.
        latency = float(status.inference_us)
        problem = one_line("; ".join(filter(None, (self._link_warning, status.problem))))
        fields = latency, int(status.incidents), problem, int(status.flows), *astuple(status)[4:]
        self._member.status = convert(fields, HeartbeatStatus)

    def revoke(self, revocations: Revocations) -> None:
        """Adopt a list that was copied by hand, if it is newer, and pass it on to the coordinator.

        Call it inside the `with` block. A forged list raises `ProtocolError`.
        """
        self._loop.call(lambda: self._member.state.adopt(revocations))

    def share(self, report: IncidentReport) -> Future[Receipt]:
        """Send a report, through any outage, until it is stored. Then the next may be sent."""
        receipt = self._receipt = Future()
        self._loop.soon(lambda: self._act(self._member.share(report, time.monotonic())))
        return receipt

    def _receive(self, wire: bytes) -> None:
        before = self._settings_state()
        self._act(self._member.receive(wire, time.monotonic()))
        if self._settings_state() != before:
            self._on_settings()

    def _settings_state(self) -> object:
        return self.settings and (self.settings.content, self.settings.waiting)

    def _act(self, outputs: Iterable[Output]) -> None:
        assert self._link is not None
        for output in outputs:
            if isinstance(output, Work):
                self._executor.submit(self._do_work, output)
            elif isinstance(output, Install):
                self._executor.submit(self._do_install, output)
            elif isinstance(output, Receipt):
                self._receipt.set_result(output)
            elif isinstance(output, AnswersWaiting):
                self._on_answers()
            else:
                self._link.send(self._topic, output)

    def _do_work(self, job: Work) -> None:
        outcome: Contribution | str
        try:
            outcome = self._work(job.task) or "it has nothing to give to this task"
        except FedwardError as error:
            outcome = str(error)
        except Exception as error:
            log.exception("%s could not work on a task", self._identity.name)
            outcome = f"its work failed with {type(error).__name__}"  # the text might hold a flow
        self._loop.soon(lambda: self._act(self._member.worked(job, outcome, time.monotonic())))

    def _do_install(self, job: Install) -> None:
        problem, retry, pinned = "", False, False
        try:
            self._on_release(job.bundle)
        except Exception as error:
            problem = str(error) or type(error).__name__
            retry, pinned = not isinstance(error, FedwardError), isinstance(error, PinnedError)

        def report() -> None:
            self._refused_for_pin = job.release if pinned else None
            self._act(self._member.installed(job, time.monotonic(), problem=problem, retry=retry))

        self._loop.soon(report)
