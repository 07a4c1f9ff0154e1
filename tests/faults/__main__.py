"""`python -m tests.faults`: the full fault-injection run."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from bench.benchmarks._measure import json_option, show
from edge_sdk.cli import needs_extra

_PARTS = ("mishaps", "crowd", "memory")


@click.command("outages")
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--rounds", type=click.IntRange(5), default=1000, help="Rounds to watch memory over.")
@json_option
def command(parts: tuple[str, ...], rounds: int, as_json: bool) -> None:
    """Break a fleet of real processes on mosquitto. By default it runs all three parts.

    `mishaps` puts 4 gateways through kills, full disks and power cuts at each stage of a round,
    bad links, odd gateways and intruders. `crowd` silences some of 20. Either fails unless each
    round finishes or says why not, every sum is true, gateways go on detecting, training ends and
    the ledger verifies. `memory` watches the coordinator's. Each takes several minutes.
    """
    with needs_extra("bench"):
        from tests.faults.processes import ProcessFleet
        from tests.faults.runner import Ordeal, memory_over
        from tests.faults.scenarios import CROWD, MISHAPS

    results: dict[str, Any] = {}
    say = partial(click.echo, err=True)
    for part in parts or _PARTS:
        gateways = {"mishaps": 4, "crowd": 20, "memory": 3}[part]
        with (
            TemporaryDirectory() as folder,
            ProcessFleet(Path(folder), gateways, children=part != "crowd") as fleet,
        ):
            if part == "mishaps":
                results[part] = Ordeal(fleet).run(MISHAPS, say)
            elif part == "crowd":
                deadlines = "deadline_s = 20\nstage_deadline_s = 5"
                results[part] = Ordeal(fleet, deadlines=deadlines).run(CROWD, say)
            else:
                results["coordinator_resident_mb"] = memory_over(fleet, rounds)
    show(results, as_json=as_json)


if __name__ == "__main__":
    command()
