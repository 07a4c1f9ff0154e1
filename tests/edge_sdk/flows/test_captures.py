import gzip
import json
import struct

import pytest

from edge_sdk.errors import InputError
from edge_sdk.flows.limits import MAX_OPEN_FLOWS
from tests.edge_sdk.flows.samples import (
    ACK,
    FIN,
    RST,
    SYN,
    ethernet,
    ip,
    pcap,
    pcapng,
    pick,
    read,
    read_in_blocks,
    tcp,
    udp,
)

A, B = "10.0.0.1", "10.0.0.2"
FLOW = "proto src_ip src_port dst_ip dst_port src_packets dst_packets src_bytes dst_bytes"
PAIRS = [
    "dhcp", "http-post-large", "mixed-vlan-mpls", "mpls-in-vlan", "multi-interface", "q-in-q",
    "radiotap", "wikipedia",
]  # fmt: skip


def out(flags):
    return tcp(A, 40000, B, 9000, flags)


def back(flags):
    return tcp(B, 9000, A, 40000, flags)


@pytest.mark.parametrize("name", PAIRS)
def test_flows_match_zeeks(shared, name):
    folder = shared / "sensors/pcap-with-zeek"
    (capture,) = folder.glob(f"{name}.pcap*")
    ours, problems = read(capture)
    zeek, _ = read(folder / f"{name}.conn.log")
    assert sorted(pick(ours, FLOW)) == sorted(pick(zeek, FLOW))
    assert not problems


def test_times_and_macs_match_zeeks(shared):
    folder = shared / "sensors/pcap-with-zeek"
    ours, zeek = (
        sorted(pick(read(folder / name)[0], "ts duration src_mac"))
        for name in ("wikipedia.pcap", "wikipedia.2020-realts.conn.log")
    )
    for flow, expected in zip(ours, zeek, strict=True):
        assert flow[:2] == pytest.approx(expected[:2], abs=2e-6, rel=0)
        assert flow[2] == expected[2]


def test_a_connection_held_for_an_hour_is_reported_every_minute(saved):
    packets = [(0, out(SYN)), (0.1, back(SYN | ACK))]
    packets += [(second, back(ACK)) for second in range(1, 3600)]
    rows, _ = read(saved(pcap(packets)))
    assert pick(rows, "ts src_ip") == [(minute * 60, A) for minute in range(60)]
    assert sum(row["src_packets"] + row["dst_packets"] for row in rows) == len(packets)


def test_a_port_used_again_is_a_new_flow(saved):
    talk = [out(SYN), back(SYN | ACK), out(FIN | ACK), back(FIN | ACK), out(ACK)]
    rows, _ = read(saved(pcap([(n / 10, packet) for n, packet in enumerate(talk * 2)])))
    assert pick(rows, "ts duration src_packets dst_packets") == [(0, 0.3, 3, 2), (0.5, 0.3, 3, 2)]


@pytest.mark.parametrize(
    ("packets", "source"),
    [
        ([back(SYN | ACK), out(ACK)], A),
        ([back(SYN | ACK), out(RST)], B),
        ([tcp(B, 2575, A, 40000, ACK)], A),
        ([tcp(B, 80, A, 40000, SYN)], B),
        ([tcp(B, 80, A, 8080, ACK)], A),
        ([tcp(B, 8080, A, 80, ACK)], B),
        ([udp(B, 53, A, 40000)], A),
        ([udp(B, 123, A, 123)], B),
    ],
)
def test_direction_follows_zeeks_rules(saved, packets, source):
    rows, _ = read(saved(pcap(enumerate(packets))))
    assert pick(rows, "src_ip") == [(source,)]


def test_a_ping_and_its_reply_are_one_flow(saved):
    packets = [ip(A, B, 1, b"\x08\0"), ip(B, A, 1, b"\0\0"), ip(A, B, 1, b"\x03\x04")]
    rows, _ = read(saved(pcap(enumerate(packets))))
    assert pick(rows, "src_port dst_port dst_packets") == [(8, 0, 1), (3, 4, 0)]


@pytest.mark.parametrize(
    ("packets", "ended"),
    [
        ([out(SYN), out(SYN)], "unanswered"),
        ([out(SYN), back(RST | ACK)], "refused"),
        ([out(SYN), back(SYN | ACK), out(ACK)], "open"),
        ([out(SYN), back(SYN | ACK), out(FIN | ACK)], "open"),
        ([out(SYN), back(SYN | ACK), back(RST)], "reset"),
        ([out(SYN), back(SYN | ACK), out(FIN | ACK), back(FIN | ACK), out(RST)], "closed"),
    ],
)
def test_a_connection_says_how_it_ended(saved, packets, ended):
    rows, _ = read(saved(pcap(enumerate(packets))))
    assert pick(rows, "ended") == [(ended,)]


def test_a_reversed_flow_has_its_macs_reversed(saved):
    rows, _ = read(saved(pcap([(0, ethernet(udp(B, 53, A, 40000)))], 1)))
    assert pick(rows, "src_ip src_mac dst_mac") == [(A, "02:00:00:00:00:02", "02:00:00:00:00:01")]


def test_a_request_at_the_end_of_a_minute_stays_with_its_reply(saved):
    packets = [(0, out(ACK)), (0.1, back(ACK)), (59.95, out(ACK)), (60.05, back(ACK))]
    rows, _ = read(saved(pcap(packets)))
    assert pick(rows, "ts src_packets dst_packets") == [(0, 1, 1), (59.95, 1, 1)]


@pytest.mark.parametrize("wrong", [0, 4_102_444_800, 1_700_000_500])
@pytest.mark.parametrize("run", [1, 3])
@pytest.mark.parametrize("block_bytes", [100, 1 << 19])
def test_a_wrong_time_affects_no_other_packet(saved, wrong, run, block_bytes):
    packets = [(1_700_000_000 + n, (out, back)[n % 2](ACK)) for n in range(30)]
    packets[15:15] = [(wrong, udp(A, port, B, 6000)) for port in range(run)]
    rows, problems = read_in_blocks(pcap(packets), block_bytes)
    assert pick(rows, "proto ts duration") == [
        ("tcp", 1_700_000_000, 29),
        *[("udp", 1_700_000_014, 0)] * run,
    ]
    assert [f"gave {run} packet" in str(problem) for problem in problems] == [True]


def test_flows_do_not_depend_on_where_blocks_end(shared):
    data = gzip.decompress((shared / "field/lsif/learn/2019-07-02.pcap.gz").read_bytes())[:600_000]
    whole, _ = read_in_blocks(data, len(data))
    fields = f"ts duration {FLOW} src_mac"
    assert len(whole) > 1000
    assert pick(read_in_blocks(data, 4001)[0], fields) == pick(whole, fields)


def test_a_capture_of_a_capture_is_not_mistaken_for_its_records(saved):
    inner = pcap([(1_700_000_000, out(ACK))] * 5)[24:]
    carrier = ip(A, B, 17, struct.pack("!HH4x", 5000, 6000) + inner)
    packets = [(1_700_000_000 + n, carrier) for n in range(4)]
    rows, problems = read(saved(pcap(packets)))
    assert (pick(rows, "proto src_packets"), problems) == ([("udp", 4)], [])


def test_pcapng_sections_may_differ_in_byte_order_and_interfaces(saved):
    first = pcapng([(0, 10**9, out(SYN))], (101,), "<")
    second = pcapng([(1, 2 * 10**9, ethernet(back(SYN | ACK)))], (101, 1), ">")
    rows, problems = read(saved(first + second))
    assert (pick(rows, "duration src_packets dst_packets"), problems) == ([(1, 1, 1)], [])


def test_slices_are_one_stream_whatever_their_names(tmp_path, saved):
    packets = [(1_700_000_000 + 7 * n, (out, back)[n % 2](ACK)) for n in range(36)]
    (folder := tmp_path / "slices").mkdir()
    # tcpdump -C numbers all but the first, and with -W it starts again.
    for at, name in enumerate(
        ["cap.pcap10", "cap.pcap", *(f"cap.pcap{n}" for n in range(1, 10)), "a"]
    ):
        (folder / name).write_bytes(pcap(packets[3 * at : 3 * at + 3]))
    assert read(folder) == read(saved(pcap(packets)))


def test_slices_named_in_a_command_are_one_stream(fedward, shared):
    folder = shared / "faults/inputs/sliced"
    printed = fedward("flows", folder / "a2.pcap", folder / "a1.pcap").stdout
    assert printed == fedward("flows", folder).stdout
    assert [json.loads(line)["ended"] for line in printed.splitlines()] == ["closed"]


def test_look_ups_from_one_port_do_not_hide_each_other(saved):
    def message(label, flags):
        return struct.pack("!HHH6x", 1, flags, 1) + b"\1" + label + b"\7example\0\0\1\0\1"

    packets = [ip(A, B, 17, struct.pack("!HH4x", 5000, 53) + message(n, 0)) for n in (b"a", b"b")]
    packets.append(ip(B, A, 17, struct.pack("!HH4x", 53, 5000) + message(b"B", 0x8000)))
    packets.append(ip(A, B, 17, struct.pack("!HH4x", 5000, 53) + message(b"c", 0)))
    path = saved(pcap([(n / 10_000, packet) for n, packet in enumerate(packets)]))
    expected = [("a.example", 0), ("b.example", 1), ("c.example", 0)]
    assert sorted(pick(read(path)[0], "query dst_packets")) == expected
    (unread,) = read(path, payloads=False)[0]
    assert "query" not in unread


def test_arp_is_announced_when_it_is_news_and_every_ten_minutes(saved):
    def claim(mac):
        body = bytes.fromhex(f"0001 0800 0604 0001 02000000000{mac} 0a000001") + bytes(10)
        return ethernet(body, b"\x08\x06")

    frames = [(time, claim(2 if time == 1400 else 1)) for time in range(0, 1500, 50)]
    said = []
    read(saved(pcap([(0, ethernet(out(SYN))), *frames], 1)), on_announcement=said.append)
    assert [(each.ts, each.mac[-1]) for each in said] == [
        (0, "1"), (650, "1"), (1300, "1"), (1400, "2"), (1450, "1"),
    ]  # fmt: skip


@pytest.mark.parametrize("wrong", [0, 4_102_444_800])
@pytest.mark.parametrize("place", [0, 12])
def test_a_wrong_time_at_a_slices_edge_does_not_move_the_slice(tmp_path, wrong, place):
    packets = [(1_700_000_000 + n, (out, back)[n % 2](ACK)) for n in range(36)]
    slices = [packets[:12], packets[12:24], packets[24:]]
    slices[1].insert(place, (wrong, udp(A, 5000, B, 6000)))
    for number, each in enumerate(slices):
        (tmp_path / f"{number}.pcap").write_bytes(pcap(each))
    rows, _ = read(tmp_path)
    assert pick(rows, "proto duration") in ([("tcp", 35), ("udp", 0)], [("udp", 0), ("tcp", 35)])


def test_a_taps_two_directions_are_one_stream(tmp_path, saved):
    packets = [(1_700_000_000 + 7 * n, (out, back)[n % 2](ACK)) for n in range(36)]
    (folder := tmp_path / "tap").mkdir()
    (folder / "tx.pcap").write_bytes(pcap(packets[::2]))
    (folder / "rx.pcap.gz").write_bytes(gzip.compress(pcap(packets[1::2])))
    assert read(folder) == read(saved(pcap(packets)))


def test_later_fragments_join_their_flow(saved):
    packets = [udp(A, 5000, B, 6000, fragment=0x2000), ip(A, B, 17, bytes(30), fragment=1)]
    rows, _ = read(saved(pcap(enumerate(packets))))
    assert pick(rows, "dst_port src_packets src_bytes") == [(6000, 2, 28 + 50)]


def test_a_flood_neither_grows_the_table_nor_splits_real_connections(saved):
    count = MAX_OPEN_FLOWS + 100
    flood = [(1, tcp(f"11.0.{n >> 8}.{n & 255}", 1, B, 80, SYN)) for n in range(count)]
    rows, (problem,) = read(saved(pcap([(0, out(SYN)), (0, back(ACK)), *flood, (2, out(ACK))])))
    assert len(rows) == count + 1
    assert [row["src_packets"] for row in rows if row["src_ip"] == A] == [2]
    assert "ended early" in str(problem)


def test_flows_still_end_after_the_clock_is_set_back(saved):
    times = [10**9, 100, 1000]
    rows, _ = read(saved(pcap([(time, udp(A, 5000, B, 6000)) for time in times])))
    assert pick(rows, "ts duration") == [(time, 0) for time in times]


@pytest.mark.parametrize("order", "<>")
def test_pcapng_in_either_byte_order_with_an_unsupported_interface(saved, order):
    packets = [(1, 5, b"bluetooth"), (0, 1_700_000_000_250_000_000, ethernet(out(SYN)))]
    rows, (problem,) = read(saved(gzip.compress(pcapng(packets, (1, 201), order))))
    assert pick(rows, "ts src_bytes src_mac") == [(1_700_000_000.25, 40, "02:00:00:00:00:01")]
    assert "skipped 1 packet: link type 201" in str(problem)
    with pytest.raises(InputError, match="link type 201"):
        read(saved(pcapng(packets[:1], (1, 201), order)))


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        (pcap([(2, out(ACK))])[24:-5], "cut off after packet 1"),
        (struct.pack("<IIII", 2, 0, 2**31, 60), "claims 2,147,483,648 bytes"),
        (pcap([(2, out(ACK)[:25])])[24:], "skipped 1 damaged packet, at packet 2"),
    ],
)
def test_a_damaged_capture_yields_what_it_holds(saved, ending, said):
    rows, (problem,) = read(saved(pcap([(1, out(SYN))]) + ending))
    assert pick(rows, "src_packets") == [(1,)]
    assert said in str(problem)
