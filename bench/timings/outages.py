"""`fedward bench outages`."""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from bench.timings._measure import json_option, show
from edge_sdk.cli import needs_extra


@click.command("outages")
@click.option("--gateways", type=click.IntRange(3, 30), default=3)
@click.option("--kills/--no-kills", default=True, help="Kill each party at each stage.")
@click.option("--rounds", type=click.IntRange(0), default=1000, help="Rounds to watch memory over.")
@json_option
def command(gateways: int, kills: bool, rounds: int, as_json: bool) -> None:
    """Break a fleet of real processes on mosquitto, and watch the coordinator's memory.

    The coordinator, the broker and a third of the gateways each get SIGKILL at each stage of a
    round. It fails unless gateways detect throughout, training ends and the ledger verifies.
    It takes some minutes.
    """
    with needs_extra("bench"):
        from bench.outages import VICTIMS, memory_over, survive_kills
        from bench.processes import ProcessFleet
        from edge_sdk.protocol.messages import STAGES

    results: dict[str, Any] = {}
    if kills:
        with TemporaryDirectory() as folder, ProcessFleet(Path(folder), gateways) as fleet:
            results |= survive_kills(fleet, list(product(VICTIMS, STAGES)))
    if rounds:
        with TemporaryDirectory() as folder, ProcessFleet(Path(folder), gateways) as fleet:
            results["coordinator_resident_mb"] = memory_over(fleet, rounds)
    show(results, as_json=as_json)
