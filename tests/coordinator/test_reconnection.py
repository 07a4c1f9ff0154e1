"""A lasting fault must not make a client reconnect often, and its cause must be named."""

import socket
import time
from contextlib import ExitStack

import pytest

import firmware_profiles
from bench.fleet import LocalRounds
from edge_sdk.mqtt import connection, reconnection
from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.connection import CONNECTION_BYTES, Connection
from edge_sdk.mqtt.participant import Participant
from edge_sdk.mqtt.reconnection import Reconnection
from edge_sdk.protocol.messages import HeartbeatStatus
from edge_sdk.trust.identity import Authority
from tests.brokers import find, mosquitto, wait_until

MONTH_S = 30 * 86_400
AUTHORITY = Authority.create("ward")


@pytest.fixture
def broker(require, tmp_path):
    require(find("mosquitto"), "mosquitto is not installed")
    with mosquitto(tmp_path) as running:
        yield Broker.parse(running.url)


def gateway(identity, broker, **options):
    return Participant(identity, broker, work=print, on_release=print, **options)


def test_an_idle_fleet_with_slow_heartbeats_does_not_reconnect(broker, monkeypatch):
    monkeypatch.setattr(reconnection, "_SILENCE_S", 1)
    connects, silences = [], []
    for name, calls in ("_connect", connects), ("_on_silence", silences):

        def recording(link, *arguments, method=getattr(Connection, name), calls=calls):  # noqa: B008
            calls.append(link)
            method(link, *arguments)

        monkeypatch.setattr(Connection, name, recording)
    with LocalRounds(AUTHORITY.enrol("coordinator", "coordinator"), broker) as rounds:
        rounds.wait_for_broker(timeout_s=30)
        with gateway(AUTHORITY.enrol("hub"), broker, heartbeat_s=1800):
            assert rounds.wait_for_gateways(["hub"]) == []
            heard = time.monotonic()
            wait_until(lambda: silences and not rounds._link._probed)
            assert rounds.gateways()["hub"].silent_s >= time.monotonic() - heard - 0.5
    assert len(connects) == 2
    assert not rounds.refused.get("malformed")


@pytest.mark.parametrize("fault", ["no coordinator", "refused login", "cloned"])
def test_a_lasting_fault_stays_within_a_metered_gateways_month(fault):
    limits = firmware_profiles.load("pi-zero-2w").limits
    policy, now, handshakes = Reconnection(limits["heartbeat_s"]), 0.0, 0
    while now < MONTH_S:
        handshakes += 1
        if fault == "refused login":
            now += 0.75 * policy.failed(reached_broker=True)  # the mean of the random factor
            continue
        policy.connected(now)
        if fault == "no coordinator":
            now += policy.silence_s
            policy.unanswered()
        now += 0.75 * policy.lost(by_broker=fault == "cloned")
    # Heartbeats and pings may take the other 40%.
    assert handshakes * CONNECTION_BYTES < 0.6 * limits["link_mb_a_month"] * 1e6


def test_two_gateways_from_one_image_back_off_and_name_the_cause(broker, monkeypatch):
    monkeypatch.setattr(reconnection, "_FIRST_WAIT_S", 0.02)
    identity = AUTHORITY.enrol("cloned")
    with ExitStack() as stack:
        twins = [stack.enter_context(gateway(identity, broker)) for _ in range(2)]
        wait_until(lambda: all("cloned image" in twin.problem for twin in twins))
        assert all(twin.link_bytes < 12 * CONNECTION_BYTES for twin in twins)
        twins[0].report(HeartbeatStatus())
        assert "cloned image" in twins[0]._member.status.problem


def test_the_warning_ends_once_a_connection_lasts_and_a_restarting_broker_causes_none():
    policy = Reconnection(heartbeat_s=60)
    for _ in range(10):
        policy.lost(by_broker=True)
        policy.failed(reached_broker=False)
    assert not policy.is_contested
    waits = [policy.lost(by_broker=True) for _ in range(20)]
    policy.connected(0)
    policy.still_connected(2 * waits[-1])
    assert policy.is_contested
    policy.still_connected(3600)
    assert not policy.is_contested


@pytest.mark.parametrize("scheme", ["mqtts", "ws"])
def test_a_stalled_handshake_ends_at_the_connection_timeout(scheme, monkeypatch):
    """paho 2.1 waits for the keep-alive time instead, here ten minutes, and so does stopping."""
    monkeypatch.setattr(connection, "_CONNECT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = Broker.parse(f"{scheme}://127.0.0.1:{silent.getsockname()[1]}")
        with gateway(AUTHORITY.enrol("stalled"), address, heartbeat_s=3600) as stalled:
            wait_until(lambda: "timed out" in stalled.problem)
