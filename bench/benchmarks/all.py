"""`fedward bench all`."""

import json
import subprocess
import sys

import click

from bench.benchmarks._measure import json_option, show
from edge_sdk.errors import FedwardError

_TIMINGS = ("device", "pipeline", "footprint", "stack", "inference", "explain", "secagg", "fleet")


@click.command("all")
@json_option
def command(as_json: bool) -> None:
    """Every timing, beside its peers, on synthetic data. It takes about ten minutes."""
    results = {}
    for name in _TIMINGS:
        click.echo(f"timing {name}", err=True)
        # A process each, so that one's imports do not count in another's memory.
        program = [sys.executable, "-m", "edge_sdk", "bench", name, "--json"]
        output = subprocess.run(program, stdout=subprocess.PIPE).stdout
        if not output:
            raise FedwardError(f"bench {name} gave no result")
        results[name] = json.loads(output)
    del results["explain"]["insertion_curve"]
    show(results, as_json=as_json)
