"""The attacks and harmless changes that a detector is trained on, where nobody has labels.

As with the tactics, nothing here is fitted to a capture.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from edge_sdk.devices.behaviours import Naming
from edge_sdk.flows.layout import BENIGN
from edge_sdk.synthetic import attacks, benign, site
from edge_sdk.synthetic.episodes import (
    Exchange,
    Range,
    Tactic,
)

Target = Literal["own", "moved", "sibling", "neighbour", "outside", "inbound"]
"""One of the device's own peers and services; that service at another address; that service under
a new name in the same domain; another local device; a new Internet peer; or the device itself,
from the Internet."""

_OWN: Sequence[Target] = ("own",)
_LOCAL: Sequence[Target] = ("neighbour",)
_OUTSIDE: Sequence[Target] = ("outside",)
_NEW: Sequence[Target] = ("neighbour", "outside")
_ANY: Sequence[Target] = (*_NEW, "inbound")


class Scenario(NamedTuple):
    """One kind of episode.

    An attack's first flows look like anything else, and a change that grows without limit is not
    harmless. So only the flows within `least` and `most`, which bound features, are trained on.

    Attributes:
        episodes: How many of each tactic and target.
        flows: In one episode.
        jitter: How far a gap varies, as a share of it. Over 2, the times are as a person's.
    """

    label: str
    tactics: Sequence[Tactic]
    targets: Sequence[Target]
    episodes: int
    flows: Range
    least: Mapping[str, float] = {}
    most: Mapping[str, float] = {}
    jitter: Range = (0.002, 1)

    def at_least(self, **least: float) -> "Scenario":
        return self._replace(least=least)

    def at_most(self, **most: float) -> "Scenario":
        return self._replace(most=most)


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
_SLOW_CHUNKS = Tactic(_CHUNKS.exchange._replace(sent=(5e3, 4e5)), (60, 1200), _CHUNKS.ports)
_SLOW_STREAM = _UPLOAD._replace(
    exchange=_UPLOAD.exchange._replace(sent=(3e6, 1e8), speed=(3e2, 5e4))
)
_SLOW_TUNNEL = Tactic(_DNS_TUNNEL.exchange._replace(sent=(130, 260), turns=(1, 1)), (1, 150), (53,))
_SHORT_TUNNEL = Tactic(_SLOW_TUNNEL.exchange._replace(sent=(45, 130)), (0.02, 20), (53,))
# Whatever one socket sends is one flow.
_SOCKET_TUNNEL = Tactic(_DNS_TUNNEL.exchange._replace(turns=(200, 2e4)), (60, 3600), (53,))
_SOCKET_FLOOD = Tactic(
    benign.LOOKUP._replace(turns=(5e3, 1e6), pause=(1e-5, 0.02), answered=(-1, 3)), (5, 300), (53,)
)
_PING_FLOOD = Tactic(_SOCKET_FLOOD.exchange._replace(proto="icmp", received=(17, 70)), (5, 300))
_DEAD_SERVERS = [each for each in attacks.BEACONS if each.exchange.answered[1] < 1]
_REMOTE_PORTS = (21, 22, 22, 23, 23, 135, 139, 445, 445, 1433, 3306, 3389, 3389, 5900, 5985)
_REMOTE_SESSION = Exchange(
    "tcp", (20, 5e3), (20, 2e4), (3, 3000), (0.01, 2), (0.8, 3), (0, 2), variation=(0, 0.5)
)
_REMOTE_ACCESS = [Tactic(_REMOTE_SESSION, (5, 3600), _REMOTE_PORTS)]
_REMOTE_ACCESS += _with(attacks.BRUTE_FORCE[:2], ports=_REMOTE_PORTS, any_port=0, targets=(1,))
_REMOTE_ACCESS += [Tactic(_REMOTE_SESSION._replace(turns=(1, 6)), (5, 3600), _REMOTE_PORTS)]
_RETRIES = Tactic(benign.FAILED_CONNECTION, (0.4, 300), benign.CLOUD)
_LOST_LOOKUPS = Tactic(benign.LOST_LOOKUP, (0.3, 60), (53,))
_RECONNECTIONS = Tactic(benign.REPORT._replace(sent=(800, 3000), turns=(1, 4)), (3, 90))
_ONE_SOCKET = [
    Tactic(benign.LOOKUP._replace(turns=(10, 2000), pause=(1, 60)), (600, 9000), (53,)),
    Tactic(benign.PING._replace(turns=(10, 2e4)), (600, 9000)),
]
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

_OWN_FLOODS = [*_FLOODS, _LOOKUP_FLOOD, *[_replayed((1e-4, 0.1))] * 3]
_GUESSING = _with(attacks.BRUTE_FORCE[:2], ports=(21, 22, 23, 2323, 3389, 5900), any_port=0)
_ODD_PORTS = {"ports": attacks.CONTROL, "any_port": 0.8}
_CLOUD_RETRIES = {"ports": benign.CLOUD, "any_port": 0, "gap": (5, 100), "targets": (1,)}
_CALLS = _with([*benign.WEB, *benign.REPORTS, _RETRIES], targets=(1,))
_ODD_CALLS = _with(_CALLS[2:], any_port=1)
_IRREGULAR, _SOMETIMES_REGULAR = (5, 8), (0.002, 8)
_PLAIN = Naming.LOOKED_UP  # at most: neither a bare address among names, nor a forged name

_scan, _flood, _guessing, _access, _beacon, _upload, _harmless = (
    partial(Scenario, label)
    for label in ("scan", "flood", "brute force", "remote access", "beacon", "exfiltration", BENIGN)
)

LEARNED = (
    _scan(_SWEEPS, _NEW, 8, (20, 150)).at_least(new_contacts_hour=12),
    _scan(_PORT_SCANS, (*_OWN, *_ANY), 5, (20, 150)).at_least(new_contacts_hour=12),
    _flood(_FLOODS, _ANY, 4, (150, 600)).at_least(flows_minute=120).at_most(since_last_flow=0.25),
    _flood(_OWN_FLOODS, _OWN, 10, (200, 900))
    .at_least(flows_minute=120, rate_over_envelope=5)
    .at_most(since_last_flow=0.25),
    _flood(_with(_SPOOFED, targets=(1, 30, 254)), _LOCAL, 24, (150, 400)).at_least(
        unknown_sources_minute=100
    ),
    _flood(_STREAMS, _NEW, 10, (1, 8)).at_least(sent_total=2e7),
    _flood(_STREAMS, _OWN, 20, (1, 3)).at_least(sent_over_envelope=12),
    _flood([_SOCKET_FLOOD], _OWN, 80, (1, 2)).at_least(sent_over_envelope=2.5),
    _flood([_PING_FLOOD], (*_OWN, *_NEW), 12, (1, 2)),
    _guessing(attacks.BRUTE_FORCE, _ANY, 8, (15, 80)).at_least(flows_hour=14),
    _access(_REMOTE_ACCESS, (*_LOCAL, *_ANY), 40, (1, 4)),
    # A device that wakes up makes a run of calls too, so a quick beacon must be exact or last.
    _beacon(_with(attacks.BEACONS, gap=(200, 30_000)), _OUTSIDE, 80, (4, 14)).at_least(calls=3),
    _beacon(
        _with(attacks.BEACONS[:2], gap=(9000, 45_000), any_port=0), _OUTSIDE, 60, (4, 10)
    ).at_least(calls=3, naming=Naming.LOOKED_UP),
    _beacon(_with(attacks.BEACONS[:2], gap=(200, 5000)), ["sibling"], 100, (4, 24))
    .at_least(calls=3)
    .at_most(irregularity=0.25),
    _beacon(_with([_SLOW_CHUNKS], gap=(200, 10_000)), _OUTSIDE, 80, (5, 30))
    .at_least(calls=4)
    .at_most(irregularity=0.4),
    _beacon(_with(attacks.BEACONS[:2], gap=(50, 300)), _OUTSIDE, 60, (4, 14))
    .at_least(calls=3)
    .at_most(irregularity=0.08),
    _beacon(_with(attacks.BEACONS, gap=(2, 200)), _OUTSIDE, 12, (60, 600))
    .at_least(age=1200)
    .at_most(irregularity=0.45),
    _beacon(
        _with(attacks.BEACONS, gap=(2, 3000)), _OUTSIDE, 60, (4, 30), jitter=_SOMETIMES_REGULAR
    ).at_least(calls=3, naming=Naming.UNNAMED),
    _beacon(
        _with(_DEAD_SERVERS, **_CLOUD_RETRIES), _OUTSIDE, 150, (6, 14), jitter=(0.5, 8)
    ).at_least(calls=3, naming=Naming.UNNAMED),
    _beacon(
        _with(attacks.BEACONS, gap=(2, 600), **_ODD_PORTS),
        _OUTSIDE,
        30,
        (15, 300),
        jitter=_SOMETIMES_REGULAR,
    )
    .at_least(flows_total=10)
    .at_most(naming=Naming.NOT_NEEDED),
    _upload([_UPLOAD, _CHUNKS, _CHUNKS], _OUTSIDE, 60, (1, 40)).at_least(sent_total=1.5e6),
    _upload([_SLOW_STREAM], _OUTSIDE, 60, (1, 1)).at_least(sent_total=3e6),
    _upload([_UPLOAD, _UPLOAD, _SLOW_STREAM], _OWN, 150, (1, 2)).at_least(sent_over_envelope=12),
    _upload([_CHUNKS], _OWN, 120, (40, 250)).at_least(sent_over_envelope=12),
    _upload([_SLOW_CHUNKS], _OWN, 80, (60, 250))
    .at_least(src_bytes=2e4, sent_over_envelope=3, request_over_usual=1.25)
    .at_most(sent_hour=1.2e6),
    _upload([_DNS_TUNNEL], (*_OWN, *_OWN, *_OUTSIDE), 30, (20, 150)).at_least(flows_hour=12),
    _upload([_SLOW_TUNNEL], _OWN, 40, (20, 100)).at_least(flows_hour=15),
    _upload([_SHORT_TUNNEL], _OWN, 30, (150, 400)).at_least(
        flows_hour=100, rate_over_envelope=2.5, request_over_usual=1.25
    ),
    _upload([_SOCKET_TUNNEL], (*_OWN, *_OWN, *_OUTSIDE), 20, (1, 3)),
    _upload([_ICMP_TUNNEL], _OUTSIDE, 20, (2, 10)).at_least(sent_total=3e5),
    _harmless(benign.ROUTINE, (*_OWN, *_NEW), 12, (2, 60)).at_most(sent_total=4e5),
    _harmless(_ONE_OFFS, (*_OUTSIDE, *_NEW), 35, (1, 9)).at_most(
        sent_total=4e5, new_contacts_hour=7
    ),
    _harmless(_with(_CALLS, gap=(1e-5, 0.1)), _NEW, 12, (2, 20)).at_most(sent_total=4e5),
    _harmless(_with(_VISITS, gap=(20, 40_000)), _OUTSIDE, 60, (2, 2)).at_most(sent_total=4e5),
    _harmless(_with(_CALLS, gap=(3, 100)), _OUTSIDE, 70, (3, 30), jitter=(0.4, 4)).at_most(
        age=700, period=120, sent_total=4e5, naming=_PLAIN
    ),
    _harmless(_with(_CALLS, gap=(10, 20_000)), _OUTSIDE, 110, (3, 100), jitter=_IRREGULAR)
    .at_least(irregularity=0.65)
    .at_most(sent_total=1e6, naming=_PLAIN),
    _harmless(_with(_ODD_CALLS, gap=(3, 100)), _OUTSIDE, 60, (3, 30), jitter=(0.02, 4))
    .at_least(naming=Naming.LOOKED_UP)
    .at_most(age=700, period=120, naming=_PLAIN),
    _harmless(_with(_ODD_CALLS, gap=(10, 20_000)), _OUTSIDE, 60, (3, 60), jitter=_IRREGULAR)
    .at_least(naming=Naming.LOOKED_UP, irregularity=0.65)
    .at_most(naming=_PLAIN),
    _harmless(_with(_CALLS, gap=(65_000, 300_000)), _OUTSIDE, 20, (3, 6))
    .at_least(period=65_000)
    .at_most(naming=_PLAIN),
    _harmless(benign.REPORTS, _LOCAL, 40, (3, 100)).at_most(sent_total=1e6),
    _harmless(
        [_replayed((15, 10_000))], ["moved"], 300, (3, 60), jitter=_SOMETIMES_REGULAR
    ).at_most(naming=_PLAIN),
    _harmless([_replayed((100, 4000))], ["moved"], 200, (4, 40)).at_most(naming=_PLAIN),
    _harmless([_replayed((0.05, 60))], _OWN, 120, (20, 300), jitter=_SOMETIMES_REGULAR).at_most(
        flows_minute=70, sent_over_envelope=7
    ),
    _harmless([_RETRIES, _LOST_LOOKUPS], _OWN, 25, (60, 900)).at_most(flows_minute=200),
    _harmless([*benign.WEB, _UPLOAD, _CHUNKS], _OWN, 60, (1, 20)).at_most(
        flows_minute=70, sent_over_envelope=7
    ),
    _harmless([Tactic(benign.LONG_LOOKUP, (1, 9000), (53,))], _OWN, 120, (1, 6)),
    _harmless([_RECONNECTIONS], (*_OWN, *_OWN), 12, (500, 1200))
    .at_least(sent_over_envelope=1.5)
    .at_most(flows_minute=70),
    _harmless(_ONE_SOCKET, (*_OWN, *_NEW), 12, (1, 3)),
)
"""For devices whose baselines have been learned."""

UNLEARNED = (
    _scan(attacks.SCANS, _ANY, 6, (30, 200)).at_least(new_contacts_hour=25, new_failed_share=50),
    _flood([*_FLOODS, _LOOKUP_FLOOD], _ANY, 2, (400, 1200)).at_least(flows_minute=350),
    _flood(_SPOOFED, _NEW, 8, (150, 400)).at_least(unknown_sources_minute=100),
    _flood(_STREAMS, _NEW, 8, (1, 8)).at_least(src_packets=2e4).at_most(dst_packets=0),
    _guessing(_GUESSING, _ANY, 12, (30, 100)).at_least(flows_hour=25),
    _beacon(
        _with(_DEAD_SERVERS, gap=(2, 300), **_ODD_PORTS),
        _OUTSIDE,
        50,
        (15, 600),
        jitter=_SOMETIMES_REGULAR,
    ).at_least(flows_total=10, failed_share=50),
    _beacon(
        _with(attacks.BEACONS[:1], gap=(0.5, 20), **_ODD_PORTS), _OUTSIDE, 25, (100, 300)
    ).at_least(flows_hour=80),
    _upload([_DNS_TUNNEL], _NEW, 12, (60, 150)).at_least(flows_hour=40),
    _harmless([*benign.ROUTINE, *benign.REPORTS, *_ONE_OFFS], _NEW, 10, (2, 80)),
    _harmless(_with(benign.REPORTS, any_port=0.5, gap=(60, 3600)), _OUTSIDE, 30, (5, 200)),
    _harmless(_with(benign.REPORTS, gap=(0.5, 60)), _OUTSIDE, 15, (30, 600)),
    _harmless(
        _with(_CALLS, ports=site.LOCAL_PORTS, any_port=0.3, gap=(0.5, 600)), _LOCAL, 15, (30, 600)
    ),
    _harmless(_with(benign.BROWSING, targets=(10, 60, 200)), _OUTSIDE, 20, (30, 250)),
    _harmless(_with(benign.LOOKUPS[:1], gap=(0.02, 1)), _NEW, 8, (60, 250)),
    _harmless([_RETRIES, _LOST_LOOKUPS], _NEW, 20, (20, 400)),
    _harmless(_POLLS, _LOCAL, 12, (8, 80)),
    _harmless([_UPLOAD, _CHUNKS, _REMOTE_ACCESS[0]], _NEW, 25, (1, 12)),
)
"""For devices that have no baseline yet, and for general-purpose hosts on the Internet."""
