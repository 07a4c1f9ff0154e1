"""Matches flagged flows against rules, which come from the allow-list and analysts' answers."""

import re
from datetime import date
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from edge_sdk.devices.filing import CLAIMS
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.devices import (
    Directory,
    Text,
    Texts,
    among,
    as_network,
    is_domain,
    matches_domain,
    spelling,
    within,
)


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """Covers the flagged flows that match all of its fields.

    Attributes:
        host: The source: an address, a network, a MAC, an id or a device's name.
        peer: The other end, likewise, or a name that the source looked up.
        until: Its last day.
    """

    reason: Text
    host: Annotated[str, Meta(max_length=256)] = ""
    peer: Annotated[str, Meta(max_length=256)] = ""
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    class_: str = field(default="", name="class")
    until: date | None = None

    def __post_init__(self) -> None:
        if not (self.host or self.peer or self.class_ or self.port is not None):
            raise ValueError("it would cover every flow: give a host, a peer, a port or a class")
        for name in self.host, self.peer:
            if re.fullmatch(r"\d+(\.[\d*]+){2,}[-/\d.]*", name) and not as_network(name):
                raise ValueError(f"{name!r} is not an IP address or network")

    def covers(self, flows: Batch, directory: Directory, today: date) -> NDArray[np.bool_]:
        """`flows` also has the columns `host`, `peer` and `class`."""
        covered = np.full(len(flows["host"]), self.until is None or today <= self.until)
        if self.port is not None:
            covered &= flows["dst_port"] == self.port
        if self.class_:
            covered &= flows["class"] == self.class_
        if self.host and covered.any():
            covered &= _matches_host(self.host, flows["host"], flows["src_ip"], directory)
        if self.peer and covered.any():
            is_peer = _matches_host(self.peer, flows["peer"], flows["dst_ip"], directory)
            covered &= is_peer | _matches_name(self.peer, flows)
        return covered


def _matches_name(pattern: str, flows: Batch) -> NDArray[np.bool_] | bool:
    """An intruder can send any name as SNI or Host, so only a look-up counts."""
    if "dst_name" not in flows or not is_domain(pattern):
        return False
    names = {name for name in set(flows["dst_name"].tolist()) if matches_domain(name, pattern)}
    matches = among(flows["dst_name"], names)
    return matches & ~among(flows["named_by"], set(CLAIMS)) if "named_by" in flows else matches


def _matches_host(
    name: str, hosts: Texts, addresses: Texts, directory: Directory
) -> NDArray[np.bool_]:
    if (network := as_network(name)) and network.num_addresses > 1:
        return within(addresses, network)
    name = spelling(name)
    matches: NDArray[np.bool_] = addresses == name if network else hosts == name
    if name in directory.names:
        matches |= hosts == directory.names[name]
    return matches
