"""Benign traffic that any host may send, though a site has not yet seen it.

Without it, a detector learns that everything absent from a short capture is an attack. Like the
attacks, these flows follow from how the protocols work, and are not fitted to any capture.
"""

from edge_sdk.synthetic.episodes import (
    Exchange,
    Tactic,
)

LOOKUP = Exchange(
    "udp", (17, 70), (35, 500), (1, 3), (1e-4, 5), answered=(0.8, 3), variation=(0, 0.3)
)
LOST_LOOKUP = LOOKUP._replace(turns=(1, 6), answered=(-1, 0.5))
LONG_LOOKUP = LOOKUP._replace(sent=(70, 130))
NTP = Exchange("udp", (48, 48), (48, 48), answered=(0.3, 3))
_NTP_BURST = NTP._replace(turns=(1, 10), pause=(1, 64), variation=(0, 0.4))
_DHCP = Exchange("udp", (240, 550), (240, 550), (1, 6), (0.01, 30), answered=(-2, 2))
_ANNOUNCEMENT = Exchange(
    "udp", (20, 500), turns=(1, 30), pause=(0.01, 10), answered=(0, 0), variation=(0, 0.6)
)
PING = Exchange("icmp", (8, 64), (8, 64), (1, 5), (1, 1), answered=(0.7, 3))
_NOTICE = Exchange("icmp", (8, 550), turns=(1, 5), pause=(0.01, 10), answered=(0, 0))
FETCH = Exchange(
    "tcp", (100, 1500), (200, 1e5), (1, 6), (0.01, 20), variation=(0.5, 1.5), speed=(1e5, 3e7)
)
_DOWNLOAD = FETCH._replace(received=(1e4, 3e7), pause=(0.01, 1))
FAILED_CONNECTION = Exchange("tcp", answered=(0, 0), refused=(-1, 1), tries=(1, 7))

_DISCOVERY = (137, 138, 547, 1900, 3702, 5353, 5355)
# Unreachable host and port; then IPv6's listener reports, and router and neighbour discovery.
_NOTICES = (1, 3, 3, 130, 133, 134, 135, 136)

LOOKUPS = (
    Tactic(LOOKUP, (1e-3, 2), (53,), inside=0.7, targets=(1, 2)),
    Tactic(LOOKUP, (1, 900), (53,), inside=0.7, targets=(1, 2)),
    Tactic(LOST_LOOKUP, (1, 300), (53,), inside=0.7, targets=(1, 2)),
)
_TIME_SYNC = (
    Tactic(NTP, (0.1, 1024), (123,), inside=0.2, targets=(1, 4, 8)),
    Tactic(_NTP_BURST, (0.1, 1024), (123,), inside=0.2, targets=(1, 4, 8)),
)
_HOUSEKEEPING = (
    Tactic(_DHCP, (5, 3600), (67, 67, 68), inside=0.5),
    Tactic(_ANNOUNCEMENT, (0.01, 900), _DISCOVERY, targets=(1, 2)),
    Tactic(_ANNOUNCEMENT, (10, 900), _DISCOVERY),
    Tactic(PING, (5, 900), inside=0.7),
    Tactic(_NOTICE, (1, 900), _NOTICES, inside=0.5),
)
WEB = (
    Tactic(FETCH, (0.01, 30), (80, 443, 443), targets=(1, 2, 5)),
    Tactic(_DOWNLOAD, (0.01, 60), (80, 443), targets=(1, 2, 5)),
)
ROUTINE = (*LOOKUPS, *_TIME_SYNC, *_HOUSEKEEPING)

REPORT = Exchange(
    "tcp", (20, 3000), (4, 6000), (1, 8), (0.01, 5), (0.95, 2), tries=(1, 5), variation=(0, 0.8)
)
SESSION = REPORT._replace(turns=(5, 500), pause=(0.5, 60))
_QUIC = FETCH._replace(proto="udp", sent=(1200, 1400))

CLOUD = (80, 443, 443, 443, 993, 1883, 5223, 5228, 8883)
"""The ports on which devices report to their makers."""

# In flow records, a device that reports to its maker can look the same as a beacon.
REPORTS = (
    Tactic(REPORT, (1, 3600), CLOUD, inside=0.3, targets=(1, 1, 3)),
    Tactic(SESSION, (30, 3600), CLOUD, inside=0.3),
)
BROWSING = (
    Tactic(FETCH, (0.005, 10), (80, 443, 443), targets=(3, 10, 30)),
    Tactic(_QUIC, (0.05, 60), (443,), targets=(1, 3, 10)),
)
