"""Puts an explanation into words: "new port on 15 of the last 16 flows"."""

import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from edge_sdk.detect.reasons import Reason
from edge_sdk.text import counted, format_bytes, format_number, format_seconds, in_prose

_MAX_REASONS = 3
_WIDE = 0.5
_Unit = Callable[[float], str]


def _port(number: float) -> str:
    return f"{number:.0f}"


def _percent(number: float) -> str:
    return f"{number:.2g}%" if number < 10 else f"{number:.0f}%"


def _times(number: float) -> str:
    return f"{format_number(number)} times"


def _spread(logarithm: float) -> str:
    """The standard deviation of logarithms. A wide one would mislead as a percentage."""
    if logarithm >= _WIDE:
        return "widely"
    return "by under 1%" if logarithm < 0.01 else f"by {_percent(100 * math.expm1(logarithm))}"


def _likeness(mismatch: float) -> str:
    return "the same as" if mismatch < 0.5 else "close to" if mismatch < 1.5 else "unlike"


class Wording(NamedTuple):
    """How a feature is shown: as a heading in a table or chart, and in a sentence."""

    heading: str
    phrase: str
    unit: _Unit = format_number


# By the pattern of a feature's name.
_FEATURES = {
    r"duration": Wording("Duration", "lasted {}", format_seconds),
    r"src_packets": Wording("Packets sent", "packets sent: {}"),
    r"dst_packets": Wording("Packets received", "packets received: {}"),
    r"src_bytes": Wording("Bytes sent", "sent {}", format_bytes),
    r"dst_bytes": Wording("Bytes received", "received {}", format_bytes),
    r"src_packet_bytes": Wording("Size of packets sent", "sent {} per packet", format_bytes),
    r"dst_packet_bytes": Wording(
        "Size of packets received", "received {} per packet", format_bytes
    ),
    r"dst_port": Wording("Service port", "to port {}", _port),
    r"proto": Wording("Protocol", "over {}"),
    r"query_length": Wording(
        "Length of name looked up", "looked up a name of {} characters", _port
    ),
    r"flows_(minute|hour)": Wording(r"Flows in the \1", r"flows to this peer that \1: {}"),
    r"flows_total": Wording("Flows in all", "flows to this peer by then: {}"),
    r"age": Wording("Time since first call", "had been calling this peer for {}", format_seconds),
    r"sent_hour": Wording("Sent in the hour", "sent {} to this peer that hour", format_bytes),
    r"failed_share": Wording("Unanswered", "no answer to {} of its calls to this peer", _percent),
    r"rate_over_envelope": Wording("Rate over envelope", "called at {} its learned limit", _times),
    r"(sent|received)_over_envelope": Wording(
        r"Bytes \1 over envelope", r"\1 {} its learned limit", _times
    ),
    r"request_over_usual": Wording(
        "Request over usual", "packets {} the size of its usual largest", _times
    ),
    r"calls": Wording("Calls", "calls to this peer by then: {}"),
    r"period": Wording("Time between calls", "about {} between calls", format_seconds),
    r"irregularity": Wording("Irregularity", "the time between calls varies {}", _spread),
    r"size_variation": Wording("Variation in size", "the size of calls varies {}", _spread),
    r"sent_total": Wording("Sent in all", "sent {} to this peer by then", format_bytes),
    r"size_mismatch": Wording(
        "Sizes", "sizes {} those of its usual calls on this service", _likeness
    ),
    r"new_contacts_(minute|hour)": Wording(
        r"New contacts in the \1", r"new peers or ports that \1: {}"
    ),
    r"new_flows_minute": Wording(
        "Unlearned flows in the minute", "flows outside its baseline that minute: {}"
    ),
    r"new_failed_share": Wording(
        "Unlearned flows unanswered", "no answer to {} of its flows outside its baseline", _percent
    ),
    r"unknown_sources_minute": Wording(
        "Flows from unknown sources", "flows to this target from unknown sources that minute: {}"
    ),
    r"since_last_flow": Wording(
        "Time since last call", "{} since its last flow to this peer", format_seconds
    ),
    r"standing": Wording("Standing", "for this device, the flow is {}"),
    r"service": Wording("Kind of service", "kind of service: {}"),
    r"direction": Wording("Direction", "direction: {}"),
    r"naming": Wording("Peer's name", "the peer's name: {}"),
    r"novelty": Wording("What is new", "new for this device: {}"),
    r"gap": Wording(
        "Time since host's last flow", "{} since the host's previous flow", format_seconds
    ),
    r"repeats": Wording("Repeated calls", "same peer and port on {} of the 16 flows before"),
    r"host_flows": Wording("Flows known from host", "recent flows known from this host: {}"),
    r"(peer|service)_familiarity": Wording(
        r"Familiarity of \1", r"has used this \1 for {} of its time here", _percent
    ),
    r"new_peers_(\d+)": Wording("New peers", r"new peer on {} of the last \1 flows"),
    r"new_ports_(\d+)": Wording("New ports", r"new port on {} of the last \1 flows"),
    r"unanswered_(\d+)": Wording("Unanswered", r"no answer to {} of the last \1 flows"),
    r"mean_gap_(\d+)": Wording("Mean gap", r"one flow every {} over the last \1", format_seconds),
    r"mean_src_bytes_(\d+)": Wording(
        "Mean sent", r"sent {} per flow over the last \1", format_bytes
    ),
    r"mean_dst_bytes_(\d+)": Wording(
        "Mean received", r"received {} per flow over the last \1", format_bytes
    ),
    r"mean_duration_(\d+)": Wording(
        "Mean duration", r"the last \1 flows lasted {} each", format_seconds
    ),
}
_WORDS = {"src": "sent", "dst": "received"}
_SPECIAL_VALUES: dict[tuple[str, object], str] = {
    ("gap", None): "the host's first flow",
    ("dst_port", 0): "a protocol without ports",
    ("since_last_flow", 86_400): "no flow to this peer for a day or more",
    ("standing", "not judged"): "no baseline covers this flow",
    ("service", "other"): "the port is not a well-known one",
    ("service", "names"): "a name look-up",
    ("service", "login"): "to a login service",
    ("novelty", "first inbound connection"): "a first inbound connection",
    ("direction", "local"): "to a local host",
    ("direction", "to the Internet"): "to the Internet",
    ("direction", "inbound"): "inbound from the Internet",
    ("naming", "no name"): "it usually looks its peers up, but not this one",
    ("naming", "forged name"): "it gave a known peer's name at another address",
}
# These values are true of ordinary flows too, so they tell a reader nothing.
_UNREMARKABLE = {("naming", "not needed"), ("novelty", "nothing"), ("query_length", 0)}
# Features that would say the same thing twice.
_ALIKE = {"flows_total": "calls", "flows_hour": "flows_minute", "sent_total": "sent_hour"}
_ALIKE |= {"new_contacts_hour": "new_contacts_minute", "new_failed_share": "failed_share"}
_COUNTABLE = ("beacon", "flood", "scan")
_SPANS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}


@lru_cache(maxsize=512)
def wording(feature: str) -> Wording:
    words = feature.replace("{", "").replace("}", "").split("_")
    window = words.pop() if len(words) > 1 and words[-1].isdigit() else ""
    for pattern, (heading, phrase, unit) in _FEATURES.items():
        if match := re.fullmatch(pattern, feature):
            span = window and f", last {window} flows"
            return Wording(match.expand(heading) + span, match.expand(phrase), unit)
    span = window and f" over the last {window} flows"
    timed = words[-1] in ("gap", "duration", "seconds", "age")
    unit = format_bytes if words[-1] == "bytes" else format_seconds if timed else format_number
    phrase = " ".join(_WORDS.get(word, word) for word in words)
    return Wording(feature, phrase + span + ": {}", unit)


def in_words(reason: Reason) -> str:
    """Without `reason.usual`, which is the training set's and may be untrue of this device."""
    heading, phrase, unit = wording(reason.feature)
    value = reason.value
    if special := _SPECIAL_VALUES.get((reason.feature, value)):
        return special
    if value is None:
        return f"{heading.lower()}: not measured"
    return phrase.format(value if isinstance(value, str) else unit(value))


def is_telling(reason: Reason) -> bool:
    """Whether it raised the probability of an attack, and has a value worth reading."""
    feature, value = reason.feature, reason.value
    if reason.contribution <= 0 or (value is None and feature != "gap"):
        return False
    unit = wording(feature).unit
    if isinstance(value, float) and (
        value >= _WIDE if unit is _spread else unit is _times and value <= 1
    ):
        return False
    return (feature, value) not in _UNREMARKABLE


def sentence(top: Sequence[Reason], novel: bool = False) -> str:
    """The features that raised the probability of an attack most, as sentences."""
    said: dict[str, str] = {}
    for each in filter(is_telling, top):
        said.setdefault(_ALIKE.get(each.feature, each.feature), in_words(each))
    if any(feature.endswith("_over_envelope") for feature in said):
        said.pop("standing", None)
    parts = list(said.values())[:_MAX_REASONS]
    if novel:
        parts.insert(0, "new for this device")
    parts = parts or ["no single feature stands out"]
    return " ".join(f"{part[0].upper()}{part[1:]}." for part in parts)


def finding_in_words(classes: str) -> str:
    """`classes` is as in `beacon, exfiltration`."""
    nouns = [f"a {each}" if each in _COUNTABLE else each for each in classes.split(", ")]
    return f"looked like {in_prose(nouns, len(nouns))} while it was learned"


def labelled(name: str, address: str) -> str:
    """A host by its name and its address, as far as it has both."""
    return f"{name} ({address})" if name and address and name != address else name or address


def service_of(proto: str, port: int) -> str:
    return f"{proto}/{port}" if proto in ("tcp", "udp", "sctp") else proto


def time_in_words(seconds: float) -> str:
    """Rounded, as in "5 minutes"."""
    unit = next((unit for unit, span in _SPANS.items() if seconds >= 1.95 * span), "second")
    return counted(round(seconds / _SPANS[unit]), unit)
