import os
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_sdk.protocol.envelope import MAX_MESSAGE_BYTES, Kind
from edge_sdk.trust.bundle_file import sign_release
from tests.edge_sdk.protocol.fleets import (
    assert_counts_exact,
    assert_exact,
    kind_of,
    names,
    record,
    task,
    wired,
)

SCHEDULES = 2000 if os.environ.get("CI") else 240
MID_PROTOCOL = [Kind.SHARES, Kind.MASKED, Kind.CONFIRMATION, Kind.REVEAL]


def unreliable(seed):
    """Loses a tenth of all messages, repeats a tenth, reorders, and holds a few for a minute."""
    chance = Random(seed)

    def carry(packet):
        copies = chance.choices([0, 1, 2], [1, 8, 1])[0]
        longest = chance.choices([0.1, 2, 60], [90, 8, 2], k=copies)
        return [(chance.uniform(0, each), packet.wire) for each in longest]

    return carry


@pytest.mark.parametrize("first", range(0, SCHEDULES, SCHEDULES // 4))
def test_seeded_schedules_of_loss_repeats_and_reordering(first):
    # One fleet serves many schedules, so what one round delayed arrives in later ones.
    fleet, whole, seeds = wired(4), 0, range(first, first + SCHEDULES // 4)
    for seed in seeds:
        fleet.carry = unreliable(seed)
        if seed % 10 == 0:
            bundle = sign_release(fleet.identity, seed + 1, bytes(70_000))
            fleet.post(fleet.server.publish(bundle, None, fleet.now))
        result = fleet.run(task(4))
        assert sorted([*result.participants, *result.left_out]) == names(4), seed
        for group in result.groups:
            full_roster = all(cost.stage_seconds for cost in result.gateways.values())
            (assert_exact if full_roster else assert_counts_exact)(group)
        whole += not result.left_out
    assert whole >= 0.98 * len(seeds)
    assert fleet.wait(600, until=lambda: list(fleet.releases.values()) == [bundle] * 4)
    assert [member.problem for member in fleet.members.values()] == [""] * 4
    assert {*fleet.server.refused, *(r for m in fleet.members.values() for r in m.refused)} == {
        "stale"
    }


@pytest.mark.parametrize("from_the_start", [True, False])
def test_with_30_percent_silent_a_round_gives_two_sums_at_least(from_the_start):
    fleet = wired(20)
    # The worst case: each silent gateway is in another pair.
    silent = names(6) if from_the_start else [it.names[0] for it in fleet.run(task(20)).partners]
    fleet.silence(dict.fromkeys(silent[::-1][:6], Kind.ADVERTISE_KEYS))
    result = fleet.run(task(4), group_size=3, deadline_s=2)
    assert len(result.participants) == (14 if from_the_start else 8)
    assert len(result.groups) >= 2
    for group in result.groups:
        assert_counts_exact(group)


def test_with_10_percent_lost_in_mid_protocol_rounds_finish():
    fleet, finished, rounds = wired(20), 0, SCHEDULES // 40
    for seed in range(rounds):
        chance = Random(seed)
        lost = [name for name in names(20) if chance.random() < 0.1]
        fleet.silence({name: chance.choice(MID_PROTOCOL) for name in lost})
        groups = fleet.run(task(4), group_size=3, deadline_s=2).groups
        for group in groups:
            assert_exact(group)
        finished += bool(groups)
    assert finished >= 0.95 * rounds


def test_a_slow_link_gets_each_chunk_of_the_model_once():
    fleet, free_at, chunks = wired(3), {}, []

    def carry(packet):  # 64 kbit/s each way
        link = packet.sender, packet.recipient
        free_at[link] = max(fleet.now, free_at.get(link, 0)) + len(packet.wire) / 8000
        chunks.extend([packet] if kind_of(packet) is Kind.BLOB else [])
        return [(free_at[link] - fleet.now, packet.wire)]

    fleet.carry = carry
    result = fleet.run(task(3, bytes(290_000)), deadline_s=120)
    assert result.seconds > 36
    assert len(chunks) == 3 * 5
    assert_exact(result.groups[0])


def test_only_a_lost_chunk_is_sent_again():
    fleet, chunks = wired(3), []

    def carry(packet):
        if kind_of(packet) is Kind.BLOB:
            chunks.append(packet)
            if len(chunks) == 2:
                return []
        return [(0, packet.wire)]

    fleet.carry = carry
    assert_exact(fleet.run(task(3, bytes(170_000))).groups[0])
    assert chunks[9:] == [chunks[1]]


def test_a_changed_byte_in_any_kind_of_message_is_refused():
    fleet = wired(3)
    packets = record(fleet)
    fleet.post(fleet.server.connected(fleet.now))
    fleet.post(fleet.server.publish(sign_release(fleet.identity, 1, b"bundle"), None, fleet.now))
    fleet.run(task(3))
    fleet.wait(2)
    samples = {kind_of(packet): packet for packet in packets}
    # Reports and receipts need a review queue, so test_reports.py changes theirs.
    assert set(Kind) - set(samples) <= {Kind.DECLINE, Kind.NEED, Kind.REPORT, Kind.RECEIPT}
    packets.clear()
    for _, recipient, wire in samples.values():
        refused = fleet.members.get(recipient, fleet.server).refused
        places = {*range(60), *range(0, len(wire), 7), len(wire) - 1}
        before = refused.total() - refused["stale"]
        for at in places:
            fleet.deliver(recipient, wire[:at] + bytes([wire[at] ^ 1]) + wire[at + 1 :])
        assert refused.total() - refused["stale"] == before + len(places)
    assert packets == []


def test_a_replayed_round_changes_nothing_and_is_counted():
    fleet = wired(3)
    packets = record(fleet)
    fleet.run(task(3))
    old, work = list(packets), []
    fleet.run(task(3))
    head = fleet.ledger.head
    fleet.workers = dict.fromkeys(names(3), work.append)
    packets.clear()
    for packet in old:
        fleet.deliver(packet.recipient, packet.wire)
    assert (packets, work, fleet.ledger.head) == ([], [], head)
    assert sum(party.refused["stale"] for party in (fleet.server, *fleet.members.values())) == len(
        old
    )


@pytest.mark.parametrize(
    ("wire", "reason"),
    [
        (bytes(MAX_MESSAGE_BYTES + 1), "oversized"),
        (b"\3" + bytes(100), "version"),
        (b"", "malformed"),
        (b"\2\x20\0" + b"\x91" * 9000, "malformed"),
    ],
    ids=["oversized", "newer", "empty", "nested"],
)
def test_invalid_bytes_are_counted_by_reason(wire, reason):
    fleet = wired(1)
    for party in (fleet.server, fleet.members["g00"]):
        assert party.receive(wire, 0) == []
        assert party.refused == {reason: 1}


@pytest.fixture(scope="module")
def idle():
    return wired(1)


@given(st.integers(1, 3), st.binary(max_size=80))
def test_no_header_can_raise(idle, version, header):
    wire = bytes([version]) + len(header).to_bytes(2, "big") + header + bytes(64)
    assert idle.server.receive(wire, 0) == idle.members["g00"].receive(wire, 0) == []
