"""`fedward bench`."""

import click

from edge_sdk.cli import ModuleGroup


@click.group("bench", cls=ModuleGroup, packages=["bench.benchmarks"])
def command() -> None:
    """Time fedward on this machine, beside any peers that are installed."""
