"""`fedward flows`: converts sensor logs and captures to JSON lines."""

import sys

import click


@click.command("flows")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "--link-bytes",
    type=click.IntRange(0, 64),
    help="Size of the link header that Suricata, Argus or NFStream counted in each packet.  "
    "[default: 14, or 0 if the packets are too small for Ethernet]",
)
def command(files: tuple[str, ...], link_bytes: int | None) -> None:
    """Print sensor logs or captures as JSON lines, one per flow.

    Reads Zeek conn.log, Suricata EVE, Argus, nfdump CSV, CICFlowMeter, NFStream, pcap and
    pcapng, gzipped or not. A FILE may be a folder of rotated logs, or - for standard input.
    """
    from edge_sdk.flows import FLOWS, read_flows
    from edge_sdk.flows.flow import json_lines

    for file in files:
        for batch in read_flows(file, FLOWS, link_bytes=link_bytes):
            sys.stdout.buffer.write(json_lines(batch))
            sys.stdout.buffer.flush()
