"""`fedward detect`: finds incidents in files."""

import sys
from pathlib import Path

import click

from edge_sdk.cli._options import site_options
from edge_sdk.errors import InputError


@click.command("detect")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--model", required=True, type=Path, metavar="BUNDLE", help="A .fwb file.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["eve", "ocsf", "cef", "text"], case_sensitive=False),
    default="eve",
)
@site_options
@click.option(
    "--authority",
    type=Path,
    metavar="KEY",
    help="Accept only a bundle from the fleet with this authority.pub.",
)
@click.option(
    "--baseline",
    "baseline_file",
    type=Path,
    metavar="FILE",
    help="Keep the devices' baseline here from one run to the next. It names addresses.",
)
def command(
    files: tuple[str, ...],
    model: Path,
    form: str,
    settings: Path | None,
    home_networks: tuple[str, ...],
    no_payloads: bool,
    authority: Path | None,
    baseline_file: Path | None,
) -> None:
    """Find incidents in sensor logs or captures, and print one line for each.

    A FILE may be gzipped, a folder of rotated logs, or - for standard input. A summary by
    device, worst first, goes to standard error.
    """
    from edge_sdk.cli._site import load_site
    from edge_sdk.detect.detector import Detector
    from edge_sdk.detect.ensemble import check_reads_flows
    from edge_sdk.devices.stored import decode_baseline, encode_baseline
    from edge_sdk.flows import Feed
    from edge_sdk.incidents.in_files import incidents_in
    from edge_sdk.incidents.summary import DeviceSummary
    from edge_sdk.service.key_files import load_authority_key
    from edge_sdk.sinks.formats import FORMATS, Event, text
    from edge_sdk.storage import write_atomically

    loaded = load_site(settings, home_networks, no_payloads)
    key = load_authority_key(authority) if authority else None
    detector = check_reads_flows(Detector.load(model, authority=key))
    render = FORMATS.get(form, text)
    if baseline_file and not baseline_file.parent.is_dir():
        raise InputError(f"{baseline_file}: its folder does not exist")
    if baseline_file and baseline_file.exists():
        try:
            baseline = decode_baseline(baseline_file.read_bytes())
        except InputError as error:
            raise InputError(f"{baseline_file}: {error}") from None
    else:
        baseline = loaded.baseline_for(detector)
    feed = Feed(on_announcement=baseline.observe, payloads=loaded.settings.payloads)
    triage, summary = loaded.triage(), DeviceSummary()
    for incident in incidents_in(files, detector, triage, baseline, feed=feed):
        summary.add(incident)
        event = Event(incident.first, loaded.settings.name, incident, is_first=True)
        sys.stdout.buffer.write(render(event) + b"\n")
        sys.stdout.buffer.flush()

    click.echo("\n".join(summary.lines(triage.counts, triage.notices)), err=True)
    if baseline_file:
        write_atomically(baseline_file, encode_baseline(baseline))
