"""Generates a synthetic hospital ward's flows, with attacks, and writes them as a Zeek log.

The ward shows the product at work without any data. Scores on it say nothing about how well a
detector does on a real network.
"""

import itertools
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge_sdk.errors import InputError
from edge_sdk.flows.batches import in_time_order, select, text_column
from edge_sdk.flows.layout import BENIGN, Batch
from edge_sdk.synthetic.attacks import attack_flows
from edge_sdk.synthetic.episodes import Episodes, Exchange, exchanges
from edge_sdk.text import format_utc

START = datetime(2026, 3, 2, 6, tzinfo=timezone.utc).timestamp()
_ATTACK_SHARE = 0.2
_MIN_FLOWS = 1000

WARD_BUNDLE = Path(__file__).with_name("ward.fwb")
"""Learned from the synthetic ward. It is for timing, and protects no real network.

`bench.benchmarks.pipeline.learn_model(WARD_BUNDLE)` writes it again.
"""


def _hosts(subnet: int, count: int) -> tuple[str, ...]:
    return tuple(f"10.20.{subnet}.{10 + host}" for host in range(count))


_PUMPS = _hosts(1, 24)
_MONITORS = _hosts(2, 12)
_IMAGING = _hosts(3, 1)
_WORKSTATIONS = _hosts(4, 3)
_DEVICES = _PUMPS + _MONITORS + _IMAGING
_DNS, _NTP, _BROKER, _RECORDS, _ARCHIVE, _PUMP_SERVER, _INVENTORY, _BACKUP, _RETIRED = (
    (server,) for server in _hosts(0, 9)
)
_VENDOR = ("203.0.113.40",)

_KINDS = {"infusion pump": _PUMPS, "monitor": _MONITORS, "scanner": _IMAGING, "desk": _WORKSTATIONS}
DEVICE_NAMES = {
    address: f"{kind} {n}" for kind, hosts in _KINDS.items() for n, address in enumerate(hosts, 1)
}
_SERVERS = {"DNS server": _DNS, "time server": _NTP, "MQTT broker": _BROKER, "records": _RECORDS}
_SERVERS |= {"image archive": _ARCHIVE, "pump server": _PUMP_SERVER, "inventory": _INVENTORY}
SERVER_NAMES = {address: name for name, (address,) in (_SERVERS | {"backup": _BACKUP}).items()}


class _Pattern(NamedTuple):
    """Each client calls the servers in turn, `burst` calls at a time, once in `period` seconds.

    A call is late by up to `drift` periods. A timer has a drift near 0, and a person of several.
    """

    clients: tuple[str, ...]
    servers: tuple[str, ...]
    port: int
    exchange: Exchange
    period: float
    drift: float = 0.01
    burst: int = 1


_LOOKUP = Exchange("udp", (30, 48), (60, 140), answered=(0.98, 1), variation=(0.1, 0.2))
_CLOCK = Exchange("udp", (48, 48), (48, 48), answered=(0.97, 1))
_TELEMETRY = Exchange(
    "tcp", (140, 220), (4, 6), (3, 4), (0.01, 0.05), (0.99, 1), tries=(3, 3), variation=(0.05, 0.1)
)
_HL7 = _TELEMETRY._replace(sent=(900, 1600), received=(110, 140), turns=(1, 2))
_TLS = Exchange("tcp", (300, 600), (1200, 2500), (3, 5), (0.02, 0.2), variation=(0.1, 0.3))
_CHARTING = _TLS._replace(received=(4e3, 2e4), turns=(4, 10), pause=(0.5, 4), variation=(0.7, 0.9))
_WORKLIST = Exchange("tcp", (250, 400), (600, 2000), (3, 3), variation=(0.2, 0.4))
_STUDY = Exchange("tcp", (5e5, 6e5), (150, 200), (30, 60), variation=(0.5, 0.7), speed=(2e7, 6e7))
_BULK = Exchange("tcp", (600, 900), (8e6, 4e7), variation=(0.2, 0.5), speed=(1e6, 1e7))
_POLL = Exchange("udp", (45, 90), (90, 300), (1, 3), answered=(0.9, 0.95), variation=(0.1, 0.2))
_PING = Exchange("icmp", (56, 56), (56, 56), answered=(0.9, 0.95))
_SHELL = Exchange("tcp", (60, 200), (200, 900), (10, 80), (0.5, 3), variation=(0.8, 1))

_PATTERNS = (
    _Pattern(_PUMPS, _BROKER, 8883, _TELEMETRY, 60),
    _Pattern(_PUMPS, _PUMP_SERVER, 443, _TLS, 900, drift=0.1),  # the drug library
    _Pattern(_MONITORS, _RECORDS, 2575, _HL7, 30),
    _Pattern(_MONITORS, _BROKER, 1883, _TELEMETRY, 240, drift=6),  # alarms
    _Pattern(_PUMP_SERVER, _RECORDS, 2575, _HL7, 45, drift=4),
    _Pattern(_IMAGING, _ARCHIVE, 104, _WORKLIST, 120),
    _Pattern(_IMAGING, _ARCHIVE, 11112, _STUDY, 900, drift=4, burst=3),
    _Pattern(_WORKSTATIONS, _RECORDS, 443, _CHARTING, 90, drift=8, burst=3),
    _Pattern(_WORKSTATIONS, _ARCHIVE, 443, _BULK, 1500, drift=4),
    _Pattern(_DEVICES, _DNS, 53, _LOOKUP, 300, drift=0.3),
    _Pattern(_WORKSTATIONS, _DNS, 53, _LOOKUP, 100, drift=8, burst=2),
    _Pattern(_DEVICES + _WORKSTATIONS, _NTP, 123, _CLOCK, 1024),
    # These are benign, but resemble attacks.
    _Pattern(_INVENTORY, _DEVICES, 161, _POLL, 3600, burst=len(_DEVICES)),
    _Pattern(_INVENTORY, _DEVICES, 0, _PING, 2700, burst=len(_DEVICES)),
    _Pattern(_MONITORS[:1], _RETIRED, 2575, _HL7._replace(answered=(0, 0)), 300),
    _Pattern(_IMAGING, _VENDOR, 443, _TLS, 600),
    _Pattern(_PUMPS, _VENDOR, 443, _BULK, 86_400, drift=1),  # firmware
    _Pattern(_RECORDS + _ARCHIVE, _BACKUP, 22, _STUDY._replace(turns=(300, 900)), 7200),
    _Pattern(_WORKSTATIONS[:1], _PUMP_SERVER, 22, _SHELL, 5400, drift=3, burst=3),
)


def ward_flows(flows: int = 40_000, seed: int = 0) -> Batch:
    """Exactly `flows` labelled canonical flows, in time order. More flows span more time.

    Raises:
        InputError: `flows` is too few to spread every class over the span.
    """
    if flows < _MIN_FLOWS:
        raise InputError(f"the synthetic ward needs at least {_MIN_FLOWS} flows, got {flows}")
    rng = np.random.default_rng(seed)
    attacks = round(flows * _ATTACK_SHARE)
    rate = sum(len(pattern.clients) * pattern.burst / pattern.period for pattern in _PATTERNS)
    seconds = 1.1 * (flows - attacks) / rate + 600  # the surplus is cut off below
    generated = in_time_order([_generate(pattern, seconds, rng) for pattern in _PATTERNS])
    first = np.searchsorted(generated["ts"], START)
    ordinary = select(generated, slice(first, first + flows - attacks))
    return with_attacks(ordinary, flows=attacks, seed=int(rng.integers(2**32)))


def named_site(devices: int, flows: int, seed: int = 0) -> Batch:
    """Ordinary flows of many devices, of which one in five looks up a server of its vendor's.

    A look-up has its `query` and the `answer`, which the device's next flow goes to.
    """
    rng = np.random.default_rng(seed)
    hosts = tuple(f"10.20.{1 + n // 250}.{1 + n % 250}" for n in range(devices))
    servers = [tuple(f"203.0.{vendor}.{n}" for n in (10, 11, 12)) for vendor in range(20)]
    patterns = [
        _Pattern(hosts, _BROKER, 8883, _TELEMETRY, 150),
        _Pattern(hosts, _RECORDS, 2575, _HL7, 300),
    ]
    patterns += [
        _Pattern(hosts[n :: len(servers)], own, 443, _TLS, 300) for n, own in enumerate(servers)
    ]
    seconds = 60 * flows / devices + 300
    calls = in_time_order([_generate(each, seconds, rng) for each in patterns if each.clients])
    cloud = select(calls, calls["dst_port"] == 443)
    count, blank = len(cloud["ts"]), text_column("", len(calls["ts"]))
    names = {
        at: f"api{n}.vendor{v}.example" for v, own in enumerate(servers) for n, at in enumerate(own)
    }
    look_ups = exchanges(
        _LOOKUP, Episodes(np.array([count]), rng), rng, dst_port=np.full(count, 53)
    ) | {
        "ts": cloud["ts"] - 0.05,
        "src_ip": cloud["src_ip"],
        "dst_ip": text_column(_DNS[0], count),
        "query": np.array([names[address] for address in cloud["dst_ip"]], object),
        "answer": cloud["dst_ip"],
    }
    site = in_time_order([calls | {"query": blank, "answer": blank}, look_ups])
    return select(site | {"label": text_column(BENIGN, len(site["ts"]))}, slice(flows))


def ward_hours(seed: int = 0) -> Iterator[Batch]:
    """The ward without attacks, an hour at a time from `START`, for ever. Its weeks repeat."""
    rng, hours = np.random.default_rng(seed), 7 * 24
    week = in_time_order([_generate(pattern, 3600 * hours, rng) for pattern in _PATTERNS])
    edges = np.searchsorted(week["ts"], START + 3600 * np.arange(hours + 1))
    for hour in itertools.count():
        at = hour % hours
        flows = select(week, slice(edges[at], edges[at + 1]))
        yield flows | {"ts": flows["ts"] + 3600 * (hour - at)}


def large_site(devices: int, hour: int) -> Batch:
    """An hour in which each of that many further devices reports to the broker once."""
    rng = np.random.default_rng(hour)
    episodes = Episodes(np.array([devices]), rng)
    addresses = [f"10.30.{n // 250}.{1 + n % 250}" for n in range(devices)]
    return exchanges(_TELEMETRY, episodes, rng, dst_port=np.full(devices, 8883)) | {
        "ts": START + 3600 * (hour + np.arange(devices) / devices),
        "src_ip": np.array(addresses, object),
        "dst_ip": text_column(_BROKER[0], devices),
    }


def _generate(pattern: _Pattern, seconds: float, rng: np.random.Generator) -> Batch:
    # Begin before the first flow, so that late calls are as common at first as later on.
    early = int(pattern.drift) + 1
    periods = early + int(seconds / pattern.period) + 1
    clients = len(pattern.clients)
    episodes = Episodes(np.full(clients, periods * pattern.burst), rng)
    period, call = np.divmod(episodes.step, pattern.burst)
    late = rng.uniform(0, pattern.drift, clients * periods).repeat(pattern.burst)
    due = pattern.period * (period - early + episodes.uniform((0, 1)) + late)
    return exchanges(pattern.exchange, episodes, rng, dst_port=np.full(len(due), pattern.port)) | {
        "ts": (START + due + 0.3 * (call + rng.random(episodes.flows))).round(6),
        "src_ip": episodes.each(np.array(pattern.clients, dtype=object)),
        "dst_ip": np.array(pattern.servers, dtype=object)[episodes.step % len(pattern.servers)],
    }


_ZEEK_TYPES = {
    "ts": "time",
    "uid": "string",
    "id.orig_h": "addr",
    "id.orig_p": "port",
    "id.resp_h": "addr",
    "id.resp_p": "port",
    "proto": "enum",
    "service": "string",
    "duration": "interval",
    "orig_bytes": "count",
    "resp_bytes": "count",
    "conn_state": "string",
    "local_orig": "bool",
    "local_resp": "bool",
    "missed_bytes": "count",
    "history": "string",
    "orig_pkts": "count",
    "orig_ip_bytes": "count",
    "resp_pkts": "count",
    "resp_ip_bytes": "count",
    "tunnel_parents": "set[string]",
    "label": "string",
    "detailed-label": "string",
}
_ZEEK_SERVICES = {22: "ssh", 53: "dns", 80: "http", 123: "ntp", 161: "snmp", 443: "ssl"}
_ZEEK_SERVICES |= {1883: "mqtt", 8883: "ssl"}
_ROW_COLUMNS = (
    *("ts", "src_ip", "src_port", "dst_ip", "dst_port", "proto", "duration"),
    *("src_packets", "src_bytes", "dst_packets", "dst_bytes", "label"),
)


def write_conn_log(batch: Batch, path: Path | str) -> None:
    """Write labelled canonical flows as Zeek's tab-separated conn.log, labelled as IoT-23's is.

    Canonical flows do not hold the service, state, history or payload sizes, so those are
    inferred from the port and the counts.
    """
    opened, closed = (
        format_utc(ts, "%Y-%m-%d-%H-%M-%S")
        for ts in (batch["ts"][[0, -1]] if len(batch["ts"]) else (START, START))
    )
    rows = zip(*(batch[name].tolist() for name in _ROW_COLUMNS), strict=True)
    with Path(path).open("w", encoding="utf-8", newline="\n") as log:
        log.write("#separator \\x09\n#set_separator\t,\n#empty_field\t(empty)\n#unset_field\t-\n")
        log.write(f"#path\tconn\n#open\t{opened}\n")
        log.write("\t".join(["#fields", *_ZEEK_TYPES]) + "\n")
        log.write("\t".join(["#types", *_ZEEK_TYPES.values()]) + "\n")
        log.writelines(_conn_line(number, row) for number, row in enumerate(rows))
        log.write(f"#close\t{closed}\n")


def write_ward(folder: Path, seed: int = 0) -> Path:
    """Write a ward of the default size as conn.log in `folder`, and return the file's path."""
    folder.mkdir(parents=True, exist_ok=True)
    write_conn_log(ward_flows(seed=seed), path := folder / "conn.log")
    return path


def _conn_line(number: int, row: tuple[Any, ...]) -> str:
    ts, src, src_port, dst, dst_port, proto, duration, out, out_bytes, back, back_bytes, label = row
    state, history = _conn_state(proto, out, back)
    header = 52 if proto == "tcp" else 28
    carried = proto != "tcp" or state == "SF"
    sent = max(out_bytes - header * out, 0) if carried else 0
    received = max(back_bytes - header * back, 0) if carried else 0
    service = _ZEEK_SERVICES.get(dst_port, "-") if sent else "-"
    # Zeek leaves all three unset where a connection took no time.
    measured = f"{duration:.6f}\t{sent}\t{received}" if duration else "-\t-\t-"
    verdict = "Benign\t-" if label == BENIGN else f"Malicious\t{label}"
    return (
        f"{ts:.6f}\tC{number:017x}\t{src}\t{src_port}\t{dst}\t{dst_port}\t{proto}\t{service}\t"
        f"{measured}\t{state}\t-\t-\t0\t{history}\t{out}\t{out_bytes}\t{back}\t{back_bytes}\t-\t"
        f"{verdict}\n"
    )


def _conn_state(proto: str, out: int, back: int) -> tuple[str, str]:
    """Zeek's `conn_state` and `history` for a flow with these packet counts."""
    if proto == "icmp":
        return "OTH", "-"
    if proto == "udp":
        return ("SF", "Dd") if back else ("S0", "D")
    if back == 0:
        return "S0", "S"
    if back == 1:
        return ("REJ", "Sr") if out == 1 else ("RSTO", "ShR" if out == 2 else "ShAR")
    return "SF", "ShAFf" if out + back <= 7 else "ShADadFf"


def with_attacks(ordinary: Batch, *, flows: int, seed: int = 0) -> Batch:
    """Merge `attack_flows` into the traffic, in time order, and label all the rest benign.

    The attacks become part of their hosts' context. To train on more attack flows than there are
    ordinary ones, call this several times with different seeds rather than crowd one timeline.
    """
    benign = ordinary | {"label": text_column(BENIGN, len(ordinary["ts"]))}
    return in_time_order([benign, attack_flows(ordinary, flows=flows, seed=seed)])
