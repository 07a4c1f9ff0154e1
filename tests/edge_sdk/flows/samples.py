"""Synthetic logs and captures."""

import socket
import struct

from edge_sdk.flows import FLOWS, read_flows
from edge_sdk.flows._capture_files import flows_of, read_frames
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import Tally

ZEEK_FIELDS = (
    "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto duration "
    "orig_pkts orig_ip_bytes resp_pkts resp_ip_bytes"
).replace(" ", "\t")
ZEEK_HEADER = f"#separator \\x09\n#path\tconn\n#fields\t{ZEEK_FIELDS}\n"
FIN, SYN, RST, ACK = 1, 2, 4, 16


def zeek_rows(numbers):
    """One flow for each number, which is its `src_bytes`."""
    return "".join(
        f"{1700000000 + n}.5\tC{n}\t10.0.0.1\t40000\t10.0.0.2\t2575\ttcp\t0.25\t3\t{n}\t2\t1200\n"
        for n in numbers
    )


def rows_of(batches):
    return [
        dict(zip(batch, values, strict=True))
        for batch in batches
        for values in zip(*(column.tolist() for column in batch.values()), strict=True)
    ]


def read(path, layout=FLOWS, **options):
    """A file's rows as dicts, and the problems reported."""
    problems = []
    return rows_of(read_flows(path, layout, on_problem=problems.append, **options)), problems


def read_in_blocks(capture, size):
    """As `read`, for a capture that arrives through a pipe, `size` bytes at a time."""
    problems = []
    tally = Tally("pipe", problems.append, record="packet", place="packet")
    blocks = (capture[at : at + size] for at in range(0, len(capture), size))
    return rows_of(flows_of(read_frames(blocks, tally), tally, PayloadReader())), problems


def pick(rows, names):
    return [tuple(row[name] for name in names.split()) for row in rows]


def ip(src, dst, proto, body, *, fragment=0):
    addresses = socket.inet_aton(src) + socket.inet_aton(dst)
    return struct.pack("!BxHHHxB2x8s", 0x45, 20 + len(body), 7, fragment, proto, addresses) + body


def tcp(src, sport, dst, dport, flags):
    return ip(src, dst, 6, struct.pack("!HH8xBB6x", sport, dport, 0x50, flags))


def udp(src, sport, dst, dport, **options):
    return ip(src, dst, 17, struct.pack("!HH4x", sport, dport), **options)


def ethernet(packet, kind=b"\x08\x00"):
    return bytes.fromhex("020000000002 020000000001") + kind + packet


def pcap(packets, link_type=101):
    """From (time, frame) pairs; raw IP unless told otherwise."""
    records = [
        struct.pack("<IIII", int(time), round(time % 1 * 1e6), len(frame), len(frame)) + frame
        for time, frame in packets
    ]
    return struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, link_type) + b"".join(records)


def pcapng(packets, link_types=(101,), order="<"):
    """From (interface, nanoseconds, frame) triples."""

    def block(kind, body):
        body += bytes(-len(body) % 4)
        size = struct.pack(f"{order}I", len(body) + 12)
        return struct.pack(f"{order}I", kind) + size + body + size

    return b"".join(
        [block(0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1))]
        + [block(1, struct.pack(f"{order}H6xHHB3x4x", link, 9, 1, 9)) for link in link_types]
        + [
            block(6, struct.pack(f"{order}5I", at, *divmod(ns, 2**32), len(p), len(p)) + p)
            for at, ns, p in packets
        ]
    )
