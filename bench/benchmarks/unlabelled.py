"""`fedward bench unlabelled`."""

import time
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from bench.benchmarks._measure import json_option, show
from bench.harness.stopwatch import race
from edge_sdk.cli import needs_extra

_FLEET = 3  # the fewest gateways whose sum hides each one's part
_TIMED_FLOWS = 100_000


@click.command("unlabelled")
@click.argument("files", nargs=-1, type=Path, metavar="[FILE]...")
@click.option(
    "--table",
    "tables",
    type=(Path, Path),
    multiple=True,
    metavar="TRAIN TEST",
    help="Measure novelty on a labelled table.",
)
@click.option("--seed", type=click.IntRange(0), default=0)
@json_option
def command(
    files: tuple[Path, ...], tables: tuple[tuple[Path, Path], ...], seed: int, as_json: bool
) -> None:
    """Learning without labels, on labelled captures.

    Learns from the earlier 60% of each FILE's benign flows, then scores the whole file. Three
    files or more also form a fleet. With no FILE or table, times learning and scoring on the
    synthetic ward.
    """
    with needs_extra("bench"):
        from bench.benchmarks import _unlabelled as study

    captures = {str(file): study.Capture.read(file) for file in files}
    results: dict[str, Any] = {}
    if captures:
        results["own"] = {name: study.own(each, seed=seed) for name, each in captures.items()}
        infected = {name: study.recovery(each, seed=seed) for name, each in captures.items()}
        results["already_infected"] = {name: each for name, each in infected.items() if each}
    if len(captures) >= _FLEET:
        model = study.pooled(captures, seed=seed)
        results["pooled"] = {name: study.judge(model, each) for name, each in captures.items()}
    for detector in {"own", "pooled"} & results.keys():
        figures = results[detector]
        figures["false_incidents_a_day"] = study.incidents_a_day(list(figures.values()))
    if tables:
        results["novelty"] = {str(pair[0]): study.novelty(*pair, seed=seed) for pair in tables}
    show(results or _speed(seed), as_json=as_json)


def _speed(seed: int) -> dict[str, Any]:
    from bench.ward import ward_flows, write_conn_log
    from edge_sdk.detect.detector import Detector
    from edge_sdk.flows import read_flows
    from edge_sdk.flows.batches import chunks, concatenate, select
    from edge_sdk.learn.alone import learn

    with TemporaryDirectory() as folder:
        log = Path(folder, "conn.log")
        write_conn_log(ward_flows(_TIMED_FLOWS, seed), log)
        start = time.perf_counter()
        flows = concatenate(list(read_flows(log)))
        model = learn([flows], seed=seed).model
        learning = time.perf_counter() - start

    batches = list(chunks(flows))[:-1]
    streams = {"one": [select(flows, slice(n, n + 1)) for n in range(5000)], "many": batches}
    seconds = race(
        {
            name: partial(next, map(Detector(model).score, cycle(stream)))
            for name, stream in streams.items()
        }
    )
    return {
        "synthetic_flows": _TIMED_FLOWS,
        "learn_seconds": learning,
        "score_one_flow_us": 1e6 * seconds["one"],
        "score_flows_a_second": len(batches[0]["ts"]) / seconds["many"],
    }
