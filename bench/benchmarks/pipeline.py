"""`fedward bench pipeline`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from bench.benchmarks._measure import json_option, show
from bench.harness.stopwatch import has_peer

_PARTS = ("files", "capture", "latency", "memory")


@click.command("pipeline")
@click.option("--flows", default=1_000_000, type=click.IntRange(2000), help="In each file.")
@click.option("--model", type=Path, metavar="BUNDLE", help="By default, one is learned first.")
@click.option("--only", multiple=True, type=click.Choice(_PARTS), help="Leave out the others.")
@json_option
def command(flows: int, model: Path | None, only: tuple[str, ...], as_json: bool) -> None:
    """Files and captures to incidents, one flow to its callback, and the daemon's memory.

    The traffic is synthetic. The daemon reads ten times --flows.
    """
    from bench.benchmarks import _pipeline

    parts = only or _PARTS
    results: dict[str, Any] = {}
    with TemporaryDirectory() as name:
        folder = Path(name)
        if model is None:
            _pipeline.learn_model(model := folder / "model.fwb")
        for traffic in (_pipeline.ordinary, _pipeline.under_attack) if "files" in parts else ():
            batch, timed = traffic(flows), results.setdefault(traffic.__name__, {})
            for form, write in _pipeline.WRITERS.items():
                write(batch, folder / "flows")
                timed[form] = _pipeline.file_to_incidents(folder / "flows", model)
        if "capture" in parts:
            peer = has_peer("nfstream")
            results["capture"] = _pipeline.capture_to_incidents(folder, model, flows, peer=peer)
        if "latency" in parts:
            trials = min(flows // 100, 1000)
            results["submit_to_callback"] = _pipeline.submit_to_callback(folder, model, trials)
        if "memory" in parts:
            idle_s = min(flows / 10_000, 20)
            results["daemon"] = _pipeline.daemon_memory(folder, model, flows, idle_s=idle_s)
    show(results, as_json=as_json)
