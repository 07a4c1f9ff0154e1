"""Whole gateways and a whole coordinator, with a real broker and keys from enrolment."""

import base64
import ipaddress
import sqlite3
import struct
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import pytest
from msgspec import msgpack
from nacl.exceptions import CryptoError

from bench.data.history import incident
from bench.data.sensors import probes
from coordinator.fleet.embedded_broker import embedded_broker
from coordinator.pki.enrolment import CertificateAuthority, read_requests, write_request
from coordinator.review.cases import Answer, Filed
from coordinator.service import Service
from coordinator.settings import BrokerSettings, CoordinatorSettings, Schedule
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from edge_sdk.mqtt.connection import Connection
from edge_sdk.protocol.envelope import Envelope, Kind, box_between
from edge_sdk.service import key_files
from edge_sdk.service.event_loop import EventLoop
from edge_sdk.sinks.outlets import Sink
from edge_sdk.trust.bundle_file import sign_release
from tests.gateways import START, Watched, configure, lines_of, ordinary, until, ward_model

SOURCE, PEER, PORT = "10.77.31.209", "93.184.216.34", 47_808
NAME, MAC, ID = "pump-of-mrs-okafor", "02:42:ac:11:9f:e3", "serial-88213377"
DEVICE = f'[[device]]\nname = "{NAME}"\nid = "{ID}"\n'


def attack(start=START, count=60):
    return probes(count, start, src_ip=SOURCE, dst_ip=PEER, dst_port=PORT, src_mac=MAC, device=ID)


@pytest.fixture(scope="module")
def broker():
    with embedded_broker() as running:
        yield running


class Fleet:
    def __init__(self, folder, broker):
        self.folder, self.broker = folder, broker
        self.ca = CertificateAuthority.create(f"fleet-{abs(hash(folder))}", folder / "authority")
        self.ca.open_epoch(folder / "keys")
        self.identity = key_files.load_identity(folder / "keys", "coordinator")

    def coordinator(self, **more):
        folder, broker = self.folder, BrokerSettings(str(self.broker))
        return Service(
            CoordinatorSettings(folder / "keys", folder / "state", broker=broker, **more)
        )

    def gateway(self, name, share="", heartbeat_s=600):
        folder = self.folder / name
        if not folder.exists():
            path, _ = write_request(name, folder / "keys")
            requests = read_requests([path], self.ca.authority)
            self.ca.certify(requests, "gateway", replace=False)
            (folder / "fleet.fwb").write_bytes(
                sign_release(self.identity, 1, ward_model().encode())
            )
        text = f'model = "fleet.fwb"\n{DEVICE}[limits]\nheartbeat_s = {heartbeat_s}\n'
        text += f'[fleet]\nbroker = "{self.broker}"\nkeys = "keys"\n'
        return Watched(configure(folder, text + (share and f'share = "{share}"'), model=False))

    @contextmanager
    def capture(self):
        """Yields every message on the fleet's topics, and a way to publish."""
        wires = []
        with EventLoop() as loop:
            callbacks = {"on_connect": bool, "on_message": wires.append, "on_tick": bool}
            link = Connection(
                loop, self.broker, "tap", [f"fedward/{self.identity.fleet}/#"], **callbacks
            )
            loop.call(link.open)
            until(lambda: link.connected)
            yield wires, lambda topic, wire: loop.call(partial(link.send, topic, wire))
            loop.call(link.close)

    def in_coordinators_reach(self, wires):
        """Its files, the broker's traffic, and all of that which its key opens."""
        found = [path.read_bytes() for path in (self.folder / "state").iterdir()]
        opened = []
        for message in map(Envelope.parse, wires):
            if message.header.sender != "coordinator" and message.body:
                box = box_between(self.identity, self.ca.active()[message.header.sender])
                with suppress(CryptoError):  # not every body is for the coordinator
                    opened.append(box.decrypt(message.body))
        assert opened
        return b"\0".join([*found, *wires, *opened]), opened


@pytest.fixture
def fleet(tmp_path, broker):
    return Fleet(tmp_path, broker)


def spellings(*secrets):
    for text in map(str.encode, secrets):
        yield text
        yield text.hex().encode()
        # Inside longer base64, a text is spelled in one of three ways.
        yield from (base64.b64encode(text[skip:])[:-4] for skip in range(3))


def named_in(reach, opened, *more):
    """The secrets that can be found. Four bytes are sought only in the little that was opened."""
    secrets = SOURCE, PEER, NAME, MAC, ID, *more
    packed = {address: ipaddress.ip_address(address).packed for address in (SOURCE, PEER)}
    packed[MAC] = bytes.fromhex(MAC.replace(":", ""))
    return [
        secret
        for secret in secrets
        if any(it in reach for it in spellings(secret))
        or (secret in packed and any(packed[secret] in each for each in opened))
    ]


def of_kind(wires, kind):
    return [wire for wire in wires if Envelope.parse(wire).header.kind is kind]


def answer_at(gateway):
    return gateway._review_queue.case(gateway.incidents[0].id).answer


def caught_up(gateway):
    return until(lambda: gateway.status().sinks.get("the fleet") == 0)


@pytest.mark.parametrize("share", ["", "pseudonymous", "full"])
def test_what_the_coordinator_can_find_of_a_site(fleet, share):
    with fleet.capture() as (wires, _), fleet.coordinator() as service:
        with fleet.gateway("a", share) as gateway:
            gateway.feed(attack())
            id_ = until(lambda: gateway.incidents)[0].id
            assert (gateway.incidents[0].host, gateway.incidents[0].ports) == (NAME, [PORT])
            if share:
                until(lambda: lines_of(fleet.folder / "state/eve.json"))
            gateway._membership._report()
            service.rounds._loop.call(
                lambda: service.rounds._dispatch(service.rounds._server.connected(0))
            )
            until(lambda: (it := service.rounds.gateways().get("a")) and it.status.incidents)
            until(lambda: len(of_kind(wires, Kind.WELCOME)) >= 2)
        reach, opened = fleet.in_coordinators_reach(wires)
        secrets = SOURCE, PEER, NAME, MAC, ID, id_
        assert named_in(reach, opened, id_) == (list(secrets) if share == "full" else [])
        assert not any(it in wire for wire in wires for it in spellings(*secrets))
        ports = b"%d" % PORT, msgpack.encode(PORT), struct.pack(">d", PORT)
        assert any(it in each for each in opened for it in ports) == bool(share)
        assert bool(of_kind(wires, Kind.REPORT)) == bool(service.cases.queue()) == bool(share)
    with closing(sqlite3.connect(service.settings.database)) as database:
        assert (f"{PORT}," in "".join(database.iterdump())) == bool(share)


def test_sharing_only_counts_reveals_no_name_in_a_round_either(fleet):
    names = ["a", "b", "c"]
    with ExitStack() as stack:
        wires, _ = stack.enter_context(fleet.capture())
        service = stack.enter_context(fleet.coordinator(schedule=Schedule(min_gateways=9)))
        for name in names:
            stack.enter_context(fleet.gateway(name)).feed(attack(count=200))
        until(lambda: set(names) <= set(service.presence.ready()))
        observed = Federation(service.rounds.run, Plan()).observe(names, ward_model())
        assert observed["actions"].sum() == 600
        until(lambda: len(of_kind(wires, Kind.REVEAL)) >= 3)
        reach, opened = fleet.in_coordinators_reach(wires)
        _, uploads = fleet.in_coordinators_reach(of_kind(wires, Kind.MASKED))
    assert named_in(reach, opened) == []
    assert str(PORT).encode() not in reach
    # One gateway's histograms would give its ports away. They are mostly zeros, and masks are not.
    assert [each.count(0) < len(each) / 10 for each in uploads] == [True] * 3


def test_one_answer_quiets_every_gateway_teaches_it_and_can_be_undone(fleet):
    sinks = tuple(Sink(fleet.folder / form, format=form) for form in ("eve", "ocsf", "cef"))
    with ExitStack() as stack:
        wires, publish = stack.enter_context(fleet.capture())
        service = stack.enter_context(fleet.coordinator(sink=sinks))
        levels = {"a": "pseudonymous", "b": "full", "c": "full"}
        a, b, c = (stack.enter_context(fleet.gateway(*each)) for each in levels.items())
        for gateway in a, b, c:
            gateway.feed(attack())
        until(lambda: service.cases.count_incidents() == 3)
        (case,) = service.cases.queue()
        assert (case.gateways, case.flows > 0) == (3, True)
        alias = next(each.about.id for each in case.examples if each.gateway == "a")
        assert a.notice("shared").message.endswith(f"{a.incidents[0].id} as {alias}")
        until(lambda: {it["host"] for it in lines_of(fleet.folder / "eve")} == set(levels))
        until(lambda: len(lines_of(fleet.folder / "ocsf")) >= 3)
        until(lambda: (it := fleet.folder / "cef").exists() and "c6a2=100::" in it.read_text())

        c.ask("answer", id=c.incidents[0].id, answer={"verdict": "attack"})
        service.cases.answer(case.id, Answer("benign", "ana", note="an update"))
        for gateway in a, b:
            assert "ana (through the fleet) answered" in gateway.notice("answer").message
            assert [label for label, _ in gateway._review_queue.answered_rows()] == ["benign"]
        a.feed(attack(START + 1))
        assert sum(a.status().suppressed.values()) > 0
        until(lambda: not any(map(service.cases.answers_for, levels)))
        assert answer_at(c).verdict == "attack"
        states = {it.gateway: (it.site_answer, it.delivery) for it in service.cases.incidents(1)}
        assert states == {"a": ("", "taken"), "b": ("", "taken"), "c": ("attack", "")}

        earlier = list(wires)
        service.cases.undo(case.id, "ben")
        assert "ben (through the fleet) undid" in a.notice("undo").message
        until(lambda: not any(map(service.cases.answers_for, levels)))
        assert (answer_at(a), a._review_queue.answered_rows(), answer_at(c).verdict) == (
            None,
            [],
            "attack",
        )

        receipts = [
            w for w in of_kind(earlier, Kind.RECEIPT) if Envelope.parse(w).header.recipient == "a"
        ]
        stale = lambda: a._membership._participant.refused.get("stale", 0)  # noqa: E731
        before = stale()
        for wire in receipts:
            publish(f"fedward/{fleet.identity.fleet}/down/a", wire)
        until(lambda: stale() >= before + len(receipts))
        assert answer_at(a) is None
        assert a.ask("verify")["size"] > 0


def test_incidents_and_answers_outlast_outages_and_are_not_repeated(fleet):
    with fleet.gateway("a", "full") as gateway:
        gateway.feed(attack())
        until(lambda: gateway.incidents)
    with fleet.coordinator() as service:
        with fleet.gateway("a", "full") as gateway:
            caught_up(gateway)
        (case,) = service.cases.queue()
        assert (case.incidents, case.flows, case.examples[0].about.state) == (1, 60, "closed")
        until(lambda: lines_of(fleet.folder / "state/eve.json"))
        service.cases.answer(case.id, Answer("attack", "ana"))
    forwarded = lines_of(fleet.folder / "state/eve.json")
    with fleet.capture() as (wires, _), fleet.coordinator() as service:
        with fleet.gateway("a", "full") as gateway:
            assert "answered" in gateway.notice("answer").message
            until(lambda: not service.cases.answers_for("a"))
        assert not any(b"examples" in each for each in fleet.in_coordinators_reach(wires)[1])
    assert lines_of(fleet.folder / "state/eve.json") == forwarded


def test_the_fleet_learns_of_a_sites_own_answer_but_not_of_its_note(fleet):
    with fleet.capture() as (wires, _), fleet.coordinator() as service:
        with fleet.gateway("a", "pseudonymous") as gateway:
            gateway.feed(attack())
            until(service.cases.queue)
            id_ = gateway.incidents[0].id
            gateway.ask("answer", id=id_, answer={"verdict": "benign", "note": "ward-secret"})
            until(lambda: service.cases.get(1).state == "closed")
            gateway.ask("undo", id=id_)
            until(lambda: service.cases.get(1).state == "waiting")
        assert named_in(*fleet.in_coordinators_reach(wires), id_, "ward-secret") == []


def test_an_answer_to_an_incident_that_the_gateway_does_not_know_is_shown_as_refused(fleet):
    """As when the gateway has been given new keys since it shared the incident."""
    with fleet.coordinator() as service, fleet.gateway("a", "full"):
        service.cases.add([Filed("a", incident(), handle=b"made with other keys")])
        service.cases.answer(1, Answer("benign", "ana"))
        until(lambda: not service.cases.answers_for("a"))
        assert [it.delivery for it in service.cases.incidents(1)] == ["refused"]


def test_an_attack_that_goes_on_is_answered_once_at_its_gateway(fleet):
    with fleet.coordinator() as service, fleet.gateway("a", "pseudonymous") as gateway:
        gateway.feed(attack())
        service.cases.answer(until(service.cases.queue)[0].id, Answer("attack", "ana"))
        gateway.notice("answer")
        gateway.feed(attack(START + 9000))
        until(lambda: service.cases.count_incidents() == 2 and not service.cases.answers_for("a"))
        assert (service.cases.queue(), len(gateway._review_queue.answered_rows())) == ([], 1)


@pytest.mark.parametrize("crashes", [False, True])
def test_raising_the_sharing_level_shares_no_earlier_incident(fleet, crashes):
    with fleet.gateway("a", "full"):
        pass
    with fleet.gateway("a", "counts") as gateway:
        if crashes:  # which leaves the incident open, for the next start to close
            gateway._detection.triage.close_all = list
        gateway.feed(attack())
        until(lambda: gateway.incidents)
    key_files.write(fleet.folder / "a/keys/sharing", key_files.SharingFile("full"))
    with fleet.coordinator() as service, fleet.gateway("a") as gateway:
        gateway.feed(attack(START + 9000))
        until(lambda: gateway.incidents)
        caught_up(gateway)
        (case,) = until(service.cases.queue)
        assert (case.incidents, case.first) == (1, START + 9000)


def test_a_sink_that_was_down_catches_up(fleet):
    path = fleet.folder / "later/eve.json"
    with fleet.coordinator(sink=(Sink(path),)) as service, fleet.gateway("a", "full") as gateway:
        gateway.feed(attack())
        assert "is down" in until(lambda: service.problems.get("sinks"))
        path.parent.mkdir()
        service._forwarders[0].wake()
        assert until(lambda: lines_of(path))[0]["src_ip"] == SOURCE
        until(lambda: "sinks" not in service.problems)


def test_heartbeats_count_a_sites_devices(fleet):
    def reported():
        member = service.presence.members.get("a")
        return member and member.presence.status.devices

    coordinator = fleet.coordinator(schedule=Schedule(retry_s=0.5))
    with coordinator as service, fleet.gateway("a", heartbeat_s=0.3) as gateway:
        gateway.feed(ordinary())
        servers = {"10.20.0.12", "10.20.0.13", "10.20.0.14"}  # they only answer
        until(lambda: reported() == len({*ordinary()["src_ip"], *servers}))
