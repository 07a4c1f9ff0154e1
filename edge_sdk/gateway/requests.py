"""What a client of the socket may ask, and the status that it is told."""

from typing import Annotated

from msgspec import Meta, Struct

from edge_sdk.incidents.answers import Answer


class _ControlRequest(Struct, frozen=True, tag_field="command", forbid_unknown_fields=True):
    pass


class AskStatus(_ControlRequest, frozen=True, tag="status"):
    pass


class AskAudit(_ControlRequest, frozen=True, tag="verify"):
    pass


class AskCases(_ControlRequest, frozen=True, tag="list"):
    answered: bool = False
    most: Annotated[int, Meta(ge=1, le=1000)] = 20


class AskCase(_ControlRequest, frozen=True, tag="show"):
    id: str


class GiveAnswer(_ControlRequest, frozen=True, tag="answer"):
    id: str
    answer: Answer


class Undo(_ControlRequest, frozen=True, tag="undo"):
    id: str
    by: Annotated[str, Meta(max_length=256)] = ""


Request = AskStatus | AskAudit | AskCases | AskCase | GiveAnswer | Undo


class GatewayStatus(Struct, frozen=True, kw_only=True, tag="status"):
    """A gateway's state. Counts are since it started.

    Attributes:
        problems: What an operator should put right. Empty when all is well.
        detectors: The release number of the fleet's detector (`fleet`, or `personalised` if the
            site's copy stands in for it) and of its `own`, where it has them.
        inputs: Flows from each.
        suppressed: Flagged flows that a rule allowed, by its reason.
        lost: Flows, packets or events, by the kind of notice that told of them.
        sinks: Events that each has yet to receive.
        fleet: `online`, `offline`, or `none` outside a fleet.
        refused: Messages from the broker that changed nothing, by reason.
    """

    name: str
    problems: list[str]
    uptime_s: int
    detectors: dict[str, int]
    inputs: dict[str, int]
    flows: int
    flagged: int
    incidents: int
    open_incidents: int
    referrals_over_budget: int
    suppressed: dict[str, int]
    lost: dict[str, int]
    sinks: dict[str, int]
    inference_us: float
    watched_hours: float
    fleet: str
    refused: dict[str, int]
