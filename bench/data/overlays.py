"""Attacks to lay over one clean device's traffic: real ones, readdressed, and generated ones.

The generated ones are written out here, apart from the scenarios that detectors are trained on.
"""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from edge_sdk.flows.batches import concatenate, select, text_column
from edge_sdk.flows.layout import Batch

_ATTACKER, _DAY_S = "203.0.113.80", 86_400
_REAL_FLOWS, _REAL_SPAN_S = 3000, 6 * 3600


class Peer(NamedTuple):
    address: str
    proto: str
    port: int
    name: str = ""


class Victim(NamedTuple):
    """A device, and the peers among which an attack can hide."""

    address: str
    resolver: Peer
    server: Peer
    neighbour: str

    @classmethod
    def of(cls, address: str, learned: Batch, neighbour: str) -> "Victim":
        own = select(learned, learned["src_ip"] == address)
        names = own.get("dst_name", text_column("", len(own["ts"])))
        peers = Counter(map(Peer, own["dst_ip"], own["proto"], own["dst_port"].tolist(), names))
        ranked = [peer for peer, _ in peers.most_common()]
        resolver = next((each for each in ranked if each.port == 53), Peer(neighbour, "udp", 53))
        servers = [each for each in ranked if each.proto == "tcp"] or ranked
        return cls(address, resolver, max(servers, key=lambda each: bool(each.name)), neighbour)


def _flows(
    victim: Victim,
    rng: np.random.Generator,
    peer: Peer,
    count: int,
    gap: float,
    shape: tuple[float, ...],
    **more: Any,
) -> Batch:
    """`shape` is packets and bytes sent, the same received, and seconds."""
    times = gap * (1 + more.pop("jitter", 0.02) * rng.uniform(-1, 1, count)).cumsum()
    sizes = rng.lognormal(0, 0.05, count) if shape[2] else 1
    texts = {"src_ip": victim.address, "dst_ip": peer.address, "proto": peer.proto}
    texts |= {"dst_name": peer.name, "named_by": "dns" if peer.name else "", "query": ""}
    numbers = {"src_packets": shape[0], "src_bytes": shape[1] * sizes, "dst_port": peer.port}
    numbers |= {"dst_packets": shape[2], "dst_bytes": shape[3] * sizes}
    batch = {name: text_column(text, count) for name, text in texts.items()}
    batch |= {name: np.full(count, value).astype(np.int64) for name, value in numbers.items()}
    batch |= {"ts": times - times[0], "duration": np.full(count, float(shape[4]))}
    batch["src_port"] = rng.integers(32_768, 61_000, count)
    return batch | {
        name: np.resize(np.array(it, batch[name].dtype), count) for name, it in more.items()
    }


def generated_attacks(victim: Victim, rng: np.random.Generator) -> dict[str, Batch]:
    """Each begins at time 0."""
    flows = partial(_flows, victim, rng)
    resolver, server = victim.resolver, victim.server
    syn, web, login = (1, 60, 0, 0, 0), (11, 1500, 9, 4800, 0.5), (24, 3400, 22, 4100, 4)
    outside = Peer(_ATTACKER, "tcp", 443)
    subnet = victim.address.rpartition(".")[0]
    sibling = "sync." + (server.name.partition(".")[2] or "example.net")
    tunnelled = [f"{rng.bytes(30).hex()}.{rng.bytes(30).hex()}.t.example.org" for _ in range(300)]
    return {
        "flood of its resolver": flows(resolver, 3000, 0.002, (1, 70, 1, 120, 0.01)),
        "flood of its server": flows(server, 3000, 0.005, syn),
        "request flood of its server": flows(server, 2000, 0.02, web),
        "DNS tunnel": flows(resolver, 300, 2, (1, 180, 1, 260, 0.05), query=tunnelled),
        "large upload to its server": flows(server, 1, 1, (36_000, 5e7, 18_000, 9e5, 60)),
        "one login to a neighbour": flows(Peer(victim.neighbour, "tcp", 22), 1, 1, login),
        "ten-minute beacon in its cloud": flows(outside._replace(name=sibling), 12, 600, web),
        "jittered six-hourly beacon": flows(outside, 8, _DAY_S / 4, web, jitter=0.3),
        "slow upload": flows(outside, 60, 300, (80, 1e5, 45, 5000, 3)),
        "slow upload to its server": flows(server, 200, 120, (150, 2e5, 80, 6000, 3)),
        "forged SNI": flows(server._replace(address=_ATTACKER), 12, 300, web, named_by="tls"),
        "sweep of its subnet": flows(
            Peer("", "tcp", 23), 250, 0.05, syn, dst_ip=[f"{subnet}.{n}" for n in range(2, 252)]
        ),
        "port scan of a neighbour": flows(
            Peer(victim.neighbour, "tcp", 0), 500, 0.01, (1, 44, 1, 40, 0), dst_port=range(1, 501)
        ),
        "password guessing": flows(Peer(victim.neighbour, "tcp", 23), 60, 3, (12, 600, 10, 700, 2)),
        "remote desktop from the Internet": flows(
            Peer(victim.address, "tcp", 3389), 1, 1, (900, 9e4, 1200, 9e5, 90), src_ip=_ATTACKER
        ),
    }


def quiet_beacon(victim: Victim, rng: np.random.Generator, seconds: float) -> Batch:
    """A small HTTPS request about every half hour, to a name that the device has looked up."""
    peer, web = Peer(_ATTACKER, "tcp", 443, "cdn.example.org"), (11, 1500, 9, 4800, 0.5)
    return _flows(victim, rng, peer, int(seconds // 1800), 1800, web, jitter=0.2)


def shell_sessions(victim: Victim, rng: np.random.Generator) -> Batch:
    """Ten interactive sessions through the device's usual server, well within its envelope."""
    packets, seconds = rng.uniform(150, 400), rng.uniform(60, 240)
    shape = packets, packets * rng.uniform(80, 110), packets, packets * rng.uniform(60, 80), seconds
    return _flows(victim, rng, victim.server, 10, rng.uniform(600, 1800), shape, jitter=0.5)


def readdressed(attack: Batch, victim: Victim) -> Batch:
    """A real attack's first hours from time 0, with the victim in its commonest source's place."""
    attacker = Counter(attack["src_ip"].tolist()).most_common(1)[0][0]
    attack = select(attack, attack["src_ip"] == attacker)
    attack = select(attack, attack["ts"].argsort(kind="stable")[:_REAL_FLOWS])
    times = attack["ts"] - attack["ts"][0]
    moved = attack | {"ts": times, "src_ip": text_column(victim.address, len(times))}
    for name in "src_mac", "dst_mac", "device", "label":
        moved.pop(name, None)
    return select(moved, times < _REAL_SPAN_S)


def overlay(clean: Batch, attack: Batch, start: float) -> Batch:
    """The clean flows up to the attack's end, and the attack's, which have `is_attack` set."""
    attack = attack | {"ts": attack["ts"] + start}
    clean = select(clean, clean["ts"] <= attack["ts"].max())
    parts = [
        {name: column for name, column in part.items() if name != "label"}
        | {"row": np.arange(count := len(part["ts"])), "is_attack": np.full(count, is_attack)}
        for part, is_attack in ((clean, False), (attack, True))
    ]
    merged = concatenate(parts, fill_missing=True)
    return select(merged, (merged["ts"] + merged["duration"]).argsort(kind="stable"))
