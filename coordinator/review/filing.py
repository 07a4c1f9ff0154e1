"""Files shared incidents: it validates each, finds its case, and prunes the oldest."""

import re
import socket
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import log10
from typing import NamedTuple

from msgspec import DecodeError, json

from coordinator.review.coverage import excess, extent_of
from coordinator.review.history import State, queue_answers, record, revise, settle
from coordinator.store.accounts import COORDINATOR
from edge_sdk.flows.limits import MAX_COUNT, MAX_SECONDS
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.scope import AnswerScope
from edge_sdk.incidents.triage import DAY_S
from edge_sdk.protocol.messages import SiteOutcome
from edge_sdk.text import MAX_TEXT, format_bytes, printable

KEPT_INCIDENTS, KEPT_PER_GATEWAY, KEPT_DAYS = 200_000, 10_000, 90
KEPT_CLOSED = 1_000_000
"""A closed case with no incidents is kept until this many later cases have opened."""
OPEN_S = 7 * DAY_S
"""An unanswered case accepts similar incidents until this long after the last one."""

_EXTENT = json.Decoder(AnswerScope)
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
    what = f"{incident.class_}{sources}{peers} on {flow.proto}"
    kind = f"{what} {port}"
    sent, received = (format_bytes(float(f"{n:.2g}")) for n in (flow.src_bytes, flow.dst_bytes))
    sizes = f"about {sent} sent and {received} received per flow"
    summary = f"{what if incident.ports == [0] else kind}, {sizes}"  # 0 stands for no port
    return SimilarityKey(kind, log10(100 + flow.src_bytes), log10(100 + flow.dst_bytes), summary)


@dataclass
class _Place:
    """An incident's place in the queue. These are columns of `shared`.

    Attributes:
        covered: The extent that the fleet's answer to it covers, if one is in force.
        waits: Whether it needs an analyst.
        changed: The case's revision when the incident joined it, or last gained something.
        site: The latest `SiteOutcome`, or "refused" if the gateway refused the fleet's answer.
    """

    case_id: int
    covered: bytes | None = None
    waits: bool = True
    changed: int = 0
    site: str = ""


def search_words(gateway: str, it: Incident) -> str:
    ends = it.host, *it.devices, *it.addresses, *it.sources, *it.peers, *it.names
    ports = (f"port {port}" for port in it.ports)
    words = dict.fromkeys((gateway, it.id, it.class_, *ends, *ports))
    return "\n".join(map(printable, words)).casefold()


def file_incident(database: sqlite3.Connection, filed: Filed, now: float) -> bool:
    """Returns whether its gateway has a new answer to fetch. A repeat changes nothing."""
    gateway, incident, execute = filed.gateway, filed.incident, database.execute
    key, extent = similarity_key(incident, filed.destination), extent_of(incident)
    progress = 2 * incident.flows + (incident.state == "closed")
    known = execute(
        "SELECT progress, serial, extent, case_id, covered, waits, changed, site"
        " FROM shared WHERE gateway = ? AND id = ?",
        (gateway, incident.id),
    ).fetchone()
    if known:
        earlier, serial, earlier_extent, *columns = known
        place = _Place(*columns)
        # An incident of silences or changes can gain a device without gaining a flow.
        gain = excess(_EXTENT.decode(earlier_extent), extent)
        shrank = excess(extent, _EXTENT.decode(earlier_extent))
        if progress < earlier or (progress == earlier and (shrank or not gain)):
            return False
        execute("DELETE FROM shared WHERE serial = ?", (serial,))
        if gain:
            place.changed = revise(database, place.case_id)
        place, answer = _follow(database, filed, key, place, now)
    else:
        place, answer = _place_for(database, filed, key, now)
    totals = progress, incident.action == "intrusion", incident.flows, incident.cost
    row = gateway, incident.id, now, *totals, filed.handle, json.encode(incident)
    more = json.encode(extent), search_words(gateway, incident), incident.first, incident.last
    serial = execute(
        "INSERT INTO shared (gateway, id, time, progress, intrusion, flows, cost, handle, incident,"
        " extent, words, began, ended, case_id, covered, waits, changed, site)"
        f" VALUES ({','.join('?' * 18)})",
        (*row, *more, *vars(place).values()),
    ).lastrowid
    execute(
        "UPDATE cases SET first = min(first, ?), last = max(last, ?), open_until ="
        " CASE WHEN answer IS NULL AND open_until THEN ? ELSE open_until END WHERE id = ?",
        (incident.first, incident.last, now + OPEN_S, place.case_id),
    )
    settle(database, place.case_id)
    if answer:
        queue_answers(database, "serial = ?", serial, answer, undone=not place.covered)
    return bool(answer)


def _follow(
    database: sqlite3.Connection, filed: Filed, key: SimilarityKey, place: _Place, now: float
) -> tuple[_Place, bytes | None]:
    """The place of an incident that has grown, and any answer to send to its gateway."""
    case, which = place.case_id, f"incident {filed.incident.id} at {filed.gateway}"
    query = "SELECT kind, answer, incidents, open_until FROM cases WHERE id = ?"
    kind, answer, others, open_until = database.execute(query, (case,)).fetchone()
    if place.site not in ("", "refused"):
        return place, None
    if place.covered:
        attack = json.decode(answer, type=Answer).verdict == "attack"
        gain = excess(_EXTENT.decode(place.covered), extent_of(filed.incident), attack=attack)
        if place.waits or not gain:
            return place, None
        place.waits, what = True, f"reopened it, because {which} gained {gain}"
        if attack:
            record(database, case, now, what)
            return place, None
        place.covered = None
        record(database, case, now, f"{what}, and withdrew the answer from that incident")
        return place, json.encode(Answer("benign", COORDINATOR))
    if answer or kind == key.kind or (others and not open_until):
        return place, None
    if not (others or _waiting_case(database, key, now)):
        database.execute(
            "UPDATE cases SET (class, summary, kind, sent, received) = (?,?,?,?,?) WHERE id = ?",
            (filed.incident.class_, printable(key.summary), *key[:3], case),
        )
        place.changed = revise(database, case)
        return place, None
    place, answer = _place_for(database, filed, key, now)
    what = f"moved {which}, which had changed, to another case"
    record(database, case, now, what, other=place.case_id)
    _tidy(database, case)
    return place, answer


def _place_for(
    database: sqlite3.Connection, filed: Filed, key: SimilarityKey, now: float
) -> tuple[_Place, bytes | None]:
    """An incident takes an earlier answer only if that covers its gateway, devices and peers."""
    incident, related, why = filed.incident, None, ""
    query = (
        "SELECT DISTINCT covered FROM shared WHERE case_id = ? AND gateway = ?"
        " AND covered NOT NULL AND site = ''"
    )
    for case, answer in _similar_cases(database, key, now, "answer NOT NULL").fetchall():
        attack = json.decode(answer, type=Answer).verdict == "attack"
        related, why = case, "this site"
        for (covered,) in database.execute(query, (case, filed.gateway)).fetchall():
            if not (why := excess(_EXTENT.decode(covered), extent_of(incident), attack=attack)):
                return _Place(case, covered, waits=False), answer
    if case := _waiting_case(database, key, now):
        return _Place(case, changed=revise(database, case)), None
    row = incident.class_, printable(key.summary), *key[:3], now // DAY_S, now + OPEN_S
    case = database.execute(
        "INSERT INTO cases (class, summary, kind, sent, received, day, open_until, first, last)"
        " VALUES (?,?,?,?,?,?,?,?,?)",
        (*row, incident.first, incident.last),
    ).lastrowid
    assert case
    because = f", because the answer to a similar case does not cover {why}" if related else ""
    record(database, case, now, f"opened it{because}", other=related)
    return _Place(case), None


def _waiting_case(database: sqlite3.Connection, key: SimilarityKey, now: float) -> int | None:
    nearest = _similar_cases(database, key, now, "answer IS NULL AND +answered = 0").fetchone()
    return nearest[0] if nearest else None


def _similar_cases(
    database: sqlite3.Connection, key: SimilarityKey, now: float, condition: str
) -> sqlite3.Cursor:
    """Their ids and answers, nearest first."""
    distance = "max(abs(sent - ?2), abs(received - ?3))"
    return database.execute(
        f"SELECT id, answer FROM cases WHERE kind = ?1 AND open_until > ?4 AND {condition}"
        f" AND {distance} <= ?5 ORDER BY {distance}",
        (*key[:3], now, NEAR),
    )


def file_outcome(database: sqlite3.Connection, gateway: str, it: SiteOutcome, now: float) -> None:
    """Note that a site's analyst answered an incident, or took that back."""
    query = "SELECT serial, case_id, site, waits FROM shared WHERE gateway = ? AND id = ?"
    if not (row := database.execute(query, (gateway, it.id)).fetchone()):
        return
    serial, case, earlier, waits = row
    was_answered = earlier not in ("", "refused")
    if it.outcome:
        waits = False
    elif was_answered:  # the site's answer had replaced any from the fleet
        waits = True
        database.execute("UPDATE shared SET covered = NULL WHERE serial = ?", (serial,))
    query = "UPDATE shared SET site = ?, waits = ? WHERE serial = ?"
    database.execute(query, (it.outcome, waits, serial))
    if (state := settle(database, case)) == State.WAITING:
        record(database, case, now, f"reopened it, because {gateway} undid its own answer")
    elif state:
        record(database, case, now, f"closed it, because {gateway} answered {it.outcome} itself")


def expire(database: sqlite3.Connection, last_serial: int, now: float) -> bool:
    """Delete the incidents up to this serial, unless the clock shows them as recent."""
    old = database.execute(
        "SELECT serial, case_id, gateway, id FROM shared"
        " WHERE serial <= ? AND time NOT BETWEEN ? AND ?",
        (last_serial, now - KEPT_DAYS * DAY_S, now),
    ).fetchall()
    _drop(database, old, now, f"after {KEPT_DAYS} days")
    return bool(old)


def prune(database: sqlite3.Connection, gateways: Iterable[str], now: float) -> None:
    """A gateway that floods the queue loses its own oldest incidents, and nobody else's."""
    execute, rows = database.execute, "SELECT serial, case_id, gateway, id FROM shared"
    for gateway in gateways:
        query = f"{rows} WHERE gateway = ? ORDER BY serial DESC LIMIT -1 OFFSET ?"
        old = execute(query, (gateway, KEPT_PER_GATEWAY)).fetchall()
        _drop(database, old, now, f"because {gateway} has shared too many")
    (count,) = execute("SELECT count(*) FROM shared").fetchone()
    old = execute(f"{rows} ORDER BY serial LIMIT ?", (max(count - KEPT_INCIDENTS, 0),)).fetchall()
    _drop(database, old, now, "because the queue is full")


def _drop(
    database: sqlite3.Connection, rows: list[tuple[int, int, str, str]], now: float, why: str
) -> None:
    for serial, case, *incident in rows:
        database.execute("DELETE FROM shared WHERE serial = ?", (serial,))
        database.execute("DELETE FROM verdicts WHERE gateway = ? AND id = ?", incident)
        if _tidy(database, case):
            record(database, case, now, f"deleted its last incident, {why}")
    if rows:
        old = "FROM cases WHERE +answered = 2 AND incidents = 0 AND id <= ?"
        (newest,) = database.execute("SELECT max(id) FROM cases").fetchone()
        for query in (
            f"DELETE FROM case_history WHERE case_id IN (SELECT id {old})",
            f"DELETE {old}",
        ):
            database.execute(query, (newest - KEPT_CLOSED,))


def _tidy(database: sqlite3.Connection, case: int) -> bool:
    """After an incident has left. An empty case loses its summary, which may name a device."""
    settle(database, case)
    query = "UPDATE cases SET summary = class, kind = NULL WHERE id = ? AND incidents = 0"
    return bool(database.execute(query, (case,)).rowcount)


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
            *((n, MAX_COUNT) for n in ((it.scope.flows, it.scope.bytes) if it.scope else ())),
            *((port, 65_535) for port in it.ports),
            *((len(str(text)), MAX_TEXT) for text in (it.class_, *(f.proto for f in flows))),
        )
        named = re.fullmatch("[0-9a-f]{12}", it.id)
        if named and flows and all(0 <= value <= most for value, most in ranges):
            return it
    return None
