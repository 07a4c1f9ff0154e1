import json

import numpy as np

from bench.harness.round_cost import fedward_round


def test_bench_fleet_sums_every_gateway(fedward):
    result = json.loads(fedward("bench", "fleet", "--gateways", 25, "--json").stdout)
    assert (result["gateways"], result["groups"]) == (25, 2)
    assert result["round_seconds"] > 0
    assert 25_000 < result["bytes_up_per_gateway"] < 1.25 * 25_000


def test_the_timed_round_gives_the_mean():
    updates = np.random.default_rng(0).normal(0, 0.05, (4, 20_000)).astype(np.float32)
    assert fedward_round(updates).rms_error_of_mean < 0.002


def test_flowers_timed_round_gives_the_mean(fedward, require_peers):
    require_peers("flwr")
    options = "--gateways", 4, "--parameters", 20_000, "--heats", 1, "--json"
    result = json.loads(fedward("bench", "secagg", *options).stdout)
    assert result["flower"]["rms_error_of_mean"] < 1e-5
