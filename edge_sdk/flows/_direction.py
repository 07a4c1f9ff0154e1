"""Decides which end opened a flow, as Zeek does, and pairs NetFlow's one-way records."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows._duplicates import Duplicates
from edge_sdk.flows.batches import concatenate, select, text_column
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.summary import FeedSummary

# The ports of the protocols that Zeek analyses by default, which it treats as server ports.
SERVER_PORTS = {
    "tcp": (
        21, 22, 25, 53, 80, 81, 88, 135, 139, 389, 443, 445, 502, 563, 585, 587, 614, 631, 636,
        989, 990, 992, 993, 995, 1080, 1434, 1883, 2811, 3128, 3268, 3306, 3389, 5222, 5223,
        5269, 5432, 6379, 6666, 6667, 6668, 6669, 8000, 8080, 8888, 20000,
        # DICOM, HL7 and MQTT over TLS, which Zeek does not list.
        104, 2575, 2762, 8883, 11112,
    ),
    "udp": (
        53, 67, 88, 123, 137, 161, 162, 389, 443, 514, 1812, 2123, 2152, 3389, 3544, 4011, 4789,
        5060, 5072, 5353, 5355, 6081, 20000,
    ),
}  # fmt: skip

# An ICMP flow's ports are its type, then the type that answers it or, if none does, its code.
ICMP_REQUESTS = {8: 0, 10: 9, 13: 14, 15: 16, 17: 18}
ICMP6_REQUESTS = {128: 129, 130: 131, 133: 134, 135: 136, 139: 140, 144: 145}
_ICMP_REPLIES = ICMP_REQUESTS | ICMP6_REQUESTS
_ICMP_PAIRS = _ICMP_REPLIES | {reply: request for request, reply in _ICMP_REPLIES.items()}
_COUNTERPARTS = np.array([_ICMP_PAIRS.get(kind, -1) for kind in range(256)])

_WINDOW_ROWS = 10_000
"""How far apart in the file a record and its reply may be."""
_MAX_GAP_S = 60


def icmp_dst_ports(kinds: NDArray[Any], codes: NDArray[Any]) -> NDArray[Any]:
    counterparts = _COUNTERPARTS[kinds.astype(np.intp)]
    return np.where(counterparts < 0, codes, counterparts)


def is_server_port(proto: str, ports: NDArray[Any]) -> NDArray[np.bool_]:
    return np.isin(ports, SERVER_PORTS[proto], kind="table")


def from_server(flows: Batch) -> NDArray[np.bool_]:
    """Whether the ports alone show that the first packet seen was a reply."""
    found = np.zeros(len(flows["proto"]), bool)
    for proto in SERVER_PORTS:
        by_port = is_server_port(proto, flows["src_port"]) & ~is_server_port(
            proto, flows["dst_port"]
        )
        found[by_port] |= flows["proto"][by_port] == proto
    return found


def orient(flows: Batch, unsure: NDArray[np.bool_]) -> Batch:
    """Turn round those of the `unsure` flows whose source is, by its port, the server."""
    rows = np.flatnonzero(from_server(flows) & unsure)
    _reverse(flows, rows[flows["dst_ip"][rows] != "255.255.255.255"])
    return flows


class Pairer:
    """Joins one-way records. It holds back the newest, whose replies may be in the next block."""

    def __init__(self, summary: FeedSummary) -> None:
        self._held: list[Batch] = []
        # Two exporters' clocks differ. Times within half a second share one of these two slots.
        self._duplicates = [Duplicates(summary, 1.0, offset_s) for offset_s in (0, 0.5)]

    def pair(self, batch: Batch) -> Batch:
        newest = batch["row"][-1]
        for duplicates in self._duplicates:
            batch = duplicates.remove(batch)
        flows = _pair_replies(concatenate([*self._held, batch], fill_missing=True))
        settled = int(np.searchsorted(flows["row"], newest - _WINDOW_ROWS))
        self._held = [select(flows, slice(settled, None))]
        return _orient(select(flows, slice(settled)))

    def flush(self) -> list[Batch]:
        held, self._held = self._held, []
        return [_orient(batch) for batch in held if len(batch["row"])]


def _pair_replies(flows: Batch) -> Batch:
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
            and max(start[at] - end[first], start[first] - end[at]) <= _MAX_GAP_S
        ):
            pairs.append((first, at))
        else:
            waiting[proto, src, sport, dst, dport] = at
    one, other = np.array(pairs, np.intp).reshape(-1, 2).T
    for unit in "packets", "bytes":
        flows[f"dst_{unit}"][one] = flows[f"src_{unit}"][other]
    _reverse(flows, one[start[other] < start[one]])
    start[one] = np.minimum(start[one], start[other])
    flows["duration"][one] = np.round(np.maximum(end[one], end[other]) - start[one], 6)
    return select(flows, np.delete(np.arange(len(start)), other))


def _orient(flows: Batch) -> Batch:
    """Times are often whole seconds, so an answered flow's direction is taken from its ports."""
    return orient(flows, flows["dst_packets"] > 0)


def _reverse(flows: Batch, rows: NDArray[np.intp]) -> None:
    names = ["ip", "port", "packets", "bytes"]
    if len(rows) and flows.keys() & {"src_mac", "dst_mac"}:
        names.append("mac")
        for name in "src_mac", "dst_mac":
            flows.setdefault(name, text_column("", len(flows["proto"])))
    for name in names:
        src, dst = flows[f"src_{name}"], flows[f"dst_{name}"]
        src[rows], dst[rows] = dst[rows], src[rows]
