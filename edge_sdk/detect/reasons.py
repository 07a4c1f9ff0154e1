"""An explanation in words, with units: "new port on 15 of the last 16 flows; usually 0"."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from edge_sdk.detect.detector import Reason

_MOST = 3
_Unit = Callable[[float], str]


def _plain(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def _scaled(*steps: tuple[float, str]) -> _Unit:
    def show(number: float) -> str:
        size, unit = next((step for step in steps if abs(number) >= step[0]), steps[-1])
        return f"{_plain(number / size)} {unit}" if number else f"0 {dict(steps)[1]}"

    return show


_bytes = _scaled((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "bytes"))
_seconds = _scaled((86_400, "days"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"))


def _port(number: float) -> str:
    return f"{number:.0f}"


def _percent(number: float) -> str:
    return f"{number:.2g}%" if number < 10 else f"{number:.0f}%"


# A feature's name, its phrase, and its unit.
_PHRASES: tuple[tuple[str, str, _Unit], ...] = (
    (r"duration", "lasted {}", _seconds),
    (r"src_packets", "packets sent: {}", _plain),
    (r"dst_packets", "packets received: {}", _plain),
    (r"src_bytes", "sent {}", _bytes),
    (r"dst_bytes", "received {}", _bytes),
    (r"src_packet_bytes", "sent {} a packet", _bytes),
    (r"dst_packet_bytes", "received {} a packet", _bytes),
    (r"dst_port", "to port {}", _port),
    (r"proto", "over {}", _plain),
    (r"gap", "{} since the host's previous flow", _seconds),
    (r"repeats", "same peer and port on {} of the 16 flows before", _plain),
    (r"host_flows", "recent flows known from this host: {}", _plain),
    (r"(peer|service)_familiarity", r"has used this \1 for {} of its time here", _percent),
    (r"new_peers_(\d+)", r"new peer on {} of the last \1 flows", _plain),
    (r"new_ports_(\d+)", r"new port on {} of the last \1 flows", _plain),
    (r"unanswered_(\d+)", r"no answer to {} of the last \1 flows", _plain),
    (r"mean_gap_(\d+)", r"one flow every {} over the last \1", _seconds),
    (r"mean_src_bytes_(\d+)", r"sent {} a flow over the last \1", _bytes),
    (r"mean_dst_bytes_(\d+)", r"received {} a flow over the last \1", _bytes),
    (r"mean_duration_(\d+)", r"the last \1 flows lasted {} each", _seconds),
)
_WORDS = {"src": "sent", "dst": "received"}


@lru_cache(maxsize=512)
def _phrase(feature: str) -> tuple[str, _Unit]:
    for pattern, phrase, unit in _PHRASES:
        if match := re.fullmatch(pattern, feature):
            return match.expand(phrase), unit
    words = feature.replace("{", "").replace("}", "").split("_")
    span = f" over the last {words.pop()} flows" if len(words) > 1 and words[-1].isdigit() else ""
    timed = words[-1] in ("gap", "duration", "seconds", "age")
    unit = _bytes if words[-1] == "bytes" else _seconds if timed else _plain
    return " ".join(_WORDS.get(word, word) for word in words) + span + ": {}", unit


def in_words(reason: Reason) -> str:
    phrase, unit = _phrase(reason.feature)
    value, usual = (
        each if each is None or isinstance(each, str) else unit(each)
        for each in (reason.value, reason.usual)
    )
    if value is not None:
        said = phrase.format(value)
    else:
        said = "the host's first flow" if reason.feature == "gap" else phrase.format("unknown")
    return f"{said}; usually {usual}" if usual else said


def sentence(top: Sequence[Reason], novel: bool = False) -> str:
    """The few features that spoke most for an attack."""
    parts = [in_words(each) for each in [each for each in top if each.contribution > 0][:_MOST]]
    if novel:
        parts.insert(0, "unlike any traffic that the detector was trained on")
    parts = parts or ["no single feature stands out"]
    return " ".join(f"{part[0].upper()}{part[1:]}." for part in parts)
