"""Defines the events that people see: incidents, and a gateway's notices about itself."""

from typing import Literal

from msgspec import Struct, field

from edge_sdk.detect.detector import Reason
from edge_sdk.flows.flow import Flow
from edge_sdk.text import printable

Severity = Literal["info", "low", "medium", "high", "critical"]


class Example(Struct, frozen=True):
    """One flow of an incident, explained."""

    flow: Flow
    p: float
    top: list[Reason]
    faithfulness: float


class Incident(Struct, frozen=True, kw_only=True, tag="incident"):
    """Flagged flows that belong together, as they stood at one moment.

    It is reported when it opens, periodically as it grows, and when it closes, under one `id`.

    Attributes:
        action: `intrusion`, or `refer` if an analyst should decide.
        class_: The commonest of `classes`, which counts its flows by their likeliest attack.
        host: The source's name in the settings, else its id, MAC or address. Empty for many
            sources, which are probably spoofed.
        sources: The first few source addresses; `peers` and `ports` are those of the other end.
        first: When its first flow began, in seconds since 1970.
        last: When its latest flow ended.
        p: The highest probability of an attack among its flows.
        cost: The expected cost of ignoring it: `p` times the cost of a miss on this device.
        novel: Some of its flows are unlike all that the detector was trained on.
        reason: Why it was flagged, in a sentence.
    """

    id: str
    state: Literal["opened", "updated", "closed"]
    action: Literal["intrusion", "refer"]
    class_: str = field(name="class")
    classes: dict[str, int]
    severity: Severity
    host: str
    sources: list[str]
    peers: list[str]
    ports: list[int]
    first: float
    last: float
    flows: int
    p: float
    cost: float
    novel: bool
    reason: str
    examples: list[Example]

    @property
    def title(self) -> str:
        what = self.class_ if self.action == "intrusion" else f"possible {self.class_}"
        target = self.peers[0] if len(self.peers) == 1 else "several hosts"
        return f"{what} from {self.host or 'many sources'} to {target}"

    def __str__(self) -> str:
        return printable(f"{self.title} ({self.state}): {self.reason}")


class Notice(Struct, frozen=True, tag="notice"):
    """An event about the gateway itself, so that a failure is not mistaken for quiet traffic.

    Attributes:
        kind: The manual lists the kinds.
        count: How many flows, packets or events were lost, where some were.
    """

    kind: str
    message: str
    severity: Severity = "medium"
    count: int = 0

    def __str__(self) -> str:
        return printable(self.message)
