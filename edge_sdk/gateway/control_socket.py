"""The Unix socket: JSON lines, for firmware in any language and for the command line."""

import os
import pwd
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import DecodeError, json

from edge_sdk.errors import FedwardError, InputError
from edge_sdk.flows import Flow, parse_flow
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Forwarder, Worker

MAX_LINE_BYTES = 65_536
MAX_CLIENTS = 16
_SEND_TIMEOUT = struct.pack("ll", 5, 0)

Serve = Callable[[dict[str, Any], str], object]
"""Answers a request from the named user, or raises a `FedwardError`."""


class ControlSocket:
    """Whoever may write to the socket, its owner and group, may do all that it offers."""

    def __init__(
        self, path: Path, submit: Callable[[Flow], bool], serve: Serve, health: Health
    ) -> None:
        self._path, self._submit, self._serve, self._health = path, submit, serve, health
        self._clients: dict[socket.socket, threading.Thread] = {}
        self._subscribers: dict[socket.socket, Forwarder[object]] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._porter = Worker("socket", self._admit, health)

    def __enter__(self) -> "ControlSocket":
        try:
            if self._path.is_socket() and not _answers(self._path):
                self._path.unlink()
            self._listener.bind(os.fspath(self._path))
            self._path.chmod(0o660)
        except OSError as error:
            self._listener.close()
            raise InputError(f"{self._path}: cannot listen: {error.strerror or error}") from None
        self._listener.listen()
        self._porter.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._porter.stopping = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._porter.__exit__()
        for client, thread in list(self._clients.items()):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RD)
            thread.join()
        self._listener.close()
        self._path.unlink(missing_ok=True)

    def broadcast(self, subject: object) -> None:
        for courier in list(self._subscribers.values()):
            courier.send(subject)

    def _admit(self) -> float:
        try:
            client, _ = self._listener.accept()
        except OSError:
            if self._porter.stopping:
                return 0
            raise
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        if len(self._clients) >= MAX_CLIENTS:
            with client:
                _send(client, _error(f"the gateway already has {MAX_CLIENTS} clients"))
            return 0
        thread = threading.Thread(target=self._attend, args=[client], name="fedward-client")
        self._clients[client], thread.daemon = thread, True
        thread.start()
        return 0

    def _attend(self, client: socket.socket) -> None:
        writing = threading.Lock()

        def send(message: object) -> None:
            with writing:
                _send(client, message)

        courier = Forwarder("socket's client", send, self._health)
        try:
            with courier, client.makefile("rb") as lines, suppress(OSError):
                while line := lines.readline(MAX_LINE_BYTES + 1):
                    if len(line) > MAX_LINE_BYTES:
                        send(_error(f"a line is longer than {MAX_LINE_BYTES:,} bytes"))
                        break
                    if line.strip():
                        self._obey(line, client, courier, send)
        finally:
            self._subscribers.pop(client, None)
            client.close()
            del self._clients[client]

    def _obey(
        self,
        line: bytes,
        client: socket.socket,
        courier: Forwarder[object],
        send: Callable[[object], None],
    ) -> None:
        try:
            self._submit(parse_flow(line))
            return
        except InputError as error:
            request = _as_request(line)
            if request is None:
                self._health.count_loss("input", f"the socket: {error}", 1)
                # A client that only writes must not be held up by replies that it never reads.
                if client in self._subscribers:
                    courier.send(_error(str(error)))
                return
        try:
            if request["command"] == "subscribe":
                send({"type": "subscribed"})
                self._subscribers[client] = courier
            else:
                send(self._serve(request, _user_of(client)))
        except FedwardError as error:
            send(_error(str(error)))


def _as_request(line: bytes) -> dict[str, Any] | None:
    with suppress(DecodeError, UnicodeDecodeError, RecursionError):
        if "command" in (request := json.decode(line, type=dict[str, Any])):
            return request
    return None


def _error(message: str) -> dict[str, str]:
    return {"type": "error", "message": message}


def _send(client: socket.socket, message: object) -> None:
    try:
        client.sendall(json.encode(message) + b"\n", socket.MSG_NOSIGNAL)
    except OSError:  # it has gone, or stopped reading, perhaps in the middle of a line
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)


def _user_of(client: socket.socket) -> str:
    """The kernel's word on who is at the other end."""
    _, uid, _ = struct.unpack("3I", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def _answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(os.fspath(path)) == 0


def ask(path: Path, command: str, **arguments: object) -> dict[str, Any]:
    """Put one request to a running gateway. Its refusal, or its absence, is an `InputError`."""
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.settimeout(60)
            server.connect(os.fspath(path))
            server.sendall(json.encode({"command": command, **arguments}) + b"\n")
            with server.makefile("rb") as lines:
                reply = json.decode(lines.readline(), type=dict[str, Any])
    except (FileNotFoundError, ConnectionError, DecodeError):
        raise InputError(f"{path}: no gateway is running here") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    if reply["type"] == "error":
        raise InputError(reply["message"])
    return reply
