"""Joins NetFlow's one-way records into two-way flows."""

import numpy as np

from edge_sdk.flows._direction import sent_by_server
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.layout import Batch

_WINDOW_ROWS = 10_000
"""How far apart in the file a record and its reply may be."""
_GAP_SECONDS = 60


class Pairer:
    """Holds the newest records back, since their replies may be in the next block."""

    def __init__(self) -> None:
        self._held: list[Batch] = []

    def pair(self, batch: Batch) -> Batch:
        flows = _merged(concatenate([*self._held, batch], fill_missing=True))
        settled = int(np.searchsorted(flows["row"], batch["row"][-1] - _WINDOW_ROWS))
        self._held = [select(flows, slice(settled, None))]
        return _oriented(select(flows, slice(settled)))

    def flush(self) -> list[Batch]:
        held, self._held = self._held, []
        return [_oriented(batch) for batch in held]


def _merged(flows: Batch) -> Batch:
    start, end = flows["ts"], flows["ts"] + flows["duration"]
    waiting: dict[tuple[object, ...], int] = {}
    pairs = []
    names = "row", "proto", "src_ip", "src_port", "dst_ip", "dst_port", "dst_packets"
    records = zip(*(flows[name].tolist() for name in names), strict=True)
    for at, (row, proto, src, sport, dst, dport, replies) in enumerate(records):
        if replies:
            continue
        first = waiting.pop((proto, dst, dport, src, sport), None)
        if (
            first is not None
            and row - flows["row"][first] <= _WINDOW_ROWS
            and max(start[at] - end[first], start[first] - end[at]) <= _GAP_SECONDS
        ):
            pairs.append((first, at))
        else:
            waiting[proto, src, sport, dst, dport] = at
    one, other = np.array(pairs, np.intp).reshape(-1, 2).T
    for unit in "packets", "bytes":
        flows[f"dst_{unit}"][one] = flows[f"src_{unit}"][other]
    _turn(flows, one[start[other] < start[one]])
    start[one] = np.minimum(start[one], start[other])
    flows["duration"][one] = np.round(np.maximum(end[one], end[other]) - start[one], 6)
    return select(flows, np.delete(np.arange(len(start)), other))


def _oriented(flows: Batch) -> Batch:
    """Times are often whole seconds, so in an answered flow the ports know better who asked."""
    ports = flows["proto"], flows["src_port"].tolist(), flows["dst_port"].tolist()
    from_server = np.fromiter(map(sent_by_server, *ports), bool, len(flows["row"]))
    _turn(flows, np.flatnonzero(from_server & (flows["dst_packets"] > 0)))
    return flows


def _turn(flows: Batch, rows: np.typing.NDArray[np.intp]) -> None:
    for name in "ip", "port", "packets", "bytes":
        src, dst = flows[f"src_{name}"], flows[f"dst_{name}"]
        src[rows], dst[rows] = dst[rows], src[rows]
