"""The places that events are written to: a file, or a syslog server."""

import os
import re
import select
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, Protocol
from urllib.parse import urlsplit

from msgspec import Struct

from edge_sdk.sinks.formats import FORMATS, LEVELS, Event, utc

_PORTS = {"udp": 514, "tcp": 514, "tls": 6514}
_TIMEOUT_S = 3
_FACILITY = 16  # local0


class Sink(Struct, frozen=True, forbid_unknown_fields=True):
    """A sink in the settings.

    Attributes:
        file: A file of lines; or else
        syslog: `udp://`, `tcp://` or `tls://HOST[:PORT]`.
        format: By default EVE for a file, and CEF for syslog.
        ca_file: Certificates to trust for TLS, in place of the system's.
    """

    file: Path | None = None
    syslog: str = ""
    format: Literal["eve", "ocsf", "cef"] | None = None
    ca_file: Path | None = None

    def __post_init__(self) -> None:
        if bool(self.file) == bool(self.syslog):
            raise ValueError("a sink needs either `file` or `syslog`")
        if self.syslog and self.server[0] != "tls" and self.ca_file:
            raise ValueError(f"{self.syslog!r} has a ca_file but no TLS: write tls://")

    @property
    def server(self) -> tuple[str, str, int]:
        parts = urlsplit(self.syslog)
        if parts.scheme not in _PORTS or not parts.hostname:
            raise ValueError(f"{self.syslog!r} is not udp://, tcp:// or tls://HOST:PORT")
        return parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme]

    def __str__(self) -> str:
        return str(self.file or self.syslog) + (f" ({self.format})" if self.format else "")


class Outlet(Protocol):
    def write(self, events: Sequence[Event]) -> list[str]:
        """Deliver the events, or raise `OSError`. Returns a cause for each that can never be."""

    def close(self) -> None: ...


class FileOutlet:
    """Opens the file for each write, so logrotate may move it. Past `most_bytes` it moves the
    file to NAME.1 itself."""

    def __init__(self, path: Path, form: str, *, most_bytes: int) -> None:
        self._path, self._render, self._most_bytes = path, FORMATS[form], most_bytes

    def write(self, events: Sequence[Event]) -> list[str]:
        path = self._path
        if path.is_file() and path.stat().st_size > self._most_bytes:
            path.replace(path.with_name(path.name + ".1"))
        with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
            # A full disk or a power cut may have left half a line.
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")
            file.writelines(self._render(event) + b"\n" for event in events)
            file.flush()
            os.fsync(file.fileno())
        return []

    def close(self) -> None:
        """Nothing stays open."""


class SyslogOutlet:
    """RFC 5424, framed by length on a stream (RFC 6587 and 5425)."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._render = sink, FORMATS[sink.format or "cef"]
        self._socket: socket.socket | None = None

    def write(self, events: Sequence[Event]) -> list[str]:
        try:
            if self._is_disconnected():
                self.close()
            stream = self._socket = self._socket or self._connect()
            for message in map(self._message, events):
                framed = stream.type == socket.SOCK_STREAM
                stream.sendall(b"%d %b" % (len(message), message) if framed else message)
            # Syslog acknowledges nothing, but a refusal comes back quickly.
            if self._is_disconnected(wait_s=0.05):
                raise ConnectionResetError("the server refused or closed the connection")
        except OSError:
            self.close()
            raise
        return []

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _message(self, event: Event) -> bytes:
        priority = 8 * _FACILITY + LEVELS[event.about.severity].syslog
        host = re.sub(r"[^!-~]", "_", event.gateway)
        kind = event.about.__struct_config__.tag
        header = f"<{priority}>1 {utc(event.time)}Z {host} fedward - {kind} - "
        return header.encode() + self._render(event)

    def _is_disconnected(self, wait_s: float = 0) -> bool:
        if not self._socket:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLRDHUP)
        return bool(poll.poll(1000 * wait_s))

    def _connect(self) -> socket.socket:
        scheme, host, port = self._sink.server
        if scheme == "udp":
            family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
            self._socket = socket.socket(family, kind)
            self._socket.connect(address)
            return self._socket
        self._socket = socket.create_connection((host, port), _TIMEOUT_S)
        with suppress(AttributeError):  # Linux alone has it
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 10_000)
        if scheme == "tcp":
            return self._socket
        import ssl  # imported late to save a megabyte without TLS

        context = ssl.create_default_context(cafile=self._sink.ca_file)
        return context.wrap_socket(self._socket, server_hostname=host)


def open_outlet(sink: Sink, *, most_bytes: int) -> Outlet:
    if sink.file:
        return FileOutlet(sink.file, sink.format or "eve", most_bytes=most_bytes)
    return SyslogOutlet(sink)
