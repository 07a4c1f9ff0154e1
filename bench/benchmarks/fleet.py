"""Time a whole round over MQTT, excluding training.

Every gateway has its own keys and connection. All run in this process, one after another, so
the round takes far longer than it would in a real fleet.
"""

import resource
import time
from contextlib import suppress
from statistics import median

import click
import numpy as np

from bench.benchmarks._command import Results, benchmark
from bench.fleet import local_fleet
from edge_sdk.errors import FleetError
from edge_sdk.mqtt.broker import Broker
from edge_sdk.protocol.tasks import Contribution, Task


@benchmark("fleet", __doc__)
@click.option("--gateways", type=click.IntRange(3, 5000), default=100)
@click.option("--parameters", type=click.IntRange(1, 10_000_000), default=25_000)
@click.option("--rounds", type=click.IntRange(1), default=1, help="Rounds to take the median of.")
@click.option("--broker", metavar="URL", help="mqtt://HOST:PORT  [default: the embedded broker]")
def command(gateways: int, parameters: int, rounds: int, broker: str | None) -> Results:
    allow_sockets(gateways)
    update = np.random.default_rng(0).uniform(-1, 1, parameters).astype(np.float32)
    answer = Contribution(np.ones(1, np.int64), update)
    task = Task("train", b"", update.astype(np.float16).tobytes(), parameters, 1.0, 1)
    timings = []
    address = Broker.parse(broker) if broker else None
    with local_fleet([lambda _: answer] * gateways, address) as fleet:
        for _ in range(rounds):
            process, coordinator = time.process_time(), fleet.rounds.cpu_seconds
            result = fleet.rounds.run(task, fleet.names, stage_deadline_s=120)
            coordinator = fleet.rounds.cpu_seconds - coordinator
            others = time.process_time() - process - coordinator
            if sum(int(group.counts[0]) for group in result.groups) != gateways:
                raise FleetError(f"some gateways were left out: {set(result.left_out.values())}")
            timings.append(
                {
                    "round_seconds": result.seconds,
                    "coordinator_cpu_seconds": coordinator,
                    "coordinator_cpu_ms_per_gateway": 1e3 * coordinator / gateways,
                    "gateway_cpu_ms": 1e3 * others / gateways,
                    "bytes_up_per_gateway": result.bytes_up / gateways,
                    "bytes_down_per_gateway": result.bytes_down / gateways,
                }
            )
    size = {"gateways": gateways, "parameters": parameters, "groups": len(result.groups)}
    return size | {key: median(each[key] for each in timings) for key in timings[0]}


def allow_sockets(count: int) -> None:
    """Raise the limit on open files, which many systems set to 1,024."""
    with suppress(ValueError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count + 200:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + 200, hard))
