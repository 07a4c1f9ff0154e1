"""Fills a coordinator with synthetic rounds, releases, incidents and devices, for its console."""

import time
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address
from typing import Any

import numpy as np
from msgspec import json
from msgspec.structs import replace

from bench.ward import WARD_BUNDLE
from coordinator.review.cases import Filed
from coordinator.service import Service
from coordinator.store.ledger import RoundEntry
from coordinator.store.records import (
    GateResult,
    HeldOutEvaluation,
    Observation,
    Ranks,
    ReleaseRecord,
    ReleaseState,
    RoundRecord,
)
from coordinator.training.drift import Drift
from edge_sdk.detect.bundle import LOGITS, Model
from edge_sdk.detect.reasons import Reason
from edge_sdk.flows.flow import Flow
from edge_sdk.incidents.events import Example, Incident
from edge_sdk.incidents.inventory import SharedDevice
from edge_sdk.incidents.triage import DAY_S
from edge_sdk.incidents.wording import sentence
from edge_sdk.protocol.messages import InventoryUpdate
from edge_sdk.trust.bundle_file import open_release

_HOST = "192.168.7.23"
START = 1.78e9
_ROUNDS_PER_RUN = 80


def add_training(service: Service, *, rounds: int, releases: int, observations: int) -> None:
    """Store synthetic records. Every release holds the ward's model, and the last is live."""
    payload = open_release(WARD_BUNDLE.read_bytes()).payload
    model, rng = Model.decode(payload), np.random.default_rng(0)
    features, epoch, now = list(model.schema.features()), service.identity.epoch, time.time()

    def ranks() -> Ranks:
        return {name: rng.integers(40, size=5).tolist() for name in features}

    outputs = [
        (1000 * np.exp(-((LOGITS - mean) ** 2) / 18)).astype(int).tolist() for mean in (-6, 6)
    ]
    entries = [RoundEntry(epoch, n + 1, "train", "0" * 64, (), "0" * 64) for n in range(rounds)]
    with service.rollout.lock, service.database.change(*entries) as changes:
        for n in range(rounds):
            run, step = divmod(n, _ROUNDS_PER_RUN)
            record = RoundRecord(id=n + 1, time=now, kind="train", epoch=epoch, invited=10)
            record.state, record.participants = "finished", 10
            record.run, record.step = run + 1, step
            record.loss, record.f1 = 1 / (step + 1), step / (step + 1)
            changes.round(record)
        for number in range(1, releases + 1):
            state: ReleaseState = "live" if number == releases else "retired"
            release = ReleaseRecord(
                number=number,
                epoch=epoch,
                time=now - (releases - number) * 7 * DAY_S,
                state=state,
                origin="made up",
                model_of=number,
                run=max((rounds - 1) // _ROUNDS_PER_RUN + 1 - (releases - number), 1),
                ruling=GateResult([], 0.02, 0.03, 0.01, 0.9),
                evaluation=HeldOutEvaluation(
                    model.classes, model.calibration, outputs, [], ranks(), generated=True
                ),
            )
            changes.release(release, payload)
        for n in range(observations):
            shifts = {name: rng.uniform(0, 0.1) for name in features}
            changes.observation(
                Observation(
                    id=n + 1,
                    time=now - (observations - n) * DAY_S,
                    release=releases,
                    rows=1000,
                    actions={"benign": 970, "intrusion": 20, "refer": 10},
                    faithfulness=0.9,
                    ranks=ranks(),
                    drift=Drift(shifts, 0.01, 0.02, 0.01, 0.01, []) if n else None,
                )
            )


def incident(
    number: int = 1,
    *,
    peer: str = "93.184.216.34",
    port: int = 443,
    sent: int = 4000,
    received: int = 9_000_000,
    start: float = START,
    p: float = 0.4,
    **changes: Any,
) -> Incident:
    """A referral of one large download. `changes` replace its fields."""
    flow = Flow(start, 20.0, "tcp", _HOST, 50123, peer, port, 90, 6000, sent, received)
    top = [Reason("dst_bytes", float(received), 900.0, 2.5)]
    referral = Incident(
        id=f"{number:012x}",
        state="opened",
        action="refer",
        class_="exfiltration",
        classes={"exfiltration": 1},
        severity="low",
        host=flow.src_ip,
        sources=[flow.src_ip],
        peers=[peer],
        ports=[port],
        first=start,
        last=start + 20,
        flows=1,
        p=p,
        cost=4.0,
        novel=False,
        reason=sentence(top),
        examples=[Example(flow, p, top, 0.9)],
    )
    return replace(referral, **changes)


def incidents(gateways: Sequence[str], count: int, *, cases: int) -> Iterator[Filed]:
    """`count` referrals that group into `cases` cases."""
    now = time.time()
    for n in range(count):
        network, port = divmod(n % cases, 60_000)
        peer, p = f"198.51.100.{network + 1}", 0.05 + 0.7 * (n % 97) / 97
        referral = incident(n, peer=peer, port=port + 1, start=now, p=p, cost=5 * p, state="closed")
        yield Filed(gateways[n % len(gateways)], referral, destination=peer)


def add_devices(service: Service, gateways: Sequence[str], count: int) -> None:
    """Each gateway shares an equal part of `count` devices. One in fifty has a finding."""
    for first, gateway in enumerate(gateways):
        numbers = range(first, count, len(gateways))
        entries = [(n.to_bytes(8, "big"), json.encode(device(n))) for n in numbers]
        service.inventories.apply(gateway, InventoryUpdate(b"", b"first", tuple(entries)))


def device(n: int) -> SharedDevice:
    """Device 0 has the address of the host of every `incident`."""
    host, model = f"pump {n}", n % 40
    peers = [f"service-{k}.vendor-{model}.example tcp/443" for k in range(8)]
    return SharedDevice(
        mac=(b"\x02" + n.to_bytes(5, "big")).hex(":"),
        addresses=[str(IPv4Address(_HOST) + n)],
        name=host,
        vendor=f"Vendor {model}",
        type=f"Model {model}",
        first_seen=time.time() - 90 * DAY_S,
        last_seen=0,
        talks_to=peers,
        findings=[] if n % 50 else [f"1 unreviewed change: {peers[0]}"],
        state="learned",
        labels=[host],
        peers=len(peers),
    )
