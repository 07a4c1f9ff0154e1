"""Traffic that looked like an attack already while it was learned."""

from msgspec import Struct

from edge_sdk.flows.flow import Flow
from edge_sdk.text import format_utc


class Suspect(Struct, frozen=True):
    """Flows of one host that were set aside. It names addresses, so it stays at the site."""

    host: str
    looks_like: str
    flows: int
    first: float
    last: float
    peer: str  # the commonest
    peers: int
    service: str  # the commonest, as in `tcp/23`
    services: int
    examples: list[Flow] = []  # one for each peer and service

    def __str__(self) -> str:
        first, last = (format_utc(ts, "%Y-%m-%d %H:%M") for ts in (self.first, self.last))
        return (
            f"{self.host}: {self.looks_like}, {self.flows:,} flows"
            f" to {_among(self.peer, self.peers)}"
            f" on {_among(self.service, self.services)}, {first} to {last} UTC"
        )


def _among(commonest: str, count: int) -> str:
    return f"{commonest} (and {count - 1:,} more)" if count > 1 else commonest
