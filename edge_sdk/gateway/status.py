"""A gateway's status, as it is sent and as it is printed."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from edge_sdk.flows import FeedSummary
from edge_sdk.text import counted, printable


class SettingsOutcome(Struct, frozen=True):
    """What a gateway has taken of the fleet's settings. `id` begins their hash.

    Attributes:
        applied: For each key, the number of entries in force.
        declined: For each key, the numbers that are not, with the causes.
    """

    id: str = ""
    applied: dict[str, int] = {}
    declined: dict[str, str] = {}

    def lines(self) -> list[str]:
        return [
            *filter(None, [self.id]),
            *(f"{key}: applied {count:,}" for key, count in self.applied.items()),
            *(f"{key}: declined {causes}" for key, causes in self.declined.items()),
        ]


class GatewayStatus(Struct, frozen=True, kw_only=True, tag="status"):
    """A gateway's state. Counts are since it started.

    Attributes:
        problems: What an operator should fix. Empty when all is well.
        detectors: The release number of the fleet's detector (`fleet`, or `personalised` if the
            site's copy replaces it) and of its `own`, where it has them.
        inputs: Flows per input.
        feeds: What each input has held.
        suppressed: Flagged flows that a rule allowed, by its reason.
        lost: Flows, packets or events, by the kind of notice that reported them.
        sinks: Events that each sink has yet to receive.
        fleet: `online`, `offline`, or `none` outside a fleet.
        refused: Messages from the broker that changed nothing, by reason.
        fleet_settings: What it applied and declined of the fleet's settings.
    """

    name: str
    problems: list[str]
    uptime_s: int
    detectors: dict[str, int]
    inputs: dict[str, int]
    feeds: dict[str, FeedSummary]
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
    fleet_settings: SettingsOutcome


def status_lines(status: dict[str, Any]) -> Iterator[str]:
    """From the JSON, since the running gateway may be of another version, with other fields."""
    feeds = {name: FeedSummary(**feed) for name, feed in status.get("feeds", {}).items()}
    in_words = {
        "feeds": [
            f"{name}: {line}"
            for name, feed in feeds.items()
            for line in feed.lines()
            if feed.flows or feed.passed_over
        ],
        "fleet_settings": SettingsOutcome(**status.get("fleet_settings", {})).lines(),
    }
    for key, value in (status | in_words).items():
        if isinstance(value, dict):
            value = [_count_line(key, name, count) for name, count in value.items()]
        label = key.replace("_", " ")
        for line in (value or ["none"]) if isinstance(value, list) else [value]:
            yield f"{label:<23}{printable(str(line))}"
            label = ""


def _count_line(key: str, name: str, count: int) -> str:
    """One entry of a table in the status, with what its number means."""
    if key == "detectors":
        # `fleet` is also the key of a `model` file on a gateway that is in no fleet.
        kind = {"fleet": "release", "personalised": "personalised release", "own": "own detector"}
        return f"{kind[name]} {count}"
    if key == "sinks":
        return f"{name}: {counted(count, 'event')} waiting"
    return f"{name}: {counted(count, 'flow') if key == 'inputs' else f'{count:,}'}"
