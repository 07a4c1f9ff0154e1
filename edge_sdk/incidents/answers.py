"""An analyst's answer to an incident, at a gateway or at the coordinator."""

from datetime import date, timedelta
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from edge_sdk.errors import InputError
from edge_sdk.flows.layout import BENIGN
from edge_sdk.incidents.events import Incident, IncidentKind
from edge_sdk.incidents.scope import AnswerScope

QUIET_DAYS = 30
"""Days for which an attack or benign answer covers repeats. By then it has been trained on."""
# Part of the stored format: it ends `by` in the fleet's answers. No name given at a gateway can.
_FLEET_SUFFIX = " (through the fleet)"
_Line = Annotated[str, Meta(max_length=256)]


class Answer(Struct, frozen=True, forbid_unknown_fields=True):
    """An analyst's answer. `allow` does not say whether it is harmful, so it is not trained on.

    Attributes:
        class_: For an attack; by default, the incident's own.
        until: The last day on which it applies to repeats.
    """

    verdict: Literal["attack", "benign", "allow"]
    by: _Line = ""
    class_: _Line = field(default="", name="class")
    until: date | None = None
    note: _Line = ""

    def __str__(self) -> str:
        return f"{self.verdict} {self.class_}".strip() + f" until {self.until}"

    @property
    def is_from_fleet(self) -> bool:
        return self.by.endswith(_FLEET_SUFFIX)

    @property
    def attack_class(self) -> str:
        """Empty if it only repeats the kind of an incident that the detector had not flagged."""
        return "" if self.class_ in get_args(IncidentKind)[1:] else self.class_

    def from_fleet(self) -> "Answer":
        """The answer as a gateway stores it when the coordinator has sent it."""
        return replace(self, by=self.by[:200] + _FLEET_SUFFIX)

    def completed(self, suspected: str) -> "Answer":
        """A copy with its class and last day filled in. Raises `InputError` if it is invalid."""
        if self.verdict == "allow" and not self.until:
            raise InputError("to allow an incident, say until which day")
        if self.until and self.until < date.today():
            raise InputError(f"{self.until} is in the past")
        named = self.class_.strip().lower()
        if named == BENIGN or (named and self.verdict != "attack"):
            raise InputError("only an attack has a class, and benign is not one")
        return replace(
            self,
            class_=named or suspected if self.verdict == "attack" else "",
            until=self.until or date.today() + timedelta(QUIET_DAYS),
        )


class ReviewItem(Struct, frozen=True):
    """`scope` is what its answer covers, or would. `over_budget` is set in lists only."""

    incident: Incident
    answer: Answer | None
    scope: AnswerScope
    over_budget: bool = False
