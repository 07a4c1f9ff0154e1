"""Sends incidents to the coordinator and applies its analysts' answers, if the site allows it."""

from concurrent.futures import Future
from typing import NamedTuple

from msgspec import DecodeError, json
from msgspec.structs import replace

from edge_sdk.errors import InputError, StoreError
from edge_sdk.gateway.audit_log import AuditLog, AuditReader
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.inventory_sharing import InventorySharer
from edge_sdk.gateway.pseudonyms import Pseudonyms
from edge_sdk.gateway.review_queue import ReviewQueue
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import LISTED, Incident
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.envelope import CHUNK_BYTES
from edge_sdk.protocol.messages import (
    MAX_INCIDENT_BYTES,
    CaseAnswer,
    IncidentReport,
    InventoryUpdate,
    Receipt,
    SharedIncident,
)
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import Sharing
from edge_sdk.text import printable

_RETRY_S = 60.0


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
        database: GatewayDatabase,
        health: Health,
        inventory: InventorySharer | None,
    ) -> None:
        super().__init__("share", "the fleet", "shared", audit_log, database, health)
        self._level, self._pseudonyms, self._participant = level, pseudonyms, participant
        self._review_queue, self._inventory = review_queue, inventory
        self._sent: _Sent | None = None
        self._applied: list[bytes] = []
        self._answers_waiting = False

    def fetch_answers(self) -> None:
        self._answers_waiting = True
        self.wake()

    def _catch_up(self) -> float | None:
        if sent := self._sent:
            if not sent.receipt.done():
                return None
            self._sent, self._applied = None, []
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
        while not incidents and end < self._audit_log.size:
            self._move_to(end)
            incidents, end = self._page(end)
        update = self._inventory.next_update() if self._inventory and not incidents else None
        if not (incidents or update or self._applied or self._answers_waiting):
            self._move_to(end)
            return
        self._answers_waiting = False
        report = IncidentReport(tuple(map(self._shared, incidents)), tuple(self._applied), update)
        self._sent = _Sent(self._participant.share(report), end, incidents, update)
        self._sent.receipt.add_done_callback(lambda _: self.wake())

    def _page(self, start: int) -> tuple[list[Incident], int]:
        """As many incidents as fit in one message, and the next index."""
        events, missed, end = self._audit_log.since(start)
        incidents, room = [], CHUNK_BYTES
        for place, event in enumerate(events):
            if isinstance(incident := event.about, Incident):
                if (room := room - len(self._shared(incident).incident)) < 0:
                    end -= len(events) - place
                    break
                incidents.append(incident)
        self._count_missed(missed)
        return incidents, end

    def _shared(self, incident: Incident) -> SharedIncident:
        pseudonyms = self._pseudonyms
        shared = incident if self._level == "full" else pseudonyms.pseudonymise(incident)
        shared = replace(shared, scope=None)  # it can list hundreds of devices
        if len(text := json.encode(shared)) > MAX_INCIDENT_BYTES:
            shared = replace(shared, devices=shared.devices[:LISTED], addresses=[], changes=[])
            text = json.encode(
                replace(shared, examples=shared.examples[:1], host=shared.host[:256])
            )
        handle, destination = pseudonyms.handle(incident.id), pseudonyms.destination(incident)
        return SharedIncident(text[:MAX_INCIDENT_BYTES], handle, destination)

    def _note_aliases(self, incidents: list[Incident]) -> None:
        """Record each alias, so that the site can find an incident that the fleet asks about."""
        for incident in incidents:
            if self._level == "pseudonymous" and incident.state == "opened":
                alias = self._pseudonyms.pseudonymise(incident).id
                self._health.notify("shared", f"the fleet knows incident {incident.id} as {alias}")

    def _apply(self, received: CaseAnswer) -> None:
        """An answer given at the site takes precedence: the fleet changes only its own."""
        try:
            if not (id_ := self._pseudonyms.id_of(received.handle)):
                raise InputError("its incident was not shared under these keys")
            answer = json.decode(received.answer, type=Answer).from_fleet()
            earlier = (case := self._review_queue.case(id_)).answer
            if earlier and not earlier.is_from_fleet:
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
