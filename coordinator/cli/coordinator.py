"""`fedward coordinator`: run the daemon, and control it through its API."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import click

from edge_sdk.cli import RunByDefault, needs_extra, settings_argument
from edge_sdk.errors import FleetError
from edge_sdk.text import counted, format_utc, printable

_FILE = click.Path(dir_okay=False, path_type=Path)
_NUMBER = click.IntRange(1, 1 << 62)


@click.group("coordinator", cls=RunByDefault, subcommand_metavar="[COMMAND] TOML")
def command() -> None:
    """Train and release a fleet's detector, as a daemon with the settings of a TOML file."""


@command.command()
@settings_argument
def run(settings: Path) -> None:
    """Run until SIGTERM or Ctrl-C. This is the default."""
    from edge_sdk.service.systemd import run_until_stopped

    with needs_extra("coordinator"):
        from coordinator.service import Service
        from coordinator.settings import load_settings
        from coordinator.web.app import serving

    log = logging.getLogger("coordinator")
    for each in log, logging.getLogger("edge_sdk.mqtt"):  # which says why there is no broker
        each.setLevel(logging.INFO)

    @contextmanager
    def daemon() -> Iterator[Service]:
        with Service(site := load_settings(settings)) as service, serving(service):
            log.info("coordinating %s on %s", service.identity.fleet, service.broker)
            log.info("serving %s, with the token in %s", site.web.url, site.token_file)
            yield service

    run_until_stopped(daemon())


@command.command()
@settings_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--wait", is_flag=True, help="First wait until a release is live, or no work is due.")
def status(settings: Path, as_json: bool, wait: bool) -> None:
    """Show a running coordinator's status. The exit status is 1 if it has a problem."""
    if wait:
        _wait_for_release(settings)
    now = _ask(settings, "GET", "status")
    in_use = [f"{number} ({state})" for state, number in now["releases"].items() if number]
    versions = [f"{it} on {counted(count, 'gateway')}" for it, count in now["versions"].items()]
    rows = {
        "fleet": [f"{now['fleet']}, epoch {now['epoch']}"],
        "activity": [now["activity"]],
        "releases": [", ".join(in_use) or "none"],
        "gateways": [f"{now['online']:,} of {now['enrolled']:,} online"],
        "versions": [", ".join([f"{now['version']} here", *versions])],
        "silent": [", ".join(now["silent"]) or "none"],
        "troubled": [", ".join(now["troubled"]) or "none"],
        "problems": list(now["problems"].values()) or ["none"],
    }
    if now["held"]:
        rows["releases"].append("after a rollback, the next release needs approval")
    if unconfirmed := len(now["unconfirmed"]):
        rows["invited"] = [
            f"{counted(unconfirmed, 'gateway')}, whose incidents and device types are not matched"
            " across sites until you run `fedward fleet confirm` at the authority"
        ]
    click.echo(json.dumps(now) if as_json else _labelled(rows))
    sys.exit(bool(now["problems"] or now["silent"]))


@command.command()
@settings_argument
def pause(settings: Path) -> None:
    """Pause rounds and automatic releases. Gateways continue to detect."""
    _ask(settings, "POST", "pause")
    click.echo("Paused. A round in progress still ends.")


@command.command()
@settings_argument
def resume(settings: Path) -> None:
    """Resume rounds and releases after a pause."""
    _ask(settings, "POST", "resume")
    click.echo("Resumed.")


@command.command()
@settings_argument
def train(settings: Path) -> None:
    """Train a new candidate, without waiting for a trigger."""
    now = _ask(settings, "POST", "train")
    click.echo(f"Training is next{', once you resume' if now['paused'] else ''}.")


@command.command()
@settings_argument
@click.argument("release", type=_NUMBER)
def approve(settings: Path, release: int) -> None:
    """Publish the RELEASE that waits for approval."""
    published = _ask(settings, "POST", f"approve?number={release}")
    click.echo(f"Release {release} is {'live' if published['state'] == 'live' else 'on trial'}.")


@command.command()
@settings_argument
@click.argument("release", type=_NUMBER, required=False)
def rollback(settings: Path, release: int | None) -> None:
    """Publish the model of an earlier RELEASE, by default the last, under a new number."""
    published = _ask(settings, "POST", f"rollback?number={release}" if release else "rollback")
    click.echo(f"Release {published['number']} is live: {published['origin']}.")
    click.echo("The next release needs `fedward coordinator approve`.", err=True)


@command.command()
@settings_argument
@click.argument("file", type=_FILE)
def publish(settings: Path, file: Path) -> None:
    """Give every gateway the rules, zones, device types and blocklists of FILE.

    They replace all that was published before.
    """
    from msgspec.json import encode

    from coordinator.releases.fleet_settings import read_request

    published = _ask(settings, "POST", "settings", encode(read_request(file)))
    for warning in published["warnings"]:
        click.echo(f"Warning: {printable(warning)}", err=True)
    click.echo(f"Published {published['id']}. Gateways fetch it after their next heartbeat.")


@command.command("settings")
@settings_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every rule.")
def fleet_settings(settings: Path, as_json: bool) -> None:
    """Show what is published for the whole fleet, and which gateways have it."""
    now = _ask(settings, "GET", "settings")
    if as_json or not now:
        click.echo(json.dumps(now) if as_json else "No settings are published.")
        return
    entry, rules, declined = now["entry"], now["settings"], now["declined"]
    lists = [
        f"{it['reason']}, with {it['entries']:,} {'entry' if it['entries'] == 1 else 'entries'}"
        for it in rules.pop("blocklist")
    ]
    counts = [f"{len(each):,} under `{key}`" for key, each in rules.items() if each]
    keys = sorted({key for each in declined.values() for key in each})
    places = {key: [name for name in declined if key in declined[name]] for key in keys}
    rows = {
        "settings": [f"{now['id']}, published at {entry['time']} by {entry['by']}"],
        "rules": [", ".join(counts) or "none"],
        "lists": lists or ["none"],
        "in force": [f"on {counted(len(declined), 'gateway')}"],
        "declined": [f"{key} at {', '.join(names)}" for key, names in places.items()] or ["none"],
        "lacking": [", ".join(now["lacking"]) or "none"],
    }
    click.echo(_labelled(rows))


@command.command()
@settings_argument
@click.option("--out", type=_FILE, required=True, help="The file to write.")
def backup(settings: Path, out: Path) -> None:
    """Copy the database, settings and token to one file, even while the coordinator runs."""
    from coordinator.backup import back_up

    click.echo(f"Backup, with {back_up(settings, out).entries:,} ledger entries: {out}")
    click.echo("It holds the token and shared incidents, but no private key.", err=True)


@command.command()
@settings_argument
@click.option("--from", "source", type=_FILE, required=True, help="The backup.")
@click.option("--replace", is_flag=True, help="Set an existing database aside; delete the keys.")
def restore(settings: Path, source: Path, replace: bool) -> None:
    """Restore a backup, and list the steps that remain. The TOML file is restored if absent."""
    from coordinator import backup
    from coordinator.settings import load_settings
    from edge_sdk.service.key_files import BROKER_CA

    manifest, request = backup.restore(settings, source, replace=replace)
    site = load_settings(settings)
    steps = [
        f"Take {request} to the authority. It holds nothing secret.",
        f"There, run: fedward fleet epoch --request {request.name}",
        f"Bring coordinator.certificate back to {site.keys}.",
    ]
    if (site.keys / BROKER_CA).exists():
        steps.append("Give the broker the logins that step 2 changed, and reload mosquitto.")
    steps += [f"Supply {path}, which the settings name." for path in backup.missing_files(site)]
    steps.append(f"Start the coordinator: fedward coordinator {settings}")
    steps.append("Revoke again any console account that was revoked after the backup.")
    when = format_utc(manifest.time, "%Y-%m-%d %H:%M UTC")
    click.echo(f"Restored the state of {when}, and made new keys. To finish:")
    for number, step in enumerate(steps, 1):
        click.echo(f"{number}. {step}")
    click.echo(
        "Gateways follow by themselves. One that joined after that time needs a new invite only if"
        " its invite has expired and was never confirmed."
    )


@command.group()
def account() -> None:
    """Give people their own tokens for the console and the API, or revoke them."""


@account.command("add")
@settings_argument
@click.argument("name")
@click.option("--role", type=click.Choice(["viewer", "analyst", "operator"]), required=True)
def add_account(settings: Path, name: str, role: str) -> None:
    """Print a new token for NAME. It replaces any earlier one, and is not shown again."""
    query = urlencode({"name": name, "role": role})
    click.echo(_ask(settings, "POST", f"accounts?{query}")["token"])


@account.command("revoke")
@settings_argument
@click.argument("name")
def revoke_account(settings: Path, name: str) -> None:
    """End NAME's token, logins and sign-in through a proxy, at once."""
    revoked = _ask(settings, "POST", f"accounts/revoke?{urlencode({'name': name})}")
    click.echo(f"{revoked['name']} is revoked.")


@account.command("list")
@settings_argument
def list_accounts(settings: Path) -> None:
    """List the accounts, with their roles."""
    for it in _ask(settings, "GET", "accounts"):
        event = "revoked" if it["revoked"] else "added"
        click.echo(f"{it['name']:<24} {it['role']:<9} {event} {format_utc(it[event])} UTC")


def _labelled(rows: dict[str, list[str]]) -> str:
    return "\n".join(f"{key:<10}{printable(line)}" for key, each in rows.items() for line in each)


def _wait_for_release(settings: Path) -> None:
    printed, deadline = "", time.monotonic() + 30  # the daemon may still be starting
    while True:
        try:
            now = _ask(settings, "GET", "status")
        except FleetError:
            if printed or time.monotonic() > deadline:
                raise
        else:
            about_to_ship = now["releases"]["waiting"] and not now["approval"]
            idle = now["resting"] and not about_to_ship
            if (now["releases"]["live"] or idle) and not now["behind"]:
                return
            if (activity := now["problems"].get("rounds") or now["activity"]) != printed:
                click.echo(printable(printed := activity), err=True)
        time.sleep(1)


def _ask(settings: Path, method: str, path: str, body: bytes | None = None) -> Any:
    from coordinator.settings import load_settings
    from coordinator.web.client import ask

    return ask(load_settings(settings), method, path, body)
