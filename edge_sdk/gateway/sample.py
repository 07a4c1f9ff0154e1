"""A bounded sample of the site's traffic to learn from: runs of consecutive flows."""

import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec import DecodeError, Struct, msgpack

from edge_sdk.features.extract import columns_of, convert_cells
from edge_sdk.features.grid import Cells
from edge_sdk.flows.layout import FLOWS, FLOWS_1, Batch, Layout

if TYPE_CHECKING:  # the training process reads samples, and has no memory for a whole gateway
    from edge_sdk.gateway.database import GatewayDatabase

RUNS = 24
"""The sample is filled evenly over this many parts of the learning period, so that a flood
replaces no more of it than a quiet hour does."""

_TEXTS = ("proto", "src_ip", "dst_ip")
_DTYPES: dict[str, Any] = {
    **dict.fromkeys(("ts", "duration"), np.float64),
    **dict.fromkeys(_TEXTS, object),
    **dict.fromkeys(("src_port", "dst_port", "src_packets", "dst_packets"), np.int64),
    **dict.fromkeys(("src_bytes", "dst_bytes"), np.int64),
    "action": np.uint8,
}
_WIDTH = len(columns_of(FLOWS))


def _checksum(layout: Layout) -> int:
    """It is stored with the cells, so this spelling is part of the format."""
    spelled = (f"Column(name='{name}', kind='{kind}')" for name, kind in columns_of(layout))
    return zlib.crc32(f"[{', '.join(spelled)}]".encode())


_COLUMNS, _COLUMNS_1 = _checksum(FLOWS), _checksum(FLOWS_1)


class SampledRun(NamedTuple):
    """Canonical flows with their cells. `action` is triage's decision on each."""

    flows: Batch
    cells: Cells


class _Cells(Struct, array_like=True):
    columns: int  # a checksum of their names: other features make stored cells meaningless
    width: int
    by_column: bytes  # which compresses better than by row


class _StoredRun(Struct, array_like=True):
    flows: dict[str, bytes | list[str]]
    cells: bytes


def pack_cells(cells: Cells) -> bytes:
    return msgpack.encode(_Cells(_COLUMNS, cells.shape[1], cells.T.astype("<u2").tobytes()))


def unpack_cells(packed: bytes) -> Cells:
    """Raises `ValueError` if they are damaged, or were made by a later version's features."""
    stored = msgpack.decode(packed, type=_Cells)
    if stored.columns not in (_COLUMNS, _COLUMNS_1):
        raise ValueError("the features have changed")
    cells = np.frombuffer(stored.by_column, "<u2").reshape(stored.width, -1).T
    if stored.columns == _COLUMNS_1:
        return convert_cells(cells, FLOWS_1, FLOWS)
    return cells.astype(np.uint16, "C")


def unpack_runs(packed: Iterable[bytes]) -> list[SampledRun]:
    """The runs that are intact and were made with the current features."""
    runs = []
    for each in packed:
        with suppress(zlib.error, DecodeError, ValueError):
            run = msgpack.decode(zlib.decompress(each), type=_StoredRun)
            flows = {
                name: np.frombuffer(column, _DTYPES[name])
                if isinstance(column, bytes)
                else np.array(column, object)
                for name, column in run.flows.items()
            }
            runs.append(
                SampledRun(flows | {"row": np.arange(len(flows["ts"]))}, unpack_cells(run.cells))
            )
    return runs


class Sample:
    """Keeps the first flows of each part of the period. Call `add` and `tick` from one thread.

    Attributes:
        watched_s: For how long the gateway has seen traffic, over all its restarts.
        runs_taken: How many runs it has stored, over all its restarts.
    """

    def __init__(self, database: "GatewayDatabase", *, flows: int, period_s: float) -> None:
        self._database, self._part_s = database, period_s / RUNS
        self._capacity = flows // RUNS
        self._flows = {name: np.empty(self._capacity, dtype) for name, dtype in _DTYPES.items()}
        self._cells = np.empty((self._capacity, _WIDTH), np.uint16)
        self._taken, self._saved, self._began = 0, 0, 0.0
        self.runs_taken: int = database.value("sample", 0)
        self.watched_s: float = database.value("watched", 0.0)

    def add(self, batch: Batch, cells: Cells) -> None:
        if not self._taken:
            self._began = time.monotonic()
        if count := min(self._capacity - self._taken, len(cells)):
            place = slice(self._taken, self._taken + count)
            for name, column in self._flows.items():
                column[place] = batch[name][:count]
            self._cells[place] = cells[:count, :_WIDTH]
            self._taken += count

    def tick(self, *, final: bool = False) -> None:
        """Store the run once it is full, or its time is up."""
        elapsed = time.monotonic() - self._began
        ended = bool(self._taken) and (final or elapsed >= self._part_s)
        if self._taken > self._saved and (ended or self._taken == self._capacity):
            self._save()
        if ended:
            self.watched_s += min(elapsed, self._part_s)
            self._database.put("state", "watched", self.watched_s)
            self._taken = self._saved = 0

    def packed(self) -> list[bytes]:
        """For `unpack_runs`, oldest first. Any thread may call it."""
        return [row[3] for row in self._database.rows("sample")]

    def _save(self) -> None:
        count = self._saved = self._taken
        flows = {
            name: column[:count].tolist() if name in _TEXTS else column[:count].tobytes()
            for name, column in self._flows.items()
        }
        run = zlib.compress(msgpack.encode(_StoredRun(flows, pack_cells(self._cells[:count]))), 1)
        if self._database.has_flash_for(len(run)):
            self.runs_taken += 1
            with self._database.atomic:
                self._database.put("sample", self.runs_taken, time.time(), count, run)
                self._database.put("state", "sample", self.runs_taken)
