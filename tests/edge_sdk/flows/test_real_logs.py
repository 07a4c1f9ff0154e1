"""Logs as sensors, exporters and log shippers really deliver them."""

import gzip
import json

import pytest

from edge_sdk.errors import InputError
from edge_sdk.flows import FeedSummary, Layout, LogFollower, read_labelled
from edge_sdk.flows._direction import SERVER_PORTS
from tests.edge_sdk.flows.samples import ZEEK_FIELDS, ZEEK_HEADER, pick, read, rows_of, zeek_rows

START = 1_700_000_000
ENDS = "src_ip src_port dst_ip dst_port"
COUNTS = "src_packets dst_packets src_bytes dst_bytes"
NFDUMP = "ts,te,td,sa,sp,da,dp,pr,ipkt,ibyt,tr\n"
CLIENT, SERVER = "10.0.0.1,40000", "10.0.0.2,443"


def zeek_json(numbers, spell=lambda record: record):
    rows = (row.split("\t") for row in zeek_rows(numbers).splitlines())
    records = (dict(zip(ZEEK_FIELDS.split(), row, strict=True)) for row in rows)
    return "".join(json.dumps(spell(record)) + "\n" for record in records)


def eve(kind, reply=False, **body):
    ends = [("10.0.0.1", 40000), ("10.0.0.2", 443)][:: -1 if reply else 1]
    names = "src_ip", "src_port", "dest_ip", "dest_port"
    times = {"start": "2023-11-14T22:13:20.000000+0000", "end": "2023-11-14T22:13:21.000000+0000"}
    record = dict(zip(names, (*ends[0], *ends[1]), strict=True))
    return json.dumps({"event_type": kind, "proto": "TCP", **record, kind: times | body}) + "\n"


NETFLOW = eve("netflow", pkts=3, bytes=342) + eve("netflow", reply=True, pkts=2, bytes=228)
FLOW = eve("flow", pkts_toserver=3, pkts_toclient=2, bytes_toserver=342, bytes_toclient=228)


@pytest.mark.parametrize("text", [NETFLOW, NETFLOW + FLOW, eve("alert") * 3000 + NETFLOW], ids=len)
def test_eve_netflow_events_are_one_flow_with_or_without_a_flow_event(saved, text):
    assert pick(read(saved(text))[0], f"dst_port {COUNTS}") == [(443, 3, 2, 300, 200)]


def test_a_log_with_records_but_no_flow_is_an_error_that_counts_them(saved):
    with pytest.raises(InputError, match=r"no flows; passed over 2 records: 'alert' events \(2\)"):
        read(saved(eve("alert") * 2))


def test_two_exporters_with_different_clocks_give_one_answered_flow(saved):
    lines = [
        f"{START + late},,1,{ends},TCP,{counts},\n"
        for late in (0.9, 1.2)
        for ends, counts in ((f"{CLIENT},{SERVER}", "6,620"), (f"{SERVER},{CLIENT}", "5,1168"))
    ]
    rows, (problem,) = read(saved(NFDUMP + "".join(lines)))
    assert pick(rows, f"dst_port {COUNTS}") == [(443, 6, 5, 620, 1168)]
    assert "left out 2 duplicate records" in str(problem)


def test_copies_in_a_folder_are_read_once_however_long_they_are(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("edge_sdk.flows._duplicates.REMEMBERED_FLOWS", 100)
    saved(ZEEK_HEADER + zeek_rows(range(15_000)), "conn.log")
    saved(zeek_json(range(15_000)), "json/conn.log")
    summary = FeedSummary()
    rows, _ = read(tmp_path, summary=summary)
    assert [row["src_bytes"] for row in rows] == list(range(15_000))
    assert summary.duplicates == 15_000


def connection(duration, sent, port=40000):
    counts = f"{sent // 100}\t{sent}\t{sent // 100}\t{sent}"
    return f"{START}.5\tC{port}\t10.0.0.1\t{port}\t10.0.0.2\t443\ttcp\t{duration}\t{counts}\n"


@pytest.mark.parametrize("log", ["open_conn", "conn_long"])
@pytest.mark.parametrize("joined", [False, True])
def test_a_connection_is_its_final_record_or_else_its_last_interim_one(
    saved, tmp_path, log, joined
):
    interim = ZEEK_HEADER.replace("conn", log) + "".join(
        connection(seconds, seconds, port) for seconds in (600, 1800) for port in (40000, 40001)
    )
    final = ZEEK_HEADER + connection(5000, 9000)
    if joined:
        saved(interim + final, "all.log")
    else:
        saved(interim, f"{log}.log")
        saved(final, "conn.log")
    assert pick(read(tmp_path)[0], "src_port duration src_bytes") == [
        (40000, 5000, 9000),
        (40001, 1800, 1800),
    ]


def test_a_follower_gives_an_open_connection_in_parts_that_add_up(tmp_path):
    def append(name, row):
        with (tmp_path / name).open("a") as file:
            file.write(row if file.tell() else ZEEK_HEADER + row)
        return pick(rows_of(iter(follower.poll, None)), "ts duration src_bytes")

    with LogFollower(tmp_path / "conn.log") as follower:
        assert append("open_conn.log", connection(600, 1000)) == [(START + 0.5, 600, 1000)]
        assert append("conn_long.log", connection(600, 1000)) == []
        assert append("open_conn.log", connection(1800, 3000)) == [(START + 600.5, 1200, 2000)]
        assert append("conn.log", connection(2000, 9000)) == [(START + 1800.5, 200, 6000)]
        position = follower.position
    with LogFollower(tmp_path / "conn.log", position) as follower:
        assert follower.poll() is None


NFSTREAM = (
    "bidirectional_first_seen_ms,bidirectional_duration_ms,protocol,src_ip,src_port,dst_ip,dst_port,"
    "src_mac,dst_mac,src2dst_packets,dst2src_packets,src2dst_bytes,dst2src_bytes"
)
MACS = "02:00:00:00:00:02,02:00:00:00:00:01"


def test_a_record_that_begins_with_a_reply_is_turned_round(saved):
    rows, _ = read(saved(f"{NFSTREAM}\n{START}000,5,6,{SERVER},{CLIENT},{MACS},3,2,3042,228\n"))
    assert pick(rows, f"{ENDS} src_mac {COUNTS}") == [
        ("10.0.0.1", 40000, "10.0.0.2", 443, "02:00:00:00:00:01", 2, 3, 200, 3000)
    ]


def test_a_scan_from_a_server_port_keeps_its_source(saved):
    probe = f"{START}000,0,6,{SERVER},{CLIENT},{MACS}"
    flags = ",".join(f"bidirectional_{flag}_packets" for flag in ("syn", "ack", "rst"))
    unanswered = f"{NFSTREAM}\n{probe},1,0,74,0\n"
    refused = f"{NFSTREAM},{flags}\n{probe},1,1,74,60,1,1,1\n"
    for text in unanswered, refused:
        assert pick(read(saved(text))[0], "src_port") == [(443,)]


def test_cic_ids2017_is_oriented(shared):
    rows, _ = read(shared / "data/cic-ids2017/head-85-columns.csv.gz")
    assert len(rows) == 299
    for proto, src_port, dst_port in pick(rows, "proto src_port dst_port"):
        servers = SERVER_PORTS.get(proto, ())
        assert dst_port in servers or src_port not in servers


def test_times_are_repaired_from_the_records_other_columns(saved):
    rest = f"{CLIENT},{SERVER},TCP,6,620"
    text = (
        f"{START},{START + 2},4294967.1,{rest},\n"
        f"{START + 5},,4294967.295,{rest},\n"
        f"0000-00-00 00:00:00.000,,3,{rest},{START + 13}\n"
        f"{START - 200_000},{START + 20},200020,{rest},\n"
    )
    rows, (problem,) = read(saved(NFDUMP + text))
    assert pick(rows, "ts duration") == [
        (START, 2),
        (START + 5, 0),
        (START + 10, 3),
        (START - 200_000, 200_020),
    ]
    assert "repaired 3 flows" in str(problem)


def test_a_folder_is_one_stream_in_time_order_whatever_its_names(saved, tmp_path):
    saved(ZEEK_HEADER + zeek_rows(range(10, 20, 2)), "logs/a.log")
    saved(ZEEK_HEADER + zeek_rows(range(11, 20, 2)), "logs/b.log")
    saved(gzip.compress((ZEEK_HEADER + zeek_rows(range(10))).encode()), "logs/z.log.gz")
    saved(ZEEK_HEADER + zeek_rows(range(20, 25)), "spool/conn.log")
    for name, target in {"current": "../spool", "loop": ".", "gone": "absent"}.items():
        (tmp_path / "logs" / name).symlink_to(target)
    saved("x", "logs/.status")
    saved("a,b\n1,2\n", "logs/notes.csv")
    rows, problems = read(tmp_path / "logs")
    assert [row["src_bytes"] for row in rows] == list(range(25))
    assert [str(problem).split("'")[1] for problem in problems] == [".status", "gone", "notes.csv"]


CIC = (
    "src_ip,src_port,dst_ip,dst_port,protocol,timestamp,flow_duration,flow_pkts_s,"
    "tot_fwd_pkts,tot_bwd_pkts,totlen_fwd_pkts,totlen_bwd_pkts,fwd_header_len,bwd_header_len\n"
)


@pytest.mark.parametrize("duration", ["2.5", "2500", "2500000.0"])
def test_cicflowmeters_python_port_is_read_in_the_unit_that_its_rate_shows(saved, duration):
    row = f"{CLIENT},{SERVER},6,2024-01-31 12:00:00,{duration},4.0,6,4,704,1056,120,80\n"
    assert pick(read(saved(CIC + row))[0], f"duration {COUNTS}") == [(2.5, 6, 4, 620, 1000)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.281"], [1281]),
        (["2.000", "620"], [2000, 620]),
        (["2.000", "1.200", "1.234.567"], [2000, 1200, 1_234_567]),
        (["2.000", "620.000"], [2, 620]),
        (["12.0", "12.5"], [12]),
    ],
)
def test_a_point_in_a_count_marks_thousands_or_zeros_or_damage(saved, cells, expected):
    text = "".join(zeek_rows([n]).replace("1200", cell) for n, cell in enumerate(cells))
    rows, problems = read(saved(ZEEK_HEADER + text))
    assert [row["dst_bytes"] for row in rows] == expected
    assert sum(problem.lost for problem in problems) == len(cells) - len(expected)


def nested(record):
    ends = {name[3:]: record.pop(name) for name in list(record) if name.startswith("id.")}
    return {"id": ends, **record}


@pytest.mark.parametrize(
    "text",
    [
        zeek_json(range(3)).replace('"id.', '"id_'),
        zeek_json(range(3), nested),
        zeek_json(range(3), lambda record: {"log": {"offset": 0}, "message": json.dumps(record)}),
        zeek_json(range(3), lambda record: {"log": json.dumps(record) + "\n"}),
        zeek_json(range(3)).replace("{", "Mar  1 10:00:00 tap zeek[12]: {"),
        zeek_json(range(3)).replace("{", "<134>1 2024-03-01T10:00:00Z tap zeek - - - {"),
        "\n  " + ZEEK_HEADER + zeek_rows(range(3)),
        (" " + ZEEK_HEADER + zeek_rows(range(3)) + "#close\tnow\n").replace("\n#", "\n #"),
    ],
    ids=range(8),
)
def test_a_wrapped_log_reads_like_the_plain_one(saved, text):
    assert read(saved(text)) == read(saved(ZEEK_HEADER + zeek_rows(range(3))))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: {"preview": False, "result": {"_raw": text}},
        lambda text: {"_index": "ids", "_source": json.loads(text)},
        lambda text: {"_source": {"event": {"original": text}, "log": {"offset": 7}}},
        lambda text: json.loads(text) | {"log": {"offset": 7}, "event": {"kind": "event"}},
    ],
    ids=["Splunk", "Elasticsearch", "Logstash", "beside a shipper's keys"],
)
def test_a_siems_export_reads_like_the_plain_log(saved, wrap):
    assert read(saved(json.dumps(wrap(FLOW)) + "\n")) == read(saved(FLOW))


def test_eve_is_read_behind_a_syslog_header(saved):
    assert read(saved(f"<174>Mar  1 10:00:00 ids suricata[7]: {FLOW}")) == read(saved(FLOW))


TABLE = Layout("table", numbers=("seconds", "bytes"), categories=("protocol",))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2024-01-31,,-,-", "rows with no values"),
        ("Total,,21,2100", "rows of totals"),
        (",,21,2100", "rows of totals"),
    ],
)
def test_a_row_that_is_no_record_is_left_out_and_counted(saved, row, cause):
    records = "".join(f"2024-01-31,tcp,{n},{n * 100}\n" for n in range(1, 7))
    rows, (problem,) = read(saved(f"date,protocol,seconds,bytes\n{records}{row}\n"), TABLE)
    assert [row["seconds"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert str(problem).endswith(f"passed over 1 record: {cause} (1)")


def test_columns_added_to_canonical_flows_are_named(saved):
    header = f"ts duration proto {ENDS} {COUNTS} label dose_rate".replace(" ", ",")
    path = saved(f"{header}\n{START},1,tcp,{CLIENT},{SERVER},1,1,60,60,benign,4.4\n")
    problems = []
    read_labelled([path], on_problem=problems.append)
    assert "does not use 'dose_rate'" in str(*problems)


@pytest.mark.parametrize(
    ("name", "flow"),
    [
        ("eve-netflow.json", (40000, 6, 0, 620, 0)),
        ("two-exporters.csv", (40000, 6, 5, 620, 1168)),
        ("zeek-long", (40000, 6, 5, 9000, 1168)),
        ("thousands-points.conn.log", (49168, 6, 5, 620, 1281)),
        ("zeek-underscores.json", (40000, 6, 5, 620, 1168)),
        ("filebeat.json", (40000, 6, 5, 620, 1168)),
    ],
)
def test_known_hard_logs_give_their_one_flow(shared, name, flow):
    assert pick(read(shared / "faults/inputs" / name)[0], f"src_port {COUNTS}") == [flow]


def test_known_files_without_a_record_are_refused(shared):
    inputs = shared / "faults/inputs"
    with pytest.raises(InputError, match="'alert' events"):
        read(inputs / "eve-alerts-only.json")
    with pytest.raises(InputError, match="rows with no values"):
        read(inputs / "units-row.csv", Layout("table", ("duration", "packets"), ("protocol",)))


def test_interim_records_in_a_json_stream_are_known_by_their_path(saved):
    def record(path, seconds):
        cells = dict(zip(ZEEK_FIELDS.split(), connection(seconds, seconds).split(), strict=True))
        return json.dumps({"_path": path, **cells}) + "\n"

    rows, _ = read(saved(record("conn_long", 600) + record("conn", 900)))
    assert pick(rows, "duration src_bytes") == [(900, 900)]
