"""Batches through the life of a fleet: who is summed with whom, and what that leaves hidden."""

import sqlite3
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.harness.simulated_fleet import SimulatedFleet
from coordinator.fleet.batches import Applicant, arrange, names_in
from edge_sdk.protocol.envelope import Kind
from edge_sdk.protocol.messages import MAX_COHORT, MAX_GROUP, HeartbeatStatus
from edge_sdk.protocol.partners import MAX_OFFSET, Partners
from edge_sdk.protocol.tasks import Task
from tests.edge_sdk.protocol.fleets import assert_counts_exact, join, names, task, wired, worker


def sums(fleet, **options):
    fleet.wait(0)
    result = fleet.run(task(3), group_size=3, deadline_s=1, **options)
    for group in result.groups:
        assert_counts_exact(group)
    return sorted(group.members for group in result.groups)


def isolated(memberships):
    """The gateways that some linear combination of these sums would leave alone."""
    everyone = sorted({name for members in memberships for name in members})
    rows = [[name in members for name in everyone] for members in set(memberships)]
    rank = np.linalg.matrix_rank(np.array(rows, float))
    units = zip(everyone, np.eye(len(everyone)), strict=True)
    return [name for name, unit in units if np.linalg.matrix_rank([*rows, unit]) == rank]


@pytest.mark.parametrize(
    ("gateways", "sizes"),
    [(3, [3]), (5, [5]), (11, [3, 4, 4]), (15, [3] * 5), (20, [4] * 5), (1000, [4] * 250)],
)
def test_batches_have_three_to_five_members_and_number_five_from_fifteen(gateways, sizes):
    groups, waiting = arrange(dict.fromkeys(names(gateways), Applicant()), {})
    assert (sorted(len(names_in(group)) for group in groups), waiting) == (sizes, {})


def test_a_newcomer_waits_for_a_second():
    fleet = wired(3)
    first = sums(fleet)
    join(fleet, "g03")
    assert sums(fleet) == first
    assert "waits for one more gateway" in fleet.run(task(3)).left_out["g03"]
    join(fleet, "g04")
    assert sums(fleet) == [tuple(names(5))]


def test_the_whole_pairs_of_broken_batches_are_summed_together_until_the_others_return():
    fleet = wired(20)
    before = sums(fleet)
    lost = [batch[0] for batch in before[:2]]
    fleet.silence(dict.fromkeys(lost, Kind.ADVERTISE_KEYS))
    out = {name for each in lost for name in fleet.registry.partners[each].names}
    assert sums(fleet) == sorted([tuple(sorted({*before[0], *before[1]} - out)), *before[2:]])
    fleet.silence({})
    assert sums(fleet) == before


def test_a_newcomer_takes_the_place_of_a_revoked_gateway_but_not_of_a_silent_one():
    fleet = wired(3)
    sums(fleet)
    del fleet.members["g02"]
    join(fleet, "g03")
    fleet.wait(0)
    assert fleet.run(task(3)).left_out["g00"] == "it is summed only with g02, who gave nothing"
    fleet.revoke("g02")
    assert sums(fleet) == [("g00", "g01", "g03")]


def test_the_survivors_of_revoked_gateways_regroup_where_their_offsets_cancel():
    fleet = wired(6)
    sums(fleet)
    gone = [name for name, it in fleet.registry.partners.items() if abs(dict(it.members)[name]) > 1]
    for name in gone:
        fleet.revoke(name)
    assert sums(fleet) == [tuple(name for name in names(6) if name not in gone)]


def test_a_replaced_gateway_gets_its_place_and_offset_back():
    fleet = wired(7)
    before, held = sums(fleet), fleet.members["g00"].state.stored.partners
    fleet.revoke("g00")
    fleet.start_coordinator(fleet.identity)
    join(fleet, "g00")
    join(fleet, "g07")
    assert sums(fleet) == before
    assert fleet.members["g00"].state.stored.partners == held


def test_batches_outlast_a_coordinator_restored_from_before_they_were_made():
    fleet, backup = wired(7), sqlite3.connect(":memory:")
    fleet.database.backup(backup)
    before = sums(fleet)
    fleet.database = backup
    fleet.start_coordinator(fleet.authority.enrol("coordinator", "coordinator"))
    join(fleet, "g07")
    assert sums(fleet) == before


@pytest.mark.parametrize("seed", range(4))
def test_no_combination_of_sums_isolates_a_gateway_whatever_happens(seed):
    fleet, chance, seen = wired(7), Random(seed), []
    for step in range(30):
        name = chance.choice(list(fleet.members))
        match chance.choice(["join", "join", "revoke", "restart", "coordinator"]):
            case "join":
                join(fleet, f"new{step}")
            case "revoke":
                fleet.revoke(name)
                del fleet.members[name]
            case "restart":
                fleet.start_gateway(name, min_cohort=chance.choice([2, 3, 6]))
            case "coordinator":
                fleet.start_coordinator(fleet.identity)
        fleet.lose(0.1, chance)
        seen += sums(fleet)
    assert len(set(seen)) > 4
    assert isolated(seen) == []
    assert isolated([*seen, seen[0][1:]])


def test_a_gateway_that_does_not_train_is_no_partner_of_one_that_does():
    fleet = wired(7)
    for name in names(3):
        fleet.members[name].status = HeartbeatStatus(declines=("train",))
    fleet.wait(1)
    fleet.run(Task("observe", b"", update_size=40, counts_size=3))
    assert sums(fleet) == [tuple(names(7)[3:])]


@pytest.mark.parametrize(
    ("others", "metered", "summed"), [(3, 1, [3]), (2, 1, [3]), (0, 4, [4]), (4, 3, [3, 4])]
)
def test_a_metered_gateway_is_a_partner_of_others_only_where_they_need_it(others, metered, summed):
    fleet = wired(others + metered)
    for name in names(metered):
        fleet.members[name].status = HeartbeatStatus(training_bytes=4_000_000)
    fleet.wait(120)
    assert sorted(map(len, sums(fleet, choose=list))) == summed
    for name in names(metered):
        fleet.members[name].status = HeartbeatStatus(declines=("train",), training_bytes=0)
    fleet.wait(1)
    assert sum(map(len, sums(fleet))) == (others if others >= 3 else 0)


@pytest.mark.parametrize("min_cohort", [11, 21])
def test_a_raised_min_cohort_is_met_in_rounds_that_invite_only_some(min_cohort):
    fleet = wired(32)
    sums(fleet)
    fleet.start_gateway("g00", min_cohort=min_cohort)
    rounds = [sums(fleet, choose=lambda every: [b for b in every if "g00" in b]) for _ in range(4)]
    ((members,),) = filter(None, rounds)
    assert min_cohort <= len(members) < min_cohort + 4


@pytest.mark.parametrize("min_cohort", [7, 12, 15])
def test_one_min_cohort_merges_a_defended_fleet_in_only_one_round_of_four(min_cohort):
    applicants = dict.fromkeys(names(15), Applicant()) | {"g00": Applicant(min_cohort)}
    rounds = [arrange(applicants, {}, turn=turn) for turn in range(4)]
    assert [len(each.waiting) for each in rounds] == [0, 3, 3, 3]
    assert [len(each.groups) for each in rounds[1:]] == [4, 4, 4]
    assert "one round of 4" in rounds[1].waiting["g00"]

    everyone = dict.fromkeys(names(15), Applicant(min_cohort))
    assert not arrange(everyone, {}, turn=1).waiting


def test_the_largest_cohort_fits_in_a_roster():
    longest = [name.ljust(48, "x") for name in names(MAX_COHORT + 3)]
    fleet = SimulatedFleet({name: worker(name) for name in longest}, min_cohort=MAX_COHORT)
    assert [len(members) for members in sums(fleet)] == [MAX_COHORT + 3]


@given(st.integers(2, MAX_COHORT), st.integers(0, 130), st.data())
@settings(max_examples=60)
def test_every_min_cohort_is_met_and_every_gateway_has_a_turn(min_cohort, more, data):
    everyone = names(max(min_cohort + more, 3))
    strict = everyone[: data.draw(st.sampled_from([1, 5, len(everyone)]))]
    applicants = {name: Applicant(min_cohort if name in strict else 3) for name in everyone}
    summed = set()
    for turn in range(0, 60, 7):
        for members in map(names_in, arrange(applicants, {}, turn=turn).groups):
            assert max(applicants[it].min_cohort for it in members) <= len(members) <= MAX_GROUP
            summed.update(members)
    assert summed == set(everyone)


def test_a_gateway_cannot_leave_its_partner_for_a_newcomer():
    recorded = dict.fromkeys("ab", Partners((("a", 1), ("b", -1)), "a"))
    claim = Applicant(2, Partners((("a", 1), ("new", -1)), "a"))
    assert arrange({"a": claim, "new": Applicant(2)}, recorded).groups == []


def test_a_gateway_whose_place_was_taken_while_it_got_new_keys_is_regrouped():
    fleet = wired(3)
    sums(fleet)
    fleet.revoke("g02")
    join(fleet, "g03")
    sums(fleet)
    for name in "g02", "g04":
        join(fleet, name)
    assert sums(fleet) == [tuple(names(5))]
    assert fleet.registry.partners["g02"].names == ("g02", "g04")


def test_a_false_claim_to_partners_affects_no_other_gateway():
    honest = dict.fromkeys(names(6), Applicant())
    groups = arrange(honest, {}).groups
    recorded = {name: each for group in groups for each in group for name in each.names}
    huge = ("a", MAX_OFFSET), ("b", MAX_OFFSET), ("c", -MAX_OFFSET), ("liar", -MAX_OFFSET)
    for members in (("g00", 1), ("liar", -1)), (("x", 1), ("y", -1)), huge:
        liar = {"liar": Applicant(partners=Partners(members, "g00"), released=("a", "b"))}
        assert arrange(honest | liar, recorded, revoked="ab").groups == groups
