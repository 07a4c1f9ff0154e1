"""Stages scenarios on a site's devices.

Each episode has days of its own, so that it is measured against the device's baseline and not
against another episode.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows.batches import in_time_order, number_keys, text_column
from edge_sdk.flows.layout import BENIGN, Batch
from edge_sdk.synthetic.episodes import (
    Episodes,
    Tactic,
    exchanges,
    outside_addresses,
    ports_of,
)
from edge_sdk.synthetic.scenarios import Scenario, Target

_EPISODE_S = 12 * 86_400.0
_FLOWS_AT_ONCE = 4000  # so that a small gateway has the memory for them
_UNUSED = np.array([f"10.254.{128 + n // 250}.{n % 250 + 1}" for n in range(1000)], object)
_QUERIES = np.array(["x" * length for length in range(254)], object)
_FRAGMENT_SHARE = 0.03
_SHAPE = ("duration", "src_port", "src_packets", "dst_packets", "src_bytes", "dst_bytes")


def stage(
    scenarios: Sequence[Scenario], ordinary: Batch, rng: np.random.Generator, *, newcomers: bool
) -> Iterator[tuple[Scenario, Batch]]:
    """Some episodes of one scenario at a time, in time order, after the flows of `ordinary`.

    Beside the canonical columns, the flows have the number of their `episode`.

    Args:
        ordinary: Flows that local devices opened, with `is_local` for their other end.
        newcomers: Give each episode a device of its own, in place of one of the site's.
    """
    site, first = _Site(ordinary), 0
    for scenario in scenarios:
        parts: list[Batch] = []
        cases = list(product(scenario.tactics, scenario.targets))
        for done, (tactic, target) in enumerate(cases, 1):
            part = _episodes(scenario, tactic, target, site, rng, newcomers=newcomers)
            numbers, episode = first + np.arange(scenario.episodes), part["episode"]
            starts = _EPISODE_S * (1 + numbers) + rng.uniform(0, 86_400, len(numbers))
            part["ts"] += site.end + starts[episode]
            if newcomers:
                own = np.array([f"10.255.{n // 250}.{n % 250 + 1}" for n in numbers], object)
                part["src_ip"] = np.where(part["src_ip"] == "", own[episode], part["src_ip"])
            parts.append(part | {"episode": numbers[episode]})
            first += len(numbers)
            if done == len(cases) or sum(len(each["ts"]) for each in parts) > _FLOWS_AT_ONCE:
                yield scenario, in_time_order(parts)
                parts = []


class _Site:
    """Draws a site's flows so that every device, and every behaviour of it, has its turn."""

    def __init__(self, ordinary: Batch) -> None:
        self.flows, self.end = ordinary, ordinary["ts"].max()
        peers = np.where(ordinary["dst_name"] != "", ordinary["dst_name"], ordinary["is_local"])
        keys = zip(ordinary["src_ip"], ordinary["proto"], ordinary["dst_port"], peers, strict=True)
        self._behaviours = number_keys(keys)
        hosts = number_keys(iter(ordinary["src_ip"]))
        weights = np.bincount(self._behaviours)[self._behaviours] ** -0.75
        self._weights = weights / np.bincount(hosts, weights)[hosts]
        self._any_flow = _cumulative(self._weights)
        self._by_behaviour = self._behaviours.argsort(kind="stable")
        self._ordered = self._behaviours[self._by_behaviour]
        self._protos = {proto: ordinary["proto"] == proto for proto in ("tcp", "udp", "icmp")}
        self._is_named = ordinary["dst_name"] != ""
        addresses = {*ordinary["src_ip"], *ordinary["dst_ip"][ordinary["is_local"]]}
        self.locals = np.array(sorted(addresses), object)

    def draw(
        self, count: int, tactic: Tactic, target: Target, rng: np.random.Generator
    ) -> NDArray[np.intp]:
        """Rows. Where the target is their own service, they suit the tactic if any do."""
        shares = self._any_flow
        if target in ("own", "sibling"):
            suits = self._protos.get(tactic.exchange.proto, np.True_)
            if target == "sibling":
                suits = suits & self._is_named
            elif tactic.ports == (53,):
                suits = suits & (self.flows["dst_port"] == 53)
            if suits.any():
                shares = _cumulative(self._weights * suits)
        return shares.searchsorted(rng.random(count), "right")

    def like(self, rows: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
        """For each row, another of the same behaviour."""
        ordered, wanted = self._ordered, self._behaviours[rows]
        places = rng.integers(ordered.searchsorted(wanted), ordered.searchsorted(wanted, "right"))
        alike: NDArray[Any] = self._by_behaviour[places]
        return alike


def _cumulative(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    sums = weights.cumsum()
    return np.asarray(sums / sums[-1])


def _episodes(
    scenario: Scenario,
    tactic: Tactic,
    target: Target,
    site: _Site,
    rng: np.random.Generator,
    *,
    newcomers: bool,
) -> Batch:
    own, proto = site.flows, tactic.exchange.proto
    fewest, most = np.log(scenario.flows)
    sizes = np.rint(np.exp(rng.uniform(fewest, most, scenario.episodes)))
    episodes = Episodes(sizes.astype(np.int64), rng)
    rows = episodes.each(site.draw(len(sizes), tactic, target, rng))

    if proto == "own":
        alike = site.like(rows, rng)
        flows = {name: own[name][alike] for name in _SHAPE}
        flows["proto"], flows["dst_port"] = own["proto"][rows], own["dst_port"][rows]
    else:
        ports = ports_of(tactic, episodes, rng)
        keeps_port = (own["proto"][rows] == proto) & (not tactic.port_scan)
        if target not in ("own", "sibling"):
            # Attacks hide on the device's own ports, but what is harmless there is not theirs.
            hides = scenario.label in ("beacon", "exfiltration") and tactic.ports != (53,)
            keeps_port &= hides & (episodes.uniform((0, 1)) < 0.4) & (not newcomers)
            keeps_port &= ~np.isin(own["dst_port"][rows], (53, 123))
        ports = np.where(keeps_port, own["dst_port"][rows], ports)
        flows = exchanges(tactic.exchange, episodes, rng, dst_port=ports)

    if scenario.label == BENIGN:
        # Sensors also record the last packets of a connection, in one direction, as a flow.
        for end in "src", "dst":
            is_whole = rng.random(episodes.flows) > _FRAGMENT_SHARE
            for name in f"{end}_packets", f"{end}_bytes":
                flows[name] = flows[name] * is_whole

    gap = np.minimum(episodes.scale(tactic.gap), (_EPISODE_S - 2 * 86_400) / episodes.each(sizes))
    jitter = episodes.scale(scenario.jitter)
    pauses = np.where(
        jitter > 2,
        rng.lognormal(-1, episodes.uniform((0.8, 4))).clip(max=8),
        1 + jitter * (rng.random(episodes.flows) - 0.5),
    )
    elapsed = (gap * pauses).cumsum()
    flows["ts"] = elapsed - elapsed[np.arange(episodes.flows) - episodes.step]
    flows["episode"] = episodes.each(np.arange(len(sizes)))
    flows |= _addresses(scenario, tactic, target, site, rows, episodes, rng, newcomers=newcomers)

    # The query is known where the feed has names. Its length follows from the request's.
    asks = (flows["dst_port"] == 53) & (episodes.uniform((0, 1)) < 0.5)
    lengths = (flows["src_bytes"] // flows["src_packets"].clip(1) - 46).clip(1, 253) * asks
    flows["query"] = _QUERIES[lengths]
    return flows


def _addresses(
    scenario: Scenario,
    tactic: Tactic,
    target: Target,
    site: _Site,
    rows: NDArray[Any],
    episodes: Episodes,
    rng: np.random.Generator,
    *,
    newcomers: bool,
) -> Batch:
    own, count = site.flows, episodes.flows
    hosts = text_column("", count) if newcomers else own["src_ip"][rows]
    turn = episodes.step % episodes.pick(tactic.targets)
    source_network = episodes.step - turn
    turn *= not tactic.spoofed
    first = episodes.uniform((0, 1 << 21)).astype(np.int64)
    # Some sweeps stay within one network, and others hop from each to the next.
    hops = episodes.pick((0, 1, 1)) * turn
    outside = outside_addresses(first + hops, 1 + (turn - hops) % 254)
    neighbours = _UNUSED[(first + turn) % len(_UNUSED)]
    present = site.locals[(first + turn) % len(site.locals)]
    is_present = (turn < len(site.locals)) & (episodes.uniform((0, 1)) < 0.8)
    neighbours = np.where(is_present & (present != hosts), present, neighbours)

    names, named_by = text_column("", count), text_column("", count)
    peers = neighbours if target == "neighbour" else outside
    if target == "own":
        peers, names = own["dst_ip"][rows], own["dst_name"][rows]
    elif target == "moved":
        peers = np.where(own["is_local"][rows], neighbours, outside)
    elif target == "sibling":
        names = np.array(list(map(_sibling, own["dst_name"][rows], first.tolist())), object)
        named_by = text_column("dns", count)
    elif target == "inbound":
        hosts, peers = outside_addresses(first, 1), own["src_ip"][rows]
    elif target == "outside" and scenario.label not in ("scan", "flood"):
        names, named_by = _names(scenario, own["dst_name"][rows], first + turn, episodes, newcomers)
    if tactic.spoofed:
        hosts = outside_addresses(first + 7919 * source_network, 1 + episodes.step % 254)
        local = _UNUSED[episodes.step % len(_UNUSED)]
        hosts = np.where(episodes.uniform((0, 1)) < 0.3, local, hosts)
    return {"src_ip": hosts, "dst_ip": peers, "dst_name": names, "named_by": named_by}


def _names(
    scenario: Scenario,
    known: NDArray[Any],
    numbers: NDArray[Any],
    episodes: Episodes,
    newcomers: bool,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """No name, a new domain, a new name beside a known one, or a known one that is forged."""
    is_attack = scenario.label != BENIGN
    choice = episodes.pick((0, 0, 1, 2, 2, 3) if is_attack else (0, 0, 1, 2))
    if newcomers:
        # A device that keeps calling a dead server which it looked up is merely abandoned.
        choice = choice.clip(max=0 if is_attack else 1)
    names = [
        ("", f"n{n}.example", _sibling(name, n), name)[chosen]
        for chosen, name, n in zip(choice.tolist(), known, numbers.tolist(), strict=True)
    ]
    return np.array(names, object), np.array(["", "dns", "dns", "tls"], object)[choice]


def _sibling(name: str, number: int) -> str:
    return f"n{number}.{name.partition('.')[2] or 'example'}"
