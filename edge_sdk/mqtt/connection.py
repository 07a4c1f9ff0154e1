"""An MQTT 3.1.1 connection that reconnects by itself, and the fleet's topics."""

import logging
import random
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any, Literal

from paho.mqtt.client import Client, MQTTv311, WebsocketConnectionError
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode

from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.reconnection import Reconnection
from edge_sdk.service.event_loop import EventLoop, guarded

log = logging.getLogger(__name__)

MAX_PACKET_BYTES = 131_072
_DISCONNECT_BYTES = 4_000_000
_KEEPALIVE_S = (30, 600)  # the upper bound keeps a carrier's NAT mapping alive
_CONNECT_S = 5.0
_IN_FLIGHT = 200
# What a metered link is charged beyond the payloads, on the high side: the headers of a message
# or ping and of its answer; those of each further packet; a connection's handshakes.
MESSAGE_BYTES, _PACKET_SHARE, CONNECTION_BYTES = 350, 0.08, 6000
_ATTEMPT_BYTES = 400  # a name look-up, and a SYN with its repeats
_MAX_QUEUED = 30_000  # of the 65,535 message ids that MQTT has
_PROBE = b"probe"
_BAD_LOGIN = 134, 135  # paho reports MQTT 5's reason codes

Failure = Literal["unreachable", "certificate", "login", "closed", "other"]


def up_topic(fleet: str, gateway: str) -> str:
    return f"fedward/{fleet}/up/{gateway}"


def down_topic(fleet: str, gateway: str = "") -> str:
    """One gateway's topic, or with no name the topic that all gateways read."""
    return f"fedward/{fleet}/down/{gateway}" if gateway else f"fedward/{fleet}/all"


def keepalive_s(quiet_s: float) -> int:
    """Seconds between pings, for a client that has nothing to send for `quiet_s`."""
    return round(min(max(quiet_s, _KEEPALIVE_S[0]), _KEEPALIVE_S[1]))


def charge(payload: bytes) -> float:
    """What a message costs on a metered link."""
    return len(payload) * (1 + _PACKET_SHARE) + MESSAGE_BYTES


class Connection:
    """One client, which keeps reconnecting until it is closed. Use it on its loop's thread.

    It promises no delivery. What is sent while it is down is dropped, and `on_connect` tells the
    owner to send it again.

    Args:
        heartbeat_s: How often the owner sends something that is answered; 0 if it does not.
        probe_topic: A topic that this client both reads and may write. With it, a silence is
            tested by a message to itself, and costs a reconnection only if that is lost too.

    Attributes:
        connected: Subscribed, and not known to have lost the broker since.
        problem: Why the last attempt or connection failed; empty while connected.
        failure: The kind of that problem.
        bytes: Sent and received, with an estimate of headers, pings and handshakes.
    """

    def __init__(
        self,
        loop: EventLoop,
        broker: Broker,
        client_id: str,
        topics: Sequence[str],
        *,
        on_connect: Callable[[], None],
        on_message: Callable[[bytes], None],
        on_tick: Callable[[], None],
        heartbeat_s: float = 0,
        probe_topic: str = "",
    ) -> None:
        self._keepalive_s, self._probe_topic = keepalive_s(heartbeat_s / 2), probe_topic
        self._reconnection = Reconnection(heartbeat_s)
        self.failure: Failure = "other"
        self.bytes = 0.0
        self._loop, self._broker, self._client_id, self._topics = loop, broker, client_id, topics
        self._on_connect, self._on_message, self._on_tick = on_connect, on_message, on_tick
        self._tls = broker.tls()
        self._client: Client | None = None
        self._stream: Any = None
        self._events = 0
        self._refusal: tuple[str, Failure] | None = None
        self._arrived: list[bytes | None] = []  # None means that the subscription was granted
        self._unacknowledged: dict[int, tuple[str, bytes]] = {}
        self._in_flight: set[tuple[str, bytes]] = set()
        self._node = random.randrange(len(broker.addresses))  # spreads a fleet over a cluster
        self._next_attempt = self._next_keepalive_check = self._counted_at = 0.0
        self._unanswered_since, self._probed = inf, False
        self.connected, self.problem = False, ""

    @property
    def warning(self) -> str:
        """Unlike `problem`, this lasts through the moments in which the client is connected."""
        if not self._reconnection.is_contested:
            return ""
        return (
            "the broker keeps closing new connections: another machine probably uses the same keys,"
            " as happens with a cloned image or a copied invite"
        )

    def open(self) -> None:
        self._loop.tickers.append(self._tick)
        self._connect()

    def close(self) -> None:
        if self._tick in self._loop.tickers:
            self._loop.tickers.remove(self._tick)
        if self._client:
            self._client.disconnect()
        self._drop("closed", expected=True)

    def send(self, topic: str, payload: bytes) -> None:
        # On a slow link, a repeat of what is still queued would only make it slower.
        if not (self.connected and self._client) or (topic, payload) in self._in_flight:
            return
        self._unanswered_since = min(self._unanswered_since, time.monotonic())
        self.bytes += charge(payload)
        sent = self._client.publish(topic, payload, qos=1)
        if sent.rc == MQTTErrorCode.MQTT_ERR_SUCCESS:
            self._unacknowledged[sent.mid] = topic, payload
            self._in_flight.add((topic, payload))
        self._watch()

    def _connect(self) -> None:
        self._node = (self._node + 1) % len(self._broker.addresses)
        address = self._broker.addresses[self._node]
        client = Client(
            CallbackAPIVersion.VERSION2,
            self._client_id,
            protocol=MQTTv311,
            transport="websockets" if address.scheme in ("ws", "wss") else "tcp",
            reconnect_on_failure=False,
        )
        client.ws_set_options(address.path)
        client.connect_timeout = _CONNECT_S
        client.max_inflight_messages_set(_IN_FLIGHT)
        client.max_queued_messages_set(_MAX_QUEUED)
        if self._broker.username:
            client.username_pw_set(self._broker.username, self._broker.password)
        if address.is_tls:
            client.tls_set_context(self._tls)
        # The callbacks only record what happened: paho cannot write or handle errors in one.
        client.on_connect = self._on_connack
        client.on_subscribe = self._on_suback
        client.on_message = lambda _, __, message: self._arrived.append(bytes(message.payload))
        client.on_publish = self._on_puback
        client.on_socket_close = lambda *_: self._unwatch()
        self._client, self._refusal = client, None
        try:
            client.connect(address.host, address.port, self._keepalive_s)
        except (OSError, ValueError) as error:
            failure: Failure = "unreachable"
            if isinstance(error, ssl.SSLError | WebsocketConnectionError):
                failure = (
                    "certificate" if isinstance(error, ssl.SSLCertVerificationError) else "other"
                )
            self.bytes += _ATTEMPT_BYTES if failure == "unreachable" else CONNECTION_BYTES
            self._drop(getattr(error, "strerror", None) or str(error), failure)
            return
        self.bytes, self._counted_at = self.bytes + CONNECTION_BYTES, time.monotonic()
        self._next_attempt = time.monotonic() + 2 * _CONNECT_S
        self._stream = client.socket()
        if self._stream:
            _enable_tcp_option(self._stream, socket.TCP_NODELAY)
        self._watch()

    def _on_connack(self, client: Client, _: Any, __: Any, reason: Any, ___: Any) -> None:
        if reason.is_failure:
            self._refusal = f"refused: {reason}", "login" if reason.value in _BAD_LOGIN else "other"
        else:
            # In a cluster, nats-server keeps a QoS 1 subscription on one node of its choosing,
            # and goes on choosing a dead one for minutes.
            qos = 0 if len(self._broker.addresses) > 1 else 1
            client.subscribe([(topic, qos) for topic in self._topics])

    def _on_suback(self, _: Client, __: Any, ___: int, reasons: Any, ____: Any) -> None:
        if any(reason.is_failure for reason in reasons):
            self._refusal = "refused a subscription", "login"
        else:
            self._arrived.append(None)

    def _on_puback(self, _: Client, __: Any, message_id: int, *___: Any) -> None:
        if message := self._unacknowledged.pop(message_id, None):
            self._in_flight.discard(message)

    def _on_ready(self, events: int) -> None:
        if not (client := self._client):
            return
        if events & EVENT_READ:
            client.loop_read()
            # TLS may hold bytes that it has decrypted, of which the selector knows nothing.
            while (stream := client.socket()) and getattr(stream, "pending", bool)():
                client.loop_read()
        # paho would buffer a packet of up to 256 MB, and has no setting against that.
        if client._in_packet["remaining_length"] > _DISCONNECT_BYTES:
            self._arrived.append(bytes(MAX_PACKET_BYTES))  # a placeholder, so that it is counted
            self._refusal = "passed on a packet far above the limit", "other"
        if client.want_write():
            client.loop_write()
        arrived, self._arrived = self._arrived, []
        for payload in arrived:
            self._unanswered_since, self._probed = inf, False
            if payload is None:
                self.connected, self.problem = True, ""
                self._reconnection.connected(time.monotonic())
                guarded(self._on_connect)
                continue
            self.bytes += charge(payload)
            self._reconnection.answered()
            if not (self._probe_topic and payload == _PROBE):
                guarded(self._on_message, payload)
        self._watch()

    def _tick(self) -> None:
        now = time.monotonic()
        if not self.connected and now >= self._next_attempt:
            if self._client:
                self._drop("no answer")
            else:
                self._connect()
        elif self.connected and now - self._unanswered_since > self._reconnection.silence_s:
            self._on_silence(now)
        elif self._client and now >= self._next_keepalive_check:
            self._next_keepalive_check = now + 1
            self.bytes += MESSAGE_BYTES * (now - self._counted_at) / self._keepalive_s
            self._counted_at = now
            if self.connected:
                self._reconnection.still_connected(now)
            self._client.loop_misc()
            self._watch()
        self._on_tick()

    def _on_silence(self, now: float) -> None:
        """A broker can lose a subscription and keep the connection, as when a node fails."""
        if self._probe_topic and not self._probed:
            # The probe's own wait is short, because only the broker has to answer it.
            self._probed = True
            self._unanswered_since = now - 0.9 * self._reconnection.silence_s
            self.send(self._probe_topic, _PROBE)
        else:
            self._drop(f"no message from the broker for {self._reconnection.silence_s:,.0f} s")
            self._reconnection.unanswered()

    def _watch(self) -> None:
        """Bring the selector up to date with paho, after any call into it."""
        if not self._client:
            return
        if self._refusal or not self._client.socket():
            self._drop(*self._refusal or ("the connection was lost", "closed"))
            return
        events = EVENT_READ | (EVENT_WRITE if self._client.want_write() else 0)
        if events != self._events:
            change = self._loop.selector.modify if self._events else self._loop.selector.register
            change(self._stream, events, self._on_ready)
            self._events = events
        # A broker that leaves Nagle's algorithm on waits 40 ms for each delayed acknowledgement.
        # Linux clears this option by itself, so it is set again every time.
        if hasattr(socket, "TCP_QUICKACK"):
            _enable_tcp_option(self._stream, socket.TCP_QUICKACK)

    def _unwatch(self) -> None:
        if self._events:
            self._loop.selector.unregister(self._stream)
            self._events = 0

    def _drop(self, why: str, failure: Failure = "other", *, expected: bool = False) -> None:
        self._unwatch()
        if self._client:
            if stream := self._client.socket():
                stream.close()
            self._client.on_socket_close = None
        problem = f"{self._broker.addresses[self._node]}: {why}"
        if not expected and not self.problem:
            log.info("%s has no broker, and keeps trying: %s", self._client_id, problem)
        now, warned = time.monotonic(), self.warning
        if self.connected:
            wait_s = self._reconnection.lost(by_broker=failure == "closed")
        else:
            wait_s = self._reconnection.failed(reached_broker=failure != "unreachable")
        if self.warning and not warned:
            log.warning("%s: %s", self._client_id, self.warning)
        self._next_attempt = now + wait_s * random.uniform(0.5, 1)
        self._client, self.connected, self.problem, self.failure = None, False, problem, failure
        self._unacknowledged.clear()
        self._in_flight.clear()


def _enable_tcp_option(stream: Any, option: int) -> None:
    """paho's WebSocket stream keeps the real socket inside it."""
    with suppress(OSError):  # the connection has just closed, which the next read will show
        getattr(stream, "_socket", stream).setsockopt(socket.IPPROTO_TCP, option, 1)
