"""Posts each event to a collector or a webhook."""

import re
from http.client import HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from edge_sdk.errors import InputError
from edge_sdk.sinks.settings import Sink
from edge_sdk.storage import read_text

_TIMEOUT_S = 10
_MAX_REPLY_BYTES = 65_536
_BODY_REFUSED = 400, 413, 422


class HttpsTransport:
    """One event per request. Redirects are not followed, so the token goes to one server only."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        parts = urlsplit(sink.url)
        self._target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._connection: HTTPSConnection | None = None
        self._accepted: set[bytes] = set()  # so that a rate limit does not cause endless repeats

    def send(self, messages: list[bytes]) -> list[str]:
        headers, refused = self._headers(), []
        self._accepted &= set(messages)
        _, host, port = self._sink.server
        # A new connection for each call, since servers close idle ones.
        connection = self._connection = HTTPSConnection(
            host, port, timeout=_TIMEOUT_S, context=self._sink.tls_context()
        )
        for message in messages:
            if message in self._accepted:
                continue
            status = self._post(connection, message, headers)
            if status in _BODY_REFUSED:
                refused.append(f"the server answered {status}")
            elif 200 <= status < 300:
                self._accepted.add(message)
            else:
                raise OSError(f"the server answered {status}")
        # A server that takes no event at all is wrongly set up, and the events wait for it.
        if refused and not self._accepted:
            raise OSError(refused[0])
        self._accepted.clear()
        self.close()
        return refused

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _post(self, connection: HTTPSConnection, body: bytes, headers: dict[str, str]) -> int:
        try:
            connection.request("POST", self._target, body, headers)
            with connection.getresponse() as reply:
                if len(reply.read(_MAX_REPLY_BYTES)) == _MAX_REPLY_BYTES:
                    connection.close()
                return reply.status
        except HTTPException as error:
            raise OSError(f"the server's reply is not HTTP ({type(error).__name__})") from None

    def _headers(self) -> dict[str, str]:
        """The token is read each time, so a new one needs no reload."""
        sink = self._sink
        kind = "text/plain; charset=utf-8" if sink.format == "cef" else "application/json"
        headers = {"Content-Type": kind, "User-Agent": "fedward"}
        if sink.token_file:
            try:
                token = read_text(sink.token_file).strip()
            except InputError as error:
                raise OSError(str(error)) from None
            if not re.fullmatch(r"[!-~]+", token):
                raise OSError(f"{sink.token_file} must hold only the token, with no spaces")
            headers["Authorization"] = f"{sink.token_type or 'Bearer'} {token}"
        return headers
