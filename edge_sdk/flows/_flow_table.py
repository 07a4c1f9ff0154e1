"""Assembles packets into flows in bounded memory, with Zeek's time-outs and directions.

A packet and an open flow are both rows of the same columns. Each block's packets are sorted
together with the open flows, cut into connections, cut again into records of a minute, and summed.
The result does not depend on where blocks begin and end.
"""

import numpy as np

from edge_sdk.flows import _tcp_states as tcp
from edge_sdk.flows._direction import is_server_port
from edge_sdk.flows._frames import SECOND, Array, followed, grouped, hashed, previous
from edge_sdk.flows._packets import IPV4_HIGH, TCP, UDP
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_OPEN_FLOWS

_RECORD = 60 * SECOND
_EARLY_END, _PAUSE = 59 * SECOND, SECOND // 2
"""A record ends at a pause in its last second, so that a request stays with its reply."""

_IDLE, _DNS_IDLE = 60 * SECOND, 10 * SECOND
_NEVER = 2**62

_END_COLUMNS = "high", "low", "port", "mac"
_COUNTS = "src_packets", "dst_packets", "src_bytes", "dst_bytes"


class FlowTable:
    """A flow is reported when it ends, and every minute until then.

    Flows have the packets' columns for their two ends, and `proto`, `query`, the four counts,
    `ts`, `until` and TCP's `state`.

    Attributes:
        evicted: Flows that were ended early for lack of room. The caller may reset it.
    """

    def __init__(self) -> None:
        self.evicted = 0
        self._open: Batch = {}
        self._next_due = _NEVER
        self._time = self._clock = self._offset = self._numbered = 0

    def add(self, packets: Batch) -> Batch:
        """Take at least one packet, and return the flows that are due, in that order."""
        rows = _as_rows(packets, self._tick(packets["ts"]), self._numbered)
        self._numbered += len(packets["ts"])
        return self._settle(concatenate([self._open, rows]) if self._open else rows, self._clock)

    def advance(self, now: int) -> Batch:
        """The flows that are due at this time, if no packet comes before it."""
        self._tick(np.array([now]))
        return self._settle(self._open, self._clock) if self._next_due <= self._clock else {}

    def end_all(self) -> Batch:
        return self._settle(self._open, _NEVER) if self._open else {}

    def _tick(self, times: Array) -> Array:
        """Each time on a clock that never goes back."""
        steps = np.diff(times, prepend=self._time)
        # When the time is set back, or two captures were joined, every open flow times out.
        offsets = self._offset + np.where(steps <= -_IDLE, tcp.IDLE + _IDLE - steps, 0).cumsum()
        clock: Array = np.maximum.accumulate(np.maximum(times + offsets, self._clock))
        self._time, self._offset, self._clock = int(times[-1]), int(offsets[-1]), int(clock[-1])
        return clock

    def _settle(self, rows: Batch, now: int) -> Batch:
        flows = _records(rows)
        state, next_began = flows["state"], flows.pop("next_began")
        timeout = flows["last"] + _idle(flows)
        period = np.where(state & tcp.PHASE == tcp.SYN_SENT, tcp.ENDED_IDLE, _RECORD)
        due = np.minimum(np.minimum(flows["began"] + period, timeout), next_began)
        counted = flows["src_packets"] + flows["dst_packets"] > 0
        stays = (next_began == _NEVER) & (timeout > now)
        if (excess := np.count_nonzero(stays) - MAX_OPEN_FLOWS) > 0:
            # Unanswered flows go first, so that a flood does not cut real connections in two.
            answered = (flows["src_packets"] > 0) & (flows["dst_packets"] > 0)
            established = (answered | ~counted) & (state & tcp.PHASE == tcp.OPEN)
            stays[np.lexsort((flows["number"], established, ~stays))[:excess]] = False
            self.evicted += int(excess)
        reported = counted & ((due <= now) | ~stays)

        self._next_due = int(np.where(counted & ~reported, due, timeout)[stays].min(initial=_NEVER))
        self._open = select(flows, stays) if stays.any() else {}
        if self._open:
            emptied = reported[stays]
            for name in _COUNTS:
                self._open[name][emptied] = 0
            self._open["began"][emptied] -= _RECORD  # The next packet begins a new record.
        ready = np.flatnonzero(reported)
        return select(flows, ready[np.lexsort((flows["number"][ready], due[ready]))])


def _as_rows(packets: Batch, clock: Array, first_number: int) -> Batch:
    src, dst = (
        hashed(packets[f"{end}_high"], packets[f"{end}_low"], packets[f"{end}_port"])
        for end in ("src", "dst")
    )
    count, zeros = len(clock), np.zeros_like(clock)
    names = [f"{end}_{name}" for end in ("src", "dst") for name in _END_COLUMNS]
    return {name: packets[name] for name in (*names, "proto", "flags", "query", "ts")} | {
        "key": hashed(src + dst, packets["proto"], packets["query_hash"]),
        "side": src > dst,
        "state": np.zeros(count, np.uint8),
        "number": np.arange(first_number, first_number + count, dtype=np.int64),
        "until": packets["ts"],
        "began": clock,
        "last": clock,
        "src_packets": zeros + 1,
        "dst_packets": zeros,
        "src_bytes": packets["size"],
        "dst_bytes": zeros,
    }


def _idle(rows: Batch) -> Array:
    """How long each flow may be idle."""
    proto, phase = rows["proto"], rows["state"] & tcp.PHASE
    is_dns = (proto == UDP) & ((rows["src_port"] == 53) | (rows["dst_port"] == 53))
    is_open = (phase == tcp.OPEN) | (phase == tcp.HALF_CLOSED)
    idle = np.where(is_open, tcp.IDLE, tcp.ENDED_IDLE)
    return np.where(proto == TCP, idle, np.where(is_dns, _DNS_IDLE, _IDLE))


def _records(rows: Batch) -> Batch:
    """Sum rows into records. `next_began` is when the next one between the same ends began."""
    order, new_key = grouped(rows["key"])
    began, last, side, flags = (rows[name][order] for name in ("began", "last", "side", "flags"))
    gap = np.where(new_key, _NEVER, began - previous(last))
    state = np.where(gap >= _idle(rows)[order], tcp.NEW | tcp.OPEN, tcp.OPEN).astype(np.uint8)
    at = np.flatnonzero((rows["proto"] == TCP)[order])
    state[at] = tcp.follow(flags[at], side[at], gap[at], rows["state"][order[at]])
    is_new, phase = state >= tcp.NEW, state & tcp.PHASE
    phase_before = previous(phase) * ~is_new

    connection, openers = is_new.cumsum() - 1, order[is_new]
    reverse = _sent_by_server(rows, openers)
    # A lone SYN-ACK may be a scan; one that an ACK follows came from a server.
    is_ack = flags & (tcp.SYN | tcp.RST | tcp.ACK) == tcp.ACK
    reverse[connection[(phase_before == tcp.SYN_ACK_SENT) & is_ack]] = True
    src_side = rows["side"][openers] ^ reverse

    starts = _record_starts(began, gap, is_new, phase)
    ends, owner = np.append(starts[1:], len(order)) - 1, connection[starts]
    flows = _ends(rows, openers[owner], reverse[owner])
    from_src = side == src_side[connection]
    for unit in "packets", "bytes":
        sent, received = rows[f"src_{unit}"][order], rows[f"dst_{unit}"][order]
        flows[f"src_{unit}"] = np.add.reduceat(np.where(from_src, sent, received), starts)
        flows[f"dst_{unit}"] = np.add.reduceat(sent + received, starts) - flows[f"src_{unit}"]
    # As in Zeek, the acknowledgement of the last FIN does not add to the duration.
    until = np.maximum.reduceat(rows["until"][order] * (phase_before < tcp.CLOSED), starts)
    ts = rows["ts"][order[starts]]
    return flows | {
        "side": src_side[owner],
        "state": state[ends] & (tcp.NEW - 1),
        "number": rows["number"][order[starts]],
        "ts": ts,
        "until": np.maximum(until, ts),
        "began": began[starts],
        "last": last[ends],
        "next_began": np.append(np.where(new_key[starts], _NEVER, began[starts])[1:], _NEVER),
    }


def _sent_by_server(rows: Batch, at: Array) -> Array:
    """Whether the ports alone show that a connection's first packet was a reply."""
    proto, src_port, dst_port = (rows[name][at] for name in ("proto", "src_port", "dst_port"))
    is_broadcast = (rows["dst_low"][at] == 0xFFFFFFFF) & (rows["dst_high"][at] == IPV4_HIGH)
    by_udp = (proto == UDP) & ~is_broadcast
    by_udp &= is_server_port("udp", src_port) & ~is_server_port("udp", dst_port)
    by_tcp = (proto == TCP) & (rows["flags"][at] & tcp.SYN == 0) & is_server_port("tcp", src_port)
    by_tcp &= ~is_server_port("tcp", dst_port) | (src_port < dst_port)
    is_packet = rows["state"][at] == 0
    sent: Array = (by_udp | by_tcp) & is_packet
    return sent


def _record_starts(began: Array, gap: Array, is_new: Array, phase: Array) -> Array:
    # On this time line, connections follow each other more than a record apart.
    line = np.where(is_new, _RECORD, np.minimum(began - previous(began), _RECORD)).cumsum()
    pauses = np.append(np.flatnonzero((gap >= _PAUSE) | is_new), len(line))
    after_pause = pauses[line[pauses[:-1]].searchsorted(line + _EARLY_END, "right")]
    following = np.minimum(line.searchsorted(line + _RECORD), after_pause)
    # An attempt that has had no answer for five seconds is reported then.
    attempts = np.flatnonzero(phase == tcp.SYN_SENT)
    expiry = line.searchsorted(line[attempts] + tcp.ENDED_IDLE)
    unanswered = phase[expiry - 1] == tcp.SYN_SENT
    following[attempts[unanswered]] = expiry[unanswered]
    return followed(following)


def _ends(rows: Batch, at: Array, reverse: Array) -> Batch:
    """The columns that a connection takes from its first row."""
    flows = {name: rows[name][at] for name in ("key", "proto", "flags", "query")}
    swapped = np.flatnonzero(reverse)
    for name in _END_COLUMNS:
        src, dst = rows[f"src_{name}"][at], rows[f"dst_{name}"][at]
        src[swapped], dst[swapped] = dst[swapped], src[swapped]
        flows |= {f"src_{name}": src, f"dst_{name}": dst}
    return flows
