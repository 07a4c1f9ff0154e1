"""Small fleets whose true sums are known, and unreliable networks."""

import numpy as np

from bench.harness.simulated_fleet import SimulatedFleet
from edge_sdk.protocol.envelope import Envelope
from edge_sdk.protocol.tasks import Contribution, Task

SIZE = 40


def task(members, model=b"model", size=SIZE):
    """In a group of `members`, one step of this task's grid is exactly 1."""
    return Task("train", b"settings", model, size, float(127 // members), 3)


def contribution(name, size=SIZE):
    """Whole numbers, which survive quantisation on a grid of ones."""
    generator = np.random.default_rng(list(name.encode()))
    counts = generator.integers(-(10**7), 10**7, 3)
    return Contribution(counts, generator.integers(-6, 7, size).astype(np.float32))


def worker(name):
    return lambda task: contribution(name, task.update_size)


def names(count):
    return [f"g{n:02}" for n in range(count)]


def wired(count, **settings):
    return SimulatedFleet({name: worker(name) for name in names(count)}, **settings)


def join(fleet, name, **settings):
    """Enrol a gateway, or give a known one a new key and an empty store."""
    fleet.add_gateway(name, worker(name), **settings)


def partners_of(fleet, *members):
    """These gateways, with all their partners."""
    return {name for each in members for name in fleet.registry.partners[each].names}


def assert_counts_exact(group):
    assert group.counts.tolist() == sum(contribution(n).counts for n in group.members).tolist()


def assert_exact(group):
    assert_counts_exact(group)
    plain = sum(contribution(name, len(group.update)).update for name in group.members)
    assert group.update.tolist() == plain.tolist()


def kind_of(packet):
    return Envelope.parse(packet.wire).header.kind


def record(fleet):
    packets = []

    def carry(packet):
        packets.append(packet)
        return [(0, packet.wire)]

    fleet.carry = carry
    return packets


def mend(fleet):
    fleet.carry = lambda packet: [(0, packet.wire)]
