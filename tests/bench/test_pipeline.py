import json
import os
import shutil

from tests.gateways import write_model


def test_the_pipeline_benchmark_measures_files_latency_and_memory(fedward, tmp_path):
    model = write_model(tmp_path / "model.fwb")
    parts = [f"--only={part}" for part in ("files", "latency", "memory")]
    printed = fedward(
        "bench", "pipeline", "--flows=2000", "--model", model, "--json", *parts
    ).stdout
    results = json.loads(printed)
    assert len(results["under_attack"]) == 3
    assert all(each["flagged_share"] > 0.9 for each in results["under_attack"].values())
    assert results["submit_to_callback"]["median_ms"] > 0
    assert results["daemon"]["peak_mb_after_20000_sources"] >= results["daemon"]["idle_mb"]


def test_a_capture_is_timed_against_nfstream(fedward, tmp_path, require_peers):
    require_peers("nfstream")
    options = "--flows=2000", "--model", write_model(tmp_path / "model.fwb"), "--only=capture"
    speeds = json.loads(fedward("bench", "pipeline", *options, "--json").stdout)["capture"]
    assert speeds.keys() >= {"fedward_cpu_seconds", "fedward_over_nfstream"}
    assert min(speeds.values()) > 0


def test_live_capture_accounts_for_every_packet(fedward, tmp_path, require):
    require(os.geteuid() == 0 and shutil.which("ip"), "network namespaces need root and iproute2")
    options = "--flows=2000", "--model", write_model(tmp_path / "model.fwb"), "--only=live"
    live = json.loads(fedward("bench", "pipeline", *options, "--json").stdout)["live"]
    for load in live["bulk_tcp"], live["small_packets"]:
        # The interfaces' own IPv6 chatter comes at any time.
        assert abs(load["packets_read"] + load["packets_lost"] - load["packets_sent"]) < 20
        assert load["packets_sent"] > 10_000
