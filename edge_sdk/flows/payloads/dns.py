"""Parses DNS messages (RFC 1035). dpkt, a general library, takes ten times as long."""

import socket
import struct
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

from edge_sdk.flows.limits import MAX_OPEN_QUERIES
from edge_sdk.flows.names import spell_name

A, TXT, AAAA = 1, 16, 28
HEADER_BYTES = 12

_RESPONSE, _OPCODE, _RCODE = 0x8000, 0x7800, 0x000F
_POINTER, _LONGEST_LABEL = 0xC0, 63
_MAX_RECORDS, _MAX_LABELS = 64, 128

_header = struct.Struct("!2xHHHHH").unpack_from
_record = struct.Struct("!H6xH").unpack_from


Exchange = tuple[str, int, str, bytes, str]
"""The client's address and port, the resolver's address, the message's id and the name."""


class OpenQueries:
    """The latest queries. A client takes only the first answer to its own query, so any other
    must not name an address here either."""

    def __init__(self) -> None:
        self._recent, self._older = Counter[int](), Counter[int]()

    def add(self, query: Exchange) -> None:
        if len(self._recent) >= MAX_OPEN_QUERIES:
            self._recent, self._older = Counter(), self._recent
        self._recent[hash(query)] += 1

    def close(self, answer: Exchange) -> Literal["awaited", "repeated", "unasked"]:
        key = hash(answer)
        for queries in self._recent, self._older:
            if queries[key]:
                queries[key] -= 1
                return "awaited"
        return "repeated" if key in self._recent or key in self._older else "unasked"


def look_up(message: bytes) -> tuple[str, list[str] | None]:
    """The name that is asked for, and the answer's addresses, or None if it is a query.

    The addresses at the end of a chain of CNAMEs belong to the name that was asked for.
    """
    flags, questions, answers, _, _ = _header(message)
    if flags & _OPCODE or questions != 1:
        return "", None
    end = message.index(0, HEADER_BYTES, HEADER_BYTES + 255) + 1
    name = _question(message[HEADER_BYTES:end])
    if not flags & _RESPONSE:
        return name, None
    addresses = []
    if not flags & _RCODE:
        for _, kind, data in _records(message, end + 4, answers):
            if found := address(kind, data):
                addresses.append(found)
    return name, addresses


def response_records(message: bytes) -> Iterator[tuple[int, int, bytes]]:
    """For each record in every section of a response: where its name is, its type and its data."""
    flags, questions, *counts = _header(message)
    at = HEADER_BYTES
    for _ in range(min(questions, _MAX_RECORDS)):
        at = _past_name(message, at) + 4
    return _records(message, at, sum(counts) if flags & _RESPONSE else 0)


@lru_cache(1024)
def address(kind: int, data: bytes) -> str:
    if kind == A and len(data) == 4:
        return socket.inet_ntoa(data)
    return socket.inet_ntop(socket.AF_INET6, data) if kind == AAAA and len(data) == 16 else ""


def labels(message: bytes, at: int) -> list[bytes]:
    found: list[bytes] = []
    for _ in range(_MAX_LABELS):
        length = message[at]
        if not length:
            return found
        if length >= _POINTER:
            at = (length - _POINTER) << 8 | message[at + 1]
        elif length <= _LONGEST_LABEL:
            found.append(message[at + 1 : at + 1 + length])
            at += 1 + length
        else:
            break
    raise ValueError("not a name")


@lru_cache(1024)
def _question(encoded: bytes) -> str:
    # A dot inside a label must not pass for the boundary between two.
    name = b".".join(label.replace(b".", b"?") for label in labels(encoded, 0))
    return spell_name(name.decode("ascii", "replace"))


def _records(message: bytes, at: int, count: int) -> Iterator[tuple[int, int, bytes]]:
    """A message that is cut short gives the records before the cut."""
    for _ in range(min(count, _MAX_RECORDS)):
        try:
            fixed = at + 2 if message[at] >= _POINTER else _past_name(message, at)
            kind, length = _record(message, fixed)
        except (IndexError, struct.error):
            return
        name_at, at = at, fixed + 10 + length
        if at <= len(message):
            yield name_at, kind, message[fixed + 10 : at]


def _past_name(message: bytes, at: int) -> int:
    while 0 < message[at] < _POINTER:
        at += 1 + message[at]
    return at + (2 if message[at] else 1)
