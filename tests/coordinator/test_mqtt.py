"""Whole fleets on real brokers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from bench.fleet import LocalRounds, local_fleet
from coordinator.fleet.embedded_broker import embedded_broker
from edge_sdk.errors import BundleError, FleetError, InputError
from edge_sdk.mqtt import connection, reconnection
from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.envelope import Envelope, Kind
from edge_sdk.protocol.messages import STAGES, HeartbeatStatus
from edge_sdk.protocol.secagg_group import SecAggGroup
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Authority
from tests.brokers import find, free_ports, mosquitto, nats_cluster, wait_until
from tests.edge_sdk.protocol.fleets import assert_counts_exact, assert_exact, task, worker


def workers(count):
    return [worker(f"gateway-{n + 1:0{len(str(count))}}") for n in range(count)]


@pytest.fixture(scope="module")
def embedded():
    with embedded_broker() as broker:
        yield broker


@pytest.fixture
def server(require, tmp_path):
    require(find("mosquitto"), "mosquitto is not installed")
    with mosquitto(tmp_path) as running:
        yield running


@pytest.fixture(params=["embedded", "mosquitto"])
def broker(request):
    if request.param == "embedded":
        return request.getfixturevalue("embedded")
    return Broker.parse(request.getfixturevalue("server").url)


@contextmanager
def outsider(broker, topic):
    """A client of the broker with no keys. Yields it, and every message that it sees."""
    client, seen, subscribed = Client(CallbackAPIVersion.VERSION2), [], threading.Event()
    client.on_message = lambda _, __, message: seen.append((message.topic, message.payload))
    client.on_subscribe = lambda *_: subscribed.set()
    client.connect(broker.addresses[0].host, broker.addresses[0].port)
    client.subscribe(topic)
    client.loop_start()
    try:
        assert subscribed.wait(30)
        yield client, seen
    finally:
        client.disconnect()
        client.loop_stop()


def kinds(seen):
    return [Envelope.parse(payload).header.kind for _, payload in list(seen)]


def test_a_round_and_a_release_and_no_thread_left(broker):
    before = set(threading.enumerate())
    with local_fleet(workers(5), broker) as fleet:
        result = fleet.rounds.run(task(4, bytes(150_000), 70_000), fleet.names[:4])
        assert result.participants == fleet.names[:4]
        assert_exact(result.groups[0])
        assert list(result.gateways["gateway-1"].stage_seconds) == list(STAGES)
        bundle = sign_release(fleet.identity, 1, bytes(200_000))
        fleet.rounds.publish(bundle)
        assert fleet.rounds.wait_for_release() == []
        assert fleet.releases == dict.fromkeys(fleet.names, bundle)
    assert set(threading.enumerate()) <= before


def test_the_broker_sees_no_model_update_or_bundle(broker):
    secret = np.random.default_rng(1).bytes(80_000)
    update = np.random.default_rng(2).integers(-40, 40, 30_000)
    answer = Contribution(np.arange(10**6, 10**6 + 8), update.astype(np.float32))
    with (
        outsider(broker, "fedward/#") as (_, seen),
        local_fleet([lambda _: answer] * 3, broker) as it,
    ):
        question = Task("a private kind", b"private settings", secret, len(update), 42.0, 8)
        (group,) = it.rounds.run(question, it.names).groups
        it.rounds.publish(sign_release(it.identity, 1, secret))
        it.rounds.wait_for_release()
        wait_until(lambda: kinds(seen).count(Kind.BLOB) >= 12 and Kind.REVEAL in kinds(seen))
    assert group.update.tolist() == (3 * update).tolist()
    capture = b"".join(payload for _, payload in seen)
    plain = [
        secret,
        *(update.astype(t).tobytes() for t in "bhef"),
        answer.counts.astype("i").tobytes(),
    ]
    pieces = [whole[at : at + 16] for whole in plain for at in range(0, len(whole) - 16, 1000)]
    assert not any(piece in capture for piece in [*pieces, b"private"])


def test_upload_is_within_a_quarter_of_a_byte_per_parameter(embedded):
    answer = Contribution(np.arange(64), np.ones(12_000, np.float32))
    with local_fleet([lambda _: answer] * 10, embedded) as fleet:
        with outsider(embedded, f"fedward/{fleet.identity.fleet}/up/+") as (_, seen):
            result = fleet.rounds.run(
                Task("train", b"", bytes(24_000), 12_000, 1.0, 64), fleet.names
            )
            wait_until(lambda: kinds(seen).count(Kind.REVEAL) >= 10)
        assert result.bytes_up == sum(len(payload) for _, payload in seen)
    packets = sum(8 + len(topic) + len(payload) for topic, payload in seen)  # with MQTT's header
    assert packets / 10 / 12_000 <= 1.25


@pytest.mark.parametrize("stage", list(STAGES)[1:])
def test_a_round_outlives_a_broker_killed_at_any_stage(server, stage, monkeypatch):
    ask = SecAggGroup._ask

    def kill_then_ask(group, next_stage, *rest):
        if next_stage == stage:
            server.restart()
        return ask(group, next_stage, *rest)

    monkeypatch.setattr(SecAggGroup, "_ask", kill_then_ask)
    with local_fleet(workers(3), Broker.parse(server.url)) as fleet:
        first = server.process
        assert_exact(fleet.rounds.run(task(3), fleet.names, stage_deadline_s=10).groups[0])
        assert server.process is not first


def test_gateways_may_start_before_the_broker_and_the_coordinator(server):
    authority, broker, names = Authority.create("ward"), Broker.parse(server.url), ["a", "b", "c"]
    server.kill()
    with ExitStack() as stack:
        for name in names:
            gateway = Participant(
                authority.enrol(name), broker, work=worker(name), on_release=print
            )
            stack.enter_context(gateway)
        gateway.report(HeartbeatStatus(inference_us=np.float32(3), problem="line\nbreak"))
        wait_until(lambda: "Connection refused" in gateway.problem)
        server.restart()
        rounds = stack.enter_context(
            LocalRounds(authority.enrol("coordinator", "coordinator"), broker)
        )
        assert rounds.wait_for_gateways(names) == []
        assert rounds.gateways()["c"].status == HeartbeatStatus(3.0, 0, "line break")
        assert_exact(rounds.run(task(3), rounds.online()).groups[0])
        assert (gateway.online, gateway.problem) == (True, "")


def test_training_for_several_keep_alive_periods_holds_up_nothing_else(server, monkeypatch):
    monkeypatch.setattr(connection, "_KEEPALIVE_S", (1, 1))
    authority, broker = Authority.create("ward"), Broker.parse(server.url)
    coordinator, released = authority.enrol("coordinator", "coordinator"), threading.Event()

    def slow(task):
        rounds.publish(sign_release(coordinator, 1, b"meanwhile"))
        assert released.wait(30)
        threading.Event().wait(3)
        return worker("a")(task)

    with ExitStack() as stack:
        rounds = stack.enter_context(LocalRounds(coordinator, broker))
        for name, work in {"a": slow, "b": worker("b"), "c": worker("c")}.items():
            on_release = (lambda _: released.set()) if name == "a" else len
            stack.enter_context(
                Participant(authority.enrol(name), broker, work=work, on_release=on_release)
            )
        rounds.wait_for_gateways("abc")
        assert_exact(rounds.run(task(3), "abc").groups[0])


def test_a_subscription_that_the_broker_loses_is_made_again(server, monkeypatch):
    with local_fleet(workers(3), Broker.parse(server.url)) as fleet:
        link = fleet.rounds._link
        fleet.rounds._loop.call(lambda: link._client.unsubscribe(list(link._topics)))
        monkeypatch.setattr(reconnection, "_SILENCE_S", 0.5)
        assert_exact(fleet.rounds.run(task(3), fleet.names, deadline_s=30).groups[0])


def test_errors_in_a_gateways_callbacks_reach_the_coordinator_as_reasons(embedded):
    def too_few(_):
        raise InputError("it has 3 rows")

    with local_fleet([too_few, lambda _: {}["10.0.0.7"], lambda _: None], embedded) as fleet:
        assert fleet.rounds.run(task(3), fleet.names).left_out == {
            "gateway-1": "declined: it has 3 rows",
            "gateway-2": "declined: its work failed with KeyError",
            "gateway-3": "declined: it has nothing to give to this task",
        }

        def pinned(_):
            raise BundleError("pinned to release 0")

        with Participant(fleet.authority.enrol("pinned"), embedded, work=print, on_release=pinned):
            fleet.rounds.publish(sign_release(fleet.identity, 1, b""))
            assert fleet.rounds.wait_for_release([*fleet.names, "pinned"]) == ["pinned"]
            assert "pinned to release 0" in fleet.rounds.gateways()["pinned"].status.problem


@pytest.mark.parametrize("size", [500_000, 40_000_000])
def test_an_oversized_payload_changes_nothing_and_is_counted(server, size):
    broker = Broker.parse(server.url)
    with local_fleet(workers(3), broker) as fleet, outsider(broker, "nothing") as (client, _):
        client.publish(f"fedward/{fleet.identity.fleet}/up/gateway-1", bytes(size))
        wait_until(lambda: fleet.rounds.refused.get("oversized"))
        assert_exact(fleet.rounds.run(task(3), fleet.names).groups[0])


def test_heartbeats_are_answered_while_an_enrolment_waits_for_the_disk(embedded):
    authority, options = Authority.create("slow"), {"work": print, "on_release": print}
    with (
        LocalRounds(authority.enrol("coordinator", "coordinator"), embedded) as rounds,
        Participant(authority.enrol("old"), embedded, heartbeat_s=0.1, **options) as old,
        ExitStack() as stack,
    ):
        assert rounds.wait_for_gateways(["old"]) == []
        with rounds.ledger.transaction():  # a commit that takes as long as this block
            stack.enter_context(Participant(authority.enrol("new"), embedded, **options))
            wait_until(lambda: rounds._storing)
            for flows in 1, 2:
                old.report(HeartbeatStatus(flows=flows))
                wait_until(lambda n=flows: rounds.gateways()["old"].status.flows == n)
            assert list(rounds.gateways()) == ["old"]
        assert rounds.wait_for_gateways(["new"]) == []


def test_closing_ends_a_running_round(embedded):
    authority = Authority.create("closing")
    coordinator, absent = authority.enrol("coordinator", "coordinator"), authority.enrol("absent")
    with ThreadPoolExecutor() as pool, outsider(embedded, "fedward/closing/down/+") as (_, seen):
        with LocalRounds(coordinator, embedded, [absent.certificate]) as rounds:
            running = pool.submit(rounds.run, task(3), ["absent"])
            wait_until(lambda: seen)
            with pytest.raises(FleetError, match="already running"):
                rounds.run(task(3), [])
        with pytest.raises(FleetError, match="closed in mid-round"):
            running.result()


def test_a_missing_broker_gets_one_clear_line():
    broker = Broker.parse(f"mqtt://127.0.0.1:{free_ports(1)[0]}")
    with LocalRounds(
        Authority.create("ward").enrol("coordinator", "coordinator"), broker
    ) as rounds:
        wait_until(lambda: rounds.problem)
        with pytest.raises(
            FleetError, match=f"cannot reach the broker at {broker}: Connection ref"
        ):
            rounds.wait_for_broker(timeout_s=0)


def test_a_busy_port_gets_one_clear_line(embedded):
    with (
        pytest.raises(FleetError, match="cannot listen on"),
        embedded_broker(port=embedded.addresses[0].port),
    ):
        pass


def fleet_on_a_cluster(stack, folder):
    folder.mkdir()
    nodes = [stack.enter_context(node) for node in nats_cluster(folder)]
    broker = Broker.parse(",".join(node.url for node in nodes))
    return nodes, stack.enter_context(local_fleet(workers(6), broker, timeout_s=60))


def test_a_cluster_survives_the_loss_of_the_coordinators_node(require, tmp_path, monkeypatch):
    monkeypatch.setattr(reconnection, "_SILENCE_S", 10)
    require(find("nats-server"), "nats-server is not installed")
    with ExitStack() as stack:
        try:
            nodes, fleet = fleet_on_a_cluster(stack, tmp_path / "first")
        except FleetError:  # on a busy machine, now and then a new cluster never admits anyone
            stack.close()
            nodes, fleet = fleet_on_a_cluster(stack, tmp_path / "second")
        assert_exact(fleet.rounds.run(task(6), fleet.names, deadline_s=60).groups[0])
        nodes[fleet.rounds._link._node].kill()
        # The surviving nodes may first have to elect a leader.
        for _ in range(6):
            result = fleet.rounds.run(task(6), fleet.names, deadline_s=25, stage_deadline_s=15)
            for group in result.groups:
                # A group of fewer than six has another grid, so its update is rounded.
                assert_counts_exact(group)
            if result.participants == fleet.names:
                break
        assert result.participants == fleet.names
        assert_exact(result.groups[0])


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("mqtt://ward", "mqtt://ward:1883"),
        (" MQTTS://Ward , wss://[::1]/x", "mqtts://ward:8883,wss://[::1]:443"),
        ("ws://user:p%40ss@ward:81", "ws://ward:81"),
    ],
)
def test_addresses(url, expected):
    broker = Broker.parse(url)
    assert str(broker) == expected
    assert broker.password == ("p@ss" if "@" in url else None)
    assert "p@ss" not in repr(broker)


@pytest.mark.parametrize(
    "url",
    ["", "ward:1883", "http://ward:80", "mqtt://", "mqtt://u:secret@h:x", "mqtt://u:secret,2@h"],
)
def test_a_bad_address_is_refused_without_its_password(url):
    with pytest.raises(InputError, match="not a broker's address") as refusal:
        Broker.parse(url)
    assert "secret" not in str(refusal.value)
