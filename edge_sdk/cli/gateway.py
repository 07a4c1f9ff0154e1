"""`fedward gateway`: joins, runs, queries and resets a gateway."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge_sdk.cli import RunByDefault, settings_argument
from edge_sdk.cli._sharing import ask_sharing, device_types_option, share_option
from edge_sdk.text import counted

if TYPE_CHECKING:
    from edge_sdk.service.key_files import Sharing


def _ask(settings: Path, name: str) -> dict[str, Any]:
    """Send a command to the gateway that runs with these settings."""
    from edge_sdk.service.control_client import ask, find_socket

    return ask(find_socket(settings), name)


@click.group("gateway", cls=RunByDefault, subcommand_metavar="[COMMAND] TOML")
def command() -> None:
    """Watch a network, as a daemon with the settings of a TOML file."""


@command.command()
@settings_argument
def run(settings: Path) -> None:
    """Run until SIGTERM or Ctrl-C, and reload the file at SIGHUP. This is the default."""
    import logging

    from edge_sdk.gateway.lifecycle import Gateway
    from edge_sdk.service.systemd import run_until_stopped

    logging.getLogger("edge_sdk.gateway").setLevel(logging.INFO)
    gateway = Gateway.from_config(settings)
    run_until_stopped(gateway, gateway.reload)


@command.command()
@click.argument("invite", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--into",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path(),
    help="The folder for gateway.toml and the keys.",
)
@share_option
@device_types_option
@click.option("--log", "logs", type=Path, multiple=True, help="A sensor's log to follow.")
@click.option("--interface", "interfaces", multiple=True, help="An interface to capture from.")
def join(
    invite: Path,
    into: Path,
    share: "Sharing | None",
    device_types: bool | None,
    logs: tuple[Path, ...],
    interfaces: tuple[str, ...],
) -> None:
    """Make this device's keys and gateway.toml from an INVITE, and delete the invite."""
    from edge_sdk.gateway.joining import join_fleet, read_invite
    from edge_sdk.service.key_files import load_keys, load_sharing
    from edge_sdk.trust.identity import readable_fingerprint

    invite_file = read_invite(invite)
    inputs = [("log", str(log.absolute())) for log in logs]
    inputs += [("interface", name) for name in interfaces]
    if not share:
        share, device_types = ask_sharing(device_types)
    path, settings = join_fleet(invite, invite_file, into, share, inputs, device_types)
    assert settings.fleet
    issued, level = invite_file.invite, settings.fleet.share or load_sharing(settings.fleet.keys)
    click.echo(f"Settings of {issued.name} in {issued.fleet}, which shares {level}: {path}")
    key = readable_fingerprint(load_keys(settings.fleet.keys).sign_key)
    notes = [f"Its key is {key}.", f"Start it before {issued.expiry}: fedward gateway {path}"]
    if not settings.input:
        notes.append("It has no [[input]] yet, so it scores only the flows that firmware submits.")
    if level != "counts" or device_types:
        notes.append(
            "It lacks the key that matches its incidents and device types with other sites', until"
            " the fleet's operator runs `fedward fleet confirm`. Everything else works without it."
        )
    click.echo("\n".join(notes), err=True)


@command.command()
@settings_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(settings: Path, as_json: bool) -> None:
    """Print a running gateway's status. The exit status is 1 if it has a problem."""
    reply = _ask(settings, "status")
    del reply["type"]
    if as_json:
        click.echo(json.dumps(reply))
    else:
        from edge_sdk.gateway.status import status_lines  # it loads numpy

        click.echo("\n".join(status_lines(reply)))
    sys.exit(bool(reply["problems"]))


@command.command()
@settings_argument
def verify(settings: Path) -> None:
    """Check a running gateway's audit log against its signed checkpoint."""
    audit = _ask(settings, "verify")
    click.echo(f"Entries {audit['first']:,} to {audit['size'] - 1:,} are as they were signed.")
    click.echo(f"\n{audit['checkpoint']}\nKey: {audit['key']}")


@command.command()
@settings_argument
@click.option("--yes", is_flag=True, help="Do not ask first.")
def reset(settings: Path, yes: bool) -> None:
    """Erase a stopped gateway's flows, incidents, detectors and keys."""
    from edge_sdk.gateway.state_folder import erase, gateway_files
    from edge_sdk.service.gateway_settings import load_settings
    from edge_sdk.storage import lock_folder

    site = load_settings(settings)
    with lock_folder(site.state):
        paths = gateway_files(site)
        if paths and not yes:
            click.echo("\n".join(map(str, paths)), err=True)
            click.confirm("Erase these files permanently?", abort=True, err=True)
        for path in paths:
            erase(path)
    click.echo(f"Erased {counted(len(paths), 'file')}.")
    if site.fleet:
        click.echo("Revoke its key too, with `fedward fleet revoke`.")
    theirs = [*(each.log for each in site.input), site.learning.labelled]
    if kept := ", ".join(str(path) for path in theirs if path):
        click.echo(
            f"These also hold flows, and were kept because the gateway does not own them: {kept}"
        )
