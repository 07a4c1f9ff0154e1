"""Which shared incidents are alike, and so make one case."""

from math import log10
from typing import NamedTuple

from edge_sdk.incidents.events import Incident
from edge_sdk.text import format_bytes

NEAR = log10(5)
"""Sizes within a factor of five of those that opened a case are like them."""


class SimilarityKey(NamedTuple):
    """Like incidents have the same `kind`, and `NEAR` sizes.

    Attributes:
        sent: With `received`, the logarithm of the bytes in its strongest flow.
    """

    kind: str
    sent: float
    received: float
    summary: str


def similarity_key(incident: Incident, destination: str) -> SimilarityKey:
    """`destination` is the gateway's word for the peers: see `Pseudonyms.destination`."""
    flow = incident.examples[0].flow
    port = f"port {incident.ports[0]}" if len(incident.ports) == 1 else "several ports"
    sources = "" if incident.host else " from many sources"
    peers = f" to {destination}" if destination else ""
    kind = f"{incident.class_}{sources}{peers} on {flow.proto} {port}"
    sizes = f"about {_round(flow.src_bytes)} sent and {_round(flow.dst_bytes)} received a flow"
    return SimilarityKey(
        kind, log10(100 + flow.src_bytes), log10(100 + flow.dst_bytes), f"{kind}, {sizes}"
    )


def _round(count: int) -> str:
    return format_bytes(float(f"{count:.2g}"))
