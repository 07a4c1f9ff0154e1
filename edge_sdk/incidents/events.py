"""Defines the events that people see: incidents, and a gateway's notices about itself."""

from typing import Literal, get_args

from msgspec import UNSET, Struct, UnsetType, field

from edge_sdk.detect.reasons import Reason
from edge_sdk.flows.flow import Flow
from edge_sdk.incidents.scope import AnswerScope
from edge_sdk.text import counted, in_prose, printable

Severity = Literal["info", "low", "medium", "high", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
IncidentKind = Literal[
    "attack",
    "violation",
    "change",
    "new device",
    "silent",
    "outage",
    "takeover",
    "finding",
    "noise",
]

LISTED = 8
"""Sources, peers and ports that an incident lists."""

LISTED_DEVICES = 256

POSSIBLE_P = 0.05
"""Below this, an incident is not called by its class, and its `p` is not shown."""

_TITLES: dict[str, str] = {
    "violation": "rule broken by {}",
    "change": "change at {}",
    "new device": "arrival of {}",
    "silent": "silence of {}",
    "outage": "outage of {}",
    "takeover": "address takeover at {}",
    "finding": "standing finding on {}",
    "noise": "noise from unknown sources",
}
_MANY_FLOWS = {"flood": 10, "scan": 3}  # fewer flows are not called by these names
_SCAN_WEIGHT = 0.5  # a scan only looks for a way in, so other attacks on a device come first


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
        reason: Why it was flagged, in a few sentences.
        examples: Never empty. Where no flow shows what happened, as with a silent device, the
            example has no packets and only carries the address.
        kind: `attack` once the detector has flagged a flow. For the other kinds, `class_`
            repeats the kind.
        devices: The devices that it is about, and their `addresses`.
        names: The first few peers' names.
        target: The main peer and port, in words.
        changes: What was new, in a sentence each.
        unknown_source: No device of the site is known to have taken part.
        scope: What an answer would cover. Version 0.1 stored none.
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
    kind: IncidentKind = "attack"
    devices: list[str] = []
    addresses: list[str] = []
    names: list[str] = []
    target: str = ""
    changes: list[str] = []
    unknown_source: bool = False
    scope: AnswerScope | None = None

    @property
    def importance(self) -> float:
        """From 0 to 2: known devices come before unknown sources, then costly before cheap."""
        cost = self.cost * (_SCAN_WEIGHT if self.class_ == "scan" else 1)
        return bool(self.host and not self.unknown_source) + cost / (1 + cost)

    @property
    def what(self) -> str:
        """Its class, as far as the evidence goes."""
        if self.kind != "attack":
            return self.kind
        if self.flows < _MANY_FLOWS.get(self.class_, 0) or self.p < POSSIBLE_P:
            return "suspicious traffic"
        return self.class_ if self.action == "intrusion" else f"possible {self.class_}"

    @property
    def title(self) -> str:
        if self.kind != "attack":
            is_whole = len(self.devices) < LISTED_DEVICES
            devices = in_prose(self.devices, 3) if is_whole else f"{self.host} and many more"
            return _TITLES[self.kind].format(devices or self.host or "many sources")
        target = self.target or (self.peers[0] if len(self.peers) == 1 else "several hosts")
        return f"{self.what} from {self.host or 'many sources'} to {target}"

    @property
    def measures(self) -> str:
        """Its size and severity, and `p` if the detector found anything."""
        flows = [counted(self.flows, "flow")] if self.flows else []
        p = [f"p {self.p:.2f}"] if self.classes and self.p >= POSSIBLE_P else []
        return ", ".join([*flows, *p, f"{self.severity} severity"])

    def __str__(self) -> str:
        return printable(f"{self.title} ({self.state}): {self.reason}")


class Notice(Struct, frozen=True, tag="notice"):
    """An event about the gateway itself, so that a failure is not mistaken for quiet traffic.

    Attributes:
        kind: The manual lists the kinds.
        count: How many flows, packets or events were lost, where some were.
        incident: For an answer or an undo, the incident's id.
    """

    kind: str
    message: str
    severity: Severity = "medium"
    count: int = 0
    incident: str | UnsetType = UNSET

    def __str__(self) -> str:
        return printable(self.message)
