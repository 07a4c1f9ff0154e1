"""A client for the local coordinator's API, with `FEDWARD_TOKEN` or else the shared token."""

import getpass
import json
import os
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import quote

from coordinator.settings import CoordinatorSettings, read_token
from edge_sdk.errors import FleetError, InputError


def ask(settings: CoordinatorSettings, method: str, path: str, body: bytes | None = None) -> Any:
    """Raises `FleetError` if the coordinator does not answer, and `InputError` if it refuses."""
    web = settings.web
    token = os.environ.get("FEDWARD_TOKEN", "").strip()
    if not (token or settings.token_file.exists()):
        raise FleetError(f"{settings.state}: no coordinator has run here")
    token = quote(token, safe="+/=") or read_token(settings.token_file)
    headers = {"Authorization": f"Bearer {token}", "Fedward-User": quote(_unix_user())}
    try:
        # Not urllib, which would send the token to a proxy or to a redirect's target.
        with closing(HTTPConnection(web.host, web.port, timeout=60)) as connection:
            connection.request(method, f"/api/{path}", body, headers)
            response = connection.getresponse()
            answer = json.load(response)
    except (OSError, HTTPException, ValueError) as error:
        raise FleetError(f"no coordinator answers at {web.url}: {error}") from None
    if response.status != 200:
        raise InputError(answer["error"])
    return answer


def _unix_user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"user {os.getuid()}"
