"""Generates episodes of flows from a site's own hosts, with consistent packets, bytes and times.

Generated attacks and generated benign traffic both come from here, so that a detector cannot tell
them apart by an artefact of the generator.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.flows.batches import in_time_order, text_column
from edge_sdk.flows.layout import Batch

Range = tuple[float, float]
"""Lowest and highest value. Each episode draws its own from between them."""
_SEGMENT_BYTES = 1448
_SYN_BYTES = (40, 44, 48, 52, 60, 60, 60, 64)  # from a bare raw-socket SYN to every TCP option
_ROUND_TRIP_SECONDS = (2e-4, 0.4)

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


class Exchange(NamedTuple):
    """What passes between two hosts in one flow.

    Attributes:
        proto: `tcp`, `udp` or `icmp`.
        sent: Payload bytes of a request.
        received: Payload bytes of a reply.
        turns: Requests in a flow. TCP sends them only once it has connected.
        pause: Seconds between two requests.
        answered: The share of flows that the peer serves.
        refused: The share of the other TCP flows that get a reset rather than no reply.
        tries: SYNs sent before giving up.
        variation: How much one flow's sizes differ from the next one's, as a standard
            deviation of their logarithm.
        speed: Bytes per second that the path carries.
    """

    proto: str
    sent: Range = (0, 0)
    received: Range = (0, 0)
    turns: Range = (1, 1)
    pause: Range = (0, 0)
    answered: Range = (1, 1)
    refused: Range = (0, 0)
    tries: Range = (1, 1)
    variation: Range = (0, 0)
    speed: Range = (1e5, 1e8)


class Episodes:
    """Runs of similar flows, laid end to end. Every method returns one value per flow."""

    def __init__(self, sizes: NDArray[np.int64], rng: np.random.Generator) -> None:
        self._sizes = sizes.astype(np.intp)  # a 32-bit processor repeats by nothing wider
        self._rng = rng
        self.flows = int(sizes.sum())
        self.step = np.arange(self.flows) - self.each(np.cumsum(sizes) - sizes)
        """Each flow's place in its episode, from 0."""

    def each(self, values: NDArray[Any]) -> NDArray[Any]:
        """Give each episode's value to all of its flows."""
        return np.repeat(values, self._sizes)

    def pick(self, choices: Sequence[float] | NDArray[Any]) -> NDArray[Any]:
        return self.each(self._rng.choice(choices, len(self._sizes)))

    def uniform(self, between: Range) -> NDArray[Any]:
        return self.each(self._rng.uniform(*between, len(self._sizes)))

    def scale(self, between: Range) -> NDArray[Any]:
        """Draw so that each order of magnitude is as likely as the next."""
        low, high = between
        if low == high:
            return np.full(self.flows, float(low))
        return self.each(np.exp(self._rng.uniform(np.log(low), np.log(high), len(self._sizes))))

    def chance(self, between: Range) -> NDArray[np.bool_]:
        """A Bernoulli draw per flow. A range past 0 or 1 makes some episodes constant."""
        return self._rng.random(self.flows) < self.uniform(between)


def exchanges(
    exchange: Exchange,
    episodes: Episodes,
    rng: np.random.Generator,
    *,
    dst_port: NDArray[Any],
    ipv6: NDArray[np.bool_] | bool = False,
) -> Batch:
    """Generate one exchange per flow: every column but time and addresses."""
    variation = episodes.uniform(exchange.variation)

    def varied(between: Range) -> NDArray[Any]:
        return np.asarray(np.rint(episodes.scale(between) * rng.lognormal(0, variation)))

    turns = np.maximum(varied(exchange.turns), 1)
    sent, received = varied(exchange.sent), varied(exchange.received)
    answered = episodes.chance(exchange.answered)
    round_trip = episodes.scale(_ROUND_TRIP_SECONDS) * rng.lognormal(0, 0.25, episodes.flows)

    out, back = turns * np.ceil(sent / _SEGMENT_BYTES), turns * np.ceil(received / _SEGMENT_BYTES)
    pauses = (turns - 1) * episodes.scale(exchange.pause)
    transfer = turns * (sent + received) / episodes.scale(exchange.speed)

    unserved: tuple[NDArray[Any], ...]
    if exchange.proto == "tcp":
        syn = episodes.pick(_SYN_BYTES)
        header = np.where(syn >= 60, 52, 40)  # a long SYN has asked for timestamps
        # Opening and closing, the data, and an acknowledgement for every second segment.
        carries_data = out + back > 0
        src_packets = np.where(carries_data, 4, episodes.pick((2, 3, 4))) + out + back // 2
        dst_packets = np.where(src_packets > 3, 3, 1) + back + out // 2
        served = (
            src_packets,
            dst_packets,
            syn + (src_packets - 1) * header + turns * sent,
            np.maximum(syn, 44) + (dst_packets - 1) * header + turns * received,
            pauses + transfer + round_trip * (1 + carries_data * (turns + 1)),
        )
        reset = episodes.chance(exchange.refused)
        tries = np.where(reset, 1, varied(exchange.tries).clip(1, 7))
        backoff = episodes.pick((0.5, 1, 1, 1, 3)) * (2 ** (tries - 1) - 1)
        waited = backoff * rng.uniform(1, 1.05, episodes.flows) + reset * round_trip
        unserved = (tries, reset, tries * syn, reset * 40, waited)
    else:
        out = np.maximum(out, turns)
        src_bytes = out * 28 + turns * sent
        pauses += (out > 1) * transfer
        served = (out, back, src_bytes, back * 28 + turns * received, pauses + round_trip)
        nothing = np.zeros(episodes.flows)
        unserved = (out, nothing, src_bytes, nothing, pauses)

    src_packets, dst_packets, src_bytes, dst_bytes, duration = (
        np.where(answered, *outcomes) for outcomes in zip(served, unserved, strict=True)
    )
    src_port = rng.integers(32768, 61000, episodes.flows)
    if exchange.proto == "icmp":  # its ports are the types of an echo and its reply, or else a code
        src_port[:] = np.where(ipv6, 128, 8)
        dst_port = np.where((dst_port == 0) & ipv6, 129, dst_port)
    longer_header = 20 * ipv6
    return {
        "duration": duration.round(6),
        "proto": text_column(exchange.proto, episodes.flows),
        "src_port": src_port.astype(np.int64),
        "dst_port": dst_port.astype(np.int64),
        "src_packets": src_packets.astype(np.int64),
        "dst_packets": dst_packets.astype(np.int64),
        "src_bytes": (src_bytes + src_packets * longer_header).astype(np.int64),
        "dst_bytes": (dst_bytes + dst_packets * longer_header).astype(np.int64),
    }


class Tactic(NamedTuple):
    """One pattern of attack traffic or benign traffic.

    Attributes:
        exchange: What each flow holds.
        gap: Seconds from one flow to the next.
        ports: The services that it usually uses.
        any_port: The share of episodes that use some other port.
        port_scan: Whether the port changes with every flow.
        inside: The share of episodes aimed at one of the site's own peers.
        targets: How many addresses the other episodes take in turn. In a staged spoofed flood, how
            many sources share a network.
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


def generate_episodes(
    families: Mapping[str, Family],
    ordinary: Batch,
    *,
    flows: int,
    seed: int,
    own_port_share: float = 0,
) -> Batch:
    """Exactly `flows` canonical flows in time order, each labelled with its family's name.

    Args:
        own_port_share: The share of episodes that use a port which their host really uses.
    """
    rng = np.random.default_rng(seed)
    site = _SiteProfile(ordinary)
    budgets = _apportion(flows, np.array([family.share for family in families.values()]), rng)
    parts = []
    for (label, family), budget in zip(families.items(), budgets, strict=True):
        count = max(budget // family.episode_flows, min(budget, _FEWEST_EPISODES))
        sizes = _apportion(budget, rng.lognormal(0, 0.8, count), rng)
        rows = site.spread(count, rng)
        shares = np.array_split(rng.permutation(count), len(family.tactics))
        for tactic, share in zip(family.tactics, rng.permutation(len(shares)), strict=True):
            part = _generate(
                tactic, site, rows[shares[share]], sizes[shares[share]], own_port_share, rng
            )
            parts.append(part | {"label": text_column(label, len(part["ts"]))})
    return in_time_order(parts)


class _SiteProfile:
    """A site's times, hosts, peers and services, in time order."""

    def __init__(self, ordinary: Batch) -> None:
        timed = np.flatnonzero(np.isfinite(ordinary["ts"]))
        if not len(timed):
            raise InputError("there are no ordinary flows on which to base generated attacks")
        order = timed[np.argsort(ordinary["ts"][timed], kind="stable")]
        self.ts, self.hosts, self.peers = (ordinary[c][order] for c in ("ts", "src_ip", "dst_ip"))
        self.protos, self.ports = ordinary["proto"][order], ordinary["dst_port"][order]
        self.span = self.ts[-1] - self.ts[0]
        self.gap_after = np.diff(self.ts, append=self.ts[-1])
        _, host, flows = np.unique(self.hosts.astype(str), return_inverse=True, return_counts=True)
        # Weighting flows equally would favour the busiest host, and weighting hosts equally would
        # favour one-off sources from the internet. This lies between the two.
        self._weights = np.cumsum(flows[host] ** -0.5)

    def spread(self, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Pick one row from each of `count` successive stretches of the traffic."""
        places = (np.arange(count) + rng.random(count)) / count
        return np.asarray(np.searchsorted(self._weights, places * self._weights[-1]))


def _generate(
    tactic: Tactic,
    site: _SiteProfile,
    rows: NDArray[np.intp],
    sizes: NDArray[np.int64],
    own_port_share: float,
    rng: np.random.Generator,
) -> Batch:
    """Generate one episode for each row, from that row's host and soon after it."""
    episodes = Episodes(sizes, rng)
    hosts, peers = site.hosts[rows], site.peers[rows]
    ipv6 = episodes.each(np.char.find(hosts.astype(str), ":") >= 0)

    start = site.ts[rows] - site.ts[0] + site.gap_after[rows] * rng.random(len(rows))
    gap = np.minimum(episodes.scale(tactic.gap), site.span / episodes.each(sizes))
    jitter = episodes.scale((0.002, 2)) * rng.random(episodes.flows) * (episodes.step > 0)
    # An episode that runs past the end goes on at the start, as one already under way would.
    elapsed = (episodes.each(start) + gap * (episodes.step + jitter)) % (site.span or np.inf)

    def outside(index: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(_OUTSIDE[ipv6.astype(np.intp), index % _OUTSIDE.shape[1]])

    first = episodes.pick(np.arange(_OUTSIDE.shape[1]))
    external = outside(first + episodes.step % episodes.pick(tactic.targets))
    sources = outside(first + 1 + episodes.step) if tactic.spoofed else episodes.each(hosts)
    inside = episodes.uniform((0, 1)) < tactic.inside
    could_reuse_port = (site.protos[rows] == tactic.exchange.proto) & (not tactic.port_scan)
    familiar = episodes.each(could_reuse_port & (rng.random(len(rows)) < own_port_share))
    ports = np.where(familiar, episodes.each(site.ports[rows]), ports_of(tactic, episodes, rng))
    return exchanges(tactic.exchange, episodes, rng, dst_port=ports, ipv6=ipv6) | {
        "ts": (site.ts[0] + elapsed).round(6).clip(site.ts[0], site.ts[-1]),
        "src_ip": sources,
        "dst_ip": np.where(inside, episodes.each(peers), external),
    }


def ports_of(tactic: Tactic, episodes: Episodes, rng: np.random.Generator) -> NDArray[Any]:
    if tactic.port_scan:
        in_turn = 1 + (episodes.scale((1, 6e4)) + episodes.step) % 65535
        shuffled = rng.integers(1, episodes.pick((1024, 10_000, 65_536)))
        return np.where(episodes.pick((True, False, False)), in_turn, shuffled)
    other = np.where(
        episodes.pick((True, False)), episodes.scale((20, 65535)), episodes.uniform((1024, 65535))
    )
    return np.where(episodes.uniform((0, 1)) < tactic.any_port, other, episodes.pick(tactic.ports))


def outside_addresses(networks: NDArray[Any], hosts: NDArray[Any] | int) -> NDArray[Any]:
    """Internet addresses, with each number in a provider of its own. Nothing is sent to them."""
    distinct, places = np.unique(256 * networks.astype(np.int64) + hosts, return_inverse=True)
    pairs = (divmod(number, 256) for number in distinct.tolist())
    texts = np.array([f"{11 + n % 83}.{n % 251}.{n % 241}.{host}" for n, host in pairs], object)
    return np.asarray(texts[places])


def _apportion(total: int, weights: NDArray[Any], rng: np.random.Generator) -> NDArray[np.int64]:
    """Split `total` in rough proportion to the weights, with at least one in each part."""
    return 1 + rng.multinomial(total - len(weights), weights / weights.sum())
