"""What the review queue returns to the console and the API."""

from typing import Literal

from msgspec import Struct, field

from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident
from edge_sdk.sinks.formats import Event

CaseState = Literal["waiting", "answered", "closed"]


class Case(Struct, frozen=True):
    """Its texts come from gateways and analysts, so a page must escape them.

    Attributes:
        intrusions: Its incidents that a gateway rated as intrusions. The rest are referrals.
        first: With `last`, in seconds since 1970 by the gateways' clocks.
        cost: What ignoring it is expected to cost: the sum over its incidents.
        revision: It grows with every change that matters to an answer.
        examples: The first few of `Cases.incidents`, each with its `gateway`, as `about`.
        answer: A case that waits and has an answer was reopened.
        over_budget: It holds only referrals, and the day's budget went to costlier cases.
    """

    id: int
    class_: str = field(name="class")
    summary: str
    gateways: int
    incidents: int
    intrusions: int
    flows: int
    first: float
    last: float
    cost: float
    revision: int
    state: CaseState
    examples: list[Event]
    answer: Answer | None
    over_budget: bool


class CaseIncident(Struct, frozen=True):
    """One of a case's incidents, and how far an answer to it has got.

    Attributes:
        site_answer: The verdict of the site's own analyst, which takes precedence.
        delivery: Of the fleet's answer. Empty if none is in force or being withdrawn.
    """

    gateway: str
    incident: Incident
    waits: bool
    site_answer: str
    delivery: Literal["", "on its way", "being withdrawn", "taken", "refused"]
