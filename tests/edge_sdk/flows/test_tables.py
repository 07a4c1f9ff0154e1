import gzip
from collections import Counter

import numpy as np
import pytest

from edge_sdk.errors import InputError
from edge_sdk.flows import BENIGN, FLOWS, Layout, read_labelled
from tests.edge_sdk.flows.samples import ZEEK_HEADER, pcap, pick, read, zeek_rows

SETS = {
    "ton-iot/test.csv.gz": ("ton-iot", 20_949, {BENIGN: 4829, "mitm": 210}),
    "unsw-nb15/test.csv.gz": ("unsw-nb15", 10_953, {BENIGN: 6931, "worms": 12}),
    "unsw-nb15-raw/next-10001.csv.gz": ("unsw-nb15-raw", 10_001, {BENIGN: 10_001 - 899}),
    "unsw-nb15-raw/headerless-3000.csv.gz": ("unsw-nb15-raw", 3000, {BENIGN: 3000 - 98}),
    "cic-ids2017/train.csv.gz": ("cic-ids2017", 7105, {BENIGN: 5712, "web attack brute force": 3}),
    "cic-ids2017/head-85-columns.csv.gz": ("cic-ids2017", 299, {BENIGN: 299}),
    "cic-ddos2019/test.csv.gz": ("cic-ddos2019", 1557, {BENIGN: 88, "ldap": 101 + 82}),
    "wustl-ehms/test.csv.gz": ("wustl-ehms", 3264, {BENIGN: 2913, "spoofing": 266}),
    "ciciomt2024-sample/train.csv.gz": (
        "ciciomt2024", 56_294, {BENIGN: 3010, "tcp_ip-ddos-icmp": 3012 + 2994},
    ),
    "nsl-kdd/KDDTest+.txt.gz": ("kdd", 22_544, {"dos": 7458, "r2l": 2754, "u2r": 200}),
    "iot-23/CTU-Honeypot-Capture-4-1.conn.log.labeled.gz": ("flows", 452, {BENIGN: 452}),
    "iot-23/CTU-IoT-Malware-Capture-20-1.conn.log.labeled.csv.gz": ("flows", 3209, {"torii": 16}),
    "iot-23/CTU-IoT-Malware-Capture-34-1.conn.log.labeled.gz": (
        "flows", 23_145, {BENIGN: 1923, "ddos": 14_394, "c&c": 6706, "port scan": 122},
    ),
}  # fmt: skip
NEVER_FEATURES = {
    "id", "src_ip", "dst_ip", "src_port", "srcip", "sport", "stime", "ltime", "stcpb", "dtcpb",
    "source port", "source ip", "flow id", "timestamp", "inbound", "srcmac", "packet_num", "spo2",
    "difficulty", "label", "type", "attack_cat", "attack category", "ts",
}  # fmt: skip


def features(layout):
    return layout.numbers + layout.categories + layout.ports


@pytest.mark.parametrize("name", SETS)
def test_public_sets_are_read_without_flags(shared, name):
    layout_name, count, classes = SETS[name]
    problems = []
    layout, rows = read_labelled([shared / "data" / name], on_problem=problems.append)
    assert (layout.name, len(rows["row"]), problems) == (layout_name, count, [])
    assert classes.items() <= Counter(rows["label"]).items()
    assert not NEVER_FEATURES & {feature.lower() for feature in features(layout)}
    assert set(layout.context) <= set(layout.numbers)
    assert not any(np.isinf(rows[column]).any() for column in layout.numbers)


def test_context_is_declared_only_for_sets_in_time_order(shared):
    def context(name):
        layout, _ = read_labelled([shared / "data" / name])
        return layout.ordered, layout.host, len(layout.context)

    assert context("wustl-ehms/test.csv.gz") == (True, None, 7)
    assert context("unsw-nb15-raw/headerless-3000.csv.gz") == (True, "srcip", 3)
    assert context("cic-ddos2019/test.csv.gz") == (False, None, 0)


def test_files_with_and_without_a_header_train_together(shared):
    folder = shared / "data/unsw-nb15-raw"
    _, rows = read_labelled([folder / "first-10000.csv.gz", folder / "headerless-3000.csv.gz"])
    assert np.bincount(rows["file"]).tolist() == [10_000, 3000]
    assert (rows["sbytes"][:3000] == rows["sbytes"][10_000:]).all()


@pytest.mark.parametrize(
    ("name", "width"),
    [("nsl-kdd/KDDTest+.txt.gz", 41), ("unsw-nb15-raw/headerless-3000.csv.gz", 47)],
)
def test_a_headerless_file_is_scored_without_its_labels(shared, saved, name, width):
    layout, labelled = read_labelled([shared / "data" / name])
    lines = gzip.decompress((shared / "data" / name).read_bytes()).splitlines()[:50]
    rows, _ = read(saved(b"\n".join(b",".join(line.split(b",")[:width]) for line in lines)), layout)
    assert "label" not in rows[0]
    for column in features(layout):
        assert [row[column] for row in rows] == labelled[column][:50].tolist()


def test_a_set_with_one_file_per_class_is_labelled_by_name(shared, saved):
    attack = shared / "data/ciciomt2024/ARP_Spoofing_test.pcap.csv.gz"
    layout, rows = read_labelled([saved(attack.read_bytes(), "Benign_test.pcap.csv.gz"), attack])
    assert Counter(rows["label"]) == {BENIGN: 1744, "arp_spoofing": 1744}
    assert "IAT" not in layout.numbers


@pytest.mark.parametrize("column", ["attack_type", "label"])
def test_a_label_column_of_file_names_gives_their_classes(saved, column):
    files = ["Benign_test", "TCP_IP-DDoS-UDP1_test", "TCP_IP-DDoS-UDP2_train"]
    lines = [f"Header_Length,Protocol Type,IGMP,Tot sum,Tot size,IAT,{column}"]
    lines += [f"20,6,0,{n},60,0.1,WiFi_and_MQTT_test_{name}.pcap" for n, name in enumerate(files)]
    _, rows = read_labelled([saved("\n".join(lines).encode())])
    assert rows["label"].tolist() == [BENIGN, "tcp_ip-ddos-udp", "tcp_ip-ddos-udp"]


def test_unverified_argus_background_is_left_out_with_a_warning(shared):
    problems = []
    path = shared / "sensors/argus/labelled-test5.tabs.binetflow"
    _, rows = read_labelled([path], layout=FLOWS, on_problem=problems.append)
    assert Counter(rows["label"]) == {"malware": 6277}
    assert [problem.lost for problem in problems] == [0, 6721 - 6277]


def own_table(label="Label", benign="Normal"):
    lines = [f"n,seen,peer,hw,SrcPort,DstPort,Protocol,Service,Bytes,Rate,tag,{label}"]
    for n in range(60):
        attack = n % 3 == 0
        lines.append(
            f"{n},2024-03-01 10:00:{n:02},10.0.0.{n % 7},02:00:00:00:00:0{n % 4},{50000 - n},"
            f"{(80, 2575)[n % 2]},{(6, 17)[n % 2]},{('web', ' hl7 ', '-', 'web')[n % 4]},"
            f"{n * 37 % 101},{'' if n == 1 else n % 5 / 4},{int(attack)},"
            f"{'Port Scan' if attack else benign}"
        )
    return "\n".join(lines) + "\n"


OWN = Layout("table", ("Bytes", "Rate"), ("Protocol", "Service"), ("DstPort",))


def test_a_users_table_needs_no_flags(saved):
    problems = []
    layout, rows = read_labelled([saved(own_table())], on_problem=problems.append)
    assert layout == OWN
    assert Counter(rows["label"]) == {BENIGN: 40, "port scan": 20}
    assert rows["Service"][:3].tolist() == ["web", "hl7", ""]
    np.testing.assert_array_equal(rows["Rate"][:3], [0, np.nan, 0.5])
    identifiers, leaks = map(str, problems)
    assert identifiers.endswith("'n', 'seen', 'peer', 'hw', 'SrcPort'")
    assert leaks.endswith("give the label away: 'tag'")


def test_flags_name_an_unusual_label(saved):
    path = saved(own_table("Befund", "OK"))
    layout, rows = read_labelled([path], label="befund", benign=["ok"])
    assert (layout, Counter(rows["label"])) == (OWN, {BENIGN: 40, "port scan": 20})
    _, inverted = read_labelled([path], label="tag", benign=["1"])
    assert Counter(inverted["label"]) == {BENIGN: 20, "attack": 40}


def test_a_class_column_refines_a_binary_label_and_is_no_feature(saved):
    path = saved("bytes,type,label\n1,normal,0\n2,DoS,1\n3,,1\n4,normal,0\n")
    layout, rows = read_labelled([path])
    assert rows["label"].tolist() == [BENIGN, "dos", "attack", BENIGN]
    assert features(layout) == ("bytes",)


def test_kinds_are_inferred_from_the_whole_file(saved):
    text = "bytes,note,label\n" + f"1,{' ' * 99}-,0\n" * 12_000 + "2,a,1\n2,b,0\n" * 200
    layout, rows = read_labelled([saved(text)])
    assert (layout.categories, len(rows["row"])) == (("note",), 12_400)


def test_a_layout_finds_its_columns_in_any_order_and_case(saved):
    rows, _ = read(
        saved("extra;rate;SERVICE;dst_port;bytes;protocol\nx;0,5;web;0x50;1.200;6\n"), OWN
    )
    assert rows == [
        {"Bytes": 1200, "Rate": 0.5, "Protocol": "6", "Service": "web", "DstPort": 80, "row": 0}
    ]


def test_without_a_layout_a_table_gives_its_own_columns(saved):
    rows, _ = read(saved(own_table()), None)
    assert set(rows[0]) == {*features(OWN), "label", "row"}


def test_labels_are_safe_to_show(saved):
    _, rows = read_labelled([saved("bytes,label\n1,normal.\n2,\x1b[2JDoS  Hulk\n")])
    assert rows["label"].tolist() == [BENIGN, "[2jdos hulk"]


def test_a_label_that_is_cut_off_is_not_a_new_class(saved):
    problems = []
    _, rows = read_labelled([saved(own_table()[:-3])], on_problem=problems.append)
    assert Counter(rows["label"]) == {BENIGN: 39, "port scan": 20}
    assert "cut off" in str(problems[-1])
    assert len(read_labelled([saved(own_table()[:-1])])[1]["row"]) == 60


def test_a_word_in_a_column_of_numbers_loses_only_its_row(saved):
    rows, (problem,) = read(saved(own_table().replace(",37,", ",#DIV/0!,")), OWN)
    assert pick(rows[:2], "row") == [(0,), (2,)]
    assert "line 3: 'Bytes': '#DIV/0!' is not a number" in str(problem)


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ([""], {}, "is empty"),
        (["bytes,label\n"], {}, "has no rows"),
        (["bytes,rate\n1,2\n"], {}, "no label column: name it with --label"),
        (["bytes,label\n1,\n"], {}, "none of its rows has a label"),
        (["id,label\n1,0\n"], {}, "no column to learn from"),
        ([own_table()], {"label": "verdict"}, "has no label column 'verdict'"),
        ([own_table()], {"benign": ["Normal", "fine"]}, "no row has the label 'fine'"),
        ([own_table(benign="OK")], {}, "no row is benign; the classes are 'ok', 'port scan'"),
        ([own_table(), "a,b,label\n1,2,0\n"], {}, "another kind of file.*must be like"),
        ([own_table(), ZEEK_HEADER + zeek_rows([1])], {}, "another kind of file"),
        ([own_table().replace("Rate", "Speed")], {"layout": OWN}, "lacks columns.*'Rate'$"),
        ([own_table()], {"layout": FLOWS}, "not a sensor's flow log"),
        ([pcap([])], {}, "a capture, which has no labels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_training_files_get_a_one_line_error(saved, texts, options, cause):
    paths = [saved(text, f"{number}.csv") for number, text in enumerate(texts)]
    with pytest.raises(InputError, match=cause) as refusal:
        read_labelled(paths, **options)
    assert str(refusal.value).startswith(f"{paths[-1]}: ")


@pytest.mark.parametrize("content", [pcap([]), '{"event_type":"flow"}\n'])
def test_a_detector_for_tables_refuses_sensor_files(saved, content):
    with pytest.raises(InputError, match="the detector reads a table"):
        read(saved(content), OWN)
