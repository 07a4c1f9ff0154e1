"""Files shared incidents: it validates each, finds its case, and prunes the oldest."""

import re
import socket
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from math import log10
from typing import NamedTuple

from msgspec import DecodeError, json

from edge_sdk.flows.limits import MAX_COUNT, MAX_SECONDS
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.triage import DAY_S
from edge_sdk.text import MAX_TEXT, format_bytes, printable

KEPT_INCIDENTS, KEPT_PER_GATEWAY, KEPT_DAYS = 200_000, 10_000, 90
OPEN_S = 7 * DAY_S
"""An unanswered case accepts similar incidents until this long after the last one."""


NEAR = log10(5)
"""Sizes count as similar within a factor of five of those that opened the case."""


class Filed(NamedTuple):
    """An incident as a gateway shared it.

    Attributes:
        handle: An opaque value that returns to the gateway with an answer.
        destination: Its peers, in words that are the same at every gateway.
    """

    gateway: str
    incident: Incident
    handle: bytes = b""
    destination: str = ""


class SimilarityKey(NamedTuple):
    """Similar incidents have the same `kind`, and `NEAR` sizes.

    Attributes:
        sent: With `received`, the logarithm of the bytes in its strongest flow.
    """

    kind: str
    sent: float
    received: float
    summary: str


def similarity_key(incident: Incident, destination: str) -> SimilarityKey:
    """`destination` is the gateway's description of the peers: see `Pseudonyms.destination`."""
    flow = incident.examples[0].flow
    if not incident.flows:  # one answer must not settle every device's silence or takeover
        return SimilarityKey(incident.title, 0, 0, incident.title)
    port = f"port {incident.ports[0]}" if len(incident.ports) == 1 else "several ports"
    sources = "" if incident.host else " from many sources"
    peers = f" to {destination}" if destination else ""
    kind = f"{incident.class_}{sources}{peers} on {flow.proto} {port}"
    sent, received = (format_bytes(float(f"{n:.2g}")) for n in (flow.src_bytes, flow.dst_bytes))
    sizes = f"about {sent} sent and {received} received per flow"
    return SimilarityKey(
        kind, log10(100 + flow.src_bytes), log10(100 + flow.dst_bytes), f"{kind}, {sizes}"
    )


def file_incident(database: sqlite3.Connection, filed: Filed, now: float) -> bool:
    """Returns whether its gateway has a new answer to fetch. A repeat changes nothing."""
    gateway, incident, execute = filed.gateway, filed.incident, database.execute
    key = similarity_key(incident, filed.destination)
    progress = 2 * incident.flows + (incident.state == "closed")
    known = execute(
        "SELECT serial, progress, case_id, kind, answer FROM shared JOIN cases"
        " ON cases.id = case_id WHERE gateway = ? AND shared.id = ?",
        (gateway, incident.id),
    ).fetchone()
    serial, earlier, old_case, kind, old_answer = known or (None, -1, None, None, None)
    if progress <= earlier:
        return False
    # A benign label lapses if the incident changes case; an attack label stays.
    if kind == key.kind or (
        old_answer and json.decode(old_answer, type=Answer).verdict == "attack"
    ):
        case, answer = old_case, old_answer
    else:
        case, answer = _case_for(database, incident, key, now)
    if known:
        execute("DELETE FROM shared WHERE serial = ?", (serial,))
    totals = progress, incident.action == "intrusion", incident.flows, incident.cost
    row = gateway, incident.id, case, now, *totals, filed.handle, json.encode(incident)
    serial = execute("INSERT INTO shared VALUES (NULL,?,?,?,?,?,?,?,?,?,?)", row).lastrowid
    execute(
        "UPDATE cases SET first = min(first, ?), last = max(last, ?),"
        " open_until = CASE WHEN answered THEN open_until ELSE ? END WHERE id = ?",
        (incident.first, incident.last, now + OPEN_S, case),
    )
    if known and case != old_case:
        execute("DELETE FROM cases WHERE id = ? AND incidents = 0", (old_case,))
    if answer == old_answer or not (latest := answer or old_answer):
        return False
    queue_answers(database, "serial", serial, latest, undone=not answer)
    return True


def queue_answers(
    database: sqlite3.Connection, column: str, value: object, answer: bytes, *, undone: bool
) -> None:
    """Each replaces any answer to the same incident that its gateway has not yet fetched."""
    database.execute(
        "REPLACE INTO verdicts SELECT gateway, id, randomblob(16), handle, ?, ? FROM shared"
        f" WHERE {column} = ?",
        (answer, undone, value),
    )


def end_of(day: date) -> float:
    return datetime.combine(min(day, date(9000, 1, 1)) + timedelta(1), time()).timestamp()


def prune(database: sqlite3.Connection, gateways: Iterable[str], now: float) -> None:
    """A gateway that floods the queue loses its own oldest incidents, and nobody else's."""
    execute, rows = database.execute, "SELECT serial, case_id, gateway, id FROM shared"
    _drop(database, execute(f"{rows} WHERE time < ?", (now - KEPT_DAYS * DAY_S,)).fetchall())
    for gateway in gateways:
        query = f"{rows} WHERE gateway = ? ORDER BY serial DESC LIMIT -1 OFFSET ?"
        _drop(database, execute(query, (gateway, KEPT_PER_GATEWAY)).fetchall())
    (count,) = execute("SELECT count(*) FROM shared").fetchone()
    excess = max(count - KEPT_INCIDENTS, 0)
    _drop(database, execute(f"{rows} ORDER BY serial LIMIT ?", (excess,)).fetchall())


def _drop(database: sqlite3.Connection, rows: list[tuple[int, int, str, str]]) -> None:
    for serial, case, *incident in rows:
        database.execute("DELETE FROM shared WHERE serial = ?", (serial,))
        database.execute("DELETE FROM cases WHERE id = ? AND incidents = 0", (case,))
        database.execute("DELETE FROM verdicts WHERE gateway = ? AND id = ?", incident)


def _case_for(
    database: sqlite3.Connection, incident: Incident, key: SimilarityKey, now: float
) -> tuple[int, bytes | None]:
    kind, sent, received, summary = key
    nearest = database.execute(
        "SELECT id, answer, max(abs(sent - ?), abs(received - ?)) AS distance FROM cases"
        " WHERE kind = ? AND open_until > ? AND distance <= ? ORDER BY distance LIMIT 1",
        (sent, received, kind, now, NEAR),
    ).fetchone()
    if nearest:
        return nearest[0], nearest[1]
    row = incident.class_, printable(summary), kind, sent, received, now // DAY_S
    opened = database.execute(
        "INSERT INTO cases (class, summary, kind, sent, received, day, first, last)"
        " VALUES (?,?,?,?,?,?,?,?)",
        (*row, incident.first, incident.last),
    )
    assert opened.lastrowid
    return opened.lastrowid, None


def validated_incident(untrusted: bytes) -> Incident | None:
    """The incident, or None unless every table, page and sink can handle its values."""
    with suppress(DecodeError, ValueError, RecursionError, OSError):
        it = json.decode(untrusted, type=Incident)
        flows = [example.flow for example in it.examples]
        for address in (end for flow in flows for end in (flow.src_ip, flow.dst_ip)):
            socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)
        ranges = (
            (it.p, 1),
            (it.cost, 1e12),
            (it.flows, MAX_COUNT >> 16),
            (it.first, MAX_SECONDS),
            (it.last, 2 * MAX_SECONDS),
            *((port, 65_535) for port in it.ports),
            *((len(str(text)), MAX_TEXT) for text in (it.class_, *(f.proto for f in flows))),
        )
        named = re.fullmatch("[0-9a-f]{12}", it.id)
        if named and flows and all(0 <= value <= most for value, most in ranges):
            return it
    return None
