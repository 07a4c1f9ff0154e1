"""`fedward doctor`: checks a gateway's set-up."""

import sys
from pathlib import Path

import click


@click.command("doctor")
@click.argument("settings", type=Path, required=False, metavar="[TOML]")
def command(settings: Path | None) -> None:
    """Check a gateway's set-up, and say how to fix it.

    TOML is a gateway's settings; run this as the gateway's user. The exit status is 1 if
    anything is wrong.
    """
    from edge_sdk.gateway.doctor import run_checks
    from edge_sdk.text import printable

    findings = run_checks(settings)
    for subject, found, advice in findings:
        click.echo(f"{'FAIL' if advice else 'ok':<6}{subject:<10}{printable(found)}")
        if advice:
            click.echo(f"{'':<16}To fix it: {advice}.")
    if not settings:
        click.echo("Name a gateway's TOML file to check the rest.", err=True)
    sys.exit(any(finding.advice for finding in findings))
