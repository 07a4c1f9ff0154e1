"""`fedward devices`: lists a site's devices, from files, a bundle or a running gateway."""

from pathlib import Path

import click

from edge_sdk.cli._options import site_options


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
    from edge_sdk.cli import _inventory as work
    from edge_sdk.cli._site import load_site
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
        work.change({"forget": forget, "relearn": relearn}, model, loaded)
        return

    if model:
        baseline = work.watch(files, model, loaded)
    else:
        baseline = work.learn(files, loaded) if files else loaded.gateway_baseline()
    if mud:
        work.write_profiles(baseline, mud)
        return
    entries = inventory(baseline, loaded.site.directory)
    (work.print_json if as_json else work.print_csv if as_csv else work.print_table)(entries)
    work.print_summary(entries, baseline)
