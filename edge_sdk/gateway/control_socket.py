"""The control socket: JSON lines on a Unix socket, for firmware and the command line."""

import os
import pwd
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

from msgspec import DecodeError, Meta, Struct, ValidationError, convert, json

from edge_sdk.errors import FedwardError, InputError
from edge_sdk.gateway.review_queue import ReviewFilter
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.inventory import DeviceChange
from edge_sdk.incidents.scope import AnswerScope
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Forwarder, Worker
from edge_sdk.text import printable

MAX_LINE_BYTES = 65_536
MAX_CLIENTS = 16
# Further clients get one request each, so that idle clients cannot lock out `status` or `review`.
_MAX_BRIEF_CLIENTS, _BRIEF_S = 16, 2
_FULL = f"the gateway already has {MAX_CLIENTS} clients"
_SEND_TIMEOUT = struct.pack("ll", 5, 0)


class _ControlRequest(Struct, frozen=True, tag_field="command", forbid_unknown_fields=True):
    pass


class AskStatus(_ControlRequest, frozen=True, tag="status"):
    pass


class AskAudit(_ControlRequest, frozen=True, tag="verify"):
    pass


class AskCases(_ControlRequest, frozen=True, tag="list"):
    answered: bool = False
    most: Annotated[int, Meta(ge=1, le=1000)] = 20
    only: ReviewFilter = ReviewFilter()


class AskCase(_ControlRequest, frozen=True, tag="show"):
    id: str


class GiveAnswer(_ControlRequest, frozen=True, tag="answer"):
    id: str
    answer: Answer
    scope: AnswerScope | None = None


class Undo(_ControlRequest, frozen=True, tag="undo"):
    id: str
    by: Annotated[str, Meta(max_length=256)] = ""


class AskBaseline(_ControlRequest, frozen=True, tag="baseline"):
    pass


class ChangeDevice(_ControlRequest, frozen=True, tag="device"):
    change: DeviceChange
    device: Annotated[str, Meta(max_length=256)]


Request = AskStatus | AskAudit | AskBaseline | ChangeDevice | AskCases | AskCase | GiveAnswer | Undo


class ControlSocket:
    """Whoever may write to the socket, its owner and group, may use every command.

    Args:
        submit: Takes a line, or raises `InputError` if it is no flow or other record.
        serve: Answers a request from the named user, or raises a `FedwardError`.
        subscribers: A client that asks for events is in this set until it disconnects.
    """

    def __init__(
        self,
        path: Path,
        submit: Callable[[bytes], bool],
        serve: Callable[[Request, str], object],
        subscribers: set[Forwarder[object]],
        health: Health,
    ) -> None:
        self._path, self._submit, self._serve, self._health = path, submit, serve, health
        self._subscribers = subscribers
        self._clients: dict[socket.socket, threading.Thread] = {}
        self._places = threading.Semaphore(MAX_CLIENTS)
        self._acceptor = Worker("socket", self._accept, health)

    def start(self, stack: ExitStack) -> None:
        self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            if self._path.is_socket() and not _is_listening(self._path):
                self._path.unlink()
            self._listener.bind(os.fspath(self._path))
            self._path.chmod(0o660)
        except OSError as error:
            raise InputError(f"{self._path}: cannot listen: {error.strerror or error}") from None
        self._listener.listen()
        self._acceptor.__enter__()
        stack.callback(self._stop)

    def _stop(self) -> None:
        self._acceptor.stopping = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.__exit__()
        for client, thread in list(self._clients.items()):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RD)
            thread.join()
        self._path.unlink(missing_ok=True)

    def _accept(self) -> float:
        try:
            client, _ = self._listener.accept()
        except OSError:
            if self._acceptor.stopping:
                return 0
            raise
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        if len(self._clients) >= MAX_CLIENTS + _MAX_BRIEF_CLIENTS:
            with client:
                _send(client, _error(_FULL))
            return 0
        serve = self._serve_client if self._places.acquire(blocking=False) else self._serve_briefly
        thread = threading.Thread(target=serve, args=[client], name="fedward-client")
        self._clients[client], thread.daemon = thread, True
        thread.start()
        return 0

    def _serve_client(self, client: socket.socket) -> None:
        writing = threading.Lock()

        def send(message: object) -> None:
            with writing:
                _send(client, message)

        events = Forwarder("socket's client", send, self._health)
        try:
            with events, client.makefile("rb") as lines, suppress(OSError):
                while line := lines.readline(MAX_LINE_BYTES + 1):
                    if len(line) > MAX_LINE_BYTES:
                        send(_error(f"a line is longer than {MAX_LINE_BYTES:,} bytes"))
                        break
                    try:
                        request = self._read_line(line, events) if line.strip() else None
                    except InputError as error:
                        send(_error(str(error)))
                        continue
                    if not request:
                        continue
                    if request["command"] == "subscribe":
                        send({"type": "subscribed"})
                        self._subscribers.add(events)
                    else:
                        send(self._reply(request, client))
        finally:
            self._subscribers.discard(events)
            self._places.release()
            client.close()
            del self._clients[client]

    def _serve_briefly(self, client: socket.socket) -> None:
        try:
            with client, client.makefile("rb") as lines:
                client.settimeout(_BRIEF_S)
                request = None
                with suppress(OSError, InputError):
                    request = _request_in(lines.readline(MAX_LINE_BYTES))
                if request and request["command"] != "subscribe":
                    _send(client, self._reply(request, client))
                else:
                    _send(client, _error(_FULL))
                    self._health.count_loss("input", f"the socket refused a client: {_FULL}")
        finally:
            del self._clients[client]

    def _read_line(self, line: bytes, events: Forwarder[object]) -> dict[str, Any] | None:
        """Submit a flow, or return a request. A damaged request raises `InputError`."""
        try:
            self._submit(line)
        except InputError as error:
            if request := _request_in(line):
                return request
            self._health.count_loss("input", f"the socket: {error}", 1)
            # A client that only writes must not be held up by replies that it never reads.
            if events in self._subscribers:
                events.send(_error(str(error)))
        return None

    def _reply(self, untrusted: dict[str, Any], client: socket.socket) -> object:
        try:
            request: Request = convert(untrusted, Request)
        except ValidationError as error:
            return _error(f"not a request: {error}")
        try:
            return self._serve(request, _user_of(client))
        except FedwardError as error:
            return _error(str(error))
        except Exception as error:  # the client must get a reply, and its connection must survive
            self._health.count_loss("fault", message := f"a request failed: {error!r}")
            return _error(message)


def _request_in(line: bytes) -> dict[str, Any] | None:
    """Raises `InputError` for a line that names a command, but cannot be read."""
    try:
        request = json.decode(line, type=dict[str, Any])
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        if b'"command"' in line:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise InputError(f"not a request: {cause}") from None
        return None
    return request if "command" in request else None


def _error(message: str) -> dict[str, str]:
    return {"type": "error", "message": printable(message)}


def _send(client: socket.socket, message: object) -> None:
    try:
        client.sendall(json.encode(message) + b"\n", socket.MSG_NOSIGNAL)
    except OSError:
        # The client has disconnected or stopped reading, perhaps in the middle of a line.
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)


def _user_of(client: socket.socket) -> str:
    """The client's user name, from the kernel's credentials."""
    _, uid, _ = struct.unpack("3I", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(os.fspath(path)) == 0
