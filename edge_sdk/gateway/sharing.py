"""Sends incidents to the coordinator and applies its analysts' answers, if the site allows it."""

from concurrent.futures import Future
from typing import NamedTuple

from msgspec import DecodeError, json
from msgspec.structs import replace

from edge_sdk.errors import InputError, StoreError
from edge_sdk.gateway.audit_log import AuditLog, AuditReader
from edge_sdk.gateway.inventory_sharing import InventorySharer
from edge_sdk.gateway.pseudonyms import Pseudonyms
from edge_sdk.gateway.review_queue import ReviewQueue
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import LISTED, Incident
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.envelope import CHUNK_BYTES
from edge_sdk.protocol.messages import (
    MAX_ANSWERS,
    MAX_INCIDENT_BYTES,
    CaseAnswer,
    IncidentReport,
    InventoryUpdate,
    Receipt,
    SharedIncident,
    SiteOutcome,
)
from edge_sdk.service.key_files import Sharing
from edge_sdk.text import printable

_RETRY_S = 60.0
_OUTCOME_BYTES = 32


class _Sent(NamedTuple):
    receipt: Future[Receipt]
    end: int
    incidents: list[Incident]
    inventory: InventoryUpdate | None


class Sharer(AuditReader):
    """Reads the audit log as a sink does, so an outage loses nothing that the log still holds."""

    def __init__(
        self,
        level: Sharing,
        pseudonyms: Pseudonyms,
        participant: Participant,
        audit_log: AuditLog,
        review_queue: ReviewQueue,
        inventory: InventorySharer | None,
    ) -> None:
        super().__init__("share", "the fleet", "shared", audit_log)
        self._level, self._pseudonyms, self._participant = level, pseudonyms, participant
        self._review_queue, self._inventory = review_queue, inventory
        self._sent: _Sent | None = None
        self._applied: list[bytes] = []
        self._refused: list[bytes] = []
        self._outcomes: list[SiteOutcome] = []
        self._answers_waiting = False

    def fetch_answers(self) -> None:
        self._answers_waiting = True
        self.wake()

    def _catch_up(self) -> float | None:
        if sent := self._sent:
            if not sent.receipt.done():
                return None
            self._sent, self._applied, self._refused, self._outcomes = None, [], [], []
            self._move_to(sent.end)
            self._note_aliases(sent.incidents)
            if self._inventory and sent.inventory:
                self._inventory.confirm(sent.inventory, sent.receipt.result().inventory)
            for received in sent.receipt.result().answers:
                try:
                    self._apply(received)
                except StoreError as error:
                    # The coordinator keeps an answer until it is acknowledged.
                    self._health.count_loss("disk", f"the fleet's answers must wait: {error}")
                    self._answers_waiting = True
                    return _RETRY_S
                self._applied.append(received.token)
        if not self.stopping:
            self._send()
        elif self._inventory:
            self._inventory.save(final=True)
        return self._inventory.wait_s if self._inventory and not self._sent else None

    def _send(self) -> None:
        incidents: list[Incident] = []
        end = self._next
        answered: list[str] = []
        while not (incidents or answered) and end < self._audit_log.size:
            self._move_to(end)
            incidents, answered, end = self._page(end)
        update = None
        if self._inventory and not (incidents or answered):
            update = self._inventory.next_update()
        if not (incidents or answered or update or self._applied or self._answers_waiting):
            self._move_to(end)
            return
        self._answers_waiting = False
        shared = tuple(map(self._shared, incidents))
        outcomes = *self._outcomes, *self._site_answers(answered)
        report = IncidentReport(shared, tuple(self._applied), update, outcomes, (*self._refused,))
        self._sent = _Sent(self._participant.share(report), end, incidents, update)
        self._sent.receipt.add_done_callback(lambda _: self.wake())

    def _page(self, start: int) -> tuple[list[Incident], list[str], int]:
        """As many incidents and ids of answered ones as fit in one message, and the next index."""
        events, missed, end = self._audit_log.since(start)
        incidents, answered = [], []
        room = CHUNK_BYTES - _OUTCOME_BYTES * (len(events) + MAX_ANSWERS)
        for place, event in enumerate(events):
            if isinstance(incident := event.about, Incident):
                if (room := room - len(self._shared(incident).incident)) < 0:
                    end -= len(events) - place
                    break
                incidents.append(incident)
            elif isinstance(id_ := incident.incident, str):
                answered.append(id_)
        self._count_missed(missed)
        return incidents, answered, end

    def _site_answers(self, ids: list[str]) -> list[SiteOutcome]:
        """Only the verdict: the analyst's name and note stay at the site."""
        answers = {it.id: it.answer for it in self._review_queue.rulings} if ids else {}
        own = {id_: it.verdict for id_, it in answers.items() if not it.is_from_fleet}
        return [SiteOutcome(self._shared_id(id_), own.get(id_, "")) for id_ in dict.fromkeys(ids)]

    def _shared_id(self, id_: str) -> str:
        return id_ if self._level == "full" else self._pseudonyms.alias(id_)

    def _shared(self, incident: Incident) -> SharedIncident:
        pseudonyms = self._pseudonyms
        shared = incident if self._level == "full" else pseudonyms.pseudonymise(incident)
        if len(text := json.encode(shared)) > MAX_INCIDENT_BYTES:
            shared = replace(shared, devices=shared.devices[:LISTED], addresses=[], changes=[])
            shared = replace(shared, examples=shared.examples[:1], host=shared.host[:256])
            if len(text := json.encode(shared)) > MAX_INCIDENT_BYTES:
                text = json.encode(replace(shared, scope=None))  # it lists hundreds of devices
        handle, destination = pseudonyms.handle(incident.id), pseudonyms.destination(incident)
        return SharedIncident(text[:MAX_INCIDENT_BYTES], handle, destination)

    def _note_aliases(self, incidents: list[Incident]) -> None:
        """Record each alias, so that the site can find an incident that the fleet asks about."""
        for incident in incidents:
            if self._level == "pseudonymous" and incident.state == "opened":
                alias = self._pseudonyms.alias(incident.id)
                self._health.notify("shared", f"the fleet knows incident {incident.id} as {alias}")

    def _apply(self, received: CaseAnswer) -> None:
        """An answer given at the site takes precedence: the fleet changes only its own."""
        id_ = self._pseudonyms.id_of(received.handle)
        try:
            if not id_:
                raise InputError("its incident was not shared under these keys")
            answer = json.decode(received.answer, type=Answer).from_fleet()
            earlier = (case := self._review_queue.case(id_)).answer
            if earlier and not earlier.is_from_fleet:
                self._outcomes += self._site_answers([id_])
                return
            if received.undone:
                if earlier:
                    self._review_queue.undo(id_, answer.by)
            # An attack that goes on for weeks must not crowd out the site's other answers.
            elif answer != earlier and (
                earlier or not self._review_queue.confirms(case.incident, answer)
            ):
                self._review_queue.answer(id_, answer)
        except (DecodeError, UnicodeDecodeError, InputError) as error:
            message = printable(f"an answer from the fleet was refused: {error}")
            self._health.count_loss("answer refused", message)
            self._refused.append(received.token)
