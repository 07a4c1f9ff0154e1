"""Generates benign traffic that any host may send, though a site has not yet seen it.

Without it, a detector learns that everything absent from a short capture is an attack. Like the
attacks, these flows follow from how the protocols work, and are not fitted to any capture.
"""

import numpy as np

from edge_sdk.flows.batches import text_column
from edge_sdk.flows.layout import BENIGN, Batch
from edge_sdk.synthetic.episodes import (
    Episodes,
    Exchange,
    Family,
    Tactic,
    exchanges,
    generate_episodes,
)

_LOOKUP = Exchange(
    "udp", (17, 70), (35, 500), (1, 3), (1e-4, 5), answered=(0.8, 3), variation=(0, 0.3)
)
_LOST_LOOKUP = _LOOKUP._replace(turns=(1, 6), answered=(-1, 0.5))
_NTP = Exchange("udp", (48, 48), (48, 48), answered=(0.3, 3))
_NTP_BURST = _NTP._replace(turns=(1, 10), pause=(1, 64), variation=(0, 0.4))
_DHCP = Exchange("udp", (240, 550), (240, 550), (1, 6), (0.01, 30), answered=(-2, 2))
_ANNOUNCEMENT = Exchange(
    "udp", (20, 500), turns=(1, 30), pause=(0.01, 10), answered=(0, 0), variation=(0, 0.6)
)
_PING = Exchange("icmp", (8, 64), (8, 64), (1, 5), (1, 1), answered=(0.7, 3))
_NOTICE = Exchange("icmp", (8, 550), turns=(1, 5), pause=(0.01, 10), answered=(0, 0))
_FETCH = Exchange(
    "tcp", (100, 1500), (200, 1e5), (1, 6), (0.01, 20), variation=(0.5, 1.5), speed=(1e5, 3e7)
)
_DOWNLOAD = _FETCH._replace(received=(1e4, 3e7), pause=(0.01, 1))
_FAILED_CONNECTION = Exchange("tcp", answered=(0, 0), refused=(-1, 1), tries=(1, 7))
_FAILING_SHARE = 0.005  # with more, a beacon to a dead server begins to score as benign

_DISCOVERY = (137, 138, 547, 1900, 3702, 5353, 5355)
# Unreachable host and port; then IPv6's listener reports, and router and neighbour discovery.
_NOTICES = (1, 3, 3, 130, 133, 134, 135, 136)

_LOOKUPS = (
    Tactic(_LOOKUP, (1e-3, 2), (53,), inside=0.7, targets=(1, 2)),
    Tactic(_LOOKUP, (1, 900), (53,), inside=0.7, targets=(1, 2)),
    Tactic(_LOST_LOOKUP, (1, 300), (53,), inside=0.7, targets=(1, 2)),
)
_TIME_SYNC = (
    Tactic(_NTP, (0.1, 1024), (123,), inside=0.2, targets=(1, 4, 8)),
    Tactic(_NTP_BURST, (0.1, 1024), (123,), inside=0.2, targets=(1, 4, 8)),
)
_HOUSEKEEPING = (
    Tactic(_DHCP, (5, 3600), (67, 67, 68), inside=0.5),
    Tactic(_ANNOUNCEMENT, (0.01, 900), _DISCOVERY, targets=(1, 2)),
    Tactic(_ANNOUNCEMENT, (10, 900), _DISCOVERY),
    Tactic(_PING, (5, 900), inside=0.7),
    Tactic(_NOTICE, (1, 900), _NOTICES, inside=0.5),
)
_WEB = (
    Tactic(_FETCH, (0.01, 30), (80, 443, 443), targets=(1, 2, 5)),
    Tactic(_DOWNLOAD, (0.01, 60), (80, 443), targets=(1, 2, 5)),
)
_ROUTINE = {
    "dns": Family(0.3, 8, _LOOKUPS),
    "ntp": Family(0.2, 12, _TIME_SYNC),
    "housekeeping": Family(0.3, 5, _HOUSEKEEPING),
    "web": Family(0.2, 4, _WEB),
}

_REPORT = Exchange(
    "tcp", (20, 3000), (4, 6000), (1, 8), (0.01, 5), (0.95, 2), tries=(1, 5), variation=(0, 0.8)
)
_SESSION = _REPORT._replace(turns=(5, 500), pause=(0.5, 60))
_QUIC = _FETCH._replace(proto="udp", sent=(1200, 1400))

CLOUD = (80, 443, 443, 443, 993, 1883, 5223, 5228, 8883)
"""The ports on which devices report to their makers."""

# In flow records, a device that reports to its maker can look the same as a beacon.
_REPORTS = (
    Tactic(_REPORT, (1, 3600), CLOUD, inside=0.3, targets=(1, 1, 3)),
    Tactic(_SESSION, (30, 3600), CLOUD, inside=0.3),
)
_BROWSING = (
    Tactic(_FETCH, (0.005, 10), (80, 443, 443), targets=(3, 10, 30)),
    Tactic(_QUIC, (0.05, 60), (443,), targets=(1, 3, 10)),
)
_LOOKALIKES = {"reports": Family(0.6, 25, _REPORTS), "browsing": Family(0.3, 30, _BROWSING)}


def benign_flows(ordinary: Batch, *, flows: int, seed: int, lookalikes: bool = False) -> Batch:
    """Benign flows from the hosts of `ordinary`, as `attack_flows` makes attacks.

    Args:
        lookalikes: Add the benign traffic that is hardest to tell from a beacon.
    """
    families = _ROUTINE | _LOOKALIKES if lookalikes else _ROUTINE
    generated = generate_episodes(families, ordinary, flows=flows, seed=seed)
    return generated | {"label": text_column(BENIGN, flows)}


def failed_connections(ordinary: Batch, rng: np.random.Generator) -> Batch:
    """Failed repeats of a few answered connections, as when a server restarts."""
    (served,) = ((ordinary["proto"] == "tcp") & (ordinary["dst_packets"] > 2)).nonzero()
    rows = served[rng.random(len(served)) < _FAILING_SHARE]
    repeats = {name: ordinary[name][rows] for name in ("ts", "src_ip", "dst_ip", "dst_port")}
    repeats["ts"] = repeats["ts"] + rng.uniform(0, 30, len(rows))
    episodes = Episodes(np.ones(len(rows), np.int64), rng)
    failures = exchanges(_FAILED_CONNECTION, episodes, rng, dst_port=np.zeros(len(rows)))
    return failures | repeats | {"label": text_column(BENIGN, len(rows))}
