"""Connects `FleetServer` to a broker and to storage, behind blocking calls."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from coordinator.fleet.server import FleetServer, ReceivedReport, ReviewPort
from coordinator.fleet.sessions import Presence
from coordinator.store.inventories import Inventories
from coordinator.store.ledger import Ledger
from coordinator.store.registry import PublishedSettings, Registry
from coordinator.training.round_result import Choose, RoundResult
from edge_sdk.errors import FleetError
from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.connection import Connection, Failure, down_topic, up_topic
from edge_sdk.protocol.messages import Terms
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.secagg_group import Outgoing
from edge_sdk.protocol.tasks import Task
from edge_sdk.service.event_loop import EventLoop, guarded
from edge_sdk.trust.bundle_file import ReleaseId
from edge_sdk.trust.identity import Identity, JoinConfirmation, Revocations
from edge_sdk.trust.refusal import Reason

_ADVICE: dict[Failure, str] = {
    "certificate": "copy the fleet's broker-ca.crt to the key folder or set `broker.ca_file`, and"
    " restart; check the host's name",
    "login": "give the broker the authority's latest logins, and reload it",
}


class Rounds:
    """Runs rounds and delivers releases, for as long as its `with` block lasts.

    Any thread may call its methods, and they answer while a round runs. Entering does not wait
    for the broker, which may come and go. Leaving makes a blocked call raise `FleetError`.

    Rounds and incident reports are committed off the network thread. A gateway that the
    authority certified is enrolled when it first introduces itself.

    Args:
        ledger: Rounds, releases, enrolments and revocations are recorded in it.
        cases: Takes the incidents that gateways share, and supplies the answers to them.
        inventories: Takes the devices that they share.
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
        self._registry = Registry(ledger, identity)
        self._server = FleetServer(identity, ledger, self._registry, cases)
        self._outcome: Future[RoundResult] | None = None
        self._closed, self._round_lock = threading.Event(), threading.Lock()
        self._filing: set[str] = set()  # gateways with a report on its way to storage

    def __enter__(self) -> "Rounds":
        fleet, server = self._identity.fleet, self._server
        with ExitStack() as stack:
            self._filer = ThreadPoolExecutor(1, "fedward-reports")
            stack.callback(self._filer.shutdown, cancel_futures=True)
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
        outcome: Future[RoundResult] = Future()

        def start(number: int) -> None:
            outgoing = self._server.start(
                number,
                task,
                invited,
                time.monotonic(),
                group_size=group_size,
                deadline_s=deadline_s,
                stage_deadline_s=stage_deadline_s or min(deadline_s, 30.0),
                choose=choose,
            )
            self._outcome = outcome
            self._dispatch(outgoing)

        if not self._round_lock.acquire(blocking=False):
            raise FleetError("a round is already running")
        try:
            if self._closed.is_set():
                raise FleetError("the connection to the fleet is closed")
            self._loop.call(partial(start, self._registry.next_round()))
            result = outcome.result()
            self._registry.record_round(task, result)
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
            BundleError: Another key signed it, or its number does not follow `last_release`.
        """
        self._loop.call(lambda: self._dispatch(self._server.publish(bundle, to, time.monotonic())))

    def set_terms(self, terms: Terms) -> None:
        """Record how gateways are to decide. Each gateway gets them after its next heartbeat."""
        self._loop.call(lambda: self._registry.set_terms(terms))

    def set_settings(self, content: bytes, *, by: str = "") -> None:
        """Record the fleet's settings. Each gateway fetches them after its next heartbeat."""
        self._loop.call(lambda: self._registry.set_settings(content, by))

    @property
    def settings(self) -> PublishedSettings | None:
        return self._registry.settings

    @property
    def last_release(self) -> ReleaseId:
        """(epoch, number) of the highest release ever published; (0, 0) before the first."""
        return self._registry.last_release

    @property
    def partners(self) -> Mapping[str, Partners]:
        """The partners that each gateway was last given."""
        return self._registry.partners

    def gateways(self) -> dict[str, Presence]:
        """Every gateway that was ever enrolled."""
        now = time.monotonic()
        return {name: self._server.presence(name, now) for name in list(self._registry.gateways)}

    def revoke(self, revocations: Revocations) -> None:
        """Adopt the authority's list if it is later than the one held, with immediate effect.

        Raises:
            ProtocolError: The list is not from this fleet's authority.
        """
        self._loop.call(lambda: self._dispatch(self._server.revoke(revocations, time.monotonic())))

    def confirm(self, confirmations: Iterable[JoinConfirmation]) -> None:
        """Pass each on to its gateway, after that gateway's next heartbeat."""
        self._loop.call(lambda: self._registry.confirm(confirmations))

    @property
    def problem(self) -> str:
        """Why there is no connection to the broker; empty while there is one."""
        problem, advice = self._link.problem, _ADVICE.get(self._link.failure)
        return f"{problem}: {advice}" if problem and advice else problem

    @property
    def refused(self) -> dict[Reason, int]:
        """How many messages were dropped, by reason."""
        return dict(self._server.refused)

    def _dispatch(self, outputs: Iterable[Outgoing | ReceivedReport]) -> None:
        for output in outputs:
            if isinstance(output, Outgoing):
                self._link.send(down_topic(self._identity.fleet, output.to), output.wire)
            elif output.gateway in self._filing:
                # This bounds the queue. A gateway repeats its report until it has a receipt.
                self._server.refused["stale"] += 1
            else:
                self._filing.add(output.gateway)
                self._filer.submit(guarded, self._file, output)
        if self._outcome and self._server.finished:
            outcome, self._outcome = self._outcome, None
            outcome.set_result(self._server.conclude(time.monotonic()))

    def _file(self, received: ReceivedReport) -> None:
        assert self._cases is not None
        try:
            filed = self._cases.file_report(received.gateway, received.report)
            if self._inventories and filed[0] and (update := received.report.inventory):
                receipt, refused = self._inventories.file(received.gateway, update, filed[0])
                filed = receipt, filed[1] + refused
        finally:
            self._loop.soon(lambda: self._filing.discard(received.gateway))
        self._loop.soon(lambda: self._dispatch(self._server.report_filed(received, *filed)))

    def _abandon(self) -> None:
        self._closed.set()
        if self._outcome:
            self._outcome.set_exception(FleetError("the coordinator closed in mid-round"))
        with self._round_lock:  # a round that has just ended may still be writing to the ledger
            pass
