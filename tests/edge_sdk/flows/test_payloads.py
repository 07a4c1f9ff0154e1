import random
import socket
import ssl
from contextlib import suppress

import msgspec
import numpy as np
import pytest

from edge_sdk.flows import Announcement, Flow, stack_flows
from edge_sdk.flows.flow import json_lines, parse_flow
from edge_sdk.flows.limits import MAX_ANNOUNCEMENTS_PER_MINUTE
from edge_sdk.flows.payloads import PayloadReader, worth_reading
from edge_sdk.flows.problems import Tally
from edge_sdk.flows.submitted import parse_record
from tests.edge_sdk.flows import messages as made
from tests.edge_sdk.flows.messages import MAC

DEVICE, SERVER, RESOLVER = "10.0.0.5", "192.0.2.7", "10.0.0.1"
TCP, UDP, ICMPV6 = 6, 17, 58


def client_hello(name):
    """As this machine's TLS library writes it."""
    sent = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name)
    with suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return sent.read()


def outgoing(proto, port, payload, src_port=40000):
    return proto, DEVICE, src_port, SERVER, port, MAC, payload


def answer(payload, proto=UDP):
    return proto, RESOLVER, 53, DEVICE, 40000, "", payload


def query_for(answer):
    proto, *_, payload = answer
    message = payload[2:] if proto == TCP else payload
    return UDP, DEVICE, 40000, RESOLVER, 53, MAC, message[:2] + b"\1\0" + message[4:]


def read(*packets):
    """The announcements, and the device's flows to the server's ports 443 and 53."""
    said = []
    reader = PayloadReader(None, said.append)
    for packet in packets:
        if packet[2] == 53:
            reader.read(100.0, *query_for(packet))
        reader.read(100.0, *packet)
    flows = [Flow(100.0, 1, "tcp", DEVICE, 40000, SERVER, port, 1, 1, 1, 1) for port in (443, 53)]
    lines = json_lines(reader.names.name_flows(stack_flows(flows))).splitlines()
    return said, *(msgspec.json.decode(line, type=Flow) for line in lines)


RESPONSE = made.dns_response("Updates.Vendor.Example", "2001:db8::1", SERVER)
HELLO = outgoing(TCP, 443, client_hello("tls.vendor.example"))
QUERY = outgoing(UDP, 53, made.dns_query("A.example"))
NAMED = [
    (answer(RESPONSE), "updates.vendor.example", "dns"),
    (answer(b"\0\x80" + RESPONSE, TCP), "updates.vendor.example", "dns"),
    (HELLO, "tls.vendor.example", "tls"),
    (outgoing(TCP, 443, made.HTTP), "api.vendor.example", "http"),
    (outgoing(TCP, 443, b"GET / HTTP/1.1\r\nHost: 192.0.2.7:443\r\n\r\n"), "", ""),
    (outgoing(TCP, 443, b"GET / HTTP/1.1\r\nHost: [::1]\r\n\r\n"), "", ""),
    (outgoing(TCP, 443, b"POST / HTTP/1.0\r\n\r\nHost: body.example\r\n"), "", ""),
    (outgoing(TCP, 443, b"GET / HTTP/1.1\r\nHost: cut.exa"), "", ""),
    (answer(made.dns_response("a<b>\x1b.example", SERVER)), "a?b??.example", "dns"),
    (answer(RESPONSE.replace(b"\x07Updates\x06Vendor", b"\x0eUpdates.Vendor")),
     "updates?vendor.example", "dns"),
]  # fmt: skip
ASKS = {12: b"pump-5\0", 60: b"Maker\x1b[2J", 55: b"\1\3\6", 161: b"https://maker.example/m.json"}
GRANTS = {53: b"\5", 1: b"\xff\xff\xfe\0"}
LINK_LOCAL = "fe80::5"
ANNOUNCED = [
    (
        outgoing(UDP, 67, made.dhcp(1, ASKS), 68),
        {"source": "dhcp", "address": "", "mac": MAC, "host_name": "pump-5"}
        | {"vendor_class": "Maker [2J", "dhcp_options": "1,3,6", "mud_url": ASKS[161].decode()},
    ),
    (
        (UDP, RESOLVER, 67, DEVICE, 68, "", made.dhcp(2, GRANTS, DEVICE)),
        {"source": "dhcp", "mac": MAC, "network": "10.0.0.0/23"},
    ),
    ((UDP, RESOLVER, 67, DEVICE, 68, "", made.dhcp(2, {53: b"\2"}, DEVICE)), None),  # an offer
    (
        (ICMPV6, LINK_LOCAL, 134, "ff02::1", 133, "", made.router_advertisement("2001:db8::")),
        {"source": "nd", "address": LINK_LOCAL, "mac": MAC, "network": "2001:db8::/64"},
    ),
    (
        (ICMPV6, "fe80::6", 136, "ff02::1", 135, MAC,
         b"\x88" + bytes(7) + socket.inet_pton(socket.AF_INET6, LINK_LOCAL)),
        {"source": "nd", "address": LINK_LOCAL, "mac": MAC},
    ),
    (
        outgoing(UDP, 5353, made.mdns("label-3", DEVICE, b"note=room 4", b"ty=Labeller 9"), 5353),
        {"source": "mdns", "host_name": "label-3", "model": "Labeller 9"},
    ),
    (outgoing(UDP, 5353, made.mdns("reflected", "10.0.9.9", b"md=x"), 5353), None),
    (
        outgoing(UDP, 1900, made.SSDP),
        {"source": "ssdp", "model": "maker:Monitor", "software": "Linux/4 UPnP/1.0"},
    ),
    (outgoing(TCP, 6661, made.HL7), {"source": "hl7", "application": "PUMP_GW"}),
    (outgoing(TCP, 6661, b"\x0bMSH|^~\\&|\rPID|1||77||DOE^JANE"), None),
    (outgoing(TCP, 6661, b"\x0bMSH|^~\\&||DOE|"), None),
    (
        outgoing(TCP, 4242, made.dicom_association(1)),
        {"source": "dicom", "application": "CT_2", "software": "SCANNER_3.1"},
    ),
    (
        outgoing(TCP, 50000, made.dicom_association(2), 4242),
        {"source": "dicom", "application": "ARCHIVE", "software": "SCANNER_3.1"},
    ),
    (outgoing(TCP, 4242, b"\1\0\0\0" + b"DOE^JANE" * 20), None),
]  # fmt: skip
PACKETS = [QUERY] + [case[0] for case in NAMED + ANNOUNCED]


@pytest.mark.parametrize(("packet", "name", "named_by"), NAMED, ids=range(len(NAMED)))
def test_a_name_comes_from_dns_tls_or_http(packet, name, named_by):
    said, flow, _ = read(packet)
    assert (said, flow.dst_name, flow.named_by) == ([], name, named_by)


GENUINE = answer(RESPONSE)
FORGED = {
    "another host": (UDP, "10.0.0.66", *GENUINE[2:]),
    "another port": (*GENUINE[:4], 40001, *GENUINE[5:]),
    "another id": answer(b"\0\x08" + RESPONSE[2:]),
    "another name": answer(made.dns_response("b.example", SERVER)),
    "a second answer": answer(made.dns_response("Updates.Vendor.Example", SERVER)),
}


@pytest.mark.parametrize("forged", FORGED)
def test_an_answer_that_no_query_awaits_names_nothing_and_is_counted(forged):
    reader, tally = PayloadReader(), Tally("eth0", print)
    reader.read(1.0, *query_for(GENUINE))
    if forged == "a second answer":
        reader.read(1.0, *answer(made.dns_response("Updates.Vendor.Example", "192.0.2.8")))
    reader.read(1.0, *FORGED[forged])
    reader.report(tally)
    flow = Flow(2.0, 1, "tcp", DEVICE, 40000, SERVER, 443, 1, 1, 1, 1)
    assert "dst_name" not in reader.names.name_flows(stack_flows([flow]))
    unasked = tally.summary.passed_over.get("DNS answers with no query", 0)
    assert (unasked, tally.summary.duplicates) == ((0, 1) if "second" in forged else (1, 0))


def test_dns_wins_over_what_the_device_sends_and_a_look_up_has_its_query():
    query = outgoing(TCP, 53, b"\0\x1b" + made.dns_query("A.example"))
    _, flow, look_up = read(query, answer(RESPONSE), HELLO)
    assert (flow.dst_name, flow.named_by, flow.query) == ("updates.vendor.example", "dns", "")
    assert look_up.query == "a.example"


def test_of_two_names_looked_up_for_one_address_the_sni_chooses():
    _, flow, _ = read(
        answer(made.dns_response("tls.vendor.example", SERVER)), answer(RESPONSE), HELLO
    )
    assert (flow.dst_name, flow.named_by) == ("tls.vendor.example", "dns")


@pytest.mark.parametrize(("packet", "fields"), ANNOUNCED, ids=range(len(ANNOUNCED)))
def test_only_the_listed_fields_are_announced_and_only_once(packet, fields):
    expected = [Announcement(100.0, **{"address": DEVICE} | fields)] if fields else []
    assert read(packet, packet)[0] == expected


def test_the_selection_keeps_these_packets_and_leaves_bulk_data():
    bulk = [outgoing(TCP, 443, b"\x17\3\3\5"), outgoing(UDP, 5004, b"\x80\x60\0\1")]
    rows = [(p[0], p[2], p[4], int.from_bytes(p[6][:4], "big")) for p in PACKETS + bulk]
    assert worth_reading(*np.array(rows).T).tolist() == [True] * len(PACKETS) + [False, False]


def test_an_address_that_changes_hands_is_never_a_repeat():
    said = []
    reader = PayloadReader(None, said.append)
    rival = made.arp(DEVICE).replace(made.PACKED_MAC, b"\2" * 6)
    claims = {0: made.arp(DEVICE), 1: made.arp(DEVICE), 2: rival, 3: made.arp(DEVICE)}
    for ts, claim in (claims | {4: made.arp("0.0.0.0"), 700: made.arp(DEVICE)}).items():
        reader.read_arp(ts, claim)
    assert [each.ts for each in said] == [0, 2, 3, 700]


def test_a_flood_of_announcements_is_shed_and_counted():
    said, problems = [], []
    reader = PayloadReader(None, said.append)
    for n in range(MAX_ANNOUNCEMENTS_PER_MINUTE + 5):
        reader.announce(Announcement(100.0, "dhcp", mac=MAC, host_name=str(n)))
    reader.report(Tally("eth0", problems.append))
    assert (len(said), problems[0].lost) == (MAX_ANNOUNCEMENTS_PER_MINUTE, 5)
    assert len(reader.announce._said) < len(said)


def damaged(payload, draw):
    changed = bytearray(payload)
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(len(changed) + 1)
        insert = draw.choice([b"\xc0\x0c", b"\xff", b"\0", b"://", draw.randbytes(1), b"A" * 300])
        changed[at : at + draw.choice([0, 1, 1, 1, 2, 5000])] = insert
    return bytes(changed)


@pytest.mark.parametrize("seed", range(len(PACKETS)))
def test_whatever_a_damaged_payload_gives_is_valid_and_reads_back(seed):
    draw, (*head, payload) = random.Random(seed), PACKETS[seed]
    cuts = [payload[:end] for end in range(0, len(payload), len(payload) // 50 + 1)]
    for each in cuts + [damaged(payload, draw) for _ in range(120)]:
        said, *flows = read((*head, each))
        assert [parse_record(msgspec.json.encode(record)) for record in said] == said
        assert list(map(parse_flow, flows)) == flows
        PayloadReader(None, said.append).read_arp(0, damaged(made.arp(DEVICE), draw))
