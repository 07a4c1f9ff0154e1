"""`fedward learn`: learns a detector from unlabelled traffic."""

from pathlib import Path

import click

from edge_sdk.cli._options import site_options
from edge_sdk.errors import InputError


@click.command("learn")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--out", required=True, type=Path, metavar="BUNDLE", help="The .fwb file to write.")
@click.option("--screen-with", type=Path, metavar="BUNDLE", help="Screen with this detector too.")
@click.option("--trust", multiple=True, metavar="ADDRESS", help="Keep all this host's flows.")
@site_options
def command(
    files: tuple[str, ...],
    out: Path,
    screen_with: Path | None,
    trust: tuple[str, ...],
    settings: Path | None,
    home_networks: tuple[str, ...],
    no_payloads: bool,
) -> None:
    """Learn what a site's devices normally do, and a detector. It needs no labels.

    A FILE is a sensor's log, a folder of rotated logs, a capture, or - for standard input. Give
    at least a day of traffic if you can. What already looks like an attack is set aside and listed.
    """
    from edge_sdk import Detector
    from edge_sdk.cli._site import load_site
    from edge_sdk.devices.baseline import Baseline
    from edge_sdk.flows import FLOWS
    from edge_sdk.learn.alone import learn
    from edge_sdk.text import counted
    from edge_sdk.trust.bundle_file import sign_release
    from edge_sdk.trust.identity import Authority

    if out.is_dir() or not out.parent.is_dir():
        cause = "is a folder" if out.is_dir() else f"there is no folder {out.parent}"
        raise InputError(f"{out}: {cause}")
    if out.exists() and any(Path(file).exists() and out.samefile(file) for file in files):
        raise InputError(f"{out}: is a file to learn from; give --out another name")
    trusted = set(map(_address, trust))
    fleet = Detector.load(screen_with).scorer.model if screen_with else None
    if fleet and fleet.schema.layout.name != FLOWS.name:
        raise InputError(f"{screen_with}: reads a table ({fleet.schema.layout.name}), not flows")

    loaded = load_site(settings, home_networks, no_payloads)
    baseline = loaded.configure(Baseline())
    runs, said = loaded.read_runs(files)
    try:
        model, flows, set_aside = learn(
            runs, fleet=fleet, trusted=trusted, baseline=baseline, announcements=said
        )
    except InputError as error:
        raise InputError(f"{', '.join(files)}: {error}") from None
    # Without a fleet there is no authority, so the signature only detects damage.
    out.write_bytes(sign_release(Authority.create("site").enrol("site"), 1, model.encode()))

    devices = counted(len(list(baseline.devices())), "device")
    click.echo(f"Learned from {counted(flows, 'flow')} of {devices}, and wrote {out}")
    if added := baseline.catalogue.home.networks[len(loaded.site.home.networks) :]:
        click.echo(f"Took these links as home networks: {', '.join(added)}")
    click.echo("The file names this site's addresses and servers, so keep it at the site.")
    if set_aside:
        total = counted(sum(suspect.flows for suspect in set_aside), "flow")
        click.echo(f"Set aside {total} that already look like an attack:")
        for suspect in set_aside:
            click.echo(f"  {suspect}")
        click.echo("Check them. If a host is benign, learn again with --trust ADDRESS.")


def _address(text: str) -> str:
    from ipaddress import ip_address

    try:
        return str(ip_address(text.strip()))
    except ValueError:
        raise InputError(f"--trust {text!r} is not an IP address") from None
