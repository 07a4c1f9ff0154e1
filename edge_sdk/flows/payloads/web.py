"""Finds the server's name in a TLS ClientHello or an HTTP request. It reads no URL."""

import re
import struct

from edge_sdk.flows.names import server_name

METHODS = (b"GET ", b"POST ", b"PUT ", b"HEAD ", b"DELETE ", b"PATCH ", b"OPTIONS ", b"CONNECT ")

_CLIENT_HELLO, _SERVER_NAME = 1, 0
_SESSION_ID_AT = 43
_MAX_EXTENSIONS = 64
_HOST = re.compile(rb"\nhost:([^\r\n]{1,300})\r?\n", re.IGNORECASE)
_BLANK_LINE = re.compile(rb"\n\r?\n")

_two_numbers = struct.Struct("!HH").unpack_from


def tls_name(payload: bytes) -> str:
    """The SNI (RFC 6066), if it is in the hello's first segment."""
    if payload[1] != 3 or payload[5] != _CLIENT_HELLO:
        return ""
    at = _SESSION_ID_AT + 1 + payload[_SESSION_ID_AT]
    at += 2 + (payload[at] << 8 | payload[at + 1])  # cipher suites
    at += 1 + payload[at] + 2  # compression methods, and the length of the extensions
    for _ in range(_MAX_EXTENSIONS):
        kind, length = _two_numbers(payload, at)
        if kind == _SERVER_NAME:
            size = payload[at + 7] << 8 | payload[at + 8]
            name = payload[at + 9 : at + 9 + size]
            return server_name(name.decode("ascii", "replace")) if len(name) == size else ""
        at += 4 + length
    return ""


def http_name(payload: bytes) -> str:
    body = _BLANK_LINE.search(payload)
    host = _HOST.search(payload, 0, body.end() if body else len(payload))
    return server_name(host[1].decode("ascii", "replace")) if host else ""
