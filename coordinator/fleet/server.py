"""The coordinator's state machine: messages and the time go in, mail comes out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from nacl.utils import random

from coordinator.fleet.sessions import ChunkedTransfer, GatewaySession, Presence
from coordinator.review.cases import Cases
from coordinator.review.intake import take_report
from coordinator.store.ledger import Ledger, RoundEntry
from coordinator.store.registry import Registry
from coordinator.training.round_result import GatewayCost, RoundResult
from edge_sdk.errors import FleetError
from edge_sdk.protocol.backoff import Backoff
from edge_sdk.protocol.envelope import EVERYONE, Envelope, Header, Kind, decrypt, seal
from edge_sdk.protocol.heartbeat import TICKET_BYTES
from edge_sdk.protocol.messages import (
    MAX_GROUP,
    STAGES,
    Announcement,
    Heartbeat,
    IncidentReport,
    Invitation,
    Need,
    ReleaseOffer,
    SyncState,
    Welcome,
)
from edge_sdk.protocol.secagg_server import Outgoing, SecAggServer
from edge_sdk.protocol.tasks import Task
from edge_sdk.trust.bundle_file import ReleaseId
from edge_sdk.trust.encoding import decode, digest, encode
from edge_sdk.trust.identity import COORDINATOR, Identity, Revocations
from edge_sdk.trust.refusal import Refusals, RefusedError, require

_ANSWERS = {Kind.DECLINE, *(answer for _, answer in STAGES.values())}


@dataclass
class _Running:
    round: SecAggServer
    announcement: Announcement
    task: Task
    invited: Sequence[str]
    ledger_size: int
    shipment: ChunkedTransfer
    began: float
    remind: Backoff
    up: Counter[str] = field(default_factory=Counter)
    down: Counter[str] = field(default_factory=Counter)

    def sent(self, mail: list[Outgoing]) -> list[Outgoing]:
        for name, wire in mail:
            self.down[name] += len(wire)
        return mail


class FleetServer:
    """Runs one round at a time, tracks who is present, and brings each gateway its release.

    It touches no socket and reads no clock. Deliver all the mail that its methods return.

    Attributes:
        cases: Where shared incidents go. Until there is one, gateways keep them.
    """

    def __init__(self, identity: Identity, ledger: Ledger, registry: Registry) -> None:
        self._me, self._ledger, self._registry = identity, ledger, registry
        self._trust = registry.trust
        self.refused = Refusals("the coordinator")
        self.cases: Cases | None = None
        self._contacts: dict[str, GatewaySession] = {}
        self._running: _Running | None = None
        self._bundles: dict[ReleaseId, ChunkedTransfer] = {}
        self._deliveries: dict[str, tuple[ReleaseId, Backoff]] = {}

    def connected(self, now: float) -> list[Outgoing]:
        """The link has come up, and anything sent before may be lost."""
        mail = [self._roll_call(EVERYONE)]
        if running := self._running:
            mail += running.sent(self._reminders(running) + running.round.requests())
        return mail

    def receive(self, wire: bytes, now: float) -> list[Outgoing]:
        """Take any bytes at all. What is refused is counted in `refused`."""
        try:
            message, contact = self._authenticate(wire)
            kind = message.header.kind
            if kind is Kind.HEARTBEAT:
                return self._on_heartbeat(message, contact, now)
            if kind is Kind.NEED:
                return self._on_need(message, contact)
            if kind is Kind.REPORT:
                return self._on_report(message, contact)
            require(kind in _ANSWERS, f"a gateway cannot send {kind.name}")
            return self._on_answer(message, contact, now)
        except RefusedError as error:
            self.refused.add(error)
            return []

    def tick(self, now: float) -> list[Outgoing]:
        # Called to a heartbeat, a gateway hears of its verdicts without waiting for the next.
        called = self.cases.take_calls() if self.cases else ()
        mail = [self._roll_call(name) for name in called if name in self._contacts]
        if running := self._running:
            mail += running.sent(running.round.tick(now))
            if running.remind.due(now):
                mail += running.sent(self._reminders(running))
        for name, (release, remind) in list(self._deliveries.items()):
            if remind.due(now):
                if self._contacts[name].is_online(now):
                    mail.append(self._bundles[release].remind(self._contacts[name]))
                else:
                    del self._deliveries[name]  # its next heartbeat starts another
        return mail

    def start(
        self,
        task: Task,
        invited: Sequence[str],
        now: float,
        *,
        group_size: int,
        deadline_s: float,
        stage_deadline_s: float,
    ) -> list[Outgoing]:
        """Announce a round. Call `conclude` once it has `finished`."""
        if self._running:
            raise FleetError("a round is already running")
        if not 2 <= group_size <= MAX_GROUP:
            raise FleetError(f"a group has 2 to {MAX_GROUP} gateways, not {group_size}")
        if not 0 < min(deadline_s, stage_deadline_s) <= max(deadline_s, stage_deadline_s) <= 1e6:
            raise FleetError("a deadline must be above 0 and at most 1,000,000 seconds")
        number, head = self._registry.next_round(), self._ledger.head

        def invite(contact: GatewaySession, chunks_follow: bool) -> Outgoing:
            catch_up = contact.catch_up(self._ledger, head.size, self._trust)
            invitation = Invitation(announcement, catch_up, chunks_follow)
            return contact.letter(Kind.INVITATION, number, b"", invitation)

        shipment = ChunkedTransfer(self._me, number, encode(task), invite)
        announcement = Announcement(
            self._me.epoch,
            number,
            shipment.blob,
            float(deadline_s + len(STAGES) * stage_deadline_s),
            head.note,
            self._trust.revocations.number,
        )
        invited = list(dict.fromkeys(invited))
        round_ = SecAggServer(
            self._me,
            announcement,
            task,
            invited,
            now,
            group_size=group_size,
            deadline_s=deadline_s,
            stage_deadline_s=stage_deadline_s,
        )
        remind = Backoff.within(now, deadline_s, recipients=len(invited))
        self._running = _Running(
            round_, announcement, task, invited, head.size, shipment, now, remind
        )
        mail = []
        for name in invited:
            try:
                beat = (contact := self._contact(name)).heartbeat
                spared = beat and task.kind in beat.status.declines
                require(not spared, f"declined: it takes no {task.kind} task for now")
                mail += shipment.send(contact)
            except RefusedError as error:
                mail += round_.drop(name, str(error), now)
        return self._running.sent(mail)

    @property
    def finished(self) -> bool:
        return self._running is not None and self._running.round.finished

    def conclude(self, now: float) -> RoundResult:
        """Record the finished round in the ledger. If that fails, the round is lost."""
        running, self._running = self._running, None
        assert running is not None
        sums, number, task = running.round.sums, running.announcement.round, running.task
        summed = digest(*((each.counts.tobytes(), each.update.tobytes()) for each in sums)).hex()
        model, groups = sha256(task.model).hexdigest(), tuple(each.members for each in sums)
        self._ledger.append(RoundEntry(self._me.epoch, number, task.kind, model, groups, summed))
        costs = {
            name: GatewayCost(
                running.up[name], running.down[name], running.round.stage_seconds(name)
            )
            for name in running.invited
        }
        return RoundResult(number, sums, now - running.began, costs, running.round.left_out)

    def publish(self, bundle: bytes, to: Sequence[str] | None, now: float) -> list[Outgoing]:
        """Record a release and send it to those present. The others get it when they appear."""
        self._registry.publish(bundle, to)
        mail = [mail for each in self._contacts.values() for mail in self._deliver(each, now)]
        wanted = {release for release, _ in self._deliveries.values()}
        self._bundles = {release: self._bundles[release] for release in wanted}
        return mail

    def revoke(self, revocations: Revocations, now: float) -> list[Outgoing]:
        """Adopt a later list. Gateways get it with the next thing that they are sent."""
        mail = []
        if self._registry.revoke(revocations):
            for name, contact in list(self._contacts.items()):
                if self._trust.is_revoked(contact.certificate):
                    del self._contacts[name]
                    self._deliveries.pop(name, None)
                    if running := self._running:
                        mail += running.sent(running.round.drop(name, f"{name} is revoked", now))
        return mail

    def presence(self, name: str, now: float) -> Presence:
        certificate, contact = self._registry.gateways[name], self._contacts.get(name)
        meant, revoked = self._registry.meant_for(name), self._trust.is_revoked(certificate)
        if not contact or not (beat := contact.heartbeat):
            return Presence(meant, revoked)
        online, silent_s = contact.is_online(now), now - contact.heard_at
        return Presence(meant, revoked, online, silent_s, beat.release, beat.rejected, beat.status)

    def _roll_call(self, name: str) -> Outgoing:
        me = self._me
        call = Header(Kind.ROLL_CALL, me.epoch, 0, b"", me.name, name, 0, 1, me.certificate)
        return Outgoing(name, seal(me, call))

    def _contact(self, name: str) -> GatewaySession:
        certificate = self._registry.gateways.get(name)
        if certificate is None:
            raise RefusedError("stranger", f"{name} is not enrolled")
        self._trust.check_not_revoked(certificate)
        if name not in self._contacts or self._contacts[name].certificate is not certificate:
            self._contacts[name] = GatewaySession(self._me, certificate)
        return self._contacts[name]

    def _authenticate(self, wire: bytes) -> tuple[Envelope, GatewaySession]:
        message = Envelope.parse(wire)
        header = message.header
        require(header.recipient == COORDINATOR, "not for the coordinator", "misaddressed")
        introduces = header.kind is Kind.HEARTBEAT and not message.body
        if introduces and header.certificate:
            self._trust.check(header.certificate, "gateway")
            message.verify(header.certificate)
            self._registry.enrol([header.certificate])
            contact = self._contact(header.sender)
            require(contact.certificate == header.certificate, "a key since replaced", "stale")
            return message, contact
        contact = self._contact(header.sender)
        message.verify(contact.certificate)
        require(header.epoch == self._me.epoch, "a message from another epoch", "stale")
        # Peers check a relayed header field by field, and would blame the roster for any extra.
        plain = not header.certificate and (header.kind is Kind.MASKED or header.parts == 1)
        require(plain and header.part < header.parts, "a header with stray fields", "malformed")
        return message, contact

    def _on_answer(self, message: Envelope, contact: GatewaySession, now: float) -> list[Outgoing]:
        running, name = self._running, contact.certificate.name
        if not running or message.header.number != running.announcement.round:
            raise RefusedError("stale", "an answer to a round that is over")
        running.up[name] += len(message.wire)
        if name in running.round.awaited:
            size = max(running.ledger_size, contact.sync_state.ledger_size)
            contact.sync_state = SyncState(running.announcement.revocations, size)
        return running.sent(running.round.receive(message, contact.certificate, contact.box, now))

    def _on_need(self, message: Envelope, contact: GatewaySession) -> list[Outgoing]:
        need = decode(decrypt(contact.box, message.body), Need)
        running, name, blob = self._running, contact.certificate.name, message.header.group
        if running and name in running.round.awaited and blob == running.shipment.blob.sha256:
            contact.sync_state = need.sync_state
            running.up[name] += len(message.wire)
            return running.sent(running.shipment.send(contact, need.missing))
        if name in self._deliveries:
            shipment = self._bundles[self._deliveries[name][0]]
            if blob == shipment.blob.sha256:
                contact.sync_state = need.sync_state
                return shipment.send(contact, need.missing)
        raise RefusedError("stale", "a request for a blob that is no longer on offer")

    def _on_report(self, message: Envelope, contact: GatewaySession) -> list[Outgoing]:
        ticket, challenge = message.header.group[:TICKET_BYTES], message.header.group[TICKET_BYTES:]
        require(ticket == contact.ticket, "a report on a spent ticket", "stale")
        if not self.cases:
            raise RefusedError("unsaved", "a report, with no review queue to put it in")
        report = decode(decrypt(contact.box, message.body), IncidentReport)
        receipt = take_report(self.cases, contact.certificate.name, report, self.refused)
        return [contact.letter(Kind.RECEIPT, 0, challenge, receipt, introduce=False)]

    def _on_heartbeat(
        self, message: Envelope, contact: GatewaySession, now: float
    ) -> list[Outgoing]:
        ticket, mail, note, terms = message.header.group, [], "", None
        head, heard = self._ledger.head, bool(message.body) and ticket == contact.ticket
        if heard:
            beat = decode(decrypt(contact.box, message.body), Heartbeat)
            contact.ticket = random(TICKET_BYTES)
            contact.heartbeat, contact.heard_at, contact.sync_state = beat, now, beat.sync_state
            if beat.revocations:
                mail += self.revoke(beat.revocations, now)
                self._trust.check_not_revoked(contact.certificate)
            terms = self._registry.terms_after(beat.terms_at, head.size)
            note = head.note if terms or beat.ledger_root != head.root else ""
        elif message.body:
            self.refused["stale"] += 1  # a replay, or from before a restart; either way, answer
        size = head.size if note else contact.sync_state.ledger_size
        catch_up = contact.catch_up(self._ledger, size, self._trust)
        revocations = self._trust.revocations.number
        waiting = heard and self.cases and self.cases.verdicts(contact.certificate.name, count=1)
        welcome = Welcome(contact.ticket, heard, revocations, catch_up, note, bool(waiting), terms)
        mail.append(contact.letter(Kind.WELCOME, 0, ticket, welcome, introduce=not message.body))
        if heard:
            contact.sync_state = SyncState(revocations, size)
            mail += self._deliver(contact, now)
        return mail

    def _reminders(self, running: _Running) -> list[Outgoing]:
        return [running.shipment.remind(self._contacts[name]) for name in running.round.awaited]

    def _deliver(self, contact: GatewaySession, now: float) -> list[Outgoing]:
        """Start sending a gateway the release meant for it, or stop once it has that."""
        name, beat = contact.certificate.name, contact.heartbeat
        release = self._registry.meant_for(name)
        if (
            not beat
            or not contact.is_online(now)
            or beat.release >= release
            or beat.rejected == release
            or "release" in beat.status.declines
        ):
            self._deliveries.pop(name, None)
            return []
        if name in self._deliveries and self._deliveries[name][0] == release:
            return []
        if release not in self._bundles:
            self._bundles[release] = self._ship(release)
        self._deliveries[name] = release, Backoff(now, first_s=2, longest_s=beat.interval_s)
        return self._bundles[release].send(contact)

    def _ship(self, release: ReleaseId) -> ChunkedTransfer:
        stored = self._registry.release(release)
        entry, position = stored.entry, stored.position

        def offer(contact: GatewaySession, chunks_follow: bool) -> Outgoing:
            head = self._ledger.head
            body = ReleaseOffer(
                release,
                shipment.blob,
                entry,
                position,
                self._ledger.inclusion_proof(position, head.size),
                head.note,
                self._trust.revocations.number,
                contact.catch_up(self._ledger, head.size, self._trust),
                chunks_follow,
            )
            return contact.letter(Kind.RELEASE, release[1], b"", body)

        shipment = ChunkedTransfer(self._me, release[1], stored.bundle, offer)
        return shipment
