"""`fedward detect`: finds incidents in files."""

import sys
from pathlib import Path

import click


@click.command("detect")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--model", required=True, type=Path, metavar="BUNDLE", help="A .fwb file.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["eve", "ocsf", "cef", "text"], case_sensitive=False),
    default="eve",
)
@click.option(
    "--settings",
    type=Path,
    metavar="TOML",
    help="A gateway's settings, for its devices, allow-list, costs and referral budget.",
)
@click.option(
    "--authority",
    type=Path,
    metavar="KEY",
    help="Accept only a bundle from the fleet with this authority.pub.",
)
def command(
    files: tuple[str, ...], model: Path, form: str, settings: Path | None, authority: Path | None
) -> None:
    """Find incidents in sensor logs or captures, and print one line for each.

    A FILE may be gzipped, a folder of rotated logs, or - for standard input.
    """
    from edge_sdk.detect.detector import Detector
    from edge_sdk.detect.ensemble import check_reads_flows
    from edge_sdk.gateway.settings import GatewaySettings, load_settings
    from edge_sdk.incidents.devices import read_leases
    from edge_sdk.incidents.triage import Triage, TriageContext, incidents_in
    from edge_sdk.service.key_files import load_authority_key, read_text
    from edge_sdk.sinks.formats import FORMATS, Event, text
    from edge_sdk.text import counted

    site = load_settings(settings) if settings else GatewaySettings()
    key = load_authority_key(authority) if authority else None
    detector = check_reads_flows(Detector.load(model, authority=key))
    limits = site.limits
    triage = Triage(site, explanations=limits.explanations, most_open=limits.open_incidents)
    if site.leases:
        triage.use(TriageContext(site, leases=read_leases(read_text(site.leases))))
    render = FORMATS.get(form, text)
    for incident in incidents_in(files, detector, triage):
        sys.stdout.buffer.write(
            render(Event(incident.first, site.name, incident, is_first=True)) + b"\n"
        )
        sys.stdout.buffer.flush()

    counts = triage.counts
    summary = f"{counted(counts.incidents, 'incident')} in {counted(counts.flows, 'flow')}"
    if counts.suppressed:
        summary += f"; {counted(sum(counts.suppressed.values()), 'flagged flow')} allowed"
    if over := counts.referrals_over_budget:
        summary += f"; {counted(over, 'referral')} over the daily budget, decided by cost alone"
    click.echo(summary, err=True)
