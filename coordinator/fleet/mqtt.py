"""Connects `FleetServer` to a broker and to storage, behind blocking calls."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

from msgspec.structs import replace

from coordinator.fleet.ports import ReviewPort
from coordinator.fleet.running_round import RoundRequest
from coordinator.fleet.server import FleetServer, Newcomer, ReceivedReport, ServerOutput
from coordinator.fleet.sessions import Presence
from coordinator.store.inventories import Inventories
from coordinator.store.ledger import Ledger
from coordinator.store.registry import Registry
from coordinator.training.round_result import Choose, RoundResult
from edge_sdk.errors import FleetError
from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.connection import Connection, Failure, down_topic, up_topic
from edge_sdk.protocol.envelope import Outgoing
from edge_sdk.protocol.tasks import Task
from edge_sdk.service.event_loop import EventLoop, guarded
from edge_sdk.trust.identity import Identity, Revocations
from edge_sdk.trust.refusal import Reason, RefusedError

_ADVICE: dict[Failure, str] = {
    "certificate": "copy the fleet's broker-ca.crt to the key folder or set `broker.ca_file`, and"
    " restart; check the host's name",
    "login": "give the broker the authority's latest logins, and reload it",
}
_Reply = Callable[[], Iterable[ServerOutput]]  # to be made on the network thread


class Rounds:
    """Runs rounds and delivers releases, for as long as its `with` block lasts.

    Any thread may call its methods, and they answer while a round runs. Entering does not wait
    for the broker, which may come and go. Leaving makes a blocked call raise `FleetError`.

    Rounds, enrolments and incident reports are committed off the network thread. A gateway that
    the authority certified is enrolled when it first introduces itself.

    Args:
        ledger: Rounds, releases, enrolments and revocations are recorded in it.
        cases: Takes the incidents that gateways share, and supplies the answers to them.
        inventories: Takes the devices that they share.

    Attributes:
        registry: Gateways get its terms, settings and confirmations after their next heartbeat.
    """

    def __init__(
        self,
        identity: Identity,
        broker: Broker,
        ledger: Ledger,
        cases: ReviewPort | None = None,
        inventories: Inventories | None = None,
    ) -> None:
        self._inventories = inventories
        self._identity, self._broker, self.ledger, self._cases = identity, broker, ledger, cases
        self.registry = Registry(ledger, identity)
        self._server = FleetServer(self.registry, cases)
        self._outcome: Future[RoundResult] | None = None
        self._closed, self._round_lock = threading.Event(), threading.Lock()
        self._storing: set[str] = set()  # gateways with a message on its way to storage

    def __enter__(self) -> "Rounds":
        fleet, server = self._identity.fleet, self._server
        with ExitStack() as stack:
            self._writer = ThreadPoolExecutor(1, "fedward-store")
            stack.callback(self._writer.shutdown, cancel_futures=True)
            stack.callback(self._abandon)
            self._loop = stack.enter_context(EventLoop())
            self._link = Connection(
                self._loop,
                self._broker,
                f"{fleet}-{self._identity.name}",
                [up_topic(fleet, "+")],
                on_connect=lambda: self._dispatch(server.connected(time.monotonic())),
                on_message=lambda wire: self._dispatch(server.receive(wire, time.monotonic())),
                on_tick=lambda: self._dispatch(server.tick(time.monotonic())),
                probe_topic=up_topic(fleet, self._identity.name),
            )
            self._loop.soon(self._link.open)
            stack.callback(self._loop.call, self._link.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(
        self,
        task: Task,
        invited: Sequence[str],
        *,
        group_size: int = 20,
        deadline_s: float = 600.0,
        stage_deadline_s: float | None = None,
        choose: Choose | None = None,
    ) -> RoundResult:
        """Run one round to its end, and record it in the ledger.

        A round in which no group finishes is no error: its result says why for each gateway.

        Args:
            group_size: Whole batches are summed together, up to this many gateways.
            choose: Invites only some of the batches that `invited` would form.
            deadline_s: How long gateways have to fetch the task and compute their answers. The
                round moves on as soon as all have answered or declined, so invite those online.
            stage_deadline_s: How long each of the four later stages waits for a silent gateway.
                By default 30 s, or `deadline_s` if that is shorter.

        Raises:
            FleetError: Another round is running, an argument is out of range, or this closed.
            sqlite3.Error: The round could not be recorded. Later rounds are not affected.
        """
        stage_deadline_s = stage_deadline_s or min(deadline_s, 30.0)
        request = RoundRequest(task, invited, group_size, deadline_s, stage_deadline_s, choose)
        outcome: Future[RoundResult] = Future()

        def start(number: int) -> None:
            outgoing = self._server.start(number, request, time.monotonic())
            self._outcome = outcome
            self._dispatch(outgoing)

        if not self._round_lock.acquire(blocking=False):
            raise FleetError("a round is already running")
        try:
            if self._closed.is_set():
                raise FleetError("the connection to the fleet is closed")
            self._loop.call(partial(start, self.registry.next_round()))
            result = outcome.result()
            self.registry.record_round(task, result)
            return result
        finally:
            self._round_lock.release()

    def publish(self, bundle: bytes, to: Sequence[str] | None = None) -> None:
        """Record a signed release as meant for these gateways, or for all, and start sending it.

        It returns once the ledger has the release. A gateway that is away, or joins later, gets
        it when it appears. Publish the same bundle again after a restart, or to reach more
        gateways. No gateway goes back: to undo a release, publish a later one. A new epoch starts
        with no release: sign the last one's payload again, and publish that.

        Raises:
            BundleError: Another key signed it, or its number does not follow the last release's.
        """
        self._loop.call(lambda: self._dispatch(self._server.publish(bundle, to, time.monotonic())))

    def gateways(self) -> dict[str, Presence]:
        """Every gateway that was ever enrolled."""
        sessions, now = self._server.sessions, time.monotonic()
        return {name: sessions.presence(name, now) for name in self.registry.gateways}

    def revoke(self, revocations: Revocations) -> None:
        """Adopt the authority's list if it is later than the one held, with immediate effect.

        Raises:
            ProtocolError: The list is not from this fleet's authority.
        """
        self._loop.call(lambda: self._dispatch(self._server.revoke(revocations, time.monotonic())))

    @property
    def problem(self) -> str:
        """Why there is no connection to the broker; empty while there is one."""
        problem, advice = self._link.problem, _ADVICE.get(self._link.failure)
        return f"{problem}: {advice}" if problem and advice else problem

    @property
    def refused(self) -> dict[Reason, int]:
        """How many messages were dropped, by reason."""
        return dict(self._server.refused)

    def _dispatch(self, outputs: Iterable[ServerOutput]) -> None:
        for output in outputs:
            if isinstance(output, Outgoing):
                self._link.send(down_topic(self._identity.fleet, output.to), output.wire)
            elif output.gateway in self._storing:
                # This bounds the queue. A gateway repeats its message until it has an answer.
                self._server.refused["stale"] += 1
            else:
                self._storing.add(output.gateway)
                self._writer.submit(guarded, self._store, output)
        if self._outcome and self._server.finished:
            outcome, self._outcome = self._outcome, None
            outcome.set_result(self._server.conclude(time.monotonic()))

    def _store(self, it: Newcomer | ReceivedReport) -> None:
        try:
            reply = self._enrol(it) if isinstance(it, Newcomer) else self._file(it)
        finally:
            self._loop.soon(lambda: self._storing.discard(it.gateway))
        self._loop.soon(lambda: self._dispatch(reply()))

    def _enrol(self, newcomer: Newcomer) -> _Reply:
        with suppress(RefusedError):  # the server checks it again, and counts the refusal
            self.registry.enrol([newcomer.certificate])
        return lambda: self._server.enrolled(newcomer, time.monotonic())

    def _file(self, received: ReceivedReport) -> _Reply:
        assert self._cases is not None
        gateway, report, _ = received
        try:
            receipt, refused = self._cases.file_report(gateway, report)
            if self._inventories and report.inventory:
                version, refused_devices = self._inventories.apply(gateway, report.inventory)
                receipt, refused = replace(receipt, inventory=version), refused + refused_devices
        except sqlite3.Error as error:  # with no receipt, the gateway sends it again
            unsaved = RefusedError("unsaved", f"a report could not be stored: {error}")
            return lambda: self._server.report_filed(received, None, [unsaved])
        return lambda: self._server.report_filed(received, receipt, refused)

    def _abandon(self) -> None:
        self._closed.set()
        if self._outcome:
            self._outcome.set_exception(FleetError("the coordinator closed in mid-round"))
        with self._round_lock:  # a round that has just ended may still be writing to the ledger
            pass
