"""Run every timing benchmark on synthetic data (about ten minutes)."""

import json
import subprocess
import sys

import click

from bench.benchmarks._command import Results, benchmark
from edge_sdk.errors import FedwardError

_TIMINGS = ("device", "pipeline", "footprint", "stack", "inference", "explain", "secagg", "fleet")


@benchmark("all", __doc__)
def command() -> Results:
    results = {}
    for name in _TIMINGS:
        click.echo(f"timing {name}", err=True)
        # Each runs in its own process, so that its memory excludes the others' imports.
        program = [sys.executable, "-m", "edge_sdk", "bench", name, "--json"]
        output = subprocess.run(program, stdout=subprocess.PIPE).stdout
        if not output:
            raise FedwardError(f"bench {name} gave no result")
        results[name] = json.loads(output)
    del results["explain"]["insertion_curve"]
    return results
