"""Counts once a connection that Zeek logs while it is open, and again when it ends.

Interim records, from `open_conn` and `conn_long`, hold the totals so far. The text reader marks
them in the column `interim`.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from edge_sdk.flows.batches import select
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_OPEN_FLOWS
from edge_sdk.flows.summary import FeedSummary

INTERIM_LOGS = ("open_conn", "conn_long")
INTERIM_NAME = re.compile(rf"(?<![a-z])({'|'.join(INTERIM_LOGS)})(?![a-z])")

_ENDS = "proto", "src_ip", "src_port", "dst_ip", "dst_port"
_COUNTS = "src_packets", "dst_packets", "src_bytes", "dst_bytes"
_REPLACED = "interim records that another record replaces"

_Row = dict[str, Any]


def interim_logs(conn_log: Path) -> list[Path]:
    """Where Zeek would write them. There are none unless the path is named as its conn.log is."""
    if conn_log.stem != "conn":
        return []
    return [conn_log.with_stem(name) for name in INTERIM_LOGS]


class OpenConnections:
    """Remembers the latest interim record of each open connection.

    Args:
        live: Give each record at once, with only what it adds to the one before. Otherwise give
            one flow per connection: its final record or, from `flush`, its last interim one.
    """

    def __init__(self, summary: FeedSummary, *, live: bool) -> None:
        self._summary, self._live = summary, live
        self._open: dict[tuple[object, ...], _Row] = {}
        self._shortest = np.inf

    def count_once(self, batch: Batch) -> list[Batch]:
        if "interim" not in batch and not self._open:
            return [batch]
        batch = dict(batch)
        interim = batch.pop("interim", np.zeros(len(batch["ts"]), bool))
        self._shortest = batch["duration"][interim].min(initial=self._shortest)
        kept = np.ones(len(interim), bool)
        # Only connections that lasted long enough to have an interim record reach this loop.
        rows = np.flatnonzero(batch["duration"] >= self._shortest)
        values = zip(*(column[rows].tolist() for column in batch.values()), strict=True)
        for at, each in zip(rows.tolist(), values, strict=True):
            record = dict(zip(batch, each, strict=True))
            key = (round(record["ts"], 3), *(record[name] for name in _ENDS))
            earlier = self._open.pop(key, None)
            if interim[at]:
                is_older = earlier and earlier["duration"] > record["duration"]
                self._open[key] = earlier if earlier and is_older else record
            if not self._live:
                kept[at] = not interim[at]
                self._summary.pass_over(_REPLACED, earlier is not None)
            elif earlier:
                kept[at] = _subtract(batch, at, earlier)
                self._summary.pass_over(_REPLACED, not kept[at])
        return [*self.flush(keep=MAX_OPEN_FLOWS), select(batch, kept)]

    def flush(self, keep: int = 0) -> list[Batch]:
        """Forget all but the newest connections, and give those that have not been given."""
        if len(self._open) <= keep:
            return []
        records = [self._open.pop(key) for key in list(self._open)[: len(self._open) - keep]]
        if self._live:
            return []
        records.sort(key=lambda record: record["ts"] + record["duration"])
        names = {name: value for record in records for name, value in record.items()}
        return [
            {
                name: np.array(
                    [record.get(name, "") for record in records],
                    object if isinstance(value, str) else None,
                )
                for name, value in names.items()
            }
        ]


def _subtract(batch: Batch, at: int, earlier: _Row) -> bool:
    """Leave in a row what happened after the earlier record. False if nothing did."""
    batch["ts"][at] += earlier["duration"]
    for name in "duration", *_COUNTS:
        batch[name][at] = max(batch[name][at] - earlier[name], 0)
    return bool(batch["src_packets"][at] or batch["dst_packets"][at])
