"""Converts a sensor's DNS, TLS, HTTP and DHCP records to names and announcements."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from edge_sdk.flows import _values
from edge_sdk.flows._optional_columns import uids
from edge_sdk.flows._records import Floats, Records, Remembered, known_address
from edge_sdk.flows.announcements import Announcement, device_text
from edge_sdk.flows.limits import MAX_SECONDS
from edge_sdk.flows.names import DNS_PORT, SentAs, server_name, spell_name
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.payloads.neighbours import leased_network

_ENDS = ("src_ip", "src_port", "dst_ip", "dst_port")
_DHCP_ADDRESSES = ("assigned_addr", "assigned_ip", "client_addr")
COLUMNS = {
    "dns": ("ts", "uid", "src_ip", "dst_port", "query", "answers"),
    "ssl": ("ts", *_ENDS, "server_name"),
    "http": ("ts", *_ENDS, "host"),
    "dhcp": ("ts", "mac", *_DHCP_ADDRESSES, "host_name", "client_software", "subnet_mask"),
}
"""What is read of each of Zeek's logs. A URL is not among them."""

_MAX_ANSWERS = 64
_known_name = Remembered(spell_name)


def read_columns(kind: str, records: Records, payloads: PayloadReader) -> Floats:
    """Returns the times of the records that could be read."""
    with np.errstate(all="ignore"):
        ts = records.times("ts")
    ts[ts > 10 * MAX_SECONDS] /= 1000  # Zeek can be set to write milliseconds.
    records.reject(~((ts >= 0) & (ts <= MAX_SECONDS)), "ts", "is not a time")
    if kind == "dns":
        _read_dns(ts, records, payloads)
    elif kind == "dhcp":
        _read_dhcp(ts, records, payloads)
    else:
        _read_sent(ts, records, payloads, COLUMNS[kind][-1], "tls" if kind == "ssl" else "http")
    return ts[records.good]


def _read_dns(ts: Floats, records: Records, payloads: PayloadReader) -> None:
    sources = records.convert("src_ip", known_address)
    queries, ids = records.convert("query", _known_name), uids(records, "uid")
    # The same log has multicast DNS and NetBIOS, whose answers are no one source's.
    wanted = (records.numbers("dst_port") == DNS_PORT) & (queries != "") & records.good
    payloads.names.asked(ids[wanted].tolist(), queries[wanted].tolist())
    cells, places = records.without_repeats("answers")
    addresses = {cell: _addresses(cell) for cell in set(cells)}
    answers = np.fromiter(map(addresses.__getitem__, cells), object, len(cells))[places]
    wanted &= answers.astype(bool)
    _call_for_each(payloads.names.looked_up, wanted, ts, sources, queries, answers)


def _read_sent(
    ts: Floats, records: Records, payloads: PayloadReader, column: str, sent_as: SentAs
) -> None:
    src_ip, dst_ip = (records.convert(name, known_address) for name in ("src_ip", "dst_ip"))
    src_port, dst_port = (
        np.clip(np.nan_to_num(records.numbers(name)), 0, 65535).astype(np.int64)
        for name in ("src_port", "dst_port")
    )
    names = records.convert(column, server_name)
    columns = ts, src_ip, src_port, dst_ip, dst_port, names, np.full(len(ts), sent_as, object)
    _call_for_each(payloads.names.sent, (names != "") & records.good, *columns)


def _read_dhcp(ts: Floats, records: Records, payloads: PayloadReader) -> None:
    if not (announce := payloads.announce):
        return
    macs = records.convert("mac", _hardware_address)
    assigned, older, own = (records.convert(name, _own_address) for name in _DHCP_ADDRESSES)
    hosts, vendors, masks = (
        records.convert(name, lambda cell: "" if cell in _values.MISSING else device_text(cell))
        for name in ("host_name", "client_software", "subnet_mask")
    )
    for at in np.flatnonzero((macs != "") & records.good).tolist():
        address = assigned[at] or older[at] or own[at]
        network = leased_network(address, masks[at])
        announce(
            Announcement(ts.item(at), "dhcp", address, macs[at], network, hosts[at], vendors[at])
        )


def _call_for_each(call: Callable[..., None], wanted: Any, *columns: Any) -> None:
    list(map(call, *(column[wanted].tolist() for column in columns)))


def _addresses(answers: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The addresses among a look-up's answers, which also list its CNAMEs."""
    texts = answers.split(",", _MAX_ANSWERS) if isinstance(answers, str) else answers or ()
    return tuple(filter(None, map(_own_address, [t for t in texts[:_MAX_ANSWERS] if len(t) < 46])))


@lru_cache(4096)
def _own_address(cell: str) -> str:
    with suppress(ValueError):
        if (address := str(known_address(cell))) != "0.0.0.0":
            return address
    return ""


def _hardware_address(cell: str) -> str:
    """A client may give an id in place of a MAC, and that is no damage."""
    with suppress(ValueError):
        return _values.mac(cell)
    return ""
