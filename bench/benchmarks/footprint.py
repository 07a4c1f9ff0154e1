"""`fedward bench footprint`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from bench.benchmarks._measure import json_option, show
from edge_sdk.cli import needs_extra
from edge_sdk.cli.firmware import chosen_profile

_PARTS = ("training", "flash", "link")


@click.command("footprint")
@click.option("--profile", default="pi-zero-2w", metavar="NAME", help="Whose limits apply.")
@click.option("--only", multiple=True, type=click.Choice(_PARTS), help="Leave out the others.")
@json_option
def command(profile: str, only: tuple[str, ...], as_json: bool) -> None:
    """A gateway's memory and delay while it trains, its flash writes, and a metered month.

    Past the profile's memory the gateway is killed, and the command fails.
    The traffic is synthetic, and the day and the month are simulated.
    """
    with needs_extra("bench"):
        import msgspec

        from bench.benchmarks import _footprint
        from edge_sdk.gateway.settings import Limits

    chosen = chosen_profile(profile)
    limits = msgspec.convert(chosen.limits, Limits)
    measures: dict[str, Any] = {
        "training": lambda folder: _footprint.while_training(
            folder, profile, rounds=15, memory_mb=chosen.memory_mb
        ),
        "flash": lambda folder: _footprint.quiet_day(folder, profile),
        "link": lambda folder: _footprint.metered_month(folder, limits),
    }
    results = {}
    for part in only or _PARTS:
        # Not in the system's temporary folder, which may be memory and so count no writes.
        with TemporaryDirectory(dir=".") as folder:
            results[part] = measures[part](Path(folder).resolve())
    show(results, as_json=as_json)
