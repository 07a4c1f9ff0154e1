"""Run every benchmark that needs no files, on synthetic data (about half an hour)."""

import json
import subprocess
import sys

import click

from bench.benchmarks._command import Results, benchmark
from edge_sdk.errors import FedwardError

BENCHMARKS = (
    *("device", "pipeline", "footprint", "stack", "inference", "explain", "unlabelled"),
    *("secagg", "fleet", "console", "curious", "field", "noise --days 3"),
)


@benchmark("all", __doc__)
def command() -> Results:
    results = {}
    for name, *options in map(str.split, BENCHMARKS):
        click.echo(f"running {name}", err=True)
        # Each runs in its own process, so that its memory excludes the others' imports.
        program = [sys.executable, "-m", "edge_sdk", "bench", name, *options, "--json"]
        output = subprocess.run(program, stdout=subprocess.PIPE).stdout
        if not output:
            raise FedwardError(f"bench {name} gave no result")
        results[name] = json.loads(output)
    del results["explain"]["insertion_curve"]
    return results
