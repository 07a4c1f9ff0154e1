"""What an answer to an incident covers: its hosts, peers and ports, at about its volume."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.errors import InputError
from edge_sdk.text import format_bytes, in_prose

GROWTH = 10
"""A pattern that grows to this multiple of its answered volume is reported again."""

Widening = Literal["type", "site", "ports"]

_LEAST_BYTES = 1000  # a few bytes more or less are no growth


class AnswerScope(Struct, frozen=True, omit_defaults=True):
    """Every name in it is literal: a device called `0.0.0.0/0` is one device.

    Attributes:
        hosts: The sources. If there are none, it covers unknown sources only.
        types: The sources' device types, where they are known.
        every: Whether an analyst has widened it to every device of those types, or of the site.
        peers: Names and addresses.
        networks: These stand in for peers that were too many to list. With neither, any peer.
        ports: Empty for any port.
        classes: Empty for any. They narrow a scope whose peers or ports were too many to list.
        flows: For each host, in its busiest hour; likewise `bytes`. With 0, it covers no flow.
        events: What it covers that is not a flow, such as "the silence of pump 12".
    """

    hosts: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    every: Literal["", "type", "site"] = ""
    peers: tuple[str, ...] = ()
    networks: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    classes: tuple[str, ...] = ()
    flows: int = 0
    bytes: int = 0
    events: tuple[str, ...] = ()

    @property
    def covers_flows(self) -> bool:
        return bool(self.flows and (self.hosts or self.peers or self.networks))

    @property
    def is_exact(self) -> bool:
        return bool(self.peers and self.ports)

    @property
    def hourly_limits(self) -> tuple[int, int]:
        """The flows and bytes at which a host is reported again."""
        return GROWTH * self.flows, GROWTH * max(self.bytes, _LEAST_BYTES)

    def includes(self, other: "AnswerScope") -> bool:
        """As the scope of an attack, whether it covers all that the other would."""
        lists = ["hosts", "peers", "networks", "ports", "events"]
        lists += [] if self.is_exact else ["classes"]
        pairs = ((set(getattr(self, name)), set(getattr(other, name))) for name in lists)
        return all(theirs <= ours and bool(theirs) == bool(ours) for ours, theirs in pairs)

    def widened(self, widening: Widening) -> "AnswerScope":
        """Raises `InputError` if the result would not be tied to a peer, or the type is unknown."""
        if not (self.covers_flows and (self.peers or self.networks)):
            raise InputError("only an answer about particular peers can be widened")
        if widening == "ports":
            return replace(self, ports=())
        if widening == "type" and not self.types:
            raise InputError("the device's type is not known, so the answer cannot cover its type")
        return replace(self, every=widening)

    def __str__(self) -> str:
        parts = [in_prose(self.events)] if self.events else []
        if self.covers_flows:
            hosts = in_prose(self.hosts) or "unknown sources"
            if self.every:
                of_type = f" of type {in_prose(self.types)}" if self.every == "type" else ""
                hosts = f"every device{of_type}"
            peers = in_prose((*self.peers, *self.networks)) or "any peer"
            ports = f"port {in_prose(list(map(str, self.ports)))}" if self.ports else "any port"
            ports = "no port" if self.ports == (0,) else ports
            flows, size = self.hourly_limits
            parts.append(
                f"{in_prose(self.classes) or 'flows'} from {hosts} to {peers} on {ports},"
                f" below {flows:,} flows and {format_bytes(size)} per hour"
            )
        return "; ".join(parts) or "this incident only"
