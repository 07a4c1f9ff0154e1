"""`fedward demo`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from edge_sdk.cli import needs_extra


@click.command("demo")
@click.option("--port", type=click.IntRange(1, 65_535), help="Console port.  [default: a free one]")
def command(port: int | None) -> None:
    """Run a live synthetic fleet and its console, until Ctrl-C.

    Real gateways and a real coordinator watch generated wards. They listen only on loopback, and
    leave no files behind.
    """
    from edge_sdk.service.systemd import run_until_stopped

    with needs_extra("coordinator"):
        from bench.demo import SITES, demo
        from coordinator.service import Service

    @contextmanager
    def running() -> Iterator[Service]:
        click.echo(
            f"Starting a coordinator and {len(SITES)} gateways on synthetic wards.", err=True
        )
        with (
            TemporaryDirectory(prefix="fedward-") as folder,
            demo(Path(folder), port or 0) as service,
        ):
            click.echo(f"Console: {service.settings.web.url}\nToken:   {service.token}")
            click.echo("Log in with your name and that token. Ctrl-C stops it all.", err=True)
            yield service
            click.echo("Stopping.", err=True)

    run_until_stopped(running())
