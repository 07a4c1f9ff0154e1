"""Plays episodes of made-up flows from a site's own hosts, over the span of its traffic."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.flows.batches import in_time_order, text_column
from edge_sdk.flows.layout import Batch
from edge_sdk.synthetic.exchanges import Episodes, Exchange, Range, exchanges


class Tactic(NamedTuple):
    """One way to carry out an attack, or an errand.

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


class Family(NamedTuple):
    share: float  # of all generated flows
    episode_flows: int  # on average
    tactics: tuple[Tactic, ...]


# The ranges set aside for documentation (RFC 5737, RFC 3849), which no real peer uses.
_NETWORKS = ("192.0.2", "198.51.100", "203.0.113")
_OUTSIDE = np.array(
    [
        [f"{network}.{host}" for network in _NETWORKS for host in range(1, 255)],
        [f"2001:db8::{host:x}" for host in range(1, 1 + 254 * len(_NETWORKS))],
    ],
    dtype=object,
)
SWEEP = (_OUTSIDE.shape[1],)

# Enough that rows held out by time, such as the last fifth, hold every family.
_FEWEST_EPISODES = 10


def launch(
    families: Mapping[str, Family], ordinary: Batch, *, flows: int, seed: int, blend_in: float = 0
) -> Batch:
    """Exactly `flows` canonical flows in time order, each labelled with its family's name.

    Args:
        blend_in: The share of episodes that use a port which their host really uses.
    """
    rng = np.random.default_rng(seed)
    site = _SiteProfile(ordinary)
    budgets = _deal(flows, np.array([family.share for family in families.values()]), rng)
    parts = []
    for (label, family), budget in zip(families.items(), budgets, strict=True):
        count = max(budget // family.episode_flows, min(budget, _FEWEST_EPISODES))
        sizes = _deal(budget, rng.lognormal(0, 0.8, count), rng)
        rows = site.spread(count, rng)
        shares = np.array_split(rng.permutation(count), len(family.tactics))
        for tactic, share in zip(family.tactics, rng.permutation(len(shares)), strict=True):
            part = _play(tactic, site, rows[shares[share]], sizes[shares[share]], blend_in, rng)
            parts.append(part | {"label": text_column(label, len(part["ts"]))})
    return in_time_order(parts)


class _SiteProfile:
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


def _play(
    tactic: Tactic,
    site: _SiteProfile,
    rows: NDArray[np.intp],
    sizes: NDArray[np.int64],
    blend_in: float,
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
    familiar = episodes.each(could_blend_in & (rng.random(len(rows)) < blend_in))
    ports = np.where(familiar, episodes.each(site.ports[rows]), _ports(tactic, episodes, rng))
    return exchanges(tactic.exchange, episodes, rng, dst_port=ports, ipv6=ipv6) | {
        "ts": (site.ts[0] + elapsed).round(6).clip(site.ts[0], site.ts[-1]),
        "src_ip": sources,
        "dst_ip": np.where(inside, episodes.each(peers), strangers),
    }


def _ports(tactic: Tactic, episodes: Episodes, rng: np.random.Generator) -> NDArray[Any]:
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
