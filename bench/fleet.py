"""Runs a fleet in one process, with real keys, state machines and a real broker."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from coordinator.fleet.embedded_broker import embedded_broker
from coordinator.fleet.mqtt import Rounds
from coordinator.fleet.sessions import Presence
from coordinator.store.ledger import Ledger
from coordinator.store.schema import open_in_memory
from edge_sdk.errors import FleetError
from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.tasks import TaskHandler
from edge_sdk.service.event_loop import EventLoop
from edge_sdk.trust.identity import COORDINATOR, Authority, Certificate, Identity

_POLL_S = 0.01


class LocalRounds(Rounds):
    """`Rounds` for a script: it enrols `certificates`, keeps its ledger in memory, and can wait."""

    def __init__(
        self, identity: Identity, broker: Broker, certificates: Iterable[Certificate] = ()
    ) -> None:
        self._database = open_in_memory()
        super().__init__(identity, broker, Ledger(self._database, identity))
        self.registry.enrol(certificates)

    def __enter__(self) -> "LocalRounds":
        super().__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._database.close()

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

    def online(self) -> list[str]:
        return [name for name, presence in self.gateways().items() if presence.online]

    @property
    def cpu_seconds(self) -> float:
        """Processor time that the protocol and its MQTT client have used."""
        return self._loop.call(time.thread_time)

    def _wait(
        self, names: Sequence[str], done: Callable[[Presence], bool], timeout_s: float
    ) -> list[str]:
        deadline, waiting = time.monotonic() + timeout_s, list(names)
        while True:
            known = self.gateways()
            waiting = [name for name in waiting if name not in known or not done(known[name])]
            if not waiting or time.monotonic() >= deadline:
                return waiting
            if self._closed.wait(_POLL_S * (1 + len(waiting) / 50)):
                raise FleetError("the connection to the fleet is closed")


@dataclass(frozen=True)
class LocalFleet:
    """A running fleet.

    Attributes:
        names: The gateways, in the order of their workers.
        identity: The coordinator's identity.
        releases: The last bundle that each gateway has received.
    """

    rounds: LocalRounds
    names: list[str]
    identity: Identity
    releases: dict[str, bytes]
    participants: dict[str, Participant]
    authority: Authority
    broker: Broker


@contextmanager
def local_fleet(
    workers: Sequence[TaskHandler], broker: Broker | None = None, *, timeout_s: float = 5.0
) -> Iterator[LocalFleet]:
    """Enrol a gateway for each worker under a fresh authority, and wait until all are online.

    The fleet's name is random, so runs that share a broker do not collide.

    Args:
        broker: None starts the embedded broker on loopback.
        timeout_s: How long the broker has to accept a first connection.

    Raises:
        FleetError: The broker cannot be reached, or does not carry the fleet's messages.
    """
    authority = Authority.create(f"local-{secrets.token_hex(4)}")
    identity = authority.enrol(COORDINATOR, "coordinator")
    digits = len(str(len(workers)))
    gateways = [authority.enrol(f"gateway-{n + 1:0{digits}}") for n in range(len(workers))]
    releases: dict[str, bytes] = {}
    with ExitStack() as stack:
        broker = broker or stack.enter_context(embedded_broker())
        certificates = [gateway.certificate for gateway in gateways]
        rounds = stack.enter_context(LocalRounds(identity, broker, certificates))
        rounds.wait_for_broker(timeout_s=timeout_s)
        executor = ThreadPoolExecutor(1, "fedward-work")  # small numpy steps are quickest in turn
        stack.callback(executor.shutdown, cancel_futures=True)
        loop = stack.enter_context(EventLoop())
        participants = {
            gateway.name: stack.enter_context(
                Participant(
                    gateway,
                    broker,
                    work=worker,
                    on_release=partial(releases.__setitem__, gateway.name),
                    loop=loop,
                    executor=executor,
                )
            )
            for gateway, worker in zip(gateways, workers, strict=True)
        }
        names = list(participants)
        if absent := rounds.wait_for_gateways(names, timeout_s=timeout_s + 20 + len(names) / 10):
            cause = participants[absent[0]].problem or "it must allow topics under fedward/"
            raise FleetError(f"{len(absent)} gateways got no answer through {broker}: {cause}")
        yield LocalFleet(rounds, names, identity, releases, participants, authority, broker)
