"""The attacks and harmless changes that a detector is trained on, where nobody has labels.

As with the tactics, nothing here is fitted to a capture.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from edge_sdk.flows.layout import BENIGN
from edge_sdk.synthetic import attacks, benign
from edge_sdk.synthetic.episodes import (
    Exchange,
    Range,
    Tactic,
)

Target = Literal["own", "moved", "neighbour", "outside", "inbound"]
"""One of the device's own peers and services; that service at another address; another local
device; a new Internet peer; or the device itself, from the Internet."""

Bound = tuple[str, float, float]
"""A feature of the baseline, and the range outside which a flow is not trained on."""

_ANY = np.inf


class Scenario(NamedTuple):
    """One kind of episode.

    Attributes:
        episodes: How many of each tactic and target.
        flows: In one episode.
        bounds: An attack's first flows look like anything else, and a change that grows without
            limit is not harmless. Only flows within all of these are trained on.
        jitter: The most that a flow comes late, in gaps. Over 2, the times are as a person's.
    """

    label: str
    tactics: Sequence[Tactic]
    targets: Sequence[Target]
    episodes: int
    flows: Range
    bounds: Sequence[Bound] = ()
    jitter: Range = (0.002, 1)


def _with(tactics: Sequence[Tactic], **changes: Any) -> list[Tactic]:
    return [tactic._replace(**changes) for tactic in tactics]


def _replayed(gap: Range) -> Tactic:
    """The device's own flows, at another rate."""
    return Tactic(Exchange("own"), gap)


_SWEEPS = [each for each in attacks.SCANS if not each.port_scan]
_PORT_SCANS = [each for each in attacks.SCANS if each.port_scan]
_STREAMS = [each for each in attacks.FLOODS if each.exchange.turns[0] >= 100]
_FLOODS = [each for each in attacks.FLOODS if each not in _STREAMS and not each.spoofed]
_SPOOFED = [each for each in attacks.FLOODS if each.spoofed]
_LOOKUP_FLOOD = Tactic(benign.LOOKUP._replace(turns=(1, 1)), (1e-4, 0.1), (53,))
_UPLOAD, _CHUNKS, _DNS_TUNNEL, _ICMP_TUNNEL = attacks.EXFILTRATION
_DEAD_SERVERS = [each for each in attacks.BEACONS if each.exchange.answered[1] < 1]
_REMOTE_PORTS = (21, 22, 22, 23, 23, 135, 139, 445, 445, 1433, 3306, 3389, 3389, 5900, 5985)
_REMOTE_SESSION = Exchange(
    "tcp", (20, 5e3), (20, 2e4), (3, 3000), (0.01, 2), (0.8, 3), (0, 2), variation=(0, 0.5)
)
_REMOTE_ACCESS = [Tactic(_REMOTE_SESSION, (5, 3600), _REMOTE_PORTS)]
_REMOTE_ACCESS += _with(attacks.BRUTE_FORCE[:2], ports=_REMOTE_PORTS, any_port=0, targets=(1,))
_RETRIES = Tactic(benign.FAILED_CONNECTION, (0.4, 300), benign.CLOUD)
_LOST_LOOKUPS = Tactic(benign.LOST_LOOKUP, (0.3, 60), (53,))
_VISITS = _with([*benign.WEB, *benign.REPORTS], gap=(0.05, 4), targets=(1, 1, 2, 4), any_port=0.3)
_ONE_OFFS = [
    Tactic(benign.FAILED_CONNECTION, (0.5, 4), benign.CLOUD, any_port=0.4, targets=(1, 2, 4)),
    Tactic(benign.LOOKUP, (0.01, 4), (3478, 5060, 5683), any_port=0.7, targets=(1, 2, 4)),
    *_VISITS,
]
_POLLS = [
    Tactic(benign.LOOKUP, (0.01, 10), (161,), targets=(8, 40)),
    Tactic(benign.PING, (0.01, 10), targets=(3, 8)),
]

_FAST = (("flows_minute", 120, _ANY), ("since_last_flow", 0, 0.25))
_FAR_OVER: Bound = ("rate_over_envelope", 5, _ANY)
_MODEST: tuple[Bound, ...] = (("flows_minute", 0, 70), ("sent_over_envelope", 0, 7))
_SMALL: tuple[Bound, ...] = (("sent_total", 0, 4e5), ("new_contacts_hour", 0, 7))
_PATTERN: Bound = ("calls", 3, _ANY)

LEARNED = (
    Scenario(
        "scan", _SWEEPS, ("neighbour", "outside"), 8, (20, 150), [("new_contacts_hour", 12, _ANY)]
    ),
    Scenario(
        "scan",
        _PORT_SCANS,
        ("own", "neighbour", "outside", "inbound"),
        5,
        (20, 150),
        [("new_contacts_hour", 12, _ANY)],
    ),
    Scenario("flood", _FLOODS, ("neighbour", "outside", "inbound"), 4, (150, 600), _FAST),
    Scenario("flood", [*_FLOODS, _LOOKUP_FLOOD], ("own",), 10, (200, 900), [*_FAST, _FAR_OVER]),
    Scenario("flood", [_replayed((1e-4, 0.1))], ("own",), 30, (200, 900), [*_FAST, _FAR_OVER]),
    Scenario(
        "flood", _SPOOFED, ("neighbour",), 6, (150, 400), [("unknown_sources_minute", 100, _ANY)]
    ),
    Scenario("flood", _STREAMS, ("neighbour", "outside"), 10, (1, 8), [("sent_total", 2e7, _ANY)]),
    Scenario(
        "brute force",
        attacks.BRUTE_FORCE,
        ("neighbour", "outside", "inbound"),
        8,
        (15, 80),
        [("flows_hour", 14, _ANY)],
    ),
    Scenario(
        "remote access",
        _REMOTE_ACCESS,
        ("neighbour", "neighbour", "inbound", "outside"),
        40,
        (1, 4),
    ),
    Scenario(
        "beacon", _with(attacks.BEACONS, gap=(10, 30_000)), ("outside",), 110, (4, 14), [_PATTERN]
    ),
    Scenario(
        "beacon",
        _with(attacks.BEACONS, gap=(1, 60)),
        ("outside",),
        10,
        (30, 120),
        [("flows_hour", 25, _ANY)],
    ),
    Scenario(
        "exfiltration", [_UPLOAD, _CHUNKS], ("outside",), 50, (1, 40), [("sent_total", 1.5e6, _ANY)]
    ),
    Scenario("exfiltration", [_UPLOAD], ("own",), 120, (1, 4), [("sent_over_envelope", 12, _ANY)]),
    Scenario(
        "exfiltration", [_CHUNKS], ("own",), 40, (40, 300), [("sent_over_envelope", 12, _ANY)]
    ),
    Scenario(
        "exfiltration",
        [_DNS_TUNNEL],
        ("own", "own", "outside"),
        30,
        (20, 150),
        [("flows_hour", 12, _ANY)],
    ),
    Scenario(
        "exfiltration", [_ICMP_TUNNEL], ("outside",), 20, (2, 10), [("sent_total", 3e5, _ANY)]
    ),
    Scenario(BENIGN, benign.ROUTINE, ("own", "neighbour", "outside"), 12, (2, 30), _SMALL[:1]),
    Scenario(BENIGN, _ONE_OFFS, ("outside", "outside", "neighbour"), 35, (1, 10), _SMALL),
    Scenario(BENIGN, _with(_VISITS, gap=(600, 40_000)), ("outside",), 60, (2, 2), _SMALL),
    Scenario(
        BENIGN,
        _with(benign.WEB, gap=(30, 3000)),
        ("outside",),
        60,
        (3, 15),
        [*_SMALL, ("irregularity", 1, _ANY)],
        (5, 8),
    ),
    Scenario(BENIGN, benign.REPORTS, ("neighbour",), 40, (3, 30), _SMALL[:1]),
    Scenario(BENIGN, [_replayed((15, 10_000))], ("moved",), 300, (3, 40), [], (0.002, 8)),
    Scenario(BENIGN, [_replayed((0.05, 60))], ("own",), 120, (20, 300), _MODEST, (0.002, 8)),
    Scenario(
        BENIGN, [_RETRIES, _LOST_LOOKUPS], ("own",), 25, (60, 900), [("flows_minute", 0, 200)]
    ),
    Scenario(BENIGN, [*benign.WEB, _UPLOAD, _CHUNKS], ("own",), 60, (1, 20), _MODEST),
    Scenario(BENIGN, [Tactic(benign.LONG_LOOKUP, (1, 9000), (53,))], ("own",), 60, (1, 6)),
)
"""For devices whose baselines have been learned."""

_PERSISTENT: tuple[Bound, ...] = (("flows_total", 10, _ANY), ("failed_share", 50, 100))

UNLEARNED = (
    Scenario(
        "scan",
        attacks.SCANS,
        ("neighbour", "outside"),
        6,
        (30, 200),
        [("new_contacts_hour", 25, _ANY), ("new_failed_share", 50, 100)],
    ),
    Scenario(
        "flood",
        [*_FLOODS, _LOOKUP_FLOOD],
        ("neighbour", "outside"),
        3,
        (400, 1200),
        [("flows_minute", 350, _ANY)],
    ),
    Scenario(
        "flood", _SPOOFED, ("outside",), 4, (150, 400), [("unknown_sources_minute", 100, _ANY)]
    ),
    Scenario(
        "flood",
        _STREAMS,
        ("neighbour", "outside"),
        8,
        (1, 8),
        [("src_packets", 2e4, _ANY), ("dst_packets", 0, 0)],
    ),
    Scenario(
        "brute force",
        _with(attacks.BRUTE_FORCE[:2], any_port=0),
        ("neighbour", "outside"),
        12,
        (30, 100),
        [("flows_hour", 25, _ANY)],
    ),
    Scenario(
        "beacon",
        _with(_DEAD_SERVERS, ports=attacks.CONTROL, any_port=0.8, gap=(2, 300)),
        ("outside",),
        35,
        (15, 300),
        _PERSISTENT,
    ),
    Scenario(
        "beacon",
        _with(attacks.BEACONS[:1], ports=attacks.CONTROL, any_port=0.8, gap=(0.5, 20)),
        ("outside",),
        25,
        (100, 200),
        [("flows_hour", 80, _ANY)],
    ),
    Scenario(
        "exfiltration",
        [_DNS_TUNNEL],
        ("neighbour", "outside"),
        12,
        (60, 150),
        [("flows_hour", 40, _ANY)],
    ),
    Scenario(
        BENIGN,
        [*benign.ROUTINE, *benign.REPORTS, *_ONE_OFFS],
        ("neighbour", "outside"),
        10,
        (2, 40),
    ),
    Scenario(
        BENIGN,
        _with(benign.REPORTS, any_port=0.5, gap=(30, 3600)),
        ("neighbour", "outside"),
        30,
        (5, 60),
    ),
    Scenario(BENIGN, _with(benign.BROWSING, targets=(10, 60, 200)), ("outside",), 20, (30, 250)),
    Scenario(
        BENIGN, _with(benign.LOOKUPS[:1], gap=(0.02, 1)), ("neighbour", "outside"), 8, (60, 250)
    ),
    Scenario(BENIGN, [_RETRIES, _LOST_LOOKUPS], ("neighbour", "outside"), 20, (20, 200)),
    Scenario(BENIGN, _POLLS, ("neighbour",), 12, (8, 80)),
    Scenario(BENIGN, [_UPLOAD, _CHUNKS, _REMOTE_ACCESS[0]], ("neighbour", "outside"), 25, (1, 12)),
)
"""For devices that have no baseline yet, and for general-purpose hosts on the Internet."""
