"""`fedward score`: scores each record of a file."""

import sys
from pathlib import Path

import click
import msgspec

from edge_sdk.cli._options import no_payloads
from edge_sdk.detect.reasons import Reason


class _VerdictLine(msgspec.Struct, omit_defaults=True, gc=False):
    row: int
    p: float
    class_: str = msgspec.field(name="class")
    action: str
    top: list[Reason] | None = None
    faithfulness: float | None = None


@click.command("score")
@click.argument("file")
@click.option("--model", required=True, type=Path, metavar="BUNDLE", help="A .fwb file.")
@click.option("--explain", is_flag=True, help="Give each flagged row's top five features.")
@no_payloads
def command(file: str, model: Path, explain: bool, no_payloads: bool) -> None:
    """Score FILE, and print one JSON line per record.

    FILE may be gzipped, or - for standard input. It needs no label columns.
    """
    from edge_sdk import Detector, read_flows

    detector = Detector.load(model)
    for batch in read_flows(
        file, detector.layout, on_announcement=detector.observe, payloads=not no_payloads
    ):
        verdicts = detector.score(batch)
        columns = (batch["row"], verdicts.p.round(9), verdicts.classes, verdicts.actions)
        lines = list(map(_VerdictLine, *(column.tolist() for column in columns)))
        for row in verdicts.flagged.tolist() if explain else ():
            explanation = detector.explain(verdicts, row)
            lines[row].top, lines[row].faithfulness = explanation.top, explanation.faithfulness
        sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(lines))
        sys.stdout.buffer.flush()
