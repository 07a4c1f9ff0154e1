"""Runs a fleet in one process, with real keys, state machines and a real broker."""

import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from coordinator.fleet.embedded_broker import embedded_broker
from coordinator.fleet.mqtt import Rounds
from edge_sdk.errors import FleetError
from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.tasks import Worker
from edge_sdk.service.event_loop import EventLoop
from edge_sdk.trust.identity import COORDINATOR, Authority, Identity


@dataclass(frozen=True)
class LocalFleet:
    """A running fleet.

    Attributes:
        names: The gateways, in the order of their workers.
        identity: The coordinator's identity.
        releases: The last bundle that each gateway has received.
    """

    rounds: Rounds
    names: list[str]
    identity: Identity
    releases: dict[str, bytes]
    participants: dict[str, Participant]
    authority: Authority
    broker: Broker


@contextmanager
def local_fleet(
    workers: Sequence[Worker],
    broker: Broker | None = None,
    *,
    min_cohort: int = 3,
    threads: int = 1,
    timeout_s: float = 5.0,
) -> Iterator[LocalFleet]:
    """Enrol a gateway for each worker under a fresh authority, and wait until all are online.

    The fleet's name is random, so runs that share a broker do not collide.

    Args:
        broker: None starts the embedded broker on loopback.
        threads: How many workers run at once. Small numpy steps are quickest one at a time.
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
        rounds = stack.enter_context(Rounds(identity, broker, [g.certificate for g in gateways]))
        rounds.wait_for_broker(timeout_s=timeout_s)
        executor = ThreadPoolExecutor(threads, "fedward-work")
        stack.callback(executor.shutdown, cancel_futures=True)
        loop = stack.enter_context(EventLoop())
        participants = {
            gateway.name: stack.enter_context(
                Participant(
                    gateway,
                    broker,
                    work=worker,
                    on_release=partial(releases.__setitem__, gateway.name),
                    min_cohort=min_cohort,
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
