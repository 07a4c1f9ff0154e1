import numpy as np
import pytest
from msgspec.structs import replace

from edge_sdk.devices import probes
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.catalogue import Catalogue
from tests.edge_sdk.devices.feeds import OTHER, PUMP, batches, flow, steady

DEVICE, NEIGHBOUR, STRANGER = "10.0.0.5", "10.0.0.6", "10.0.0.77"
COUNT = 600


def outside(n):
    """Some are at the provider of the device's own server."""
    return f"203.0.{n % 200}.7" if n % 9 == 0 else f"198.{n % 250}.{n // 250}.7"


ATTACKS = {
    "port scan": lambda n: {"src_ip": DEVICE, "to": NEIGHBOUR, "port": 900 + 5 * n},
    "port scan by a new host": lambda n: {"src_ip": STRANGER, "to": DEVICE, "port": 2300 + n},
    "port scan from outside": lambda n: {"src_ip": "198.51.100.1", "to": DEVICE, "port": 2300 + n},
    "scan that repeats": lambda n: {"src_ip": DEVICE, "to": NEIGHBOUR, "port": 2500 + n % 150},
    "local sweep": lambda n: {"src_ip": DEVICE, "to": f"10.0.{n // 256}.{n % 256}", "port": 445},
    "Internet sweep": lambda n: {"src_ip": DEVICE, "to": outside(n), "port": 2575},
    "spoofed flood": lambda n: {"src_ip": outside(n), "to": DEVICE, "src_port": 2300 + n},
    "flood of no device": lambda n: {"src_ip": outside(n), "to": "10.0.9.9", "port": 80},
    "scan with its replies apart": lambda n: (
        {"src_ip": NEIGHBOUR, "to": DEVICE, "src_port": 900 + 5 * (n - 1), "port": 50000}
        if n % 2
        else {"src_ip": DEVICE, "to": NEIGHBOUR, "port": 900 + 5 * n}
    ),
}


def between_probes(n, probe):
    """Flows in no run, which come just before a probe with the same ends."""
    before = replace(probe, ts=probe.ts - 0.1)
    if n % 50 == 7:
        yield replace(before, src_packets=5, dst_packets=5)
    elif n % 50 == 20:
        yield replace(before, dst_port=443, dst_name=f"host{n}.example", named_by="dns")
    elif n % 50 == 33:
        yield replace(before, src_port=20)


def assess(records, size):
    """What each flow was filed as, what was measured, and the events."""
    baseline, filed, measured, events = Baseline(period_s=3600), [], [], []
    for batch in batches(records, baseline, size):
        assessment = baseline.assess(batch)
        for slot, standing in zip(assessment.slots, assessment.standing, strict=True):
            device, *report = baseline.describe(slot)
            filed.append((device and device.key, *report, standing))
        measured.append(assessment.measured.values)
        events += [(each.kind, each.ts) for each in assessment.events]
    return filed, np.concatenate(measured, axis=None), events


@pytest.mark.parametrize("is_mixed", [False, True], ids=["alone", "among others"])
@pytest.mark.parametrize(("proto", "size"), [("tcp", 125), ("udp", 125), ("tcp", 400)])
@pytest.mark.parametrize("start", [1000, 3560, 5000], ids=["learning", "at its end", "learned"])
@pytest.mark.parametrize("attack", ATTACKS)
def test_a_run_is_filed_as_its_flows_are_one_by_one(
    attack, start, proto, size, is_mixed, monkeypatch
):
    records = steady(DEVICE, PUMP, proto=proto) + steady(NEIGHBOUR, OTHER, proto=proto)
    records += steady(DEVICE, PUMP, to=NEIGHBOUR, proto=proto)
    for n in range(COUNT):
        probe = flow(start + n / 5, proto=proto, packets=1, **ATTACKS[attack](n))
        records.append(replace(probe, dst_packets=0, dst_bytes=0))
        records += between_probes(n, records[-1]) if is_mixed else ()
    copies, add_many = [], Catalogue.add_many
    monkeypatch.setattr(
        Catalogue, "add_many", lambda *given: copies.extend(given[2]) or add_many(*given)
    )
    together = assess(records, size)
    monkeypatch.setattr(probes, "SHORTEST_RUN", COUNT + 1)
    filed, measured, events = assess(records, size)

    assert together[0] == filed
    # Slots are taken in another order, and sums over them round by that order.
    np.testing.assert_allclose(together[1], measured, 1e-6, 1e-6)
    assert together[2] == events
    # A host that is being learned notes its first 512 services, and replies prevent a run.
    assert copies or start < 3600 or size > 125 or "replies" in attack
