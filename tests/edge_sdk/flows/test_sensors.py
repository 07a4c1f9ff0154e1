import gzip
import json
import os
import re
import time

import numpy as np
import pytest

from edge_sdk.errors import InputError
from edge_sdk.flows import FLOWS, read_flows
from edge_sdk.flows.limits import MAX_COLUMNS, MAX_LINE_BYTES
from tests.edge_sdk.flows.samples import ZEEK_FIELDS, ZEEK_HEADER, pick, read, zeek_rows

TUPLE = "proto src_ip src_port dst_ip dst_port"
COUNTS = "src_packets dst_packets src_bytes dst_bytes"
LOG = ZEEK_HEADER + zeek_rows([100, 2000, 300])
CSV = f"{ZEEK_FIELDS}\n{zeek_rows([100, 2000, 300])}".replace("\t", ",")


def test_a_zeek_row_becomes_a_canonical_flow(saved):
    (batch,) = read_flows(saved(ZEEK_HEADER + zeek_rows([100]).replace("0.25", "-")))
    assert {name: (column[0], column.dtype) for name, column in batch.items()} == {
        "ts": (1700000100.5, np.float64),
        "duration": (0, np.float64),
        "proto": ("tcp", object),
        "src_ip": ("10.0.0.1", object),
        "dst_ip": ("10.0.0.2", object),
        "src_port": (40000, np.int64),
        "dst_port": (2575, np.int64),
        "src_packets": (3, np.int64),
        "dst_packets": (2, np.int64),
        "src_bytes": (100, np.int64),
        "dst_bytes": (1200, np.int64),
        "uid": ("C100", object),
        "row": (0, np.int64),
    }


@pytest.mark.parametrize(
    "name",
    [
        "pcap-with-zeek/wikipedia.pcap",
        "pcap-with-zeek/wikipedia.conn.log",
        "argus/wikipedia.ra.csv",
        "nfdump/wikipedia.nfdump171.csv",
        "nfstream/wikipedia.default.csv",
    ],
)
def test_five_sensors_agree_on_one_capture(shared, name):
    rows, problems = read(shared / "sensors" / name)
    zeek, _ = read(shared / "sensors/pcap-with-zeek/wikipedia.2020-realts.conn.log")
    assert not any(problem.lost for problem in problems)
    assert sum(row["src_packets"] + row["dst_packets"] for row in rows) == 126
    assert sum(row["src_bytes"] + row["dst_bytes"] for row in rows) == 22_896
    # Sensors differ on who opened the one flow that is a lone SYN-ACK.
    differing = set(pick(rows, f"{TUPLE} {COUNTS}")) - set(pick(zeek, f"{TUPLE} {COUNTS}"))
    assert len(rows) == 34
    assert {flow[2] for flow in differing} <= {80}
    assert len(differing) <= 1


REFUSED = {
    "sll-arp-only.pcap": "packets that hold no IP",
    "slips-test1.nfcapd": "nfdump -r FILE -o csv",
    "text-long-format.txt": "nfdump -o csv",
    "nanosecond-someip.pcap": "link type 192",
    "coap_mqtt.upstream-result.csv": "not a sensor's flow log",
    "vlan-collisions.conn.log.cut": "looks like Zeek output, but flows need 'duration'",
    "conn-summary.00_00_00-01_00_00.log.gz": "not a sensor's flow log",
}


def test_every_sample_is_read_whole_or_refused_with_advice(shared):
    counts = {}
    for path in (shared / "sensors").glob("*/**/*.*"):
        if path.name in REFUSED:
            with pytest.raises(InputError, match=REFUSED[path.name]):
                read(path)
        else:
            rows, problems = read(path)
            assert not any(problem.lost for problem in problems), path
            counts[path.name] = len(rows)
    assert all(counts.values())
    assert counts["slips-test6.eve.json"] == 3512
    assert counts["slips-test2.binetflow"] == 6751
    assert counts["labelled-test5.tabs.binetflow"] == 6725 - 4  # Four are not IP.
    assert counts["2017-long-names-leading-spaces.csv"] == 432


def test_iso_times_equal_epoch_times(shared):
    iso, _ = read(shared / "sensors/zeek/DERIVED-iso8601.json.conn.log")
    epoch, _ = read(shared / "sensors/zeek/home-lan.json.conn.log")
    assert iso == epoch[:200]


@pytest.mark.parametrize(
    "wrong", ["2024-02-30T10:00:00", "2024-13-01T10:00:00", "2024-02-01T25:00:00"]
)
def test_an_impossible_iso_time_among_many_costs_only_its_row(saved, wrong):
    rows = [
        dict(zip(ZEEK_FIELDS.split("\t"), line.split("\t"), strict=True))
        for line in zeek_rows(range(100, 1300)).splitlines()
    ]
    for n, row in enumerate(rows):
        row["ts"] = f"{wrong if n == 700 else f'2024-02-01T10:{n // 60:02}:{n % 60:02}'}.500000Z"
    flows, (problem,) = read(saved("".join(json.dumps(row) + "\n" for row in rows)))
    assert len(flows) == 1199
    assert "at line 701" in str(problem)


def test_cicflowmeter_payload_becomes_ip_bytes(shared):
    (flow,), _ = read(shared / "sensors/cicflowmeter/v4-one-flow.csv")
    packets, _ = read(shared / "sensors/cicflowmeter/v4-one-flow.pcap")
    # It leaves out the capture's last two packets, which are bare acknowledgements.
    in_capture = sum(row["src_bytes"] + row["dst_bytes"] for row in packets)
    assert flow["src_bytes"] + flow["dst_bytes"] == in_capture - 2 * 40
    assert flow["duration"] == 100.7646
    assert time.localtime(flow["ts"])[:6] == (2017, 7, 5, 19, 46, 12)


def test_the_link_header_is_inferred_and_can_be_set(shared):
    path = shared / "sensors/argus/slips-test2.binetflow"
    rows, problems = read(path)
    assert rows[0]["src_bytes"] == 63
    assert "too small for Ethernet" in str(problems[0])
    assert read(path, link_bytes=4)[0][0]["src_bytes"] == 59


def eve(start="2023-11-14T23:15:00.500000+0100", end="2023-11-14T23:15:00.750000+0100", **keys):
    counts = {"pkts_toserver": 3, "pkts_toclient": 2, "bytes_toserver": 242, "bytes_toclient": 1228}
    ends = {"src_ip": "10.0.0.1", "src_port": 40000, "dest_ip": "10.0.0.2", "dest_port": 2575}
    flow = {**counts, "start": start, "end": end}
    return json.dumps({"event_type": "flow", "proto": "TCP", **ends, "flow": flow, **keys}) + "\n"


def test_zeek_tsv_zeek_json_and_eve_give_the_same_flow(saved):
    row = zeek_rows([200]).replace("1700000200", "1700000100")
    record = dict(zip(ZEEK_FIELDS.split(), row.split(), strict=True))
    expected, _ = read(saved(ZEEK_HEADER + row))
    assert read(saved(json.dumps(record | {"ts": 1700000100500}))) == (expected, [])
    del expected[0]["uid"]
    assert read(saved(eve())) == (expected, [])
    assert read(saved(eve(end="2023-11-14T22:15:00.75Z"))) == (expected, [])
    assert read(saved(eve(start="2023-11-14 23:15:00.5+01"))) == (expected, [])


def test_eve_keeps_only_flow_events_and_follows_a_change_of_zone(saved):
    summer = "2023-11-15T00:15:00.500000+0200"
    text = (
        eve(event_type="alert")
        + '{"event_type":"stats"}\n'
        + eve()
        + eve(summer, summer, src_port=9)
    )
    rows, problems = read(saved(text))
    assert pick(rows, "row ts") == [(2, 1700000100.5), (3, 1700000100.5)]
    assert str(*problems).endswith("passed over 2 records: 'alert' events (1), 'stats' events (1)")


def test_icmp_and_ipv6_are_spelled_as_zeek_spells_them(saved):
    long = "FE80:0000:0000:0000:0000:0000:0000:0001"
    rows, _ = read(saved(eve(proto="IPv6-ICMP", icmp_type=135, icmp_code=0, src_ip=long)))
    assert pick(rows, "proto src_ip src_port dst_port") == [("icmp", "fe80::1", 135, 136)]
    argus = (
        "StartTime,Dur,Proto,SrcAddr,Sport,DstAddr,Dport,TotPkts,TotBytes,SrcBytes,SrcPkts\n"
        "1700000000.0,0,icmp,10.0.0.1,0x0403,10.0.0.2,0x0000,3,300,100,1\n"
    )
    assert pick(read(saved(argus))[0], f"src_port dst_port {COUNTS}") == [(3, 4, 1, 2, 86, 172)]


NFDUMP = "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes,flows\n"


def test_new_nfdump_columns_are_paired_and_in_local_time(fedward, saved):
    path = saved(
        NFDUMP + "2024-01-31 12:00:00.100,1.000,6,10.0.0.2,9000,10.0.0.1,40000,2,200,1\n"
        "2024-01-31 12:00:00.000,0.500,6,10.0.0.1,40000,10.0.0.2,9000,3,300,1\n"
        "2024-01-31 12:00:01.000,0.000,1,10.0.0.1,0,10.0.0.2,3.10,1,56,1\n"
    )
    output = fedward("flows", path, env={**os.environ, "TZ": "CET-1"}).stdout
    rows = list(map(json.loads, output.splitlines()))
    assert pick(rows, f"ts duration {TUPLE} {COUNTS}") == [
        (1706698800, 1.1, "tcp", "10.0.0.1", 40000, "10.0.0.2", 9000, 3, 2, 300, 200),
        (1706698801, 0, "icmp", "10.0.0.1", 3, "10.0.0.2", 10, 1, 0, 56, 0),
    ]


@pytest.mark.parametrize("noon", ["45322.5000057870", '"45322,5000057870"'])
def test_a_spreadsheets_number_for_a_date_is_that_date(saved, noon):
    def times(*cells):
        rows = (f"{ts},0,17,10.0.0.1,{n},10.0.0.2,53,1,60\n" for n, ts in enumerate(cells))
        (batch,) = read_flows(saved("ts,td,pr,sa,sp,da,dp,ipkt,ibyt\n" + "".join(rows)))
        return batch["ts"].tolist()

    date = "2024-01-31 12:00:00.500"
    assert times(noon, noon) == times(date, noon) == times(date, date)


def test_seconds_that_could_be_a_spreadsheets_date_are_named(saved):
    problems = []
    path = saved(f"{ZEEK_FIELDS}\n{zeek_rows([100])}".replace("1700000100.5", "45322.5"))
    (batch,) = read_flows(path, on_problem=problems.append)
    assert batch["ts"][0] == 45322.5
    assert "'45322.5' is read as seconds: if it is a spreadsheet's date" in str(*problems)


def test_nfdump_pairs_across_blocks(saved):
    def record(n, forward):
        ends = [f"10.0.0.1,{n + 10000}", "10.0.0.2,9000"][:: 1 if forward else -1]
        return f"1700000000,0.5,17,{','.join(ends)},1,100,1\n"

    lines = [record(n, True) + (record(n - 50, False) if n >= 50 else "") for n in range(15_000)]
    rows, _ = read(saved(NFDUMP + "".join(lines)))
    assert [row["dst_packets"] for row in rows] == [1] * 14_950 + [0] * 50


@pytest.mark.parametrize("day", ["12 Jan 2018", "12-JAN-2018", "January 12 2018"])
def test_a_month_may_be_named(saved, day):
    text = NFDUMP + "{} 12:00:00,1,6,10.0.0.2,9000,10.0.0.1,40000,2,200,1\n"
    assert read(saved(text.format(day))) == read(saved(text.format("2018-01-12")))


def test_json_numbers_that_went_through_floats_read_the_same(saved):
    assert read(saved(eve(flow_id=77.0, src_port=40000.0))) == read(saved(eve(flow_id=77)))


def test_a_date_that_could_be_read_two_ways_is_refused(saved):
    with pytest.raises(InputError, match=r"line 2: 'firstSeen'.*day or the month first"):
        read(saved(NFDUMP + "01/02/2024 12:00:00,1,6,10.0.0.2,9000,10.0.0.1,40000,2,200,1\n"))


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + LOG.replace("\n", "\r\n"),
        LOG.replace("\n", "\r"),
        LOG.replace("\n", "\n\n").removesuffix("\n\n"),
        CSV.upper(),
        LOG.replace("1200", "1,200"),
        ZEEK_HEADER + re.sub(r"[^\t\n]+", r'"\g<0>"', zeek_rows([100, 2000, 300])),
        CSV.replace(",", " | "),
        CSV.replace(",", ";")
        .replace("0.25", "0,25")
        .replace(".5;", ",5;")
        .replace("1200", "1.200"),
        CSV.replace(",", ";").replace("1200", "1.200"),
        CSV.replace("1200", '"1,200"').replace(",3,", ",3.0,").replace("tcp", "6.0"),
        "Ward 3, January,,,,,,,,,,\n,,,,,,,,,,,\n" + CSV + ",,,,,,,,,,,\n",
        "sep=,\n" + CSV.replace("\n", ",\n"),
        "".join(f'"{line}"\n' for line in CSV.replace(",", '","').splitlines()),
        CSV.replace("\n", ',"two\nlines, quoted"\n').replace('"two\nlines, quoted"', "note", 1),
        ZEEK_HEADER + zeek_rows([100]) + "#close\tnow\n" + ZEEK_HEADER + zeek_rows([2000, 300]),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(saved, text):
    assert read(saved(text)) == (read(saved(LOG))[0], [])


def test_joined_logs_may_change_their_columns(saved):
    second = ZEEK_HEADER.replace("\tts", "\t_node\tts") + "worker\t" + zeek_rows([7])
    assert pick(read(saved(LOG + second))[0], "row src_bytes")[-1] == (3, 7)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\t2000\t", "\t", "has 11 fields where the header has 12"),
        ("\t2000\t", "\t2000\t\t", "has 13 fields"),
        ("\t2000\t", "\tmany\t", "'orig_ip_bytes': 'many' is not a number"),
        ("0.25\t3\t2000", "1,250\t3\t2000", "decimal comma or a thousands mark"),
        ("\t2000\t", "\t-\t", "'orig_ip_bytes': '-' is not a count"),
        ("\t2000\t", "\t-5\t", "out of range"),
        ("\t2000\t", "\t1e300\t", "out of range"),
        ("C2000\t10.0.0.1\t40000", "C\t10.0.0.1\t70000", "out of range"),
        ("C2000\t10.0.0.1", "C\t10.0.0\x1b[2J", r"'10.0.0\x1b[2J' is not an IP address"),
        ("1700002000.5", "-", "is not a time"),
        ("1700002000.5", "\0" * 8, "is not a time"),
        (zeek_rows([2000]), '{"stray": "json"}\n', "has 1 field "),
    ],
)
def test_a_damaged_row_is_the_only_one_lost(saved, old, new, cause):
    rows, (problem,) = read(saved(LOG.replace(old, new)))
    assert pick(rows, "row src_bytes") == [(0, 100), (2, 300)]
    assert problem.lost == 1
    assert "at line 5: " in str(problem)
    assert cause in str(problem)


def test_damaged_json_is_summarised_in_one_warning(saved, caplog):
    damage = '{"event_type":"flow"\n[1]\n' + eve(src_port=[1]) + eve(start="noon") + "[" * 9999
    (batch,) = read_flows(saved(f"{eve()}{damage}\n{eve(src_port=9)}"))
    assert batch["row"].tolist() == [0, 6]
    (message,) = caplog.messages
    assert "skipped 5 damaged rows, the first at line 2" in message


def test_a_cut_off_file_yields_what_it_holds(saved):
    rows, problems = read(saved(LOG[:-12]))
    assert len(rows) == 2
    assert "cut off" in str(problems[0])
    packed = gzip.compress((ZEEK_HEADER + zeek_rows(range(5000))).encode())
    rows, (problem,) = read(saved(packed[: len(packed) // 2]))
    assert len(rows) > 2000
    assert pick(rows, "src_bytes dst_bytes") == [(n, 1200) for n in range(len(rows))]
    assert "cut off" in str(problem)


def test_a_long_file_streams_in_bounded_batches(saved):
    batches = list(read_flows(saved(ZEEK_HEADER + zeek_rows(range(40_000)))))
    assert max(len(batch["row"]) for batch in batches) < 20_000
    for name in "row", "src_bytes":
        assert np.concatenate([batch[name] for batch in batches]).tolist() == list(range(40_000))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("\n# nothing\n", "is empty"),
        (LOG.encode("utf-16"), "UTF-8"),
        (b"PK\x03\x04", "workbook"),
        (json.dumps([json.loads(eve())], indent=1), "one whole object per line"),
        (zeek_rows(range(5)), "found no header"),
        (LOG + "x" * (MAX_LINE_BYTES + 1), "line longer than the limit"),
        (",".join(f"c{n}" for n in range(MAX_COLUMNS + 1)), "may have 2 to 2,000"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_unusable_files_get_a_one_line_error(saved, content, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read(saved(content))
    assert "\n" not in str(refusal.value)


def test_a_folder_is_read_oldest_first_without_its_other_files(saved, tmp_path):
    names = ["2024-01-31/conn.09:00.log.gz", "conn.log.10.gz", "conn.log.2.gz", "conn.log"]
    for number, name in enumerate(names):
        text = (ZEEK_HEADER + zeek_rows([number])).encode()
        saved(gzip.compress(text) if name.endswith("gz") else text, name)
    saved("#fields\tts\tquery\n1\texample.org\n", "dns.log")
    rows, (problem,) = read(tmp_path)
    assert [row["src_bytes"] for row in rows] == [0, 1, 2, 3]
    assert "passed over 1 file" in str(problem)


def test_the_command_reads_its_own_output_from_standard_input(fedward, shared):
    log = shared / "sensors/zeek/ctu-sme-11.conn.log.labeled"
    printed = fedward("flows", log, shared / "sensors/pcap-with-zeek/wikipedia.pcap").stdout
    assert printed.count('"duration"') == 800
    again = fedward("flows", "-", input=printed).stdout
    # Announcements come before the flows of their block, wherever they stood in it.
    flows_first = sorted(again.splitlines(), key=lambda line: "announcement" in line)
    assert flows_first == sorted(printed.splitlines(), key=lambda line: "announcement" in line)


def test_the_command_refuses_a_table_and_a_missing_file_in_one_line(fedward, saved):
    for path in saved("a,b\n1,2\n"), "absent.log":
        (line,) = fedward("flows", path, status=1).stderr.splitlines()
        assert line.startswith(f"fedward: {path}: ")


def test_the_command_says_when_a_log_has_no_rows(fedward, saved):
    assert fedward("flows", saved(ZEEK_HEADER)).stderr == "fedward: found no flows\n"


def test_without_a_layout_a_sensor_gives_canonical_flows(saved):
    assert read(saved(CSV), None) == read(saved(CSV), FLOWS)


@pytest.mark.parametrize(
    ("cell", "device"),
    [('"pump"', "pump"), ('""', ""), ('"a,b"', "a,b"), ('"a""b"', 'a"b'), ('a"b"', 'a"b"')],
)
def test_quotes_around_every_cell_change_nothing(saved, cell, device):
    names = f"ts duration {TUPLE} {COUNTS} device".split()
    cells = [1700000000, 1, "udp", "10.0.0.1", 5, "10.0.0.2", 53, 1, 1, 60, 90]
    header, row = (",".join(f'"{each}"' for each in line) for line in (names, cells))
    (batch,) = read_flows(saved(f'{header}\n{row},{cell}\n{row},"monitor"\n'))
    assert batch["device"].tolist() == [device, "monitor"]
    assert batch["dst_bytes"].tolist() == [90, 90]
