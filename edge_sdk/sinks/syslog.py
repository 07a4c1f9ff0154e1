"""Sends RFC 5424 messages over UDP, TCP (RFC 6587) or TLS (RFC 5425)."""

import fcntl
import re
import socket
import termios
import time
from contextlib import suppress

from edge_sdk.sinks.formats import LEVELS, Event, utc
from edge_sdk.sinks.settings import Sink

_FACILITY = 16  # local0
_TIMEOUT_S = 3
_UNACKNOWLEDGED_S = 10
_REFUSAL_S, _CERTIFICATE_REFUSAL_S = 0.05, 0.5
_MAX_DATAGRAM_BYTES = 65_507


def syslog_header(event: Event) -> bytes:
    priority = 8 * _FACILITY + LEVELS[event.about.severity].syslog
    host = re.sub(r"[^!-~]", "_", event.gateway)
    kind = event.about.__struct_config__.tag
    return f"<{priority}>1 {utc(event.time)}Z {host} fedward - {kind} - ".encode()


class SyslogTransport:
    """Syslog acknowledges nothing. Messages count as delivered once the server's TCP has
    acknowledged them, and the server has had time to refuse them."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._scheme = sink, sink.server[0]
        self._framing = sink.framing or {"tcp": "line", "tls": "length"}.get(self._scheme)
        self._socket: socket.socket | None = None
        self._round_trip_s = 0.0

    def send(self, messages: list[bytes]) -> list[str]:
        if self._socket:
            try:
                _expect_silence(self._socket, 0.001)
            except OSError:  # servers close idle connections
                self.close()
        server, refused = self._socket or self._connect(), []
        server.settimeout(_TIMEOUT_S)
        for message in messages:
            if self._framing == "line":
                server.sendall(message + b"\n")
            elif self._framing == "length":
                server.sendall(b"%d %b" % (len(message), message))
            elif len(message) <= _MAX_DATAGRAM_BYTES:
                server.send(message)
            else:
                refused.append("it is too long for UDP")
        deadline = time.monotonic() + _UNACKNOWLEDGED_S
        while any(fcntl.ioctl(server, termios.TIOCOUTQ, bytes(4))):
            if time.monotonic() > deadline:
                raise TimeoutError("the server does not acknowledge what it is sent")
            _expect_silence(server, 0.01)
        _expect_silence(server, _REFUSAL_S + self._round_trip_s)
        return refused

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _connect(self) -> socket.socket:
        _, host, port = self._sink.server
        if self._scheme == "udp":
            family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
            self._socket = socket.socket(family, kind)
            self._socket.connect(address)
            return self._socket
        context = self._sink.tls_context() if self._scheme == "tls" else None
        began = time.monotonic()
        self._socket = socket.create_connection((host, port), _TIMEOUT_S)
        if context:
            self._socket = context.wrap_socket(self._socket, server_hostname=host)
        self._round_trip_s = min(time.monotonic() - began, 1)  # or more, never less
        if context:
            # In TLS 1.3, the client's handshake ends before the server has checked its certificate.
            _expect_silence(self._socket, _CERTIFICATE_REFUSAL_S + 2 * self._round_trip_s)
        return self._socket


def _expect_silence(server: socket.socket, wait_s: float) -> None:
    """Raises `OSError` if the server closes the connection, or refuses it, within that time."""
    deadline = time.monotonic() + wait_s
    with suppress(TimeoutError):
        while wait_s > 0:
            server.settimeout(wait_s)
            if not server.recv(4096):
                raise ConnectionResetError("the server closed the connection")
            wait_s = deadline - time.monotonic()
