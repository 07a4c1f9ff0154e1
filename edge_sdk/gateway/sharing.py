"""Incidents up to the coordinator, and its analysts' answers back, where the site allows that."""

from concurrent.futures import Future
from typing import NamedTuple

from msgspec import DecodeError, json
from msgspec.structs import replace

from edge_sdk.errors import InputError
from edge_sdk.gateway.audit_log import AuditLog
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.pseudonyms import Pseudonyms
from edge_sdk.gateway.review_queue import ReviewQueue
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.envelope import CHUNK_BYTES
from edge_sdk.protocol.messages import (
    MAX_INCIDENT_BYTES,
    CaseAnswer,
    IncidentReport,
    Receipt,
    SharedIncident,
)
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import Sharing
from edge_sdk.service.workers import Worker
from edge_sdk.text import printable

THROUGH_THE_FLEET = " (through the fleet)"
"""Ends the name on each of the fleet's answers. No name given at the gateway can."""

_RETRY_S = 5.0


class _Sent(NamedTuple):
    receipt: Future[Receipt]
    end: int
    incidents: list[Incident]


class Sharer(Worker):
    """Reads the audit record as a sink does, so an outage loses nothing that the record keeps."""

    name = "the fleet"

    def __init__(
        self,
        level: Sharing,
        pseudonyms: Pseudonyms,
        participant: Participant,
        record: AuditLog,
        desk: ReviewQueue,
        store: GatewayDatabase,
        health: Health,
    ) -> None:
        super().__init__("share", self._exchange, health)
        self._level, self._pseudonyms, self._participant = level, pseudonyms, participant
        self._record, self._desk, self._store = record, desk, store
        self._next = min(store.value("shared", record.size), record.size)
        self._sent: _Sent | None = None
        self._settled: list[bytes] = []
        self._called = False

    @property
    def behind(self) -> int:
        return self._record.size - self._next

    def fetch_verdicts(self) -> None:
        self._called = True
        self.wake()

    def _exchange(self) -> float | None:
        if sent := self._sent:
            if not sent.receipt.done():
                return None
            self._sent, self._settled = None, []
            self._go_to(sent.end)
            self._note_aliases(sent.incidents)
            for verdict in sent.receipt.result().answers:
                self._apply(verdict)
                self._settled.append(verdict.token)
        # The coordinator forgets a settled verdict, so it must be on the disk first.
        if self._settled and not self._store.commit():
            return _RETRY_S
        if not self.stopping:
            self._send()
        return None

    def _send(self) -> None:
        incidents: list[Incident] = []
        end = self._next
        while not incidents and end < self._record.size:
            self._go_to(end)
            incidents, end = self._page(end)
        if not (incidents or self._settled or self._called):
            self._go_to(end)
            return
        self._called = False
        report = IncidentReport(tuple(map(self._shared, incidents)), tuple(self._settled))
        self._sent = _Sent(self._participant.share(report), end, incidents)
        self._sent.receipt.add_done_callback(lambda _: self.wake())

    def _page(self, start: int) -> tuple[list[Incident], int]:
        """As many as fit in a message, and where to go on."""
        events, gone, end = self._record.since(start)
        incidents, room = [], CHUNK_BYTES
        for place, event in enumerate(events):
            if isinstance(incident := event.about, Incident):
                if (room := room - len(self._shared(incident).incident)) < 0:
                    end -= len(events) - place
                    break
                incidents.append(incident)
        if gone:
            self._health.count_loss("spool full", "the fleet missed events while it was away", gone)
        return incidents, end

    def _shared(self, incident: Incident) -> SharedIncident:
        pseudonyms = self._pseudonyms
        told = incident if self._level == "full" else pseudonyms.disguise(incident)
        if len(text := json.encode(told)) > MAX_INCIDENT_BYTES:
            text = json.encode(replace(told, examples=told.examples[:1], host=told.host[:256]))
        handle, destination = pseudonyms.handle(incident.id), pseudonyms.destination(incident)
        return SharedIncident(text[:MAX_INCIDENT_BYTES], handle, destination)

    def _note_aliases(self, incidents: list[Incident]) -> None:
        """So that the site can find what the fleet's analyst is asking about."""
        for incident in incidents:
            if self._level == "pseudonymous" and incident.state == "opened":
                alias = self._pseudonyms.disguise(incident).id
                self._health.notify("shared", f"the fleet knows incident {incident.id} as {alias}")

    def _apply(self, verdict: CaseAnswer) -> None:
        """The site's own analyst has the last word: the fleet changes only its own answers."""
        try:
            if not (id_ := self._pseudonyms.id_of(verdict.handle)):
                raise InputError("it is to no incident that was shared under these keys")
            answer = json.decode(verdict.answer, type=Answer)
            answer = replace(answer, by=answer.by[:200] + THROUGH_THE_FLEET)
            standing = (case := self._desk.case(id_)).answer
            if standing and not standing.by.endswith(THROUGH_THE_FLEET):
                return
            if verdict.undone:
                if standing:
                    self._desk.undo(id_, answer.by)
            # An attack that goes on for weeks must not crowd out the site's other answers.
            elif answer != standing and (
                standing or not self._desk.confirms(case.incident, answer)
            ):
                self._desk.answer(id_, answer)
        except (DecodeError, UnicodeDecodeError, InputError) as error:
            said = printable(f"an answer from the fleet was not taken: {error}")
            self._health.count_loss("answer refused", said)

    def _go_to(self, place: int) -> None:
        self._next = place
        self._store.put("state", "shared", place)
