"""Reports and receipts on a network that loses and replays them, and what a report may hold."""

from contextlib import closing

import pytest
from msgspec import json
from msgspec.structs import replace

from bench.data.history import incident
from coordinator.review import filing
from coordinator.review.cases import Cases
from coordinator.store.schema import open_database
from edge_sdk.gateway.pseudonyms import Pseudonyms
from edge_sdk.protocol.envelope import Kind
from edge_sdk.protocol.messages import IncidentReport, SharedIncident
from tests.edge_sdk.protocol.fleets import kind_of, record, wired


@pytest.fixture
def fleet(tmp_path):
    fleet, path = wired(2), tmp_path / "coordinator.db"
    with closing(fleet.database), closing(open_database(path)) as fleet.database:
        identity = fleet.authority.enrol("coordinator", "coordinator")
        fleet.start_coordinator(identity, lambda ledger: Cases(ledger, path, lambda: 20))
        with closing(fleet.cases):
            fleet.wait(5)
            yield fleet


def share(fleet, *incidents):
    texts = (each if isinstance(each, bytes) else json.encode(each) for each in incidents)
    report = IncidentReport(tuple(SharedIncident(text, b"", "") for text in texts))
    fleet._handle_outputs("g00", fleet.members["g00"].share(report, fleet.now))


@pytest.mark.parametrize("lost", [Kind.REPORT, Kind.RECEIPT])
def test_a_report_is_repeated_until_its_receipt_and_filed_once(fleet, lost):
    seen = []

    def carry(packet):
        seen.append(kind := kind_of(packet))
        return [] if kind is lost and seen.count(kind) < 4 else [(0, packet.wire)]

    fleet.carry = carry
    share(fleet, incident())
    fleet.wait(400)
    assert (seen.count(Kind.REPORT), fleet.cases.count_incidents()) == (4, 1)


@pytest.mark.parametrize("kind", [Kind.REPORT, Kind.RECEIPT])
def test_a_changed_byte_in_a_report_or_its_receipt_is_refused(fleet, kind):
    held = []
    fleet.carry = lambda it: held.append(it) or [] if kind_of(it) is kind else [(0, it.wire)]
    share(fleet, incident())
    fleet.wait(1)
    ((_, recipient, wire),) = held
    party = fleet.members.get(recipient, fleet.server)
    before = party.refused.total()
    for at in range(len(wire)):
        assert not party.receive(wire[:at] + bytes([wire[at] ^ 1]) + wire[at + 1 :], fleet.now)
    assert party.refused.total() == before + len(wire)
    assert party.receive(wire, fleet.now)


def test_a_replayed_report_is_refused(fleet):
    packets = record(fleet)
    share(fleet, incident())
    fleet.wait(70)
    with fleet.cases._ledger.transaction() as database:
        assert filing.expire(database, 99, 1e12)
    fleet.deliver("coordinator", packets[0].wire)
    assert (kind_of(packets[0]), fleet.cases.queue()) == (Kind.REPORT, [])
    assert fleet.server.refused["stale"] == 1


def test_a_revoked_coordinator_is_sent_no_incident(fleet):
    fleet.authority.revoke(fleet.identity.certificate)
    fleet.members["g00"].state.adopt(fleet.authority.revocations)
    packets = record(fleet)
    share(fleet, incident())
    fleet.wait(10)
    assert Kind.REPORT not in map(kind_of, packets)


def test_invalid_incidents_do_not_hold_up_the_others(fleet):
    invalid = [
        b"\xff",
        b'{"a":' * 3000,
        incident(examples=[]),
        incident(id="../x"),
        incident(flows=2**63),
        incident(cost=-1.0),
        incident(last=1e300),
        incident(peer="no\0address"),
    ]
    share(fleet, *invalid, incident(class_="<b>\n"))
    fleet.wait(1)
    assert fleet.server.refused["malformed"] == len(invalid)
    assert [case.summary[:6] for case in fleet.cases.queue()] == ["<b>\\n "]


def test_tokens_hold_at_one_site_and_destinations_across_the_fleet():
    one, other = (Pseudonyms(own * 64, lambda: b"fleet") for own in (b"1", b"2"))
    first, later = one.pseudonymise(incident(1)), one.pseudonymise(incident(2))
    assert first.host == later.host == first.sources[0] != other.pseudonymise(incident(1)).host
    assert one.destination(incident()) == other.destination(incident(peer="93.184.216.99"))
    assert one.destination(incident()) != one.destination(incident(peer="93.184.217.34"))
    assert one.destination(incident()) != Pseudonyms(b"1" * 64, bytes).destination(incident())
    assert one.destination(incident(peer="fe80::1")) == "the local network"
    assert (one.id_of(one.handle("a")), one.id_of(other.handle("a"))) == ("a", None)
    assert one.id_of(b"") is None


def test_a_name_among_the_reasons_is_a_token_too():
    (example,) = incident().examples
    top = [replace(example.top[0], feature="server", value="pacs.local", usual="ehr.local")]
    named = incident(reason="Server: pacs.local", examples=[replace(example, top=top)])
    disguised = Pseudonyms(b"1" * 64, bytes).pseudonymise(named)
    assert disguised.reason.startswith("Server: device-")
    assert b".local" not in json.encode(disguised)
