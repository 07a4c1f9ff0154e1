"""Verdicts as JSON lines, the output of `fedward score`."""

import msgspec

from edge_sdk.detect.detector import Detector, Reason
from edge_sdk.flows.layout import Batch


class _VerdictLine(msgspec.Struct, omit_defaults=True, gc=False):
    row: int
    p: float
    class_: str = msgspec.field(name="class")
    action: str
    top: list[Reason] | None = None
    faithfulness: float | None = None


def verdict_lines(detector: Detector, batch: Batch, *, explain: bool) -> bytes:
    verdicts = detector.score(batch)
    columns = (batch["row"], verdicts.p.round(9), verdicts.classes, verdicts.actions)
    lines = list(map(_VerdictLine, *(column.tolist() for column in columns)))
    for row in verdicts.flagged.tolist() if explain else ():
        explanation = detector.explain(verdicts, row)
        lines[row].top, lines[row].faithfulness = explanation.top, explanation.faithfulness
    return msgspec.json.Encoder().encode_lines(lines)
