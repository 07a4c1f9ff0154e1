import json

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
