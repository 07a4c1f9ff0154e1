"""Time the console's pages, from a request to its last byte.

The gateways are connected and send heartbeats. The incidents and devices are synthetic. So are the
rounds, releases and observations, of which there are as many as a coordinator keeps.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

import click

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks.fleet import allow_sockets
from bench.data import history
from bench.demo import synthetic_coordinator
from coordinator.pki.enrolment import CertificateAuthority
from coordinator.service import Service
from coordinator.store.database import KEPT_OBSERVATIONS, KEPT_RELEASES, KEPT_ROUNDS
from coordinator.store.inventories import DeviceFilter
from edge_sdk.errors import FleetError
from edge_sdk.mqtt.participant import Participant
from edge_sdk.service.event_loop import EventLoop

_PAGES = {
    "fleet": "/",
    "fleet_sorted": "/?sort=latency_us",
    "review": "/review",
    "review_last_page": "/review?page=1000000",
    "review_search": "/review?find=gateway&page=1000",
    "review_no_match": "/review?find=nothing",
    "case": "/review/case?case=1",
    "case_last_page": "/review/case?case=1&page=1000000",
    "case_search": "/review/case?case=1&find=gateway",
    "devices": "/devices",
    "devices_last_page": "/devices?page=1000000",
    "devices_search": "/devices?find=vendor-7.example+tcp/443&page=1000000",
    "devices_no_match": "/devices?find=nothing",
    "device": "/devices/device?gateway=gateway-1&key=0000000000000000",
    "training": "/training",
    "explanations": "/explanations",
    "drift": "/drift",
    "policy": "/policy",
    "ledger": "/ledger",
    "ledger_decisions": "/ledger?show=decisions",
    "ledger_person": "/ledger?by=nobody",
}


@benchmark("console", __doc__)
@click.option("--gateways", type=click.IntRange(1, 5000), default=1000)
@click.option("--incidents", type=click.IntRange(1, 200_000), default=100_000)
@click.option("--devices", type=click.IntRange(1, 500_000), default=50_000)
@click.option("--cases", type=click.IntRange(1), help="[default: one per incident]")
@click.option("--repeats", type=click.IntRange(1), default=15, help="Requests per page.")
def command(
    gateways: int, incidents: int, devices: int, cases: int | None, repeats: int
) -> Results:
    allow_sockets(gateways)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        service = stack.enter_context(synthetic_coordinator(folder))
        service.policy.pause(True)
        names = [f"gateway-{n + 1}" for n in range(gateways)]
        history.add_training(
            service, rounds=KEPT_ROUNDS, releases=KEPT_RELEASES, observations=KEPT_OBSERVATIONS
        )
        service.cases.add(history.incidents(names, incidents, cases=cases or incidents))
        history.add_devices(service, names, devices)
        _connect(stack, service, folder / "authority", names)
        while any(service.cases.unforwarded(str(sink))[0] for sink in service.settings.sinks):
            time.sleep(0.2)  # no fleet shares them all at once, so let the sink catch up
        waiting, pages = service.cases.count("waiting"), _time_pages(service, repeats)
        size = {
            "gateways": len(service.presence.members),
            "incidents": service.cases.count_incidents(),
        }
        size["devices"] = service.inventories.count(DeviceFilter())
    slowest = max(page["slowest_ms"] for page in pages.values())
    return size | {"cases": waiting, "slowest_ms": slowest, "pages": pages}


def _connect(stack: ExitStack, service: Service, folder: Path, names: list[str]) -> None:
    authority = CertificateAuthority.load(folder).authority
    executor = stack.enter_context(ThreadPoolExecutor(1))
    loop = stack.enter_context(EventLoop())
    for name in names:
        gateway = Participant(
            authority.enrol(name),
            service.broker,
            work=lambda _: None,
            on_release=lambda _: None,
            release=service.rounds.registry.last_release,
            loop=loop,
            executor=executor,
        )
        stack.enter_context(gateway)
    deadline = time.monotonic() + 30 + len(names) / 5
    while len(service.presence.ready()) < len(names):
        if time.monotonic() > deadline:
            raise FleetError(f"only {len(service.presence.ready())} gateways came online")
        time.sleep(0.1)


def _time_pages(service: Service, repeats: int) -> dict[str, dict[str, float]]:
    web, pages = service.settings.web, {}
    with closing(HTTPConnection(web.host, web.port)) as client:
        login = urlencode({"name": "bench", "token": service.token})
        client.request("POST", "/login", login, {"Origin": web.url})
        with client.getresponse() as response:
            cookie = {"Cookie": response.headers["Set-Cookie"].partition(";")[0]}
        for name, path in _PAGES.items():
            times, cpu = [], []
            for _ in range(repeats):
                start, cpu_start = time.perf_counter(), time.process_time()
                client.request("GET", path, headers=cookie)
                (response := client.getresponse()).read()
                times.append(1e3 * (time.perf_counter() - start))
                cpu.append(1e3 * (time.process_time() - cpu_start))  # of every thread
                if response.status != 200:
                    raise FleetError(f"{path} answered with status {response.status}")
            cpu_ms = median(cpu)
            pages[name] = {"median_ms": median(times), "slowest_ms": max(times), "cpu_ms": cpu_ms}
    return pages
