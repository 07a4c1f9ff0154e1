"""`fedward flows`: converts sensor logs and captures to JSON lines."""

import sys

import click

from edge_sdk.cli._options import no_payloads


@click.command("flows")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "--link-bytes",
    type=click.IntRange(0, 64),
    help="Size of the link header that Suricata, Argus or NFStream counted in each packet.  "
    "[default: 14, or 0 if the packets are too small for Ethernet]",
)
@no_payloads
def command(files: tuple[str, ...], link_bytes: int | None, no_payloads: bool) -> None:
    """Print sensor logs or captures as JSON lines, one per flow or announcement.

    Reads Zeek conn.log, Suricata EVE, Argus, nfdump CSV, CICFlowMeter, NFStream, pcap and
    pcapng, gzipped or not. A FILE may be a folder of rotated logs, or - for standard input.
    """
    from msgspec import json

    from edge_sdk.flows import FLOWS, NameTable, read_flows
    from edge_sdk.flows.flow import json_lines
    from edge_sdk.flows.reader import as_streams

    names, output = NameTable(), sys.stdout.buffer
    any_flow = False
    for file in as_streams(files):
        for batch in read_flows(
            file,
            FLOWS,
            link_bytes=link_bytes,
            names=names,
            on_announcement=lambda said: output.write(json.encode(said) + b"\n"),
            payloads=not no_payloads,
        ):
            output.write(json_lines(batch))
            output.flush()
            any_flow = True
    if not any_flow:
        click.echo("fedward: found no flows", err=True)
