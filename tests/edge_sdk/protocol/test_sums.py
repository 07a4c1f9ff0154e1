import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.harness.simulated_fleet import SimulatedFleet
from edge_sdk.protocol import shamir
from edge_sdk.protocol.envelope import Envelope, Kind, box_between
from edge_sdk.protocol.masking import Vector
from edge_sdk.protocol.messages import STAGES, threshold
from edge_sdk.protocol.tasks import Contribution, Task
from tests.edge_sdk.protocol.fleets import (
    SIZE,
    assert_counts_exact,
    assert_exact,
    contribution,
    kind_of,
    names,
    partners_of,
    record,
    task,
    wired,
)

ANSWERS = [answer for _, answer in STAGES.values()]
NO_COUNTS = np.zeros(0, int)


@given(st.data())
@settings(max_examples=40)
def test_sum_is_exact_under_any_dropouts_that_the_threshold_allows(data):
    roster = data.draw(st.integers(3, 12))
    late = data.draw(st.integers(0, 2))
    everyone = data.draw(st.permutations(names(roster + late)))
    stages = data.draw(st.lists(st.sampled_from(ANSWERS[1:]), max_size=roster - threshold(roster)))
    dropouts = dict(zip(everyone, [Kind.ADVERTISE_KEYS] * late + stages, strict=False))
    fleet = wired(roster + late)
    fleet.silence(dropouts)

    result = fleet.run(task(roster), deadline_s=2)

    dropped = partners_of(fleet, *(name for name, kind in dropouts.items() if kind in ANSWERS[1:3]))
    if len(dropped | set(dropouts)) - late > roster - threshold(roster):
        assert result.groups == []
        return
    (group,) = result.groups
    assert set(result.left_out) == dropped | set(everyone[:late])
    assert set(group.members) == set(everyone) - set(result.left_out)
    assert_exact(group)


@pytest.mark.parametrize("stage", list(STAGES)[1:])
def test_one_dropout_too_many_gives_no_sum_and_says_why(stage):
    fleet = wired(7)
    triple = next(each.names for each in fleet.run(task(7)).partners if len(each.names) == 3)
    fleet.silence(dict.fromkeys(triple, STAGES[stage][1]))
    result = fleet.run(task(7))
    assert result.groups == []
    assert set(result.left_out.values()) == {
        f"no answer at the {stage} stage",
        f"its group had 4 of 7 gateways left at the {stage} stage, and needs 5",
    }


def test_a_group_of_twenty_survives_three_dropouts_and_their_partners():
    fleet = wired(20)
    pairs = [each.names for each in fleet.run(task(20)).partners[:3]]
    fleet.silence({first: Kind.MASKED for first, _ in pairs})
    result = fleet.run(task(20))
    (group,) = result.groups
    assert len(group.members) == 14
    assert all(result.left_out[b] == f"its partner {a} dropped out" for a, b in pairs)
    assert_exact(group)


def test_a_failed_group_does_not_affect_the_others():
    fleet = wired(9)
    fleet.silence({"g00": Kind.MASKED})
    result = fleet.run(task(3), group_size=3)
    assert (len(result.groups), len(result.left_out)) == (2, 3)
    for group in result.groups:
        assert_exact(group)


@pytest.mark.parametrize(
    ("gateways", "min_cohort", "group_size", "sizes"),
    [
        (7, 3, 5, [3, 4]),
        (4, 3, 3, [4]),
        (7, 5, 6, [7]),
        (2, 3, 20, []),
        (2, 2, 3, [2]),
        (6, 4, 3, [6]),
    ],
)
def test_groups_are_even_and_respect_min_cohort(gateways, min_cohort, group_size, sizes):
    result = wired(gateways, min_cohort=min_cohort).run(task(3), group_size=group_size)
    assert sorted(len(group.members) for group in result.groups) == sizes
    assert len(result.left_out) == gateways - sum(sizes)
    assert all(f"no group of at least {min_cohort}" in why for why in result.left_out.values())


def test_one_gateway_with_a_large_min_cohort_does_not_block_the_rest():
    fleet = wired(5)
    fleet.start_gateway("g00", min_cohort=10)
    result = fleet.run(task(4))
    assert list(result.left_out) == ["g00"]
    assert_exact(result.groups[0])


def test_a_large_vector_and_model_travel_in_chunks():
    fleet, seen = wired(3), []
    model = np.random.default_rng(0).bytes(200_000)
    fleet.workers["g00"] = lambda task: seen.append(task.model) or contribution("g00", 130_000)
    assert_exact(fleet.run(task(3, model, 130_000)).groups[0])
    assert seen == [model]


@pytest.mark.parametrize(("members", "bits", "levels"), [(20, 8, 6), (21, 8, 1560), (3, 16, 10922)])
def test_everyone_at_the_limit_does_not_wrap(members, bits, levels):
    limit = Task("train", b"", b"", 5000, 0.3, 0, bits)
    update = np.resize(np.float32([9, -9, 0.3, -0.3]), 5000)
    total = Vector(limit, members)
    for _ in range(members):
        one = Vector(limit, members)
        one.write(Contribution(NO_COUNTS, update))
        total.add(bytes(one))
    summed = total.read(())
    assert summed.clipped == members * 2500
    assert summed.update == pytest.approx(members * np.sign(update) * 0.3, abs=3.01 * 0.3 / levels)


def test_rounding_has_no_bias():
    vector = Vector(Task("train", b"", b"", 400_000), 20)
    vector.write(Contribution(NO_COUNTS, np.resize(np.float32([0.01, -0.07]), 400_000)))
    means = vector.read(()).update.reshape(-1, 2).mean(axis=0, dtype=float)
    assert means == pytest.approx([0.01, -0.07], abs=1.2e-3)  # 6 standard errors


def test_a_task_of_counts_alone():
    fleet = SimulatedFleet(
        {n: lambda _, n=n: Contribution(contribution(n).counts) for n in names(3)}
    )
    (group,) = fleet.run(Task("survey", b"", counts_size=3)).groups
    assert_counts_exact(group)
    assert group.update.size == 0


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (None, "nothing to give"),
        (Contribution(np.zeros(3, int), np.full(SIZE, np.nan, np.float32)), "NaN"),
        (Contribution(np.zeros(3, int), np.zeros(SIZE + 1, np.float32)), "an update of 40"),
        (Contribution(np.zeros(3, int)), "an update of 40"),
        (Contribution(np.zeros(3), np.zeros(SIZE, np.float32)), "3 integers"),
        (Contribution(np.full(3, 2**31), np.zeros(SIZE, np.float32)), "32 bits"),
    ],
)
def test_what_cannot_be_summed_is_declined_at_once(bad, reason):
    fleet = wired(4)
    fleet.workers["g00"] = lambda _: bad
    result = fleet.run(task(3))
    assert reason in result.left_out["g00"]
    assert result.seconds == 0
    assert_exact(result.groups[0])


def test_a_masked_vector_looks_like_noise_even_to_the_coordinator():
    fleet = SimulatedFleet(
        dict.fromkeys(names(3), lambda _: Contribution(NO_COUNTS, np.zeros(50_000, np.float32)))
    )
    packets = record(fleet)
    fleet.run(Task("train", b"", update_size=50_000))
    upload = next(packet for packet in packets if kind_of(packet) is Kind.MASKED)
    box = box_between(fleet.identity, fleet.identities[upload.sender].certificate)
    opened = np.frombuffer(box.decrypt(Envelope.parse(upload.wire).body), np.uint8)
    assert np.bincount(opened).max() < 300  # 195 expected of each value; unmasked, 50,000 zeros


@given(st.binary(min_size=32, max_size=32), st.permutations(range(9)))
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret, indexes):
    shares = shamir.split(secret, count=9, threshold=7)

    def rebuilt(chosen):
        return shamir.Combiner(chosen).combine(shares[index] for index in chosen)

    assert rebuilt(indexes[:7]) == secret
    assert rebuilt(indexes[:6]) != secret


def test_the_modulus_is_prime():
    assert all(pow(base, shamir.PRIME - 1, shamir.PRIME) == 1 for base in (2, 3, 5, 7, 11, 13))


def test_gateways_that_refuse_small_groups_form_a_larger_one():
    fleet = wired(12)
    for number in range(6):
        fleet.start_gateway(f"g{number:02}", min_cohort=5)
    result = fleet.run(task(3), group_size=3)
    assert sorted(len(group.members) for group in result.groups) == [3, 3, 6]
