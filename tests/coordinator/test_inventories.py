"""Shared inventories, from a real gateway to the coordinator's database."""

import time

import pytest
from msgspec import msgpack

from bench.data.sensors import probes
from coordinator.fleet.embedded_broker import embedded_broker
from coordinator.store.inventories import DeviceFilter
from edge_sdk.gateway.inventory_sharing import InventorySharer
from edge_sdk.gateway.link_budget import LinkBudget
from edge_sdk.protocol.envelope import Kind
from edge_sdk.protocol.messages import IncidentReport, InventoryUpdate
from tests.coordinator.test_sharing import (
    ID,
    MAC,
    NAME,
    PEER,
    SOURCE,
    Fleet,
    attack,
    named_in,
    of_kind,
)
from tests.gateways import Watched, until

ALL = DeviceFilter()
ON = "share_inventory = true\n"


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr("edge_sdk.gateway.inventory_sharing._HEARTBEATS_APART", 0.1 / 600)
    with embedded_broker() as broker:
        yield Fleet(tmp_path, broker)


def gateway_of(fleet, share, more=""):
    path = fleet.gateway("a", share)._path
    path.write_text(path.read_text() + more)
    return Watched(path)


def calls(source, start):
    sizes = {"src_packets": 9, "dst_packets": 9, "src_bytes": 4000, "dst_bytes": 4000}
    return probes(3, start, src_ip=source, dst_ip=PEER, dst_port=443, **sizes)


def held(service, count):
    return until(lambda: len(it := service.inventories.find(ALL)) == count and [it])[0]


def sent_since(fleet, wires, start):
    """How many devices the reports after `start` carry. A resent report counts once."""
    reports = of_kind(wires[start:], Kind.REPORT)
    opened = fleet.in_coordinators_reach(reports)[1] if reports else []
    updates = {msgpack.decode(each, type=IncidentReport).inventory for each in opened}
    return sum(len(update.devices) for update in updates if update)


@pytest.mark.parametrize("share", ["pseudonymous", "full"])
def test_a_shared_device_has_its_incident_and_pseudonyms_hide_it(fleet, share):
    with fleet.capture() as (wires, _), fleet.coordinator() as service:
        with gateway_of(fleet, share, ON) as gateway:
            gateway.feed(calls(SOURCE, time.time() - 900))
            gateway.feed(attack(time.time() - 600))
            (it,) = until(lambda: service.inventories.find(DeviceFilter("tcp/47808")))
            ((_, incident), *_) = until(lambda: service.inventories.incidents_of(it, 5))
        assert incident.host == it.device.name
        assert incident.sources == it.device.addresses
        found = set(named_in(*fleet.in_coordinators_reach(wires), PEER[:-3]))
    assert found == ({SOURCE, PEER, NAME, MAC, ID, PEER[:-3]} if share == "full" else set())


@pytest.mark.parametrize(("share", "more"), [("full", ""), ("counts", ON), ("pseudonymous", ON)])
def test_a_site_that_shares_less_has_the_earlier_copy_erased(fleet, share, more):
    placed = '[[device]]\nname = "pump"\naddress = "10.77.0.123"\nlocation = "isolation"'
    with fleet.coordinator() as service:
        with gateway_of(fleet, "full", ON + placed) as gateway:
            gateway.feed(calls("10.77.0.123", time.time()))
            until(lambda: service.inventories.count(DeviceFilter("isolation")))
        with gateway_of(fleet, share, more + placed) as gateway:
            files = list(service.settings.state.glob("coordinator.db*"))
            until(lambda: not any(b"isolation" in path.read_bytes() for path in files))
            held(service, int(share == "pseudonymous"))
            if share == "counts":
                assert "needs `share`" in gateway.notice("inventory").message


def test_by_default_a_site_that_shares_incidents_shares_no_device(fleet):
    with fleet.coordinator() as service, gateway_of(fleet, "full") as gateway:
        gateway.feed(attack())
        until(service.cases.queue)
        assert gateway._membership.sharer._inventory is None
        assert service.inventories.sites() == 0


def test_only_changes_travel_even_after_a_restart_and_a_lost_copy_is_sent_again(fleet):
    now = time.time()
    with fleet.capture() as (wires, _), fleet.coordinator() as service:
        with gateway_of(fleet, "full", ON) as gateway:
            for n in range(5):
                gateway.feed(calls(f"10.77.0.{n + 1}", now - 900))
            held(service, 5)
            until(lambda: len(gateway._membership.sharer._inventory._digests) == 5)
        start = len(wires)
        with gateway_of(fleet, "full", ON) as gateway:
            gateway.feed(calls("10.77.0.1", now - 600))  # it is only seen again
            gateway.feed(calls("10.77.0.6", now - 600))
            held(service, 6)
            gateway.ask("device", change="forget", device="10.77.0.2")
            held(service, 5)
            assert sent_since(fleet, wires, start) == 2

            service.inventories.apply("a", InventoryUpdate(b"", b""))
            gateway.feed(calls("10.77.0.7", now - 300))
            held(service, 6)


def test_a_link_that_is_nearly_used_up_carries_no_inventory(fleet, monkeypatch):
    monkeypatch.setattr(LinkBudget, "read", lambda *_: None)
    with fleet.coordinator() as service, gateway_of(fleet, "full", ON) as gateway:
        until(service.inventories.sites)
        sharer: InventorySharer = gateway._membership.sharer._inventory
        sharer._link_budget._allowance, sharer._link_budget._committed = 10**6, 850_000
        gateway.feed(calls("10.77.0.1", time.time()))
        assert "link budget" in gateway.notice("inventory").message
        assert service.inventories.count(ALL) == 0
        sharer._link_budget._committed = 0
        held(service, 1)
