"""Opens a sink, and writes events to it in its format."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from edge_sdk.sinks.formats import FORMATS, Event
from edge_sdk.sinks.settings import Sink
from edge_sdk.sinks.syslog import SyslogTransport, syslog_header


class Transport(Protocol):
    def send(self, messages: list[bytes]) -> list[str]:
        """As `Outlet.write`."""

    def close(self) -> None: ...


class Outlet:
    """Use it from one thread.

    Args:
        most_bytes: The size at which a file is moved to NAME.1.
    """

    def __init__(self, sink: Sink, *, most_bytes: int) -> None:
        self._sink = sink
        self._render = FORMATS[sink.format or ("cef" if sink.syslog else "eve")]
        self._transport: Transport
        if sink.file:
            self._transport = _FileTransport(sink.file, most_bytes)
        elif sink.syslog:
            self._transport = SyslogTransport(sink)
        else:
            from edge_sdk.sinks.https import HttpsTransport  # megabytes that few gateways need

            self._transport = HttpsTransport(sink)

    def write(self, events: Sequence[Event]) -> list[str]:
        """Deliver the events. Returns a cause for each one that the sink can never take.

        Raises:
            OSError: The sink is down. It may have taken some of the events.
        """
        messages, refused = [], []
        for event in events:
            try:
                header = syslog_header(event) if self._sink.syslog else b""
                messages.append(header + self._render(event))
            except Exception as error:  # one damaged event must not block all that follow it
                refused.append(f"it cannot be formatted: {error!r}")
        try:
            return refused + self._transport.send(messages)
        except UnicodeError:  # how the resolver reports an impossible host name
            raise OSError("its host name is not valid") from None
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._transport.close()


class _FileTransport:
    """Opens the file for each write, so logrotate may move it."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        self._path, self._most_bytes = path, most_bytes

    def send(self, messages: list[bytes]) -> list[str]:
        path, lines = self._path, bytearray()
        size = path.stat().st_size if path.is_file() else 0
        for message in messages:
            if (size or lines) and size + len(lines) + len(message) >= self._most_bytes:
                self._append(lines)
                if path.is_file():
                    path.replace(path.with_name(path.name + ".1"))
                size, lines = 0, bytearray()
            lines += message + b"\n"
        self._append(lines)
        return []

    def close(self) -> None:
        """Nothing stays open."""

    def _append(self, lines: bytearray) -> None:
        with open(
            self._path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o640)
        ) as file:
            # A full disk or a power cut may have left half a line.
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
