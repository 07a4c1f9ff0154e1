"""Runs the protocol's state machines on a simulated network and clock, in one thread."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from random import Random
from time import process_time
from typing import Any, NamedTuple

from coordinator.fleet.running_round import RoundRequest
from coordinator.fleet.server import FleetServer, Newcomer, ReceivedReport, ServerOutput
from coordinator.review.cases import Cases
from coordinator.store.ledger import Ledger
from coordinator.store.registry import Registry
from coordinator.store.schema import open_in_memory
from coordinator.training.round_result import Choose, RoundResult
from edge_sdk.errors import FleetError
from edge_sdk.protocol.envelope import Envelope, Kind
from edge_sdk.protocol.member import Install, Member, Output, Work
from edge_sdk.protocol.member_state import StateStore, VolatileStore
from edge_sdk.protocol.messages import STAGES
from edge_sdk.protocol.tasks import Task, TaskHandler
from edge_sdk.trust.identity import COORDINATOR, Authority, Identity

_TICK_S = 0.5


class Packet(NamedTuple):
    sender: str
    recipient: str
    wire: bytes


class SimulatedFleet:
    """A coordinator and a gateway for each worker, all online after construction.

    Attributes:
        carry: The network. It turns a packet into any number of (delay in seconds, bytes).
        cpu_seconds: Each party's CPU time in the protocol, excluding its worker.
    """

    def __init__(self, workers: Mapping[str, TaskHandler], **settings: Any) -> None:
        """`settings` are passed to every `Member`."""
        self.authority = Authority.create("wired")
        self.carry: Callable[[Packet], Iterable[tuple[float, bytes]]] = lambda p: [(0, p.wire)]
        self.cpu_seconds: defaultdict[str, float] = defaultdict(float)
        self.now, self.tick_s = 0.0, _TICK_S
        self.workers: dict[str, TaskHandler] = {}
        self.identities: dict[str, Identity] = {}
        self.stores: dict[str, StateStore] = {}
        self.members: dict[str, Member] = {}
        self.releases: dict[str, bytes] = {}
        self._queue: list[tuple[float, int, str, bytes]] = []
        self._order, self._next_tick = count(), _TICK_S
        self.database = open_in_memory()
        self.start_coordinator(self.authority.enrol(COORDINATOR, "coordinator"))
        for name, worker in workers.items():
            self.add_gateway(name, worker, **settings)
        self.wait(0)

    def start_coordinator(
        self, identity: Identity, open_cases: Callable[[Ledger], Cases] | None = None
    ) -> None:
        """Start afresh from `database`, as after a crash."""
        self.identity, self.ledger = identity, Ledger(self.database, identity)
        self.registry = Registry(self.ledger, identity)
        self.cases = open_cases(self.ledger) if open_cases else None
        self.server = FleetServer(self.registry, self.cases)
        self.post(self.server.connected(self.now))

    def add_gateway(self, name: str, worker: TaskHandler, **settings: Any) -> None:
        """Enrol a gateway with a new key and no state."""
        self.identities[name], self.workers[name] = self.authority.enrol(name), worker
        self.stores[name] = VolatileStore()
        self.start_gateway(name, **settings)

    def start_gateway(self, name: str, **settings: Any) -> None:
        """Start afresh from its store, as after a crash."""
        self.members[name] = Member(self.identities[name], self.stores[name], **settings)
        self._handle_outputs(name, self.members[name].connected(self.now))

    def revoke(self, name: str) -> None:
        revocations = self.authority.revoke(self.identities[name].certificate)
        self.post(self.server.revoke(revocations, self.now))

    def silence(self, dropouts: Mapping[str, Kind]) -> None:
        """Each gateway named falls silent from that kind of answer on, and all others are heard."""
        gone = set()

        def carry(packet: Packet) -> list[tuple[float, bytes]]:
            kind = dropouts.get(packet.sender)
            if kind and kind is Envelope.parse(packet.wire).header.kind:
                gone.add(packet.sender)
            return [] if packet.sender in gone else [(0, packet.wire)]

        self.carry = carry

    def lose(self, share: float, chance: Random) -> None:
        """Silence each gateway with this probability, from a random stage of the next round."""
        answers = [answer for _, answer in STAGES.values()]
        self.silence({n: chance.choice(answers) for n in self.members if chance.random() < share})

    def run(
        self,
        task: Task,
        invited: Sequence[str] | None = None,
        *,
        group_size: int = 20,
        deadline_s: float = 30.0,
        choose: Choose | None = None,
    ) -> RoundResult:
        invited = list(self.members) if invited is None else invited
        request = RoundRequest(task, invited, group_size, deadline_s, deadline_s, choose)
        with self._timed(COORDINATOR):
            outgoing = self.server.start(self.registry.next_round(), request, self.now)
        self.post(outgoing)
        if not self.wait(6 * deadline_s, until=lambda: self.server.finished):
            raise FleetError("the round outlasted its deadlines")
        with self._timed(COORDINATOR):
            result = self.server.conclude(self.now)
            self.registry.record_round(task, result)
        return result

    def wait(self, seconds: float, until: Callable[[], object] = bool) -> bool:
        """Advance the clock. Returns True as soon as `until` holds."""
        end = self.now + seconds
        while not until():
            if self._queue and self._queue[0][0] <= min(self._next_tick, end):
                self.now, _, recipient, wire = heapq.heappop(self._queue)
                self.deliver(recipient, wire)
            elif self._next_tick <= end:
                self.now, self._next_tick = self._next_tick, self._next_tick + self.tick_s
                self.post(self.server.tick(self.now))
                for name, member in self.members.items():
                    self._handle_outputs(name, member.tick(self.now))
            else:
                self.now = end
                return False
        return True

    def deliver(self, recipient: str, wire: bytes) -> None:
        if recipient == COORDINATOR:
            with self._timed(recipient):
                outgoing = self.server.receive(wire, self.now)
            self.post(outgoing)
        elif member := self.members.get(recipient):
            with self._timed(recipient):
                outputs = member.receive(wire, self.now)
            self._handle_outputs(recipient, outputs)

    def post(self, outputs: Iterable[ServerOutput]) -> None:
        for output in outputs:
            if isinstance(output, Newcomer):
                self.registry.enrol([output.certificate])
                self.post(self.server.enrolled(output, self.now))
            elif isinstance(output, ReceivedReport):
                assert self.cases is not None
                filed = self.cases.file_report(output.gateway, output.report)
                self.post(self.server.report_filed(output, *filed))
            else:
                for name in [output.to] if output.to else self.members:
                    self._send(Packet(COORDINATOR, name, output.wire))

    def _handle_outputs(self, name: str, outputs: Iterable[Output]) -> None:
        member = self.members[name]
        for output in outputs:
            if isinstance(output, Work):
                outcome = self.workers[name](output.task) or "it has nothing to give"
                with self._timed(name):
                    replies = member.worked(output, outcome, self.now)
                self._handle_outputs(name, replies)
            elif isinstance(output, Install):
                self.releases[name] = output.bundle
                self._handle_outputs(name, member.installed(output, self.now))
            elif isinstance(output, bytes):
                self._send(Packet(name, COORDINATOR, output))

    def _send(self, packet: Packet) -> None:
        for delay, wire in self.carry(packet):
            heapq.heappush(
                self._queue, (self.now + delay, next(self._order), packet.recipient, wire)
            )

    @contextmanager
    def _timed(self, party: str) -> Iterator[None]:
        start = process_time()
        yield
        self.cpu_seconds[party] += process_time() - start
