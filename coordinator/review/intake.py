"""A gateway's report on its way into the review queue. Nothing in it is taken on trust."""

import re
import socket
import sqlite3
from contextlib import suppress

from msgspec import DecodeError, json

from coordinator.review.cases import Cases, Filed
from edge_sdk.flows.limits import MAX_COUNT, MAX_SECONDS
from edge_sdk.incidents.events import Incident
from edge_sdk.protocol.messages import IncidentReport, Receipt
from edge_sdk.text import MAX_TEXT
from edge_sdk.trust.refusal import Refusals, RefusedError

_INCIDENT = json.Decoder(Incident)


def take_report(cases: Cases, gateway: str, report: IncidentReport, refused: Refusals) -> Receipt:
    """An unsound incident is counted and left out, so that it cannot hold up those behind it.

    Raises:
        RefusedError: The report could not be stored, and the gateway is to send it again.
    """
    sound = []
    for shared in report.incidents:
        if incident := _checked(shared.incident):
            sound.append(Filed(gateway, incident, shared.handle, shared.destination))
        else:
            refused.add(RefusedError("malformed", f"an unsound incident from {gateway}"))
    try:
        if report.acknowledged:
            cases.settled(gateway, report.acknowledged)
        if sound:
            cases.add(sound)
        return Receipt(cases.verdicts(gateway))
    except sqlite3.Error as error:
        raise RefusedError("unsaved", f"a report could not be stored: {error}") from error


def _checked(untrusted: bytes) -> Incident | None:
    """Only what every table, page and sink can take."""
    with suppress(DecodeError, ValueError, RecursionError, OSError):
        it = _INCIDENT.decode(untrusted)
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
