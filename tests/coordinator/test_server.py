"""The life of a fleet between rounds: presence, releases, restarts, revocation, epochs."""

import sqlite3
from hashlib import sha256

import pytest
from msgspec.structs import replace

from coordinator.fleet.running_round import RoundRequest
from coordinator.store.ledger import PolicyEntry
from coordinator.store.registry import Published
from edge_sdk.errors import BundleError, InputError
from edge_sdk.protocol.envelope import Kind, in_version
from edge_sdk.protocol.member import Member
from edge_sdk.protocol.member_state import REWRITTEN, VolatileStore
from edge_sdk.protocol.messages import STAGES, HeartbeatStatus, Terms
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Authority
from tests.edge_sdk.protocol.fleets import (
    assert_exact,
    join,
    kind_of,
    mend,
    names,
    record,
    task,
    wired,
)


def publish(fleet, number, to=None):
    bundle = sign_release(fleet.identity, number, f"release {number}".encode())
    fleet.post(fleet.server.publish(bundle, to, fleet.now))
    fleet.wait(0)
    return bundle


def presence(fleet, name):
    return fleet.server.sessions.presence(name, fleet.now)


def backup(fleet):
    copy = sqlite3.connect(":memory:")
    fleet.database.backup(copy)
    return copy


def start(fleet, members):
    request = RoundRequest(task(members), names(members), 20, deadline_s=30, stage_deadline_s=30)
    fleet.post(fleet.server.start(fleet.registry.next_round(), request, fleet.now))


def test_heartbeats_carry_the_status_privately_and_are_small():
    fleet = wired(1)
    fleet.members["g00"].status = HeartbeatStatus(12.5, 3, "the sensor is quiet")
    packets = record(fleet)
    fleet.wait(600)
    assert presence(fleet, "g00").status == HeartbeatStatus(12.5, 3, "the sensor is quiet")
    assert not any(b"sensor" in packet.wire for packet in packets)
    assert sum(len(packet.wire) for packet in packets) < 10 * 450


def test_a_replayed_heartbeat_does_not_keep_a_silent_gateway_online():
    fleet = wired(1)
    packets = record(fleet)
    fleet.wait(61)
    (heartbeat,) = (packet for packet in packets if packet.sender == "g00")
    fleet.silence({"g00": Kind.HEARTBEAT})
    fleet.wait(170)
    assert presence(fleet, "g00").online
    fleet.deliver("coordinator", heartbeat.wire)
    fleet.wait(20)
    assert not presence(fleet, "g00").online
    assert fleet.server.refused == {"stale": 1}


def test_new_and_returning_gateways_catch_up_to_the_release_meant_for_them():
    fleet = wired(3)
    fleet.silence({"g01": Kind.HEARTBEAT, "g02": Kind.HEARTBEAT})
    fleet.wait(200)
    general, canary = publish(fleet, 1), publish(fleet, 2, to=["g00", "g01"])
    assert fleet.releases == {"g00": canary}

    fleet.start_coordinator(fleet.identity)
    publish(fleet, 1)
    publish(fleet, 2, to=["g00", "g01"])
    mend(fleet)
    join(fleet, "new")
    fleet.wait(70)
    assert fleet.releases == {"g00": canary, "g01": canary, "g02": general, "new": general}

    fleet.post(fleet.server.publish(canary, None, fleet.now))
    fleet.wait(1)
    assert {presence(fleet, name).release for name in fleet.members} == {(1, 2)}
    assert len(fleet.ledger.entries("release", 0)) == 2


def test_a_gateway_that_lost_its_bundle_gets_it_again():
    fleet = wired(1)
    bundle = publish(fleet, 1)
    fleet.releases.clear()
    fleet.start_gateway("g00", release=(1, 1))
    fleet.wait(5)
    assert fleet.releases == {}
    fleet.start_gateway("g00")
    fleet.wait(5)
    assert fleet.releases == {"g00": bundle}


def test_an_old_bundle_changes_nothing_even_after_a_restart():
    fleet = wired(1)
    packets = record(fleet)
    first = publish(fleet, 1)
    old = [packet for packet in packets if kind_of(packet) in (Kind.RELEASE, Kind.BLOB)]
    second = publish(fleet, 2)
    fleet.start_gateway("g00")
    for packet in old:
        fleet.deliver("g00", packet.wire)
    assert fleet.releases == {"g00": second}
    assert fleet.members["g00"].refused == {"stale": 2}
    with pytest.raises(BundleError, match="does not follow release 2"):
        fleet.server.publish(first, None, fleet.now)


@pytest.mark.parametrize("cheat", ["unlogged", "swapped", "unsigned"])
def test_a_gateway_installs_only_a_release_that_the_ledger_holds(cheat, monkeypatch):
    fleet = wired(1)
    other = sign_release(fleet.identity, 1, b"for you alone")
    if cheat == "unsigned":
        other = other[:-64] + bytes(64)
    honest = fleet.registry.release

    def dishonest(release):
        stored = honest(release)
        entry = stored.entry
        if cheat == "unlogged":
            digests = (sha256(each).hexdigest().encode() for each in (stored.content, other))
            entry = entry.replace(*digests)
        return Published(other, entry, stored.position)

    monkeypatch.setattr(fleet.registry, "release", dishonest)
    publish(fleet, 1)
    fleet.wait(10)
    assert fleet.releases == {}
    assert fleet.members["g00"].refused["signature" if cheat == "unsigned" else "forbidden"]


def test_terms_reach_a_gateway_once_and_outlast_restarts():
    fleet = wired(1)
    fleet.registry.set_terms(Terms(9, 4))
    size = fleet.ledger.head.size
    fleet.start_coordinator(fleet.identity)
    fleet.registry.set_terms(Terms(9, 4))
    fleet.wait(200)
    assert (fleet.ledger.head.size, fleet.members["g00"].refused) == (size, {})
    fleet.start_gateway("g00")
    held = fleet.members["g00"].state.stored.terms
    assert (held.rho, held.referrals_a_day) == (9, 4)


@pytest.mark.parametrize("reason", ["forbidden", "stale", "malformed"])
def test_a_gateway_refuses_terms_that_are_unlogged_older_or_would_silence_it(reason, monkeypatch):
    fleet = wired(1)
    fleet.registry.set_terms(Terms(2, 0))
    older = fleet.registry.terms_after(0, fleet.ledger.head.size)
    fleet.registry.set_terms(Terms(9, 4))
    fleet.wait(70)
    fleet.registry.set_terms(Terms(0.5 if reason == "malformed" else 3, 0))
    size = fleet.ledger.head.size
    offer = fleet.registry.terms_after(0, size)
    if reason == "forbidden":
        offer = replace(offer, entry=older.entry)
    elif reason == "stale":
        offer = replace(older, inclusion=fleet.ledger.inclusion_proof(older.index, size))
    monkeypatch.setattr(fleet.registry, "terms_after", lambda *_: offer)
    fleet.wait(70)
    member = fleet.members["g00"]
    assert (member.state.stored.terms.rho, set(member.refused)) == (9, {reason})


@pytest.mark.parametrize("stage", STAGES)
def test_the_next_round_works_after_the_coordinator_dies_at_any_stage(stage):
    fleet = wired(3)
    packets = record(fleet)
    start(fleet, 3)
    assert fleet.wait(1, until=lambda: STAGES[stage][1] in map(kind_of, packets))
    fleet.start_coordinator(fleet.identity)
    result = fleet.run(task(3))
    assert result.number == 2
    assert_exact(result.groups[0])


@pytest.mark.parametrize("stage", list(STAGES)[:-1])
def test_a_gateway_that_restarts_in_mid_round_says_so_and_joins_the_next(stage):
    fleet = wired(12)
    fleet.run(task(12))
    packets = record(fleet)
    start(fleet, 12)
    fleet.wait(1, until=lambda: STAGES[stage][1] in [kind_of(p) for p in packets if p[0] == "g00"])
    fleet.start_gateway("g00")
    assert fleet.wait(0, until=lambda: fleet.server.finished)
    result = fleet.server.conclude(fleet.now)
    assert_exact(result.groups[0])
    assert "g00" in result.participants or "restarted" in result.left_out["g00"]
    assert fleet.run(task(12)).left_out == {}


def test_gateways_that_join_in_mid_round_wait_for_the_next():
    fleet = wired(3)
    start(fleet, 3)
    join(fleet, "g03")
    join(fleet, "g04")
    fleet.wait(1)
    assert fleet.server.conclude(fleet.now).participants == names(3)
    assert fleet.run(task(5)).participants == names(5)


def test_an_uncertified_sender_changes_nothing_and_is_counted():
    fleet = wired(3)
    head = fleet.ledger.head
    for name in ("g00", "intruder"):
        uncertified = Member(Authority.create("wired").enrol(name), VolatileStore())
        fleet.deliver("coordinator", *uncertified.connected(0))
    assert (fleet.server.refused, fleet.ledger.head) == ({"stranger": 2}, head)
    assert fleet.run(task(3), [*names(3), "intruder"]).left_out == {
        "intruder": "intruder is not enrolled"
    }


def test_a_revoked_gateway_is_shut_out_for_good_and_a_new_key_lets_it_back():
    fleet = wired(4)
    revocations = fleet.authority.revoke(fleet.identities["g00"].certificate)
    fleet.post(fleet.server.revoke(revocations, fleet.now))
    fleet.start_coordinator(fleet.identity)
    publish(fleet, 1)
    assert fleet.run(task(3)).left_out == {"g00": "g00 is revoked"}
    fleet.wait(5)
    assert sorted(fleet.releases) == names(4)[1:]
    assert fleet.server.refused["revoked"] > 0
    assert fleet.members["g01"].state.stored.revocations == revocations

    join(fleet, "g00")
    join(fleet, "g04")
    fleet.wait(1)
    assert fleet.run(task(5)).left_out == {}


def test_a_revocation_list_copied_to_one_gateway_reaches_the_fleet():
    fleet = wired(4)
    fleet.members["g01"].state.adopt(fleet.authority.revoke(fleet.identities["g00"].certificate))
    fleet.wait(1)
    assert presence(fleet, "g00").revoked


def test_a_revoked_coordinator_is_not_obeyed():
    fleet = wired(3)
    for member in fleet.members.values():
        member.state.adopt(fleet.authority.revoke(fleet.identity.certificate))
        assert member.problem == "the coordinator's key is revoked"
    publish(fleet, 1)
    assert (fleet.run(task(3)).groups, fleet.releases) == ([], {})


@pytest.mark.parametrize("regrown", [0, 2, 5], ids=["shorter", "as long", "longer"])
def test_a_rewritten_history_halts_gateways_until_a_new_epoch(regrown):
    fleet = wired(3)
    earlier = backup(fleet)
    for _ in range(3):
        fleet.run(task(3))
    fleet.database = earlier
    fleet.start_coordinator(fleet.identity)
    for _ in range(regrown):
        fleet.ledger.append(PolicyEntry("another history"))
    fleet.wait(5)
    assert presence(fleet, "g00").status.problem == REWRITTEN
    assert presence(fleet, "g00").status.ledger_conflict

    fleet.start_gateway("g00")
    publish(fleet, 1)
    *_, result = (fleet.run(task(3)) for _ in range(4))
    assert result.left_out == dict.fromkeys(names(3), f"declined: {REWRITTEN}")
    assert fleet.releases == {}

    fleet.start_coordinator(fleet.authority.enrol("coordinator", "coordinator"))
    assert_exact(fleet.run(task(3)).groups[0])
    bundle = publish(fleet, 1)
    fleet.wait(5)
    assert fleet.releases["g00"] == bundle
    assert presence(fleet, "g00").status.problem == ""


def test_the_coordinator_says_which_gateway_needs_an_upgrade():
    fleet = wired(0)
    old, stranger = fleet.authority.enrol("old"), Authority.create("wired").enrol("stranger")
    introductions = [
        in_version(1, each, *Member(each, VolatileStore()).connected(0)) for each in (old, stranger)
    ]
    packets = record(fleet)
    for wire in introductions:
        fleet.deliver("coordinator", wire)
    assert [packet.recipient for packet in packets] == ["old"] * 3
    assert list(fleet.registry.gateways) == ["old"]
    assert presence(fleet, "old").upgrade.startswith("the gateway needs an upgrade")

    join(fleet, "old")
    fleet.wait(1)
    fleet.deliver("coordinator", introductions[0])
    assert (presence(fleet, "old").online, presence(fleet, "old").upgrade) == (True, "")


def test_a_gateway_of_protocol_1_is_brought_to_say_that_it_needs_an_upgrade():
    """Today's `Member` plays it, since offers and their checks are the same in both protocols."""
    fleet = wired(1)
    fleet.post(fleet.server.publish(sign_release(fleet.identity, 4, b"model"), None, fleet.now))
    fleet.wait(5)

    def carry(packet):
        if packet.sender == "g00":
            return [(0, in_version(1, fleet.identities["g00"], packet.wire))]
        return [(0, in_version(2, fleet.identity, packet.wire))] if packet.wire[0] == 1 else []

    fleet.carry = carry
    fleet.start_coordinator(fleet.identity)
    fleet.registry.enrol([fleet.authority.enrol("other").certificate])  # so it asks for a proof
    fleet.start_gateway("g00", release=(fleet.identity.epoch, 4))
    fleet.wait(5)
    assert fleet.members["g00"].problem.endswith("upgrade fedward")
    assert fleet.members["g00"].installer.release[1] == 4

    fleet.carry = lambda packet: [(0, packet.wire)]
    fleet.start_gateway("g00")
    bundle = sign_release(fleet.identity, 5, b"model")
    fleet.post(fleet.server.publish(bundle, None, fleet.now))
    fleet.wait(5)
    assert (fleet.releases["g00"], fleet.members["g00"].problem) == (bundle, "")


@pytest.mark.parametrize(("version", "older"), [(1, "the coordinator"), (3, "the gateway")])
def test_a_gateway_says_which_end_needs_an_upgrade(version, older):
    fleet = wired(1)
    member, ((_, roll_call),) = fleet.members["g00"], fleet.server.connected(0)
    other = in_version(version, fleet.identity, roll_call)
    member.receive(other[:-1] + bytes([other[-1] ^ 1]), 0)
    assert member.problem == ""
    member.receive(other, 0)
    assert member.problem.startswith(f"{older} needs an upgrade")
    member.receive(roll_call, 0)
    assert member.problem == ""


@pytest.mark.parametrize("stage", STAGES)
def test_only_a_gateway_that_is_left_out_for_silence_has_timed_out(stage):
    fleet = wired(4)
    fleet.silence({"g00": STAGES[stage][1]})
    result = fleet.run(task(4), [*names(4), "unknown"])
    assert result.timed_out == {"g00"} - set(result.participants)


def test_the_coordinator_of_an_earlier_epoch_is_ignored():
    fleet = wired(3)
    first, earlier = fleet.identity, backup(fleet)
    fleet.start_coordinator(fleet.authority.enrol("coordinator", "coordinator"))
    fleet.wait(5)
    with pytest.raises(InputError, match="last signed by another key, in epoch 2"):
        fleet.start_coordinator(first)
    fleet.database = earlier
    fleet.start_coordinator(first)
    assert fleet.run(task(3)).groups == []


def test_a_gateway_with_a_full_disk_declines_and_recovers(monkeypatch):
    fleet = wired(4)
    fleet.run(task(4))

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(fleet.stores["g00"], "save", full)
    bundle = publish(fleet, 1)
    result = fleet.run(task(3))
    assert "cannot save its fleet state: No space left" in result.left_out["g00"]
    assert "g00" not in fleet.releases
    monkeypatch.undo()
    assert fleet.run(task(4)).left_out == {}
    fleet.wait(10)
    assert fleet.releases["g00"] == bundle


def test_a_coordinator_that_cannot_write_publishes_nothing_and_recovers():
    fleet = wired(3)
    head, bundle = fleet.ledger.head, sign_release(fleet.identity, 1, bytes(100_000))
    fleet.database.execute("PRAGMA query_only = ON")
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        fleet.server.publish(bundle, None, fleet.now)
    fleet.wait(70)
    assert (fleet.ledger.head, fleet.releases) == (head, {})
    fleet.database.execute("PRAGMA query_only = OFF")
    assert publish(fleet, 1) == fleet.releases["g00"]


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (b'{"version": 2}', "format 2 .* upgrade"),
        (b'{"version": 1, "auth', "damaged"),
        (b"", "damaged"),
    ],
)
def test_state_that_cannot_be_read_is_refused(stored, message):
    store = VolatileStore()
    store.save(stored)
    with pytest.raises(InputError, match=message):
        Member(Authority.create("ward").enrol("icu"), store)


def test_a_damaged_checkpoint_is_not_blamed_on_the_coordinator():
    fleet = wired(1)
    store = fleet.stores["g00"]
    store.save(store.load().replace(b'"size":2', b'"size":3'))
    with pytest.raises(InputError, match="damaged"):
        fleet.start_gateway("g00")
