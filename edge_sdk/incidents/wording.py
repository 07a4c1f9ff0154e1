"""Puts an explanation into words: "new port on 15 of the last 16 flows; usually 0"."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from edge_sdk.detect.detector import Reason
from edge_sdk.text import format_bytes, format_number, format_seconds

_MAX_REASONS = 3
_Unit = Callable[[float], str]


def _port(number: float) -> str:
    return f"{number:.0f}"


def _percent(number: float) -> str:
    return f"{number:.2g}%" if number < 10 else f"{number:.0f}%"


# A feature's name, its heading, its phrase, and its unit.
_FEATURES: tuple[tuple[str, str, str, _Unit], ...] = (
    (r"duration", "Duration", "lasted {}", format_seconds),
    (r"src_packets", "Packets sent", "packets sent: {}", format_number),
    (r"dst_packets", "Packets received", "packets received: {}", format_number),
    (r"src_bytes", "Bytes sent", "sent {}", format_bytes),
    (r"dst_bytes", "Bytes received", "received {}", format_bytes),
    (r"src_packet_bytes", "Size of packets sent", "sent {} per packet", format_bytes),
    (r"dst_packet_bytes", "Size of packets received", "received {} per packet", format_bytes),
    (r"dst_port", "Service port", "to port {}", _port),
    (r"proto", "Protocol", "over {}", format_number),
    (r"gap", "Time since host's last flow", "{} since the host's previous flow", format_seconds),
    (
        r"repeats",
        "Repeated calls",
        "same peer and port on {} of the 16 flows before",
        format_number,
    ),
    (
        r"host_flows",
        "Flows known from host",
        "recent flows known from this host: {}",
        format_number,
    ),
    (
        r"(peer|service)_familiarity",
        r"Familiarity of \1",
        r"has used this \1 for {} of its time here",
        _percent,
    ),
    (r"new_peers_(\d+)", "New peers", r"new peer on {} of the last \1 flows", format_number),
    (r"new_ports_(\d+)", "New ports", r"new port on {} of the last \1 flows", format_number),
    (r"unanswered_(\d+)", "Unanswered", r"no answer to {} of the last \1 flows", format_number),
    (r"mean_gap_(\d+)", "Mean gap", r"one flow every {} over the last \1", format_seconds),
    (r"mean_src_bytes_(\d+)", "Mean sent", r"sent {} per flow over the last \1", format_bytes),
    (
        r"mean_dst_bytes_(\d+)",
        "Mean received",
        r"received {} per flow over the last \1",
        format_bytes,
    ),
    (r"mean_duration_(\d+)", "Mean duration", r"the last \1 flows lasted {} each", format_seconds),
)
_WORDS = {"src": "sent", "dst": "received"}


class Wording(NamedTuple):
    """How a feature is shown: as a heading in a table or chart, and in a sentence."""

    heading: str
    phrase: str
    unit: _Unit


@lru_cache(maxsize=512)
def wording(feature: str) -> Wording:
    words = feature.replace("{", "").replace("}", "").split("_")
    window = words.pop() if len(words) > 1 and words[-1].isdigit() else ""
    for pattern, heading, phrase, unit in _FEATURES:
        if match := re.fullmatch(pattern, feature):
            span = window and f", last {window} flows"
            return Wording(match.expand(heading) + span, match.expand(phrase), unit)
    span = window and f" over the last {window} flows"
    timed = words[-1] in ("gap", "duration", "seconds", "age")
    unit = format_bytes if words[-1] == "bytes" else format_seconds if timed else format_number
    return Wording(
        feature, " ".join(_WORDS.get(word, word) for word in words) + span + ": {}", unit
    )


def in_words(reason: Reason) -> str:
    _, phrase, unit = wording(reason.feature)
    value, usual = (
        each if each is None or isinstance(each, str) else unit(each)
        for each in (reason.value, reason.usual)
    )
    if value is None and reason.feature == "gap":
        return "the host's first flow"
    text = phrase.format("unknown" if value is None else value)
    return f"{text}; usually {usual}" if usual else text


def sentence(top: Sequence[Reason], novel: bool = False) -> str:
    """The features that raised the probability of an attack most, as sentences."""
    parts = [
        in_words(each) for each in [each for each in top if each.contribution > 0][:_MAX_REASONS]
    ]
    if novel:
        parts.insert(0, "unlike any traffic that the detector was trained on")
    parts = parts or ["no single feature stands out"]
    return " ".join(f"{part[0].upper()}{part[1:]}." for part in parts)
