"""A loopback proxy for a broker, which can drop, duplicate, delay or throttle messages."""

import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from io import BufferedIOBase
from math import inf
from typing import NamedTuple

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from edge_sdk.errors import ProtocolError
from edge_sdk.protocol.envelope import Envelope, Header

_PUBLISH = 3


class RelayedMessage(NamedTuple):
    topic: str
    payload: bytes


DeliveryRule = Callable[[RelayedMessage, Header], Sequence[float]]
"""Seconds by which to delay each copy of a message. The link is blocked during the call."""


class Relay(socketserver.ThreadingTCPServer):
    """Serves for as long as its `with` block lasts.

    Attributes:
        bytes_a_s: The speed of each connection, each way.
        connections: How many connections have been accepted.
    """

    daemon_threads = True

    def __init__(self, broker_port: int, rule: DeliveryRule) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.broker_port, self.rule = self.server_address[1], broker_port, rule
        self.bytes_per_s, self.connections = inf, 0
        self._client = Client(CallbackAPIVersion.VERSION2)
        self._client.reconnect_delay_set(1, 1)
        self._client.connect_async("127.0.0.1", broker_port)
        self._client.loop_start()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
        self._client.disconnect()
        self._client.loop_stop()

    def inject(self, *messages: RelayedMessage) -> None:
        """Publish as another client of the broker."""
        for topic, payload in messages:
            self._client.publish(topic, payload, qos=1)


class _Connection(socketserver.StreamRequestHandler):
    server: Relay
    disable_nagle_algorithm = True

    def handle(self) -> None:
        relay = self.server
        relay.connections += 1
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.broker_port)) as out:
            out.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._forward_replies, args=[out], daemon=True).start()
            for head, body in _packets(self.rfile):
                time.sleep(len(body) / relay.bytes_per_s)
                out.sendall(
                    head + (self._apply_rule(head, body) if head[0] >> 4 == _PUBLISH else body)
                )
            out.shutdown(socket.SHUT_RDWR)

    def _apply_rule(self, head: bytes, body: bytes) -> bytes:
        end = 2 + int.from_bytes(body[:2], "big")
        message = RelayedMessage(body[2:end].decode(), body[end + 2 * bool(head[0] & 6) :])
        try:
            header = Envelope.parse(message.payload).header
        except ProtocolError:  # cut short by a kill
            return body
        delays = self.server.rule(message, header)
        for delay in filter(None, delays):
            threading.Timer(delay, self.server.inject, [message]).start()
        # A dropped message goes to an unused topic, so the broker still acknowledges it.
        return body if 0 in delays else body[:2] + b"x" + body[3:]

    def _forward_replies(self, broker: socket.socket) -> None:
        with suppress(OSError):
            while received := broker.recv(1 << 12):
                time.sleep(len(received) / self.server.bytes_per_s)
                self.request.sendall(received)
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)


def _packets(stream: BufferedIOBase) -> Iterator[tuple[bytes, bytes]]:
    """Each MQTT packet's fixed header, and the rest of it."""
    while head := stream.read(2):
        while head[-1] & 0x80 and (more := stream.read(1)):
            head += more
        yield head, stream.read(sum((byte & 0x7F) << 7 * n for n, byte in enumerate(head[1:])))
