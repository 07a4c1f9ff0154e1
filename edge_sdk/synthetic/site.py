"""Generates the ordinary day of a site of generic devices.

Every site's detector also trains on these, so that it knows kinds of device that the site lacks,
and has devices to learn from even after a short capture.
"""

import numpy as np

from edge_sdk.flows.batches import in_time_order, text_column
from edge_sdk.flows.layout import Batch
from edge_sdk.synthetic import benign
from edge_sdk.synthetic.episodes import Episodes, Exchange, exchanges, outside_addresses

NETWORK = "10.254.0.0/15"
"""Its devices are in the first half, and the devices that scenarios add are in the second."""

_DEVICES, _SPAN_S, _MOST_FLOWS = 48, 86_400.0, 100
LOCAL_PORTS = (104, 443, 445, 1433, 1883, 2575, 8883, 9100, 24105)
_MEDIA = Exchange(
    "udp", (60, 1200), (60, 400), (3, 3000), (0.01, 0.1), (0.2, 1.5), variation=(0.3, 1.2)
)


def generic_site(rng: np.random.Generator) -> Batch:
    """Its flows have names, though some devices never look one up."""
    parts = []
    for number in range(_DEVICES):
        host, vendor = f"10.254.1.{number + 1}", f"vendor{number}.example"
        has_names = rng.random() < 0.65
        calls = [
            _calls(benign.LOOKUP, 53, ["10.254.0.1"], rng),
            _calls(benign.NTP, 123, ["10.254.0.1"] if number % 2 else _servers(6, rng), rng),
        ]
        for server in range(rng.integers(0, 3)):
            port = int(rng.choice(LOCAL_PORTS))
            calls.append(_calls(benign.REPORT, port, [f"10.254.0.{10 + port % 7 + server}"], rng))
        for server in range(rng.integers(0, 4)):
            exchange = (benign.REPORT, benign.SESSION, benign.FETCH)[rng.integers(3)]
            servers = _servers(int(rng.choice((1, 1, 2, 8))), rng)
            name = f"api{server}.{vendor}" if has_names else ""
            calls.append(_calls(exchange, int(rng.choice(benign.CLOUD)), servers, rng, name))
        if rng.random() < 0.2:
            calls.append(_calls(_MEDIA, None, _servers(12, rng), rng))
        parts += [each | {"src_ip": text_column(host, len(each["ts"]))} for each in calls]
    return in_time_order(parts)


def _servers(count: int, rng: np.random.Generator) -> list[str]:
    addresses: list[str] = outside_addresses(rng.integers(1 << 21, size=count), 1).tolist()
    return addresses


def _calls(
    exchange: Exchange,
    port: int | None,
    servers: list[str],
    rng: np.random.Generator,
    name: str = "",
) -> Batch:
    """With no `port`, every flow takes another. Frequent calls are shown for part of the day."""
    gap = np.exp(rng.uniform(np.log(20), np.log(_SPAN_S / 12)))
    episodes = Episodes(np.array([min(int(_SPAN_S / gap), _MOST_FLOWS)]), rng)
    count = episodes.flows
    ports = np.full(count, port) if port else rng.integers(10_000, 60_000, count)
    late = rng.choice((0.01, 0.3, 5)) * rng.random(count)
    return exchanges(exchange, episodes, rng, dst_port=ports) | {
        "ts": (rng.uniform(0, _SPAN_S) + gap * (episodes.step + late)) % _SPAN_S,
        "dst_ip": np.array(servers, object)[episodes.step * len(servers) // count],
        "dst_name": text_column(name, count),
    }
