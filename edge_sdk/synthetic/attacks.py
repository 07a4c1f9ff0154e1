"""Generates attacks from a site's own hosts, for training where nobody has labels.

The tactics describe how each kind of attack looks in flow records in general, with wide ranges.
None is fitted to a capture: a detector trained on such a fit would be tested on its training data.
"""

from edge_sdk.errors import InputError
from edge_sdk.flows.layout import Batch
from edge_sdk.synthetic.episodes import SWEEP, Exchange, Family, Tactic, generate_episodes

LOGINS = (21, 22, 22, 23, 23, 445, 1433, 1883, 2323, 3306, 3389, 5432, 5900)
_WEB = (80, 80, 443, 443, 8000, 8080, 8443)
_TCP_SERVICES = (*LOGINS, *_WEB, 25, 104, 135, 139, 502, 554, 2575, 5555, 7547, 9100)
_UDP_SERVICES = (53, 69, 123, 137, 161, 500, 1900, 5060, 5353, 5683, 11211, 47808)

_SYN_PROBE = Exchange("tcp", answered=(-0.1, 0.2), refused=(-0.5, 1.5))
_CONNECT_PROBE = _SYN_PROBE._replace(tries=(1, 5))
_BANNER_GRAB = _SYN_PROBE._replace(
    sent=(4, 400), received=(10, 1500), answered=(0.1, 0.9), variation=(0, 0.6)
)
_UDP_PROBE = Exchange("udp", (1, 200), (20, 500), (1, 2.4), (0.1, 2), answered=(-0.1, 0.15))
_PING = Exchange("icmp", (56, 56), (56, 56), (1, 3), (0.2, 1), answered=(-0.1, 0.5))
_BARE_PING = _PING._replace(sent=(1, 32), answered=(0, 0))
SCANS = (
    Tactic(_SYN_PROBE, (1e-4, 2), _TCP_SERVICES, any_port=0.3, targets=SWEEP),
    Tactic(_CONNECT_PROBE, (1e-3, 10), _TCP_SERVICES, any_port=0.3, targets=SWEEP),
    Tactic(_BANNER_GRAB, (1e-2, 5), _TCP_SERVICES, any_port=0.1, targets=SWEEP),
    Tactic(_SYN_PROBE, (1e-4, 2), port_scan=True, inside=0.7),
    Tactic(_CONNECT_PROBE, (1e-3, 10), port_scan=True, inside=0.7),
    Tactic(_UDP_PROBE, (1e-3, 2), _UDP_SERVICES, any_port=0.2, targets=SWEEP),
    Tactic(_UDP_PROBE, (1e-3, 2), port_scan=True, inside=0.7),
    Tactic(_PING, (1e-3, 2), targets=SWEEP),
    Tactic(_BARE_PING, (1e-4, 1), targets=SWEEP),
)

_SYN_FLOOD = Exchange("tcp", answered=(-1, 0.6), refused=(-1, 1.2), tries=(1, 2))
_UDP_FLOOD = Exchange("udp", (1, 1400), turns=(1, 4), pause=(1e-5, 0.1), answered=(0, 0))
_UDP_STREAM = _UDP_FLOOD._replace(turns=(200, 1e6), pause=(1e-5, 2e-3), variation=(0, 0.4))
_REQUEST_FLOOD = Exchange(
    "tcp", (60, 900), (100, 2e4), (1, 5), answered=(0.4, 1.4), tries=(1, 4), variation=(0, 0.2)
)
_SLOW_REQUESTS = Exchange("tcp", (5, 60), turns=(5, 60), pause=(5, 20), variation=(0, 0.3))
FLOODS = (
    Tactic(_SYN_FLOOD, (1e-6, 1e-2), _TCP_SERVICES, any_port=0.2, inside=0.5),
    Tactic(_SYN_FLOOD, (1e-6, 1e-2), _WEB, any_port=0.3, inside=0.5, spoofed=True),
    Tactic(_UDP_FLOOD, (1e-6, 1e-2), _UDP_SERVICES, any_port=0.5, inside=0.5),
    Tactic(_UDP_FLOOD, (1e-6, 1e-2), _UDP_SERVICES, any_port=0.5, inside=0.5, spoofed=True),
    Tactic(_UDP_STREAM, (1e-3, 30), (*_UDP_SERVICES, *_WEB), any_port=0.5, inside=0.3),
    Tactic(_UDP_STREAM._replace(proto="icmp"), (1, 60), inside=0.5),
    Tactic(_REQUEST_FLOOD, (1e-4, 5e-2), _WEB, any_port=0.1, inside=0.5),
    Tactic(_SLOW_REQUESTS, (1e-3, 0.1), _WEB, inside=0.5),
)

_LOGIN = Exchange(
    "tcp", (8, 90), (15, 200), (2, 12), (0.05, 3), (0.7, 1.5), (0, 2), variation=(0.01, 0.15)
)
_ENCRYPTED_LOGIN = _LOGIN._replace(sent=(120, 500), received=(150, 700), turns=(5, 14))
_WEB_LOGIN = _LOGIN._replace(sent=(150, 900), received=(200, 6000), turns=(1, 3))
BRUTE_FORCE = (
    Tactic(_LOGIN, (0.05, 15), LOGINS, any_port=0.05, inside=0.6, targets=(1, 1, 4, 30)),
    Tactic(_ENCRYPTED_LOGIN, (0.1, 20), (22, 22, 2222, 3389, 8883), inside=0.6, targets=(1, 8)),
    Tactic(_WEB_LOGIN, (0.05, 3), _WEB, inside=0.6),
)

_CHECK_IN = Exchange(
    "tcp", (4, 900), (2, 1500), (1, 4), (0.01, 2), (0.7, 2), tries=(1, 5), variation=(0, 0.15)
)
_TLS_CHECK_IN = _CHECK_IN._replace(sent=(200, 700), received=(400, 2500), turns=(2, 4))
_HELD_OPEN = _CHECK_IN._replace(sent=(2, 120), received=(2, 200), turns=(3, 60), pause=(1, 90))
_DEAD_SERVER = Exchange("tcp", answered=(0, 0), refused=(-3, 2), tries=(1, 7), variation=(0, 0.6))
_FAILING_SERVER = _CHECK_IN._replace(answered=(0.05, 0.7), refused=(-1, 1), variation=(0, 0.5))
_UDP_CHECK_IN = Exchange("udp", (4, 400), (4, 400), (1, 3), (0.5, 5), (-2, 3), variation=(0, 0.1))
_SERVERS = (1, 1, 1, 2, 3, 6)  # malware often carries a list of servers to fall back on
CONTROL = (23, 1080, 1337, 4444, 6667, 9001)
_CONTROL = (*_WEB, *CONTROL)
BEACONS = (
    Tactic(_CHECK_IN, (2, 3600), _CONTROL, any_port=0.5, targets=_SERVERS),
    Tactic(_TLS_CHECK_IN, (2, 3600), (443, 8443), any_port=0.4, targets=_SERVERS),
    Tactic(_HELD_OPEN, (30, 3600), _CONTROL, any_port=0.6),
    Tactic(_DEAD_SERVER, (1, 60), _CONTROL, any_port=0.6, targets=_SERVERS),
    Tactic(_DEAD_SERVER, (30, 3600), _CONTROL, any_port=0.6, targets=_SERVERS),
    Tactic(_FAILING_SERVER, (2, 1200), _CONTROL, any_port=0.6, targets=_SERVERS),
    Tactic(_UDP_CHECK_IN, (2, 1800), (53, 443), any_port=0.8, targets=_SERVERS),
)

_UPLOAD = Exchange("tcp", (3e5, 1e9), (40, 6000), variation=(0.1, 1), speed=(5e4, 3e7))
_CHUNKS = _UPLOAD._replace(sent=(1e4, 1e6), variation=(0, 0.2))
_DNS_TUNNEL = Exchange("udp", (110, 260), (120, 400), (1, 40), (0.01, 1), variation=(0, 0.1))
_ICMP_TUNNEL = Exchange(
    "icmp", (400, 1400), (8, 1400), (20, 5000), (0.005, 1), (0, 3), variation=(0, 0.3)
)
EXFILTRATION = (
    Tactic(_UPLOAD, (5, 900), (*_WEB, 21, 22, 25, 445), any_port=0.3),
    Tactic(_CHUNKS, (0.5, 300), _WEB, any_port=0.3, targets=(1, 1, 3)),
    Tactic(_DNS_TUNNEL, (0.02, 10), (53,), inside=0.5),
    Tactic(_ICMP_TUNNEL, (60, 600)),
)

_FAMILIES = {
    "scan": Family(0.30, 40, SCANS),
    "flood": Family(0.24, 50, FLOODS),
    "brute force": Family(0.14, 25, BRUTE_FORCE),
    "beacon": Family(0.24, 20, BEACONS),
    "exfiltration": Family(0.08, 10, EXFILTRATION),
}
ATTACKS = tuple(_FAMILIES)
"""The labels of `attack_flows`."""

# Some episodes use a port that their host really uses, or a detector would trust every such port.
_FAMILIAR_PORT_SHARE = 0.4


def attack_flows(ordinary: Batch, *, flows: int, seed: int = 0) -> Batch:
    """Generate exactly `flows` labelled canonical flows, in time order.

    Episodes start from the hosts of `ordinary`, and are spread over its span of time. Only its
    times, addresses, `proto` and `dst_port` are read.

    Raises:
        InputError: No ordinary flow has a time, or `flows` is too few for one of each family.
    """
    if flows < len(ATTACKS):
        raise InputError(f"expected at least {len(ATTACKS)} attack flows, got {flows}")
    return generate_episodes(
        _FAMILIES, ordinary, flows=flows, seed=seed, own_port_share=_FAMILIAR_PORT_SHARE
    )
