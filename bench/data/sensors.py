"""Generates attack flows of any size, and writes flows in the formats of real sensors."""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import json

from bench.ward import write_conn_log
from edge_sdk.flows.batches import text_column
from edge_sdk.flows.layout import Batch
from edge_sdk.sinks.formats import utc

_ETHERNET = 14
_COLUMNS = ("ts", "duration", "proto", "src_ip", "src_port", "dst_ip", "dst_port")
_COUNTS = ("src_packets", "src_bytes", "dst_packets", "dst_bytes")


def probes(count: int, start: float, *, gap: float = 1e-3, **columns: Any) -> Batch:
    """Unanswered SYNs to a web server. Each of `columns` is one value, or one per flow."""
    fixed: dict[str, Any] = {"proto": "tcp", "src_ip": "10.20.9.9", "dst_ip": "10.20.0.13"}
    fixed |= {"dst_port": 80, "src_packets": 1, "src_bytes": 44, "dst_packets": 0, "dst_bytes": 0}
    row = np.arange(count)
    batch = {"row": row, "ts": (start + gap * row).round(6), "src_port": 32_768 + row % 28_000}
    fixed |= {"duration": 0.0, "label": "scan"}
    for name, value in (fixed | columns).items():
        is_text = isinstance(value, str)
        batch[name] = text_column(value, count) if is_text else np.resize(value, count)
    return batch


def port_scan(count: int, start: float, **columns: Any) -> Batch:
    return probes(count, start, dst_port=1 + np.arange(count) % 65_535, **columns)


def spoofed_flood(count: int, start: float, *, first_source: int = 0, **columns: Any) -> Batch:
    """A flood in which every flow has a different source address."""
    numbers = range(first_source, first_source + count)
    sources = [f"100.{n >> 16 & 255}.{n >> 8 & 255}.{n & 255}" for n in numbers]
    return probes(
        count, start, gap=1e-4, src_ip=np.array(sources, object), label="flood", **columns
    )


def _rows(batch: Batch) -> Iterator[tuple[Any, ...]]:
    return zip(*(batch[name].tolist() for name in (*_COLUMNS, *_COUNTS)), strict=True)


def write_zeek_json(batch: Batch, path: Path) -> None:
    with path.open("wb") as file:
        for number, row in enumerate(_rows(batch)):
            ts, duration, proto, src, src_port, dst, dst_port, *counts = row
            line = {"ts": ts, "uid": f"C{number:017x}", "id.orig_h": src, "id.orig_p": src_port}
            line |= {"id.resp_h": dst, "id.resp_p": dst_port, "proto": proto, "duration": duration}
            line |= {"orig_bytes": 0, "resp_bytes": 0, "conn_state": "SF", "local_orig": True}
            line |= {"local_resp": True, "missed_bytes": 0, "history": "ShADadFf"}
            names = ("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes")
            file.write(json.encode(line | dict(zip(names, counts, strict=True))) + b"\n")


def write_eve(batch: Batch, path: Path) -> None:
    """Suricata's flow records, which count each packet's Ethernet header too."""
    with path.open("wb") as file:
        for number, row in enumerate(_rows(batch)):
            ts, duration, proto, src, src_port, dst, dst_port, out, sent, back, received = row
            start, end = (f"{utc(time)}+0000" for time in (ts, ts + duration))
            line = {"timestamp": end, "flow_id": number, "in_iface": "eth0", "event_type": "flow"}
            line |= {"src_ip": src, "dest_ip": dst, "proto": proto.upper()}
            if proto == "icmp":
                line |= {"icmp_type": src_port, "icmp_code": dst_port}
            else:
                line |= {"src_port": src_port, "dest_port": dst_port}
            line["flow"] = {
                "pkts_toserver": out,
                "pkts_toclient": back,
                "bytes_toserver": sent + _ETHERNET * out,
                "bytes_toclient": received + _ETHERNET * back,
                "start": start,
                "end": end,
                "age": int(duration),
                "state": "closed",
                "reason": "timeout",
                "alerted": False,
            }
            file.write(json.encode(line) + b"\n")


def write_dns_log(batch: Batch, path: Path) -> None:
    """Zeek's dns.log for the flows that have a `query`, with the ids of `write_conn_log`."""
    fields = "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto trans_id rtt query qclass"
    fields += " qclass_name qtype qtype_name rcode rcode_name AA TC RD RA Z answers TTLs rejected"
    names = ("ts", "src_ip", "src_port", "dst_ip", "query", "answer")
    rows = zip(*(batch[name].tolist() for name in names), strict=True)
    with path.open("w", encoding="utf-8") as log:
        log.write("#separator \\x09\n#path\tdns\n" + "\t".join(["#fields", *fields.split()]) + "\n")
        log.writelines(
            f"{ts:.6f}\tC{number:017x}\t{src}\t{port}\t{dst}\t53\tudp\t{number % 65_536}\t0.001\t"
            f"{query}\t1\tC_INTERNET\t1\tA\t0\tNOERROR\tF\tF\tT\tT\t0\t{answer}\t300.0\tF\n"
            for number, (ts, src, port, dst, query, answer) in enumerate(rows)
            if query
        )


def write_capture(path: Path, packets: int, start: float) -> None:
    """A pcap of twenty-packet TCP connections from 200 hosts, fifty at a time."""
    flags = (0x02, 0x12, *[0x18] * 16, 0x11, 0x11)
    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65_535, 1))
        for number in range(packets):
            connection, step = number // 1000 * 50 + number % 50, number // 50 % 20
            hosts = [bytes([10, 20, 1, 10 + connection % 200]), bytes([10, 20, 0, 13])]
            ports = [32_768 + connection % 28_000, 2575]
            way, payload = 1 - 2 * (step % 2), bytes(200 * (flags[step] == 0x18))
            ip = struct.pack(">BxHxxHBBxx", 0x45, 40 + len(payload), 0x4000, 64, 6)
            tcp = struct.pack(">HH8xBBH4x", *ports[::way], 0x50, flags[step], 65_535)
            frame = bytes(12) + b"\x08\x00" + ip + b"".join(hosts[::way]) + tcp + payload
            seconds, micros = divmod(round(1e6 * start) + 1000 * number, 10**6)
            file.write(struct.pack("<4I", seconds, micros, len(frame), len(frame)) + frame)


WRITERS: dict[str, Callable[[Batch, Path], None]] = {
    "zeek_tsv": write_conn_log,
    "zeek_json": write_zeek_json,
    "suricata_eve": write_eve,
}
