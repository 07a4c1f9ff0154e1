"""`fedward score`."""

import sys
from pathlib import Path

import click


@click.command("score")
@click.argument("file")
@click.option("--model", required=True, type=Path, metavar="BUNDLE", help="A .fwb file.")
@click.option("--explain", is_flag=True, help="Give each flagged row's top five features.")
def command(file: str, model: Path, explain: bool) -> None:
    """Score each record of FILE, and print one JSON line for each.

    FILE may be gzipped, or - for standard input. It needs no label columns.
    """
    from edge_sdk import Detector, read_flows
    from edge_sdk.detect.lines import verdict_lines

    detector = Detector.load(model)
    for batch in read_flows(file, detector.layout):
        sys.stdout.buffer.write(verdict_lines(detector, batch, explain=explain))
        sys.stdout.buffer.flush()
