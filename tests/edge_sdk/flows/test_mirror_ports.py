"""What mirror ports do to packets: tags, tunnels and copies."""

import random
import socket
import struct

import pytest

from edge_sdk.errors import InputError
from edge_sdk.flows.summary import FeedSummary
from tests.edge_sdk.flows.samples import (
    ACK,
    SYN,
    ethernet,
    ip,
    pcap,
    pick,
    read,
    read_in_blocks,
    tcp,
)

A, B, SWITCH, SENSOR = "10.0.0.1", "10.0.0.2", "10.9.0.1", "10.9.0.2"
FLOW = "ts proto src_ip src_port dst_ip dst_port src_packets dst_packets src_bytes dst_bytes"
TALK = [tcp(A, 40000, B, 445, SYN), tcp(B, 445, A, 40000, SYN | ACK), tcp(A, 40000, B, 445, ACK)]
TALK_FLOW = [(0, "tcp", A, 40000, B, 445, 2, 1, 80, 40)]
OTHER_MACS = bytes.fromhex("0a0000000009 0a0000000008")


def in_udp(port, payload, **options):
    header = struct.pack("!HHH2x", 50000, port, 8 + len(payload))
    return ip(SWITCH, SENSOR, 17, header + payload, **options)


def in_gre(header, payload):
    return ip(SWITCH, SENSOR, 47, bytes.fromhex(header) + payload)


def ipv6(src, dst, proto, body):
    addresses = b"".join(socket.inet_pton(socket.AF_INET6, end) for end in (src, dst))
    return struct.pack("!IHBB", 6 << 28, len(body), proto, 64) + addresses + body


def vxlan(packet):
    return bytes.fromhex("08000000 00000100") + ethernet(packet)


def tagged(tags):
    return lambda packet: ethernet(packet, bytes.fromhex(tags))


TAGS = {
    "VN-Tag": tagged("8926 80010002 0800"),
    "VN-Tag and VLAN": tagged("8926 80010002 8100 0005 0800"),
    "802.1BR": tagged("893f 000000010000 0800"),
    "TrustSec": tagged("8909 010100010005 0800"),
    "HSR": tagged("892f 00340001 0800"),
    "SNAP": tagged("0030 aaaa03000000 0800"),
    "PPPoE": tagged("8864 11000001002a 0021"),
    "FabricPath": lambda p: OTHER_MACS + bytes.fromhex("8903 0060") + ethernet(p),
    "802.1ah": lambda p: OTHER_MACS + bytes.fromhex("88a8 0005 88e7 00000001") + ethernet(p),
}
TUNNELS = {
    "VXLAN": lambda p: in_udp(4789, vxlan(p)),
    "Linux's VXLAN": lambda p: in_udp(8472, vxlan(p)),
    "Geneve": lambda p: in_udp(6081, bytes.fromhex("02006558 00000100") + bytes(8) + ethernet(p)),
    "Geneve with IP": lambda p: in_udp(6081, bytes.fromhex("00000800 00000100") + p),
    "TZSP": lambda p: in_udp(37008, bytes.fromhex("01000001 00 0a0101 01") + ethernet(p)),
    "GRE": lambda p: in_gre("0000 0800", p),
    "GRE with Ethernet": lambda p: in_gre("b000 6558" + "00" * 12, ethernet(p)),
    "ERSPAN I": lambda p: in_gre("0000 88be", ethernet(p)),
    "ERSPAN II": lambda p: in_gre("1000 88be 00000001 1001 0001 00000000", ethernet(p)),
    "ERSPAN III": lambda p: in_gre("1000 22eb 00000001 2001 0001 00000000 00000000", ethernet(p)),
    "ERSPAN III with a subheader and IP": lambda p: in_gre(
        "0000 22eb 2001 0001 00000000 00000801" + "00" * 8, p
    ),
    "VXLAN in ERSPAN": lambda p: in_gre("0000 88be", ethernet(in_udp(4789, vxlan(p)))),
    "VXLAN over IPv6": lambda p: ipv6("fd00::1", "fd00::2", 17, in_udp(4789, vxlan(p))[20:]),
}


@pytest.mark.parametrize("wrap", TAGS.values(), ids=TAGS)
def test_tags_are_read_through(saved, wrap):
    rows, problems = read(saved(pcap(enumerate(map(wrap, TALK)), 1)))
    assert (pick(rows, FLOW), problems) == (TALK_FLOW, [])
    assert pick(rows, "src_mac") == [("02:00:00:00:00:01",)]


@pytest.mark.parametrize("wrap", TUNNELS.values(), ids=TUNNELS)
def test_a_tunnel_gives_the_flows_inside_it_and_is_named_once(saved, wrap):
    rows, (problem,) = read(saved(pcap(enumerate(map(wrap, TALK)))))
    assert pick(rows, FLOW) == TALK_FLOW
    assert "has a tunnel from" in str(problem)


def test_a_scan_in_vxlan_is_the_plain_scan(shared):
    plain, tunnelled = (
        read(shared / f"faults/inputs/scan-{n}.pcap")[0] for n in ("plain", "vxlan")
    )
    assert len(plain) == 60
    assert tunnelled == plain


def test_a_tunnels_fragments_are_no_flow(saved):
    whole = in_udp(4789, vxlan(ip(A, B, 6, TALK[2][20:] + bytes(1460))))[20:]
    first = ip(SWITCH, SENSOR, 17, whole[:1480], fragment=0x2000)
    rest = ip(SWITCH, SENSOR, 17, whole[1480:], fragment=1480 // 8)
    rows, _ = read_in_blocks(pcap(enumerate([first, rest])), 1541)
    assert pick(rows, "src_ip src_packets src_bytes") == [(A, 1, 1500)]


def test_other_traffic_to_a_tunnels_port_stays_a_flow(saved):
    packets = [in_udp(4789, payload) for payload in (b"", b"\xff" * 100, vxlan(b"short"))]
    rows, problems = read(saved(pcap(enumerate(packets))))
    assert (pick(rows, "src_ip dst_port src_packets"), problems) == ([(SWITCH, 4789, 3)], [])


def test_an_unknown_ethertype_is_counted_and_lldp_is_no_problem(saved):
    frames = [ethernet(TALK[0]), ethernet(TALK[1], b"\x99\x99"), ethernet(bytes(40), b"\x88\xcc")]
    rows, (problem,) = read(saved(pcap(enumerate(frames), 1)), summary=(summary := FeedSummary()))
    assert len(rows) == 1
    assert "unknown EtherType 0x9999 (1)" in str(problem)
    assert (summary.packets, summary.not_ip) == (3, 1)
    with pytest.raises(InputError, match=r"holds no flows.*0x9999"):
        read(saved(pcap(enumerate(frames[1:]), 1)))


@pytest.mark.parametrize("block_bytes", [60, 1 << 19])
def test_copies_count_once_across_a_router_and_out_of_order(block_bytes):
    packets = []
    for second, packet in enumerate(TALK):
        routed = packet[:8] + b"\x3f" + packet[9:10] + b"\x12\x34" + packet[12:]
        packets += [
            (second + 0.001, ethernet(packet)),
            (second, OTHER_MACS + b"\x08\0" + routed + b"pad"),
        ]
    rows, _ = read_in_blocks(pcap(packets, 1), block_bytes)
    assert pick(rows, "src_packets dst_packets") == [(2, 1)]


def test_copies_are_counted_and_retransmissions_are_kept(saved):
    times = [0, 0.00002, 0.2, 0.20002]
    rows, (problem,) = read(saved(pcap([(time, TALK[0]) for time in times])))
    assert pick(rows, "src_packets") == [(2,)]
    assert "2 duplicate" in str(problem)


def test_a_flood_of_identical_packets_is_not_taken_for_copies(saved):
    rows, _ = read(saved(pcap([(n / 10_000, TALK[2]) for n in range(1000)])))
    assert pick(rows, "src_packets") == [(997,)]


def test_a_repeated_broadcast_is_a_copy_only_where_unicast_is_copied_too(saved):
    broadcast = b"\xff" * 6 + ethernet(in_udp(47808, b""))[6:]
    frames = [(0, broadcast), (0, broadcast), *[(1, ethernet(TALK[0]))] * 2, *[(2, broadcast)] * 2]
    rows, _ = read(saved(pcap(frames, 1)))
    assert sorted(pick(rows, "proto src_packets")) == [("tcp", 1), ("udp", 3)]


@pytest.mark.parametrize("link_type", [1, 101, 113, 127, 276])
def test_a_malformed_packet_costs_only_itself(saved, link_type):
    draw = random.Random(link_type)
    header = {101: b"", 1: ethernet(b""), 113: bytes(14) + b"\x08\0", 276: b"\x08" + bytes(19)}.get(
        link_type, bytes.fromhex("00000800 00000000 0800" + "00" * 22 + "aaaa03000000 0800")
    )
    extensions = bytes.fromhex("2c00000000000000 3300000100000001 110100000000000000000000")
    inner = [
        in_udp(53, bytes(5) + b"\1" + bytes(6) + b"\1a\0\0\1\0\1"),
        tcp(SWITCH, 1, SENSOR, 2, 2),
    ]
    seeds = [header + wrap(packet) for wrap in TUNNELS.values() for packet in inner]
    seeds += [wrap(inner[0]) for wrap in TAGS.values()] + [ethernet(bytes(28), b"\x08\x06")]
    seeds += [ethernet(ipv6("fd00::1", "fd00::2", 0, extensions + bytes(8)), b"\x86\xdd")]
    packets = []
    for number in range(6000):
        frame = bytearray(draw.choice(seeds))
        for _ in range(draw.randrange(4)):
            frame[draw.randrange(len(frame))] = draw.choice([0, 255, draw.randrange(256)])
        cut = draw.choice([None, draw.randrange(len(frame))])
        sound = header + tcp("172.16.0.1", 1024 + number, "172.16.0.2", 445, SYN)
        packets += [(number / 50, bytes(frame[:cut])), (number / 50, sound)]
    rows, _ = read(saved(pcap(packets, link_type)), on_announcement=lambda _: None)
    sound = [row for row in rows if row["src_ip"] == "172.16.0.1"]
    assert pick(sound, "src_port src_packets src_bytes") == [(1024 + n, 1, 40) for n in range(6000)]
    assert all(min(row["src_bytes"], row["dst_bytes"], row["duration"]) >= 0 for row in rows)
