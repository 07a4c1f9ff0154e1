"""`python -m tests.faults`: the full fault-injection run."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from bench.benchmarks._command import json_option, show
from tests.faults.memory import memory_over
from tests.faults.processes import ProcessFleet
from tests.faults.runner import FaultRunner
from tests.faults.scenarios import DROPOUT_SCENARIOS, SCENARIOS

_PARTS = ("mishaps", "crowd", "memory")


@click.command("outages")
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--rounds", type=click.IntRange(5), default=1000, help="Rounds to watch memory over.")
@json_option
def command(parts: tuple[str, ...], rounds: int, as_json: bool) -> None:
    """Inject faults into a fleet of real processes on mosquitto. The default is all three parts.

    `mishaps` puts 6 gateways through kills, full disks and power cuts at each stage of a round,
    and through bad links, faulty gateways and forged messages. `crowd` silences some of 20
    gateways. Both fail unless each round finishes or states a reason, every sum is correct,
    gateways keep detecting, training ends and the ledger verifies. `memory` watches the
    coordinator's memory. Each part takes several minutes.
    """
    results: dict[str, Any] = {}
    report = partial(click.echo, err=True)
    for part in parts or _PARTS:
        gateways = {"mishaps": 6, "crowd": 20, "memory": 3}[part]
        with (
            TemporaryDirectory() as folder,
            ProcessFleet(Path(folder), gateways, training_process=part != "crowd") as fleet,
        ):
            if part == "mishaps":
                results[part] = FaultRunner(fleet).run(SCENARIOS, report)
            elif part == "crowd":
                deadlines = "deadline_s = 20\nstage_deadline_s = 5"
                results[part] = FaultRunner(fleet, deadlines=deadlines).run(
                    DROPOUT_SCENARIOS, report
                )
            else:
                results["coordinator_resident_mb"] = memory_over(fleet, rounds)
    show(results, as_json=as_json)


if __name__ == "__main__":
    command()
