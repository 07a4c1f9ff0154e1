"""`fedward devices`: lists a site's devices, from files, a bundle or a running gateway."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge_sdk.cli._site import SiteSetup, load_site, read_runs, site_options
from edge_sdk.errors import InputError
from edge_sdk.text import counted, format_utc, printable, spreadsheet

if TYPE_CHECKING:
    from edge_sdk.devices.baseline import Baseline
    from edge_sdk.incidents.inventory import DeviceChange, InventoryEntry

_WIDEST_CELL, _PEERS_SHOWN = 32, 2


@click.command("devices")
@click.argument("files", nargs=-1, metavar="[FILE... | TOML]")
@click.option("--model", type=Path, metavar="BUNDLE", help="Start from this bundle's devices.")
@site_options
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON line per device.")
@click.option("--mud", type=Path, metavar="FOLDER", help="Write a MUD profile for each type.")
@click.option("--forget", multiple=True, metavar="DEVICE", help="Forget all about this device.")
@click.option("--relearn", multiple=True, metavar="DEVICE", help="Learn this device afresh.")
def command(
    files: tuple[str, ...],
    model: Path | None,
    settings: Path | None,
    home_networks: tuple[str, ...],
    no_payloads: bool,
    as_csv: bool,
    as_json: bool,
    mud: Path | None,
    forget: tuple[str, ...],
    relearn: tuple[str, ...],
) -> None:
    """List the devices in sensor logs or captures, in a bundle, or at a running gateway.

    For a gateway, give its TOML settings file. A DEVICE is an address, a MAC, an id or a name.
    """
    from edge_sdk.incidents.inventory import inventory

    if len(files) == 1 and files[0].lower().endswith(".toml") and not settings:
        settings, files = Path(files[0]), ()
    if not (files or model or settings):
        raise click.UsageError("Give a FILE, a --model, or a running gateway's TOML file.")
    if as_csv + as_json + bool(mud) + bool(forget or relearn) > 1:
        raise click.UsageError("Give only one of --csv, --json, --mud and a change to a device.")
    if files and (forget or relearn):
        raise click.UsageError("--forget and --relearn change a gateway or a --model, not a FILE.")
    loaded = load_site(settings, home_networks, no_payloads)
    if forget or relearn:
        changes: list[tuple[DeviceChange, str]] = [("forget", each) for each in forget]
        changes += [("relearn", each) for each in relearn]
        click.echo("\n".join(map(printable, _change(changes, model, loaded))))
        return

    if model:
        baseline = _watch(files, model, loaded)
    else:
        baseline = _learn(files, loaded) if files else loaded.gateway_baseline()
    if mud:
        _write_profiles(baseline, mud)
        return
    entries = inventory(baseline, loaded.site.directory)
    (_print_json if as_json else _print_csv if as_csv else _print_table)(entries)
    _print_summary(entries, baseline)


def _learn(files: tuple[str, ...], loaded: SiteSetup) -> "Baseline":
    from edge_sdk.detect.runtime import CAN_BUILD
    from edge_sdk.devices.baseline import Baseline
    from edge_sdk.learn.alone import learn_baseline
    from edge_sdk.learn.screening import screen
    from edge_sdk.learn.unlabelled import MIN_FLOWS

    baseline = loaded.configure(Baseline())
    runs, announcements = read_runs(files, payloads=loaded.settings.payloads)
    learn_baseline(baseline, runs, announcements)
    if CAN_BUILD and sum(len(run["ts"]) for run in runs) >= MIN_FLOWS:
        _, suspects = screen(runs, home_networks=baseline.catalogue.home.networks)
        for suspect in suspects:
            baseline.add_finding(suspect)
    return baseline


def _watch(files: tuple[str, ...], model: Path, loaded: SiteSetup) -> "Baseline":
    from edge_sdk.detect.detector import Detector
    from edge_sdk.detect.ensemble import check_reads_flows
    from edge_sdk.devices.baseline import Baseline
    from edge_sdk.flows import Feed

    detector = check_reads_flows(Detector.load(model))
    if not (files or detector.scorer.model.baseline):
        raise InputError(f"{model}: holds no devices: only a bundle from `fedward learn` does")
    baseline = loaded.configure(detector.baseline or Baseline())
    judge = detector.score if detector.baseline else baseline.assess
    feed = Feed(on_announcement=baseline.observe, payloads=loaded.settings.payloads)
    for batch in feed.read_all(files) if files else ():
        judge(batch)
    return baseline


def _change(
    changes: "list[tuple[DeviceChange, str]]", model: Path | None, loaded: SiteSetup
) -> list[str]:
    from msgspec.structs import replace

    from edge_sdk.detect.detector import Detector
    from edge_sdk.devices.stored import encode_baseline
    from edge_sdk.incidents.inventory import change_device
    from edge_sdk.service.control_client import ask
    from edge_sdk.storage import write_atomically
    from edge_sdk.trust.bundle_file import sign_release
    from edge_sdk.trust.identity import Authority

    if not model:
        path = loaded.settings.socket_path
        return [ask(path, "device", change=how, device=word)["message"] for how, word in changes]
    baseline, directory = _watch((), model, loaded), loaded.site.directory
    done = [change_device(baseline, directory, word, how) for how, word in changes]
    changed = replace(Detector.load(model).scorer.model, baseline=encode_baseline(baseline))
    bundle = sign_release(Authority.create("site").enrol("site"), 1, changed.encode())
    write_atomically(model, bundle, mode=model.stat().st_mode & 0o777)
    return done


def _write_profiles(baseline: "Baseline", folder: Path) -> None:
    import json

    from edge_sdk.incidents.mud_export import mud_files

    profiles = mud_files(baseline)
    folder.mkdir(parents=True, exist_ok=True)
    for name, profile in profiles.items():
        (folder / name).write_text(json.dumps(profile, indent=2) + "\n")
        click.echo(folder / name)
    click.echo(f"{counted(len(profiles), 'profile')}; they name this site's addresses", err=True)


def _print_json(entries: "list[InventoryEntry]") -> None:
    import msgspec

    sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(entries))


def _print_csv(entries: "list[InventoryEntry]") -> None:
    from msgspec.structs import astuple

    from edge_sdk.incidents.inventory import InventoryEntry

    sys.stdout.write(spreadsheet(InventoryEntry.__struct_fields__, map(astuple, entries)))


def _print_table(entries: "list[InventoryEntry]") -> None:
    def short(text: str) -> str:
        text = printable(text) or "-"
        return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."

    rows = [["address", "mac", "name", "vendor", "type", "last seen (UTC)", "talks to"]]
    for each in entries:
        peers = list(dict.fromkeys(peer.rpartition(" ")[0] for peer in each.talks_to))
        peers.sort(key=lambda peer: "/" in peer)  # a bare network says the least
        more = f" and {len(peers) - _PEERS_SHOWN:,} more" if len(peers) > _PEERS_SHOWN else ""
        talks_to = "anyone" if each.general_purpose else ", ".join(peers[:_PEERS_SHOWN]) + more
        cells = [*map(short, (each.mac, each.name, each.vendor, each.type))]
        last_seen = format_utc(each.last_seen, "%Y-%m-%d %H:%M")
        rows.append(
            [next(iter(each.addresses), "-"), *cells, last_seen, printable(talks_to) or "-"]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    findings: list[list[str]] = [[], *(each.findings for each in entries)]
    for row, found in zip(rows if entries else [], findings, strict=False):
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
        for finding in found:
            click.echo(f"  ! {printable(finding)}")


def _print_summary(entries: "list[InventoryEntry]", baseline: "Baseline") -> None:
    from edge_sdk.devices.vendors import has_registry

    notes = [counted(len(entries), "device")]
    if not entries:
        notes.append("if the site's addresses are not private ones, give --home-networks")
    if dropped := baseline.catalogue.forgotten_hosts:
        notes.append(f"{counted(dropped, 'more host')} seen only briefly, probably spoofed")
    if any(each.mac for each in entries) and not has_registry():
        notes.append("for vendors, install the package ieee-data or hwdata")
    click.echo("; ".join(notes), err=True)
