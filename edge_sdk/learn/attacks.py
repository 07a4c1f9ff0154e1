"""Generated attacks, launched from a site's own hosts, for training where nobody has labels.

The tactics describe how each kind of attack looks in flow records in general, with wide ranges.
None is fitted to a capture: a detector trained on such a fit would be tested on its own answers.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.flows.layout import BENIGN, Batch
from edge_sdk.learn.traffic import Episodes, Exchange, Range, constant, exchanges, in_time_order

__all__ = ["ATTACKS", "attack_flows", "with_attacks"]


class _Tactic(NamedTuple):
    """One way to carry out an attack.

    Attributes:
        exchange: What each flow holds.
        gap: Seconds from one flow to the next.
        ports: The services that it favours.
        any_port: The share of episodes that use some other port.
        port_scan: Whether the port changes with every flow.
        inside: The share of episodes aimed at one of the site's own peers.
        targets: How many addresses the other episodes take in turn.
        spoofed: Whether every flow claims a different source.
    """

    exchange: Exchange
    gap: Range
    ports: tuple[int, ...] = (0,)
    any_port: float = 0
    port_scan: bool = False
    inside: float = 0
    targets: tuple[int, ...] = (1,)
    spoofed: bool = False


class _Family(NamedTuple):
    share: float  # of all generated flows
    episode_flows: int  # on average
    tactics: tuple[_Tactic, ...]


# The ranges set aside for documentation (RFC 5737, RFC 3849), which no real peer uses.
_NETWORKS = ("192.0.2", "198.51.100", "203.0.113")
_OUTSIDE = np.array(
    [
        [f"{network}.{host}" for network in _NETWORKS for host in range(1, 255)],
        [f"2001:db8::{host:x}" for host in range(1, 1 + 254 * len(_NETWORKS))],
    ],
    dtype=object,
)
_SWEEP = (_OUTSIDE.shape[1],)

_LOGINS = (21, 22, 22, 23, 23, 445, 1433, 1883, 2323, 3306, 3389, 5432, 5900)
_WEB = (80, 80, 443, 443, 8000, 8080, 8443)
_TCP_SERVICES = (*_LOGINS, *_WEB, 25, 104, 135, 139, 502, 554, 2575, 5555, 7547, 9100)
_UDP_SERVICES = (53, 69, 123, 137, 161, 500, 1900, 5060, 5353, 5683, 11211, 47808)

_SYN_PROBE = Exchange("tcp", answered=(-0.1, 0.2), refused=(-0.5, 1.5))
_CONNECT_PROBE = _SYN_PROBE._replace(tries=(1, 5))
_BANNER_GRAB = _SYN_PROBE._replace(
    sent=(4, 400), received=(10, 1500), answered=(0.1, 0.9), variation=(0, 0.6)
)
_UDP_PROBE = Exchange("udp", (1, 200), (20, 500), (1, 2.4), (0.1, 2), answered=(-0.1, 0.15))
_PING = Exchange("icmp", (56, 56), (56, 56), (1, 3), (0.2, 1), answered=(-0.1, 0.5))
_BARE_PING = _PING._replace(sent=(1, 32), answered=(0, 0))
_SCANS = (
    _Tactic(_SYN_PROBE, (1e-4, 2), _TCP_SERVICES, any_port=0.3, targets=_SWEEP),
    _Tactic(_CONNECT_PROBE, (1e-3, 10), _TCP_SERVICES, any_port=0.3, targets=_SWEEP),
    _Tactic(_BANNER_GRAB, (1e-2, 5), _TCP_SERVICES, any_port=0.1, targets=_SWEEP),
    _Tactic(_SYN_PROBE, (1e-4, 2), port_scan=True, inside=0.7),
    _Tactic(_CONNECT_PROBE, (1e-3, 10), port_scan=True, inside=0.7),
    _Tactic(_UDP_PROBE, (1e-3, 2), _UDP_SERVICES, any_port=0.2, targets=_SWEEP),
    _Tactic(_UDP_PROBE, (1e-3, 2), port_scan=True, inside=0.7),
    _Tactic(_PING, (1e-3, 2), targets=_SWEEP),
    _Tactic(_BARE_PING, (1e-4, 1), targets=_SWEEP),
)

_SYN_FLOOD = Exchange("tcp", answered=(-1, 0.6), refused=(-1, 1.2), tries=(1, 2))
_UDP_FLOOD = Exchange("udp", (1, 1400), turns=(1, 4), pause=(1e-5, 0.1), answered=(0, 0))
_UDP_STREAM = _UDP_FLOOD._replace(turns=(200, 1e6), pause=(1e-5, 2e-3), variation=(0, 0.4))
_REQUEST_FLOOD = Exchange(
    "tcp", (60, 900), (100, 2e4), (1, 5), answered=(0.4, 1.4), tries=(1, 4), variation=(0, 0.2)
)
_SLOW_REQUESTS = Exchange("tcp", (5, 60), turns=(5, 60), pause=(5, 20), variation=(0, 0.3))
_FLOODS = (
    _Tactic(_SYN_FLOOD, (1e-6, 1e-2), _TCP_SERVICES, any_port=0.2, inside=0.5),
    _Tactic(_SYN_FLOOD, (1e-6, 1e-2), _WEB, any_port=0.3, inside=0.5, spoofed=True),
    _Tactic(_UDP_FLOOD, (1e-6, 1e-2), _UDP_SERVICES, any_port=0.5, inside=0.5),
    _Tactic(_UDP_FLOOD, (1e-6, 1e-2), _UDP_SERVICES, any_port=0.5, inside=0.5, spoofed=True),
    _Tactic(_UDP_STREAM, (1e-3, 30), (*_UDP_SERVICES, *_WEB), any_port=0.5, inside=0.3),
    _Tactic(_UDP_STREAM._replace(proto="icmp"), (1, 60), inside=0.5),
    _Tactic(_REQUEST_FLOOD, (1e-4, 5e-2), _WEB, any_port=0.1, inside=0.5),
    _Tactic(_SLOW_REQUESTS, (1e-3, 0.1), _WEB, inside=0.5),
)

_LOGIN = Exchange(
    "tcp", (8, 90), (15, 200), (2, 12), (0.05, 3), (0.7, 1.5), (0, 2), variation=(0.01, 0.15)
)
_ENCRYPTED_LOGIN = _LOGIN._replace(sent=(120, 500), received=(150, 700), turns=(5, 14))
_WEB_LOGIN = _LOGIN._replace(sent=(150, 900), received=(200, 6000), turns=(1, 3))
_BRUTE_FORCE = (
    _Tactic(_LOGIN, (0.05, 15), _LOGINS, any_port=0.05, inside=0.6, targets=(1, 1, 4, 30)),
    _Tactic(_ENCRYPTED_LOGIN, (0.1, 20), (22, 22, 2222, 3389, 8883), inside=0.6, targets=(1, 8)),
    _Tactic(_WEB_LOGIN, (0.05, 3), _WEB, inside=0.6),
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
_CONTROL = (*_WEB, 23, 1080, 1337, 4444, 6667, 9001)
_BEACONS = (
    _Tactic(_CHECK_IN, (2, 3600), _CONTROL, any_port=0.5, targets=_SERVERS),
    _Tactic(_TLS_CHECK_IN, (2, 3600), (443, 8443), any_port=0.4, targets=_SERVERS),
    _Tactic(_HELD_OPEN, (30, 3600), _CONTROL, any_port=0.6),
    _Tactic(_DEAD_SERVER, (1, 60), _CONTROL, any_port=0.6, targets=_SERVERS),
    _Tactic(_DEAD_SERVER, (30, 3600), _CONTROL, any_port=0.6, targets=_SERVERS),
    _Tactic(_FAILING_SERVER, (2, 1200), _CONTROL, any_port=0.6, targets=_SERVERS),
    _Tactic(_UDP_CHECK_IN, (2, 1800), (53, 443), any_port=0.8, targets=_SERVERS),
)

_UPLOAD = Exchange("tcp", (3e5, 1e9), (40, 6000), variation=(0.1, 1), speed=(5e4, 3e7))
_CHUNKS = _UPLOAD._replace(sent=(1e4, 1e6), variation=(0, 0.2))
_DNS_TUNNEL = Exchange("udp", (110, 260), (120, 400), (1, 40), (0.01, 1), variation=(0, 0.1))
_ICMP_TUNNEL = Exchange(
    "icmp", (400, 1400), (8, 1400), (20, 5000), (0.005, 1), (0, 3), variation=(0, 0.3)
)
_EXFILTRATION = (
    _Tactic(_UPLOAD, (5, 900), (*_WEB, 21, 22, 25, 445), any_port=0.3),
    _Tactic(_CHUNKS, (0.5, 300), _WEB, any_port=0.3, targets=(1, 1, 3)),
    _Tactic(_DNS_TUNNEL, (0.02, 10), (53,), inside=0.5),
    _Tactic(_ICMP_TUNNEL, (60, 600)),
)

_FAMILIES = {
    "scan": _Family(0.30, 40, _SCANS),
    "flood": _Family(0.24, 50, _FLOODS),
    "brute force": _Family(0.14, 25, _BRUTE_FORCE),
    "beacon": _Family(0.24, 20, _BEACONS),
    "exfiltration": _Family(0.08, 10, _EXFILTRATION),
}
ATTACKS = tuple(_FAMILIES)
"""The labels of generated flows."""

# Enough that rows held out by time, such as the last fifth, hold every family.
_FEWEST_EPISODES = 10
# Some episodes use a port that their host really uses, or a detector would trust every such port.
_FAMILIAR_PORT_SHARE = 0.4


def with_attacks(ordinary: Batch, *, flows: int, seed: int = 0) -> Batch:
    """Merge `attack_flows` into the traffic, in time order, and label all the rest benign.

    The attacks become part of their hosts' context. To train on more attack flows than there are
    ordinary ones, call this several times with different seeds rather than crowd one timeline.
    """
    benign = ordinary | {"label": constant(BENIGN, len(ordinary["ts"]))}
    return in_time_order([benign, attack_flows(ordinary, flows=flows, seed=seed)])


def attack_flows(ordinary: Batch, *, flows: int, seed: int = 0) -> Batch:
    """Generate exactly `flows` labelled canonical flows, in time order.

    Episodes start from the hosts of `ordinary`, and are spread over its span of time. Only its
    times, addresses, `proto` and `dst_port` are read.

    Raises:
        InputError: No ordinary flow has a time, or `flows` is too few for one of each family.
    """
    if flows < len(ATTACKS):
        raise InputError(f"expected at least {len(ATTACKS)} attack flows, got {flows}")
    rng = np.random.default_rng(seed)
    site = _Site(ordinary)
    budgets = _deal(flows, np.array([family.share for family in _FAMILIES.values()]), rng)
    parts = []
    for (label, family), budget in zip(_FAMILIES.items(), budgets, strict=True):
        count = max(budget // family.episode_flows, min(budget, _FEWEST_EPISODES))
        sizes = _deal(budget, rng.lognormal(0, 0.8, count), rng)
        rows = site.spread(count, rng)
        shares = np.array_split(rng.permutation(count), len(family.tactics))
        for tactic, share in zip(family.tactics, rng.permutation(len(shares)), strict=True):
            part = _launch(tactic, site, rows[shares[share]], sizes[shares[share]], rng)
            parts.append(part | {"label": constant(label, len(part["ts"]))})
    return in_time_order(parts)


class _Site:
    """Who talked to whom, how and when, in time order."""

    def __init__(self, ordinary: Batch) -> None:
        timed = np.flatnonzero(np.isfinite(ordinary["ts"]))
        if not len(timed):
            raise InputError("there are no ordinary flows to launch generated attacks from")
        order = timed[np.argsort(ordinary["ts"][timed], kind="stable")]
        self.ts, self.hosts, self.peers = (ordinary[c][order] for c in ("ts", "src_ip", "dst_ip"))
        self.protos, self.ports = ordinary["proto"][order], ordinary["dst_port"][order]
        self.span = self.ts[-1] - self.ts[0]
        self.lull = np.diff(self.ts, append=self.ts[-1])
        _, host, flows = np.unique(self.hosts.astype(str), return_inverse=True, return_counts=True)
        # Between a vote for each flow, which the chattiest host would win, and one for each host,
        # which passers-by from the internet would.
        self._votes = np.cumsum(flows[host] ** -0.5)

    def spread(self, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Pick one row from each of `count` successive stretches of the traffic."""
        places = (np.arange(count) + rng.random(count)) / count
        return np.asarray(np.searchsorted(self._votes, places * self._votes[-1]))


def _launch(
    tactic: _Tactic,
    site: _Site,
    rows: NDArray[np.intp],
    sizes: NDArray[np.int64],
    rng: np.random.Generator,
) -> Batch:
    """Play one episode for each row, from that row's host and soon after it."""
    episodes = Episodes(sizes, rng)
    hosts, peers = site.hosts[rows], site.peers[rows]
    ipv6 = episodes.each(np.char.find(hosts.astype(str), ":") >= 0)

    start = site.ts[rows] - site.ts[0] + site.lull[rows] * rng.random(len(rows))
    gap = np.minimum(episodes.scale(tactic.gap), site.span / episodes.each(sizes))
    jitter = episodes.scale((0.002, 2)) * rng.random(episodes.flows) * (episodes.step > 0)
    # An episode that runs past the end goes on at the start, as one already under way would.
    elapsed = (episodes.each(start) + gap * (episodes.step + jitter)) % (site.span or np.inf)

    def outside(index: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(_OUTSIDE[ipv6.astype(np.intp), index % _OUTSIDE.shape[1]])

    first = episodes.pick(np.arange(_OUTSIDE.shape[1]))
    strangers = outside(first + episodes.step % episodes.pick(tactic.targets))
    sources = outside(first + 1 + episodes.step) if tactic.spoofed else episodes.each(hosts)
    inside = episodes.uniform((0, 1)) < tactic.inside
    could_blend_in = (site.protos[rows] == tactic.exchange.proto) & (not tactic.port_scan)
    familiar = episodes.each(could_blend_in & (rng.random(len(rows)) < _FAMILIAR_PORT_SHARE))
    ports = np.where(familiar, episodes.each(site.ports[rows]), _ports(tactic, episodes, rng))
    return exchanges(tactic.exchange, episodes, rng, dst_port=ports, ipv6=ipv6) | {
        "ts": (site.ts[0] + elapsed).round(6).clip(site.ts[0], site.ts[-1]),
        "src_ip": sources,
        "dst_ip": np.where(inside, episodes.each(peers), strangers),
    }


def _ports(tactic: _Tactic, episodes: Episodes, rng: np.random.Generator) -> NDArray[Any]:
    if tactic.port_scan:
        in_turn = 1 + (episodes.scale((1, 6e4)) + episodes.step) % 65535
        shuffled = rng.integers(1, episodes.pick((1024, 10_000, 65_536)))
        return np.where(episodes.pick((True, False, False)), in_turn, shuffled)
    other = np.where(
        episodes.pick((True, False)), episodes.scale((20, 65535)), episodes.uniform((1024, 65535))
    )
    return np.where(episodes.uniform((0, 1)) < tactic.any_port, other, episodes.pick(tactic.ports))


def _deal(total: int, weights: NDArray[Any], rng: np.random.Generator) -> NDArray[np.int64]:
    """Split `total` in rough proportion to the weights, with at least one in each part."""
    return 1 + rng.multinomial(total - len(weights), weights / weights.sum())
