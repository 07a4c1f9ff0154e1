"""An explanation in words, with units: "new port on 15 of the last 16 flows; usually 0"."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from edge_sdk.detect.detector import Reason

_MOST = 3
_Unit = Callable[[float], str]


def plain(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def _scaled(*steps: tuple[float, str]) -> _Unit:
    def show(number: float) -> str:
        worth, unit = next((step for step in steps if abs(number) >= step[0]), steps[-1])
        return f"{plain(number / worth)} {unit}" if number else f"0 {dict(steps)[1]}"

    return show


size = _scaled((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "bytes"))
seconds = _scaled((86_400, "days"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"), (1e-6, "µs"))


def _port(number: float) -> str:
    return f"{number:.0f}"


def _percent(number: float) -> str:
    return f"{number:.2g}%" if number < 10 else f"{number:.0f}%"


# A feature's name, its heading, its phrase, and its unit.
_FEATURES: tuple[tuple[str, str, str, _Unit], ...] = (
    (r"duration", "Duration", "lasted {}", seconds),
    (r"src_packets", "Packets sent", "packets sent: {}", plain),
    (r"dst_packets", "Packets received", "packets received: {}", plain),
    (r"src_bytes", "Bytes sent", "sent {}", size),
    (r"dst_bytes", "Bytes received", "received {}", size),
    (r"src_packet_bytes", "Size of packets sent", "sent {} a packet", size),
    (r"dst_packet_bytes", "Size of packets received", "received {} a packet", size),
    (r"dst_port", "Service port", "to port {}", _port),
    (r"proto", "Protocol", "over {}", plain),
    (r"gap", "Time since host's last flow", "{} since the host's previous flow", seconds),
    (r"repeats", "Repeated calls", "same peer and port on {} of the 16 flows before", plain),
    (r"host_flows", "Flows known from host", "recent flows known from this host: {}", plain),
    (
        r"(peer|service)_familiarity",
        r"Familiarity of \1",
        r"has used this \1 for {} of its time here",
        _percent,
    ),
    (r"new_peers_(\d+)", "New peers", r"new peer on {} of the last \1 flows", plain),
    (r"new_ports_(\d+)", "New ports", r"new port on {} of the last \1 flows", plain),
    (r"unanswered_(\d+)", "Unanswered", r"no answer to {} of the last \1 flows", plain),
    (r"mean_gap_(\d+)", "Mean gap", r"one flow every {} over the last \1", seconds),
    (r"mean_src_bytes_(\d+)", "Mean sent", r"sent {} a flow over the last \1", size),
    (r"mean_dst_bytes_(\d+)", "Mean received", r"received {} a flow over the last \1", size),
    (r"mean_duration_(\d+)", "Mean duration", r"the last \1 flows lasted {} each", seconds),
)
_WORDS = {"src": "sent", "dst": "received"}


class Wording(NamedTuple):
    """How people are told of a flow's feature: in a table or chart, and in a sentence."""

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
    unit = size if words[-1] == "bytes" else seconds if timed else plain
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
    said = phrase.format("unknown" if value is None else value)
    return f"{said}; usually {usual}" if usual else said


def sentence(top: Sequence[Reason], novel: bool = False) -> str:
    """The few features that spoke most for an attack."""
    parts = [in_words(each) for each in [each for each in top if each.contribution > 0][:_MOST]]
    if novel:
        parts.insert(0, "unlike any traffic that the detector was trained on")
    parts = parts or ["no single feature stands out"]
    return " ".join(f"{part[0].upper()}{part[1:]}." for part in parts)
