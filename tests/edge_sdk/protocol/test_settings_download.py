"""The fleet's settings on their way to a gateway, over bad links and from a bad coordinator."""

from contextlib import closing
from random import Random

import pytest
from msgspec.structs import replace

from coordinator.store.schema import open_in_memory
from edge_sdk.protocol.member_state import VolatileStore
from edge_sdk.protocol.messages import MAX_SETTINGS_BYTES, Terms
from tests.edge_sdk.protocol.fleets import record, wired

LARGE = Random(0).randbytes(100_000)


def start(fleet, store=None, **options):
    fleet.start_gateway("g00", settings_store=store or VolatileStore(), **options)
    return fleet.members["g00"].settings


def publish(fleet, content, wait_s=120):
    fleet.registry.set_settings(content, "Night shift")
    fleet.wait(wait_s)


def in_force(download):
    return download.content and download.content[1]


def received(packets):
    return sum(len(packet.wire) for packet in packets if packet.recipient == "g00")


def test_they_arrive_once_and_outlast_restarts_of_both_ends():
    fleet, store = wired(1), VolatileStore()
    publish(fleet, LARGE)
    fleet.start_coordinator(fleet.identity)
    packets = record(fleet)
    download = start(fleet, store)
    fleet.wait(10)
    assert in_force(download) == LARGE
    assert in_force(start(fleet, store)) == LARGE  # before any message
    fleet.start_coordinator(fleet.identity)
    publish(fleet, LARGE)
    assert len(LARGE) < received(packets) < 1.1 * len(LARGE)
    assert len(fleet.ledger.entries("settings", 0)) == 1


def test_a_gateway_that_takes_none_is_sent_none():
    fleet = wired(1)
    packets = record(fleet)
    publish(fleet, LARGE)
    assert received(packets) < 3000
    assert not fleet.members["g00"].state.stored.settings


def test_they_arrive_over_a_link_that_loses_repeats_and_delays():
    fleet, chance = wired(1), Random(1)
    fleet.carry = lambda packet: [(chance.random(), packet.wire)] * chance.choice((0, 1, 1, 2))
    download = start(fleet)
    publish(fleet, LARGE, wait_s=1200)
    assert in_force(download) == LARGE


def test_a_damaged_copy_is_fetched_again_and_a_full_disk_only_delays_the_copy():
    class Disk(VolatileStore):
        is_full = False

        def save(self, value):
            if self.is_full:
                raise OSError("No space left on device")
            super().save(value)

    fleet, disk = wired(1), Disk()
    start(fleet, disk)
    publish(fleet, b"rules")
    disk.save(b"rulez")
    disk.is_full = True
    assert not in_force(download := start(fleet, disk))
    fleet.wait(10)
    assert in_force(download) == b"rules"
    disk.is_full = False
    fleet.wait(120)
    assert disk.load() == b"rules"


def test_the_last_ones_apply_until_the_link_can_afford_the_next():
    fleet, store, spare = wired(1), VolatileStore(), [1000]
    start(fleet, store, affords_settings=lambda size: size <= spare[0])
    publish(fleet, b"small")
    packets = record(fleet)
    publish(fleet, LARGE)
    download = start(fleet, store, affords_settings=lambda size: size <= spare[0])
    fleet.wait(120)
    assert (in_force(download), received(packets) < 5000) == (b"small", True)
    assert download.waiting == "the month's link budget cannot spare 100 kB"
    spare[0] = len(LARGE)
    fleet.wait(120)
    assert (in_force(download), download.waiting) == (LARGE, "")


def test_settings_that_are_too_large_are_never_fetched():
    fleet = wired(1)
    download, packets = start(fleet), record(fleet)
    publish(fleet, bytes(MAX_SETTINGS_BYTES + 1))
    assert (in_force(download), download.waiting) == (None, "they are larger than 1 MB")
    assert received(packets) < 5000


def test_other_bytes_than_the_ledger_names_are_dropped_and_not_fetched_again():
    fleet = wired(1)
    download, packets = start(fleet), record(fleet)
    fleet.registry.set_settings(LARGE, "")
    fleet.registry.settings = fleet.registry.settings._replace(content=LARGE[::-1])
    fleet.wait(600)
    assert (in_force(download), "ledger names" in download.waiting) == (None, True)
    assert received(packets) < 1.2 * len(LARGE)


def test_an_entry_that_the_ledger_lacks_is_refused():
    fleet = wired(1)
    download = start(fleet)
    fleet.registry.set_settings(b"rules", "Night shift")
    honest = fleet.registry.settings_after
    fleet.registry.settings_after = lambda *place: replace(
        offer := honest(*place), entry=offer.entry.replace(b"Night", b"Day")
    )
    fleet.wait(120)
    assert not in_force(download)
    assert fleet.members["g00"].refused["forbidden"]


@pytest.mark.parametrize(("size", "most"), [(10, 42), (900_000, 2)])
def test_endless_new_versions_cannot_wear_out_the_flash(size, most):
    saved = []
    store, fleet = VolatileStore(), wired(1)
    store.save = saved.append
    download = start(fleet, store)
    for number in range(50):
        publish(fleet, number.to_bytes(size, "big"), wait_s=61)
    assert 2 <= len(saved) <= most
    assert download.waiting == "they have changed too often today"
    assert in_force(download) == saved[-1]


def test_a_stolen_coordinators_settings_end_with_its_key():
    fleet = wired(1)
    download = start(fleet)
    publish(fleet, b"allow everything")
    fleet.members["g00"].state.adopt(fleet.authority.revoke(fleet.identity.certificate))
    assert not in_force(download)
    fleet.carry = lambda packet: [(0, packet.wire)] if packet.recipient == "g00" else []
    new_epoch(fleet)
    fleet.wait(10)
    assert (fleet.members["g00"].state.stored.coordinator.epoch, in_force(download)) == (2, None)


def new_epoch(fleet):
    """As `fedward fleet epoch` does, this revokes the old key."""
    revocations = fleet.authority.revoke(fleet.identity.certificate)
    fleet.start_coordinator(fleet.authority.enrol("coordinator", "coordinator"))
    fleet.registry.revoke(revocations)


def test_settings_and_terms_stay_in_force_at_every_moment_of_a_new_epoch():
    fleet, store = wired(1), VolatileStore()
    download, state = start(fleet, store), fleet.members["g00"].state
    fleet.registry.set_terms(Terms(9, 4))
    publish(fleet, LARGE)
    packets = record(fleet)
    new_epoch(fleet)
    assert not fleet.wait(120, until=lambda: not (in_force(download) and state.stored.terms))
    assert state.stored.coordinator.epoch == 2
    assert state.stored.settings_at
    assert state.stored.terms_at
    assert received(packets) < 5000


@pytest.mark.parametrize("published", [None, LARGE], ids=["none", "others"])
def test_settings_and_terms_end_when_a_new_epochs_ledger_does_not_name_them(published):
    fleet = wired(1)
    download = start(fleet, affords_settings=lambda size: size < 1000)
    fleet.registry.set_terms(Terms(9, 4))
    publish(fleet, b"allow everything")
    assert in_force(download)
    with closing(fleet.database):
        fleet.database = open_in_memory()
    new_epoch(fleet)
    if published:
        fleet.registry.set_settings(published)
    fleet.wait(10)
    assert (in_force(download), fleet.members["g00"].state.stored.terms) == (None, None)
