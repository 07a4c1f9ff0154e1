"""Runs a real coordinator and real gateways on this machine, with synthetic traffic."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from bench.demo_traffic import (
    DEVICES,
    infection,
    learned_baseline,
    quiet_ward,
    vendor_update,
    with_events,
)
from bench.ward import WARD_BUNDLE, ward_flows, write_conn_log
from coordinator import settings as central
from coordinator.pki.enrolment import CertificateAuthority, read_requests, write_request
from coordinator.service import Service
from coordinator.training.plan import Plan
from coordinator.web.app import serving
from edge_sdk import Gateway
from edge_sdk.detect.bundle import Model
from edge_sdk.flows import Batch
from edge_sdk.flows.batches import select
from edge_sdk.flows.flow import json_lines
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.service import gateway_settings as local
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Worker
from edge_sdk.trust.bundle_file import open_release, sign_release

SITES = ("cardiology", "emergency", "intensive-care", "maternity", "oncology", "theatres")

_INFECTED_SITE = "intensive-care"
_BACKLOG_S = 1800  # submitted at the start, so that there are incidents to show
_LABELLED_FLOWS = 6000

# The schedule runs in minutes instead of days.
# Each answer starts a process, so rounds are few and long.
_SCHEDULE = central.Schedule(rest_hours=1 / 6, observe_hours=20 / 3600, retry_s=1)
_PLAN = Plan(rounds=8, per_round=3, local=LocalTraining(steps=60), momentum=0.3)


@contextmanager
def demo(folder: Path, port: int = 0) -> Iterator[Service]:
    """Run the fleet and its console on loopback, with every file under `folder`."""
    with ExitStack() as stack:
        service = stack.enter_context(synthetic_coordinator(folder, port))
        authority = CertificateAuthority.load(folder / "authority")
        requests = [write_request(name, folder / name / "keys")[0] for name in SITES]
        authority.certify(read_requests(requests, authority.authority), "gateway", replace=False)
        # The bundle that a maker would put in the firmware. It runs until the first release.
        began = time.time() - _BACKLOG_S
        model = Model.decode(open_release(WARD_BUNDLE.read_bytes()).payload)
        factory = replace(model, baseline=learned_baseline(began)).encode()
        (folder / "factory.fwb").write_bytes(sign_release(service.identity, 0, factory))
        for seed, name in enumerate(SITES):
            gateway = stack.enter_context(_gateway(folder / name, service, seed))
            events = [vendor_update(began + 300 + 60 * seed)]
            events += [infection(began + 1100)] if name == _INFECTED_SITE else []
            waits = _submit_traffic(gateway, count(len(SITES) + seed, len(SITES)), began, events)
            stack.enter_context(Worker("ward", waits.__next__, Health()))
        yield service


@contextmanager
def synthetic_coordinator(folder: Path, port: int = 0) -> Iterator[Service]:
    """A new fleet's coordinator, whose console is marked as synthetic. Port 0 picks a free one."""
    keys = folder / "coordinator/keys"
    # The port is held until the broker and its client have taken theirs.
    with socket.create_server(("127.0.0.1", port)) as listener:
        CertificateAuthority.create("synthetic", folder / "authority").open_epoch(keys)
        settings = central.CoordinatorSettings(
            keys=keys,
            state=folder / "coordinator/state",
            web=central.WebSettings(port=listener.getsockname()[1]),
            broker=central.BrokerSettings(port=0),
            schedule=_SCHEDULE,
            training=_PLAN,
        )
        with Service(settings) as service:
            listener.close()
            with serving(service, synthetic=True):
                yield service


def _gateway(folder: Path, service: Service, seed: int) -> Gateway:
    (labelled := folder / "labelled").mkdir()
    write_conn_log(ward_flows(_LABELLED_FLOWS, seed), labelled / "conn.log")
    return Gateway(
        local.GatewaySettings(
            name=folder.name,
            state=folder / "state",
            model=folder.with_name("factory.fwb"),
            device=DEVICES,
            learning=local.Learning(own=False, labelled=labelled),
            fleet=local.FleetSettings(
                str(service.broker),
                folder / "keys",
                min_rows=10,
                share="full",
                share_inventory=True,
            ),
            limits=local.Limits(heartbeat_s=3),
        )
    )


def _submit_traffic(
    gateway: Gateway, seeds: Iterator[int], began: float, events: list[Batch]
) -> Iterator[float]:
    """Submit each flow once it has ended, as a sensor would, and yield how long to wait."""
    for seed in seeds:
        ward, sent_until = with_events(quiet_ward(seed, began), *events), 0.0
        ends = ward["ts"] + ward["duration"]
        while sent_until < ward["ts"][-1]:
            now = time.time()
            for line in json_lines(select(ward, (sent_until < ends) & (ends <= now))).splitlines():
                gateway.submit(line)
            sent_until = now
            yield 2
        began, events = time.time(), []
