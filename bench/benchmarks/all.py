"""Run every benchmark that needs no files, on synthetic data (about ten minutes).

Each result is headed by the arguments of `fedward bench` that repeat it. If one fails, the others
still run, and the exit status is 1.
"""

import json
import subprocess
import sys

import click

from bench.benchmarks._command import Results, json_option, show

IN_OWN_PROCESS = (
    "device",
    "pipeline --only files --only site --flows 300000",
    "pipeline --only capture --only live --only latency --only memory --flows 50000",
    *("footprint", "unlabelled", "secagg", "fleet", "console", "curious", "field"),
    "noise --days 1",
)
"""Each has a process, so that its memory excludes the others' imports."""

ON_ONE_DETECTOR = ("stack", "inference", "explain")
"""Training their detector takes longer than they do, so they share one."""


@click.command("all", help=__doc__)
@json_option
def command(as_json: bool) -> None:
    results = {}
    for arguments in IN_OWN_PROCESS:
        click.echo(f"running {arguments}", err=True)
        results[arguments] = _run(arguments)
    click.echo(f"running {', '.join(ON_ONE_DETECTOR)}", err=True)
    try:
        results |= _on_one_detector()
    finally:
        show(results, as_json=as_json)
    sys.exit(any("failed" in each for each in results.values()))


def _run(arguments: str) -> Results:
    program = [sys.executable, "-m", "edge_sdk", "bench", *arguments.split(), "--json"]
    # `device` gives its figures even if its exit status says that it is over a budget.
    ended = subprocess.run(program, stdout=subprocess.PIPE)
    return json.loads(ended.stdout) if ended.stdout else {"failed": f"status {ended.returncode}"}


def _on_one_detector() -> Results:
    # Imported last, since a child's peak memory starts from its parent's.
    from bench.benchmarks import _options, inference, stack
    from bench.peers import comparison

    trained = _options.train_detector()
    figures = [each.compare(trained) for each in (stack, inference, comparison)]
    del figures[-1]["insertion_curve"]
    return dict(zip(ON_ONE_DETECTOR, figures, strict=True))
