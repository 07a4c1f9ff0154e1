import numpy as np
import pytest

from bench.benchmarks.availability import run_with_silent
from bench.benchmarks.curious import compare
from bench.benchmarks.membership import attack_control, attack_power
from bench.benchmarks.poisoning import PoisonedFleet, after_a_release, from_the_start
from bench.data.dataset import Dataset
from bench.harness.poisoners import ATTACKS
from coordinator.training.plan import Plan
from tests.commands import bench
from tests.samples import table, write_table


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("adversary") / "rows.csv", table(6000))


@pytest.fixture(scope="module")
def data(file):
    return Dataset.read([file])


def test_advantage_is_unbiased_by_chance_and_finds_a_real_gap():
    rng = np.random.default_rng(0)
    members = rng.random(2000) < 0.5
    by_chance = [attack_power(rng.normal(size=2000), members) for _ in range(200)]
    assert abs(np.mean([each["advantage"] for each in by_chance])) < 0.005
    assert np.mean([each["advantage"] > each["error_95"] for each in by_chance]) < 0.1
    # Normals one deviation apart: 2 * Phi(1/2) - 1.
    found = attack_power(rng.normal(size=2000) + members, members)
    assert found["advantage"] == pytest.approx(0.383, abs=found["error_95"])


def test_an_overfitted_model_is_caught(data):
    for attack in attack_control(data, shadows=4).values():
        assert attack["advantage"] - attack["error_95"] > 0.1


def test_fifteen_gateways_with_losses_withstand_a_poisoner(tmp_path):
    data = Dataset.read([write_table(tmp_path / "rows.csv", table(30_000))])
    attacks = [name for name in ATTACKS if name != "backdoor"]
    results = from_the_start(data, Plan(rounds=12), attacks, PoisonedFleet(15, 1, loss=0.1))
    assert all(figures["released"] for figures in results.values())
    assert max(results[attack]["f1_lost"] for attack in attacks) < 0.01


def test_the_gate_refuses_a_poisoned_candidate(data):
    attack, plan = "reversed update", Plan(rounds=4, combine="mean")
    results = after_a_release(data, plan, [attack], PoisonedFleet(10, 1), runs=1)
    assert results[attack]["worst_candidate_f1"] < results["clean"]["f1"] - 0.01
    assert results[attack]["released"] == 0


def test_a_curious_coordinator_succeeds_only_without_batches():
    off, on, revoking = compare(11, runs=100, seed=0).values()
    linear = ("vectors_recovered", "weights_and_counts_recovered")
    traces = ("ports_traced_from_updates", "ports_traced_from_surveys", "outlier_traced")
    assert all(off[attack] for attack in linear)
    assert all(off["tables"][attack] for attack in traces)
    assert min(on["sums"], revoking["sums"]) > 100
    assert not any(on["tables"][attack] for attack in traces)
    assert not any(each[attack] for each in (on, revoking) for attack in linear)

    assert off["labelled_sensors"]["outlier_traced"]  # its bins, which no other site's rows reach
    for each in off, on, revoking:
        assert not each["labelled_sensors"]["ports_traced"]
        assert not any(each["unlabelled_sensors"].values())


def test_a_run_ends_in_a_release_with_six_of_twenty_silent(data):
    results = run_with_silent(data, Plan(rounds=3), 20, 6, from_the_start=False)
    assert (results["released"], results["gateways_in_a_round"]) == (True, 8)


def test_shaped_flows_evade_a_briefly_trained_detector(shared):
    rows = shared / "data/ton-iot/test.csv.gz"
    for figures in bench("evasion", rows, "--rounds=4", "--rows=1000").values():
        assert figures["pad_delay_add_packets"]["missed"] > figures["none"]["missed"]
        assert figures["pgd_five_times_as_far"]["accuracy"] < figures["none"]["accuracy"]


def test_the_other_benchmarks_run_from_the_command_line(fedward, file):
    briefly = file, "--rounds=1"
    costs = bench("privacy", *briefly, "--level=site", "--gateways=3", "--epsilon=1")
    assert costs["3_gateways"]["epsilon_1"]["epsilon"] == pytest.approx(1)
    epsilons = "--epsilon=0", "--epsilon=0.1"
    leaks = bench("membership", *briefly, "--shadows=2", "--no-control", *epsilons)
    assert abs(leaks["no_privacy"]["lira"]["advantage"]) < 0.1
    assert "rows for their privacy noise" in leaks["epsilon_0.1"]
    refused = fedward("bench", "poisoning", file, "--attack=nope", status=2)
    assert "flipped labels" in refused.stderr
