"""Check this device against its profile's budget.

Times a shipped detector on synthetic flows, and needs only the base install. The exit status is 1
if a check fails.
"""

import resource
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import click
import numpy as np

from bench.benchmarks._command import json_option, show
from bench.ward import WARD_BUNDLE, ward_flows, write_conn_log
from edge_sdk import Detector
from edge_sdk.cli.firmware import chosen_profile, profile_option
from edge_sdk.flows import Batch
from edge_sdk.flows.batches import select
from edge_sdk.models.networks import network_for

_FIRST_VERDICT = """
import sys, time
start = time.perf_counter()
from edge_sdk import Detector, read_flows
Detector.load(sys.argv[1]).score(next(iter(read_flows(sys.argv[2]))))
print(time.perf_counter() - start)
"""
_GROUP = 10


@click.command("device", help=__doc__)
@profile_option
@json_option
def command(profile: str | None, as_json: bool) -> None:
    chosen, flows = chosen_profile(profile), ward_flows(30_000, seed=1)
    detector = Detector.load(WARD_BUNDLE)
    figures = {
        "cold_start_s": _cold_start(flows),
        **_detection(detector, flows, int(chosen.limits["batch_flows"])),
        **_masking(detector),
        "peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
    }
    budget = chosen.budget
    passed = {
        "cold_start": figures["cold_start_s"] <= budget.cold_start_s,
        "latency": figures["latency_p99_us"] <= budget.latency_p99_us,
        "throughput": figures["flows_a_second"] >= budget.flows_a_second,
        "explanation": figures["explanation_ms"] <= budget.explanation_ms,
        "masking": figures["masking_ms"] <= budget.masking_ms,
        "memory": figures["peak_memory_mb"] <= chosen.memory_mb,
    }
    checks = {name: "pass" if good else "fail" for name, good in passed.items()}
    show({"profile": chosen.title, **figures, "budget": checks}, as_json=as_json)
    sys.exit(not all(passed.values()))


def _slice(flows: Batch, start: int, count: int) -> Batch:
    return select(flows, slice(start, start + count))


def _cold_start(flows: Batch) -> float:
    """Seconds from `import edge_sdk` in a new process to the verdict on a flow from a file."""
    with TemporaryDirectory() as folder:
        write_conn_log(_slice(flows, 0, 1), log := Path(folder, "conn.log"))
        run = [sys.executable, "-c", _FIRST_VERDICT, str(WARD_BUNDLE), str(log)]
        return median(float(subprocess.check_output(run)) for _ in range(3))


def _detection(detector: Detector, flows: Batch, batch_flows: int) -> dict[str, float]:
    """Latency and throughput, including features, context and novelty."""

    def seconds(call: Any, *arguments: Any) -> float:
        start = perf_counter()
        call(*arguments)
        return perf_counter() - start

    count = len(flows["ts"])
    single_flows = [seconds(detector.score, _slice(flows, row, 1)) for row in range(5000)]
    batches = (_slice(flows, start, batch_flows) for start in range(5000, count, batch_flows))
    batched = sum(seconds(detector.score, batch) for batch in batches)
    outputs = detector.score(_slice(flows, 0, 5000))
    explanations = [seconds(detector.explain, outputs, row) for row in outputs.flagged[:300]]
    median, p99, worst = 1e6 * np.quantile(single_flows, [0.5, 0.99, 1])
    return {
        "latency_median_us": float(median),
        "latency_p99_us": float(p99),
        "latency_worst_us": float(worst),
        "flows_a_second": (count - 5000) / batched,
        "explanation_ms": 1e3 * float(np.median(explanations)),
    }


def _masking(detector: Detector) -> dict[str, float]:
    """One gateway's cost in a round of ten gateways, excluding training."""
    # Imported last, so that the coordinator's modules do not add to detection's peak memory.
    from bench.harness.round_cost import UPDATE_SPREAD, fedward_round

    model = detector.scorer.model
    size = network_for(model.schema, len(model.classes)).size
    cost = fedward_round(
        np.random.default_rng(0).normal(0, UPDATE_SPREAD, (_GROUP, size)).astype(np.float32)
    )
    return {
        "masking_ms": cost.gateway_cpu_ms,
        "bytes_up_a_round": round(cost.upload_bytes_per_parameter * size),
        "bytes_down_a_round": round(cost.download_bytes_per_parameter * size),
    }
