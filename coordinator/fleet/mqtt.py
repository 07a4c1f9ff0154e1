"""The coordinator in the fleet: its state machine, on a broker, behind blocking calls."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack

from coordinator.fleet.server import FleetServer
from coordinator.fleet.sessions import Presence
from coordinator.review.cases import Cases
from coordinator.store.ledger import Ledger
from coordinator.store.registry import Registry
from coordinator.training.round_result import RoundResult
from edge_sdk.errors import FleetError
from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.connection import Connection, down_topic, up_topic
from edge_sdk.protocol.messages import Terms
from edge_sdk.protocol.secagg_server import Outgoing
from edge_sdk.protocol.tasks import Task
from edge_sdk.service.event_loop import EventLoop
from edge_sdk.trust.bundle_file import ReleaseId
from edge_sdk.trust.identity import Certificate, Identity, Revocations
from edge_sdk.trust.refusal import Reason

_POLL_S = 0.01


class Rounds:
    """Runs rounds and delivers releases, for as long as its `with` block lasts.

    Any thread may call its methods, and they answer while a round runs. Entering does not wait
    for the broker, which may come and go. Leaving makes a blocked call raise `FleetError`.

    Args:
        certificates: Gateways to enrol now. Any other that the authority certified is enrolled
            when it first introduces itself.
        database: Where the ledger and the registry live; see `Ledger` for how to open it. With
            None they last only as long as this object.

    Attributes:
        ledger: Rounds, releases, enrolments and revocations are recorded without being asked.
            Append `Weights` and `Policy` entries to it, from any thread.

    Raises:
        InputError: The database is damaged, too new, or another coordinator's.
    """

    def __init__(
        self,
        identity: Identity,
        broker: Broker,
        certificates: Iterable[Certificate] = (),
        *,
        database: sqlite3.Connection | None = None,
    ) -> None:
        self._identity, self._broker = identity, broker
        self._stack = ExitStack()
        if database is None:
            database = sqlite3.connect(":memory:", check_same_thread=False)
            self._stack.callback(database.close)
        self.ledger = Ledger(database, identity)
        self._registry = Registry(self.ledger, identity)
        self._registry.enrol(certificates)
        self._hub = FleetServer(identity, self.ledger, self._registry)
        self._outcome: Future[RoundResult] | None = None
        self._closed = threading.Event()

    def __enter__(self) -> "Rounds":
        fleet, hub = self._identity.fleet, self._hub
        with self._stack as stack:
            stack.callback(self._abandon)
            self._loop = stack.enter_context(EventLoop())
            self._link = Connection(
                self._loop,
                self._broker,
                f"{fleet}-{self._identity.name}",
                [up_topic(fleet, "+")],
                on_connect=lambda: self._post(hub.connected(time.monotonic())),
                on_message=lambda wire: self._post(hub.receive(wire, time.monotonic())),
                on_tick=lambda: self._post(hub.tick(time.monotonic())),
            )
            self._loop.soon(self._link.open)
            stack.callback(self._loop.call, self._link.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def file_in(self, cases: Cases) -> None:
        """Take the incidents that gateways share, and bring them the answers to their cases."""
        self._hub.cases = cases

    def run(
        self,
        task: Task,
        invited: Sequence[str],
        *,
        group_size: int = 20,
        deadline_s: float = 600.0,
        stage_deadline_s: float | None = None,
    ) -> RoundResult:
        """Run one round to its end, and record it in the ledger.

        A round in which no group finishes is no error: its result says why for each gateway.

        Args:
            deadline_s: How long gateways have to fetch the task and compute their answers. The
                round moves on as soon as all have answered or declined, so invite the `online`.
            stage_deadline_s: How long each of the four later stages waits for a silent gateway.
                By default 30 s, or `deadline_s` if that is shorter.

        Raises:
            FleetError: Another round is running, an argument is out of range, or this closed.
            sqlite3.Error: The round could not be recorded. Later rounds are not affected.
        """
        outcome: Future[RoundResult] = Future()

        def start() -> None:
            mail = self._hub.start(
                task,
                invited,
                time.monotonic(),
                group_size=group_size,
                deadline_s=deadline_s,
                stage_deadline_s=stage_deadline_s or min(deadline_s, 30.0),
            )
            self._outcome = outcome
            self._post(mail)

        self._loop.call(start)
        return outcome.result()

    def publish(self, bundle: bytes, to: Sequence[str] | None = None) -> None:
        """Record a signed release as meant for these gateways, or for all, and start sending it.

        It returns once the release is stored. A gateway that is away, or joins later, gets it
        when it appears, also after a restart of the coordinator. Publishing the same bundle again
        widens its audience. No gateway goes back: to undo a release, publish a later one.
        A new epoch starts with no release: sign the last one's payload again, and publish that.

        Raises:
            BundleError: Another key signed it, or its number does not follow `last_release`.
        """
        self._loop.call(lambda: self._post(self._hub.publish(bundle, to, time.monotonic())))

    def set_terms(self, terms: Terms) -> None:
        """Record how gateways are to decide. Each hears of it after its next heartbeat."""
        self._loop.call(lambda: self._registry.set_terms(terms))

    @property
    def last_release(self) -> ReleaseId:
        """(epoch, number) of the highest release ever published; (0, 0) before the first."""
        return self._registry.last_release()

    def wait_for_release(
        self, names: Sequence[str] | None = None, *, timeout_s: float = 60.0
    ) -> list[str]:
        """Wait until these gateways, or all that are online, have the release meant for them.

        Returns those that do not report holding it: they rejected it, or time ran out.
        """
        names = self.online() if names is None else names
        self._wait(names, lambda it: it.release >= it.meant or it.rejected == it.meant, timeout_s)
        return self._wait(names, lambda it: it.release >= it.meant, 0)

    def wait_for_gateways(self, names: Sequence[str], *, timeout_s: float = 60.0) -> list[str]:
        """Wait until these gateways are online. Returns those that still are not."""
        return self._wait(names, lambda it: it.online, timeout_s)

    def wait_for_broker(self, *, timeout_s: float = 5.0) -> None:
        """Raise `FleetError` unless the broker is connected within this time."""
        deadline = time.monotonic() + timeout_s
        while not self._link.connected:
            if time.monotonic() >= deadline or self._closed.wait(_POLL_S):
                where = self._link.problem or f"{self._broker}: no answer"
                raise FleetError(f"cannot reach the broker at {where}")

    def gateways(self) -> dict[str, Presence]:
        """Every gateway that was ever enrolled."""
        return self._presence(list(self._registry.gateways))

    def online(self) -> list[str]:
        return [name for name, presence in self.gateways().items() if presence.online]

    def revoke(self, revocations: Revocations) -> None:
        """Adopt the authority's list if it is later than the one held, with immediate effect.

        Raises:
            ProtocolError: The list is not from this fleet's authority.
        """
        self._loop.call(lambda: self._post(self._hub.revoke(revocations, time.monotonic())))

    @property
    def problem(self) -> str:
        """Why there is no connection to the broker; empty while there is one."""
        return self._link.problem

    @property
    def refused(self) -> dict[Reason, int]:
        """How many messages were dropped, by reason."""
        return dict(self._hub.refused)

    @property
    def cpu_seconds(self) -> float:
        """Processor time that the protocol and its MQTT client have used."""
        return self._loop.call(time.thread_time)

    def _presence(self, names: Iterable[str]) -> dict[str, Presence]:
        now, known = time.monotonic(), self._registry.gateways
        return {name: self._hub.presence(name, now) for name in names if name in known}

    def _wait(
        self, names: Sequence[str], done: Callable[[Presence], bool], timeout_s: float
    ) -> list[str]:
        deadline, waiting = time.monotonic() + timeout_s, list(names)
        while True:
            known = self._presence(waiting)
            waiting = [name for name in waiting if name not in known or not done(known[name])]
            if not waiting or time.monotonic() >= deadline:
                return waiting
            if self._closed.wait(_POLL_S * (1 + len(waiting) / 50)):
                raise FleetError("the connection to the fleet is closed")

    def _post(self, mail: Iterable[Outgoing]) -> None:
        for name, wire in mail:
            self._link.send(down_topic(self._identity.fleet, name), wire)
        if self._outcome and self._hub.finished:
            outcome, self._outcome = self._outcome, None
            try:
                outcome.set_result(self._hub.conclude(time.monotonic()))
            except Exception as error:
                outcome.set_exception(error)

    def _abandon(self) -> None:
        self._closed.set()
        if self._outcome:
            self._outcome.set_exception(FleetError("the coordinator closed in mid-round"))
