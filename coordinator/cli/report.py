"""`fedward report`: writes one page about a site, from files or a running gateway."""

from pathlib import Path

import click

from edge_sdk.cli import needs_extra
from edge_sdk.cli._options import site_options
from edge_sdk.errors import InputError
from edge_sdk.text import counted, in_prose


@click.command("report")
@click.argument("files", nargs=-1, required=True, metavar="FILE... | TOML")
@click.option("--model", type=Path, metavar="BUNDLE", help="The .fwb file that judges the FILEs.")
@click.option("--out", type=Path, default="site.html", metavar="HTML", help="The page to write.")
@site_options
def command(
    files: tuple[str, ...],
    model: Path | None,
    out: Path,
    settings: Path | None,
    home_networks: tuple[str, ...],
    no_payloads: bool,
) -> None:
    """Write one page with a site's devices, who talks to whom, incidents and the feed's health.

    Give sensor logs or captures with a --model, or a running gateway's TOML settings file.
    """
    from edge_sdk.cli._site import load_site
    from edge_sdk.storage import write_atomically

    with needs_extra("coordinator"):
        from coordinator.cli._site_state import ask_gateway, read_files
        from coordinator.web.console.site_report import site_report

    is_gateway = len(files) == 1 and files[0].lower().endswith(".toml")
    if is_gateway == bool(model) or (is_gateway and settings):
        raise click.UsageError("Give FILEs with a --model, or only a running gateway's TOML file.")
    if not out.parent.is_dir():
        raise InputError(f"{out}: its folder does not exist")
    if out.resolve() in [Path(each).resolve() for each in (*files, model, settings) if each]:
        raise InputError(f"{out}: is an input, and would be overwritten: give another --out")
    loaded = load_site(Path(files[0]) if is_gateway else settings, home_networks, no_payloads)
    site = read_files(files, model, loaded, bool(settings)) if model else ask_gateway(loaded)
    write_atomically(out, site_report(site).encode(errors="replace"))
    found = counted(len(site.devices), "device"), counted(len(site.incidents), "incident")
    click.echo(f"{out}: {in_prose(found)}")
