"""A client for the local coordinator's API, which reads the token from its state folder."""

import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

from coordinator.settings import CoordinatorSettings, read_token
from edge_sdk.errors import FleetError, InputError


def ask(settings: CoordinatorSettings, method: str, path: str) -> Any:
    """Raises `FleetError` if the coordinator does not answer, and `InputError` if it refuses."""
    web = settings.web
    if not settings.token_file.exists():
        raise FleetError(f"{settings.state}: no coordinator has run here")
    headers = {"Authorization": f"Bearer {read_token(settings.token_file)}"}
    try:
        # Not urllib, which would send the token to a proxy or to a redirect's target.
        with closing(HTTPConnection(web.host, web.port, timeout=60)) as connection:
            connection.request(method, f"/api/{path}", headers=headers)
            response = connection.getresponse()
            answer = json.load(response)
    except (OSError, HTTPException, ValueError) as error:
        raise FleetError(f"no coordinator answers at {web.url}: {error}") from None
    if response.status != 200:
        raise InputError(answer["error"])
    return answer
