"""The work of `fedward devices`: it gets a baseline, changes it, or prints its devices."""

import sys
from pathlib import Path

import click
from msgspec import json
from msgspec.structs import astuple, replace

from edge_sdk.cli._site import SiteSetup
from edge_sdk.detect.detector import Detector
from edge_sdk.detect.ensemble import check_reads_flows
from edge_sdk.detect.runtime import CAN_BUILD
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.stored import encode_baseline
from edge_sdk.devices.vendors import has_registry
from edge_sdk.errors import InputError
from edge_sdk.flows import Feed
from edge_sdk.incidents.inventory import DeviceChange, InventoryEntry, change_device
from edge_sdk.incidents.mud_export import mud_files
from edge_sdk.service.control_client import ask
from edge_sdk.storage import write_atomically
from edge_sdk.text import counted, format_utc, printable, spreadsheet
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Authority

_WIDEST_CELL, _PEERS_SHOWN = 32, 2


def learn(files: tuple[str, ...], loaded: SiteSetup) -> Baseline:
    from edge_sdk.learn.alone import learn_baseline
    from edge_sdk.learn.screening import screen
    from edge_sdk.learn.unlabelled import MIN_FLOWS

    baseline = loaded.configure(Baseline())
    runs, announcements = loaded.read_runs(files)
    learn_baseline(baseline, runs, announcements)
    if CAN_BUILD and sum(len(run["ts"]) for run in runs) >= MIN_FLOWS:
        _, suspects = screen(runs, home_networks=baseline.catalogue.home.networks)
        for suspect in suspects:
            baseline.add_finding(suspect)
    return baseline


def watch(files: tuple[str, ...], model: Path, loaded: SiteSetup) -> Baseline:
    detector = check_reads_flows(Detector.load(model))
    if not (files or detector.scorer.model.baseline):
        raise InputError(f"{model}: holds no devices: only a bundle from `fedward learn` does")
    baseline = loaded.configure(detector.baseline or Baseline())
    judge = detector.score if detector.baseline else baseline.assess
    feed = Feed(on_announcement=baseline.observe, payloads=loaded.settings.payloads)
    for batch in feed.read_all(files) if files else ():
        judge(batch)
    return baseline


def change(
    devices: dict[DeviceChange, tuple[str, ...]], model: Path | None, loaded: SiteSetup
) -> None:
    """In the bundle, or else at the running gateway."""
    changes = [(how, word) for how, words in devices.items() for word in words]
    if model:
        baseline, directory = watch((), model, loaded), loaded.site.directory
        done = [change_device(baseline, directory, word, how) for how, word in changes]
        changed = replace(Detector.load(model).scorer.model, baseline=encode_baseline(baseline))
        bundle = sign_release(Authority.create("site").enrol("site"), 1, changed.encode())
        write_atomically(model, bundle, mode=model.stat().st_mode & 0o777)
    else:
        path = loaded.settings.socket_path
        done = [ask(path, "device", change=how, device=word)["message"] for how, word in changes]
    click.echo("\n".join(map(printable, done)))


def write_profiles(baseline: Baseline, folder: Path) -> None:
    profiles = mud_files(baseline)
    folder.mkdir(parents=True, exist_ok=True)
    for name, profile in profiles.items():
        (folder / name).write_bytes(json.format(json.encode(profile)) + b"\n")
        click.echo(folder / name)
    click.echo(f"{counted(len(profiles), 'profile')}; they name this site's addresses", err=True)


def print_json(entries: list[InventoryEntry]) -> None:
    sys.stdout.buffer.write(json.Encoder().encode_lines(entries))


def print_csv(entries: list[InventoryEntry]) -> None:
    sys.stdout.write(spreadsheet(InventoryEntry.__struct_fields__, map(astuple, entries)))


def print_table(entries: list[InventoryEntry]) -> None:
    def short(text: str) -> str:
        text = printable(text) or "-"
        return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."

    rows = [["address", "mac", "name", "vendor", "type", "last seen (UTC)", "talks to"]]
    for each in entries:
        peers = list(dict.fromkeys(peer.rpartition(" ")[0] for peer in each.talks_to))
        peers.sort(key=lambda peer: "/" in peer)  # a bare network says the least
        more = f" and {len(peers) - _PEERS_SHOWN:,} more" if len(peers) > _PEERS_SHOWN else ""
        talks_to = "anyone" if each.general_purpose else ", ".join(peers[:_PEERS_SHOWN]) + more
        described = each.mac, each.name, each.vendor, each.type
        cells = next(iter(each.addresses), "-"), *map(short, described)
        last_seen = format_utc(each.last_seen, "%Y-%m-%d %H:%M")
        rows.append([*cells, last_seen, printable(talks_to) or "-"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    findings: list[list[str]] = [[], *(each.findings for each in entries)]
    for row, found in zip(rows if entries else [], findings, strict=False):
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
        for finding in found:
            click.echo(f"  ! {printable(finding)}")


def print_summary(entries: list[InventoryEntry], baseline: Baseline) -> None:
    notes = [counted(len(entries), "device")]
    if not entries:
        notes.append("if the site's addresses are not private ones, give --home-networks")
    if dropped := baseline.catalogue.forgotten_hosts:
        notes.append(f"{counted(dropped, 'more host')} seen only briefly, probably spoofed")
    if any(each.mac for each in entries) and not has_registry():
        notes.append("for vendors, install the package ieee-data or hwdata")
    click.echo("; ".join(notes), err=True)
