import gzip
import json
import tracemalloc

import pytest

from edge_sdk.errors import InputError
from edge_sdk.flows import Announcement, Flow, LogFollower, NameTable, names, stack_flows
from edge_sdk.flows.submitted import parse_record
from tests.edge_sdk.flows.samples import pick, read, rows_of

PUMP, SERVER, RESOLVER, MAC = "10.0.0.5", "192.0.2.7", "10.0.0.1", "02:00:00:00:00:05"
T = 1_700_000_000


def names_at(table, *times, source=PUMP):
    flows = [Flow(ts, 1, "tcp", source, 40000, SERVER, 443, 1, 1, 1, 1) for ts in times]
    return list(table.name_flows(stack_flows(flows)).get("dst_name", [""] * len(times)))


def test_a_flow_gets_the_name_that_its_own_source_held_when_it_began():
    table = NameTable()
    for ts, name in (30, "c.example"), (10, "a.example"), (20, "b.example"), (25, "b.example"):
        table.looked_up(ts, PUMP, name, [SERVER])
    assert names_at(table, 5, 15, 22, 1e7) == ["", "a.example", "b.example", "c.example"]
    assert names_at(table, 15, source="10.0.0.6") == [""]


FLOODS = {
    "names": lambda n: ("10.0.0.66", f"{n}.example", SERVER),
    "addresses": lambda n: ("10.0.0.66", "a.example", f"2001:db8::{n:x}"),
    "both": lambda n: (f"10.0.1.{n % 9}", f"{n}.example", f"2001:db8::{n % 999:x}"),
    "sources": lambda n: (f"2001:db8::{n:x}", f"{n}.example", SERVER),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_takes_no_more_memory_and_evicts_no_quiet_device(flood, monkeypatch):
    monkeypatch.setattr(names, "MAX_NAMED_ADDRESSES", 512)
    monkeypatch.setattr(names, "MAX_NAMED_CONNECTIONS", 512)
    table, peaks = NameTable(), []
    table.looked_up(0, PUMP, "vendor.example", [SERVER])
    table.sent(0, "10.0.0.7", 40000, SERVER, 443, "sent.example", "tls")
    tracemalloc.start()
    for n in range(6000):
        source, name, address = FLOODS[flood](n)
        table.looked_up(n / 100, source, name, [address])
        table.sent(n / 100, source, n, address, 443, name, "tls")
        table.asked([f"C{n}"], [name])
        if n % 2000 == 1999:
            peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert peaks[2] < 1.25 * peaks[0]
    assert names_at(table, 60) == ["vendor.example"]
    assert names_at(table, 0, source="10.0.0.7") == ["sent.example"]
    assert bool(table.take_refused()) == (flood == "sources")

    # The flood's sources never used their names, so they soon make way, restart or not.
    table = NameTable.decode(table.encode(), 60)
    table.looked_up(9000, "10.0.0.8", "later.example", [SERVER])
    for n in range(80):
        table.looked_up(9000, f"10.0.2.{n}", "other.example", [SERVER])
    assert names_at(table, 9000) + names_at(table, 9000, source="10.0.0.8") == [
        "vendor.example",
        "later.example",
    ]


def ends(uid, ts, port, dst_ip=SERVER, dst_port=443):
    record = {"ts": T + ts, "uid": uid, "id.orig_h": PUMP, "id.orig_p": port}
    return record | {"id.resp_h": dst_ip, "id.resp_p": dst_port}


def conn(*where, proto="tcp", state="SF"):
    counts = dict.fromkeys(("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes"), 90)
    return ends(*where) | {"proto": proto, "duration": 0.5, "conn_state": state} | counts


LOOK_UP, BY_TLS, BY_HTTP = (
    ("C1", 1, 5000, RESOLVER, 53),
    ("C3", 3, 3, "192.0.2.8"),
    ("C4", 4, 4, "192.0.2.9"),
)
LOGS = {
    "dns": [ends(*LOOK_UP) | {"trans_id": 1, "query": "A.example", "answers": ["c.ex", SERVER]}],
    "ssl": [
        ends("C2", 2, 2) | {"server_name": "forged.example", "established": "T"},
        ends(*BY_TLS) | {"server_name": "tls.example", "established": "T"},
    ],
    "http": [ends(*BY_HTTP) | {"trans_depth": 1, "host": "web.example:81", "uri": "/private"}],
    "dhcp": [
        {"ts": T, "uids": ["C0"], "mac": MAC, "host_name": "pump-5"}
        | {"assigned_addr": PUMP, "lease_time": 60}
    ],
    "conn": [
        conn(*LOOK_UP, proto="udp"),
        conn("C2", 2, 2, state="RSTO"),
        conn(*BY_TLS),
        conn(*BY_HTTP, state="S1"),
    ],
}  # fmt: skip
FIELDS = "dst_name named_by query ended"
NAMED = [
    ("", "", "a.example", ""),
    ("a.example", "dns", "", "reset"),
    ("tls.example", "tls", "", "closed"),
    ("web.example", "http", "", "open"),
]
LEASE = Announcement(T, "dhcp", PUMP, MAC, host_name="pump-5")


def tsv(log, records):
    def cell(value):
        return ",".join(value) if isinstance(value, list) else str(value)

    rows = ["\t".join(map(cell, record.values())) for record in records]
    header = ["#separator \\x09", f"#path\t{log}", "\t".join(["#fields", *records[0]])]
    return "\n".join([*header, *rows, "#close\tnow\n"])


def json_text(log, records):
    return "".join(json.dumps(record) + "\n" for record in records)


def underscores(log, records):
    return json_text(log, records).replace('"id.', '"id_')


def nested(log, records):
    def nest(record):
        inner = {key[3:]: record[key] for key in record if key.startswith("id.")}
        return {key: record[key] for key in record if key[3:] not in inner} | (
            inner and {"id": inner}
        )

    return json_text(log, map(nest, records))


def shipped(log, records):
    return json_text(log, [{"host": {"name": "z"}, "message": json.dumps(r)} for r in records])


def read_named(source, **options):
    said = []
    rows, problems = read(source, on_announcement=said.append, **options)
    return pick(rows, FIELDS), said, list(map(str, problems))


@pytest.mark.parametrize("form", [tsv, json_text, underscores, nested, shipped])
def test_zeek_gives_the_same_names_from_a_folder_its_conn_log_or_one_stream(saved, form):
    paths = {log: saved(form(log, records), f"zeek/{log}.log") for log, records in LOGS.items()}
    assert read_named(paths["conn"]) == read_named(paths["conn"].parent) == (NAMED, [LEASE], [])

    weird = form("weird", [ends("C2", 2, 2) | {"name": "bad_checksum"}])
    stream = saved(weird + "".join(path.read_text() for path in paths.values()) + weird)
    named, said, (problem,) = read_named(stream)
    assert (named, said) == (NAMED, [LEASE])
    assert problem.endswith("passed over 2 records: records of Zeek's other logs (2)")

    for source in stream, paths["conn"].parent:
        rows, _ = read(source, payloads=False, on_announcement=pytest.fail)
        assert (pick(rows, "uid"), "dst_name" in rows[1]) == (
            [(f"C{n}",) for n in (1, 2, 3, 4)],
            False,
        )
    with pytest.raises(InputError, match=r"only dns records.*conn\.log"):
        read(paths["dns"])


def test_a_rotated_log_takes_the_names_of_its_own_hour_and_a_table_carries_them_on(saved):
    def rotated(log, hours, records):
        return saved(gzip.compress(tsv(log, records).encode()), f"day/{log}.{hours}.log.gz")

    rotated("dns", "09:12:40-10:00:00", LOGS["dns"])
    first = rotated("conn", "09:00:00-10:00:00", [conn("C2", 2, 2)])
    second = rotated("conn", "10:00:00-11:00:00", [conn("C9", 4000, 9)])
    assert pick(read(first.parent)[0], "dst_name") == [("a.example",)] * 2
    assert "dst_name" not in read(second)[0][0]
    table = NameTable()
    read(first, names=table)
    assert pick(read(second, names=table)[0], "dst_name") == [("a.example",)]


def test_side_logs_longer_than_the_table_are_read_in_step_with_the_flows(saved):
    count = names.MAX_NAMED_ADDRESSES * 2 // 3
    servers = [[f"2001:db8::{n + 1:x}", f"2001:db8::1:{n:x}"] for n in range(count)]
    answers = [
        LOGS["dns"][0] | {"ts": T + n, "query": f"{n}.example", "answers": both}
        for n, both in enumerate(servers)
    ]
    saved(tsv("dns", answers), "dns.log")
    flows = [conn(f"C{n}", n + 0.5, n, both[0]) for n, both in enumerate(servers)]
    rows, _ = read(saved(tsv("conn", flows), "conn.log"))
    assert pick(rows, "dst_name") == [(f"{n}.example",) for n in range(count)]


def test_a_damaged_side_record_costs_only_itself(saved):
    wrong = LOGS["dns"][0] | {"id.orig_h": "nowhere"}
    saved(json_text("", [wrong, *LOGS["dns"]]) + '{"ts": cut\n', "dns.log")
    rows, (problem,) = read(saved(json_text("", LOGS["conn"]), "conn.log"))
    assert rows[1]["dst_name"] == "a.example"
    assert "dns.log: skipped 2 damaged rows" in str(problem)


@pytest.mark.parametrize("form", [tsv, json_text])
def test_a_follower_reads_the_logs_beside_conn_log_and_again_after_a_restart(saved, tmp_path, form):
    said, problems, path = [], [], tmp_path / "conn.log"
    with LogFollower(path, on_announcement=said.append, on_problem=problems.append) as follower:
        assert follower.poll() is None
        for log, records in LOGS.items():
            saved(form(log, records), f"{log}.log")
        assert pick(rows_of([follower.poll()]), FIELDS) == NAMED
        position = follower.position
    assert (said, problems) == ([LEASE], [])
    with path.open("a") as file:
        file.write(form("conn", [conn("C9", 9, 9)]))
    (tmp_path / "dns.log").touch()
    (tmp_path / "dns.log").rename(tmp_path / "dns.2023-11-14-22-00-00.log")
    (tmp_path / "dns.log").touch()
    with LogFollower(path, position) as follower:
        assert pick(rows_of([follower.poll()]), "dst_name") == [("a.example",)]


def event(kind, second, port, dest_ip, dest_port=443, **more):
    time = f"2023-11-14T22:13:2{second}.000000+0000"
    record = {"timestamp": time, "flow_id": port, "event_type": kind, "src_ip": PUMP}
    record |= {"src_port": port, "dest_ip": dest_ip, "dest_port": dest_port, "proto": "TCP"}
    counts = {
        f"{unit}_to{end}": n
        for unit, n in (("pkts", 2), ("bytes", 900))
        for end in ("server", "client")
    }
    return record | more | {"flow": {"start": time, "end": time} | counts}


@pytest.mark.parametrize("version", [2, 3, "grouped"])
def test_eve_gives_the_same_names(saved, version):
    def flow(*where, sent="1b", received="1b"):
        return event("flow", *where, tcp={"tcp_flags_ts": sent, "tcp_flags_tc": received})

    answers = [{"rrtype": "CNAME", "rdata": "c.example"}, {"rrtype": "A", "rdata": SERVER}]
    dns = event("dns", 1, 5000, RESOLVER, 53, dns={"rrname": "a.example", "answers": answers})
    if version == 3:
        dns |= {"src_ip": RESOLVER, "src_port": 53, "dest_ip": PUMP, "dest_port": 5000}
        dns["dns"] = {"queries": [{"rrname": "a.example"}], "answers": answers}
    elif version == "grouped":
        dns["dns"] = {"rrname": "a.example", "grouped": {"A": [SERVER]}}
    lease = {"client_mac": MAC, "assigned_ip": PUMP, "dhcp_type": "ack", "hostname": "pump-5"}
    events = [
        event("dhcp", 0, 67, RESOLVER, 68, dhcp=lease),
        dns,
        event("tls", 3, 3, "192.0.2.8", tls={"sni": "tls.example"}),
        event("http", 4, 4, "192.0.2.9", http={"hostname": "web.example", "url": "/private"}),
        event("flow", 1, 5000, RESOLVER, 53, proto="UDP"),
        flow(2, 2, SERVER, sent="1e", received="1a"),
        flow(3, 3, "192.0.2.8"),
        flow(4, 4, "192.0.2.9", received="1a"),
    ]
    assert read_named(saved(json_text("", events))) == (NAMED, [LEASE], [])
    with pytest.raises(InputError, match="only dhcp, dns records"):
        read(saved(json_text("", events[:2])))


def test_every_flow_that_zeek_names_in_a_real_office_has_that_name(shared):
    def log(name):
        lines = gzip.decompress((folder / f"{name}.log.gz").read_bytes()).decode().splitlines()
        header = next(line for line in lines if line.startswith("#fields")).split("\t")[1:]
        return [dict(zip(header, it.split("\t"), strict=True)) for it in lines if it[0] != "#"]

    folder = shared / "field/office"
    zeek = {it["uid"]: it["host"] for it in log("http")}
    zeek |= {it["uid"]: it["server_name"] for it in log("ssl")}
    pairs = [(it["dst_name"], zeek[it["uid"]]) for it in read(folder)[0] if it["uid"] in zeek]
    assert len(pairs) > 400
    assert all(ours == theirs for ours, theirs in pairs)


def test_what_the_command_prints_reads_back_the_same(fedward, saved):
    for log, records in LOGS.items():
        path = saved(tsv(log, records), f"{log}.log")
    printed = fedward("flows", path).stdout
    assert read_named(saved(printed)) == (NAMED, [LEASE], [])
    assert fedward("flows", "-", input=printed).stdout == printed
    assert "example" not in fedward("flows", "--no-payloads", path).stdout


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"type": "lookup", "src_ip": PUMP, "name": "a", "addresses": ["b"]}, "'b' is not an IP"),
        ({"type": "lookup", "src_ip": PUMP, "name": "a"}, "lookup: .*`addresses`"),
        ({"type": "announcement", "source": "arp"}, "needs `address` or `mac`"),
        ({"type": "announcement", "source": "snmp", "mac": MAC}, "source"),
        ({"type": "announcement", "source": "nd", "mac": MAC, "network": "x"}, "not a network"),
        ({"type": "announcement", "source": "dhcp", "mac": MAC, "mud_url": "file:///"}, "https"),
        ({"type": "announcement", "source": "arp", "mac": MAC, "ts": -1}, "`ts`"),
        ({"type": "other"}, "not a flow"),
    ],
)
def test_a_wrong_record_is_refused_with_its_cause(fields, cause):
    for record in {"ts": T} | fields, json.dumps({"ts": T} | fields):
        with pytest.raises(InputError, match=cause):
            parse_record(record)
