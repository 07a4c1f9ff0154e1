"""The client of a gateway's control socket."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import DecodeError, Struct, field, json

from edge_sdk.errors import InputError
from edge_sdk.service.config import default_state, load_toml

SOCKET = "gateway.sock"
"""Its name in the state folder, unless the settings give it another place."""


class _SocketSettings(Struct):
    state: Path = field(default_factory=default_state)
    socket: Path | None = None


def find_socket(settings: Path) -> Path:
    """It reads no other key, since a gateway runs on when a mistake is made in its settings."""
    given = load_toml(settings, _SocketSettings)
    return given.socket or given.state / SOCKET


def ask(path: Path, command: str, **arguments: object) -> dict[str, Any]:
    """Send one request to a gateway. Raises `InputError` if it refuses or is not running."""
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.settimeout(60)
            server.connect(os.fspath(path))
            with suppress(ConnectionError):  # a refusal may already be waiting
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
