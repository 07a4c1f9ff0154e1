"""The protocol's server: it takes messages and the time, and returns messages and reports."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from nacl.utils import random

from coordinator.fleet.deliveries import Deliveries, PublishedReleases
from coordinator.fleet.planning import RoundPlanner
from coordinator.fleet.sessions import ChunkedTransfer, GatewaySession, LedgerProofs, Presence
from coordinator.fleet.upgrade_notice import FIRST_PROTOCOL, UpgradeNotice
from coordinator.training.round_result import Choose, GatewayCost, RoundResult
from edge_sdk.errors import FleetError
from edge_sdk.protocol.backoff import Backoff
from edge_sdk.protocol.envelope import (
    EVERYONE,
    VERSION,
    Envelope,
    Header,
    Kind,
    OtherVersionError,
    decrypt,
    seal,
    upgrade_advice,
)
from edge_sdk.protocol.heartbeat import TICKET_BYTES
from edge_sdk.protocol.messages import (
    LABELS,
    MAX_COHORT,
    STAGES,
    CaseAnswer,
    EntryOffer,
    Heartbeat,
    IncidentReport,
    Invitation,
    Need,
    Receipt,
    RoundDescription,
    SettingsPart,
    SyncState,
    Welcome,
)
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.secagg_group import Outgoing
from edge_sdk.protocol.secagg_server import SecAggServer
from edge_sdk.protocol.tasks import Task
from edge_sdk.trust.bundle_file import ReleaseId
from edge_sdk.trust.encoding import decode, encode
from edge_sdk.trust.identity import (
    COORDINATOR,
    Certificate,
    Identity,
    JoinConfirmation,
    Revocations,
)
from edge_sdk.trust.refusal import Refusals, RefusedError, require

_ANSWERS = {Kind.DECLINE, *(answer for _, answer in STAGES.values())}


class RegistryPort(PublishedReleases, Protocol):
    """The part of `Registry` that the server uses. A method that cannot store its change raises."""

    gateways: dict[str, Certificate]
    confirmations: dict[str, JoinConfirmation]
    partners: dict[str, Partners]
    last_release: ReleaseId
    last_enrolment: tuple[bytes, int]

    def enrol(self, certificates: Iterable[Certificate]) -> None: ...
    def revoke(self, revocations: Revocations) -> bool: ...
    def publish(self, bundle: bytes, to: Sequence[str] | None) -> None: ...
    def terms_after(self, position: int, size: int) -> EntryOffer | None: ...
    def settings_after(self, position: int, size: int) -> EntryOffer | None: ...
    def settings_part(self, position: int | None, offset: int | None) -> SettingsPart | None: ...


class ReviewPort(Protocol):
    """The part of `Cases` that the fleet uses. The server's caller files the reports."""

    def take_gateways_to_notify(self) -> set[str]: ...
    def answers_for(self, gateway: str, *, count: int) -> tuple[CaseAnswer, ...]: ...
    def file_report(
        self, gateway: str, report: IncidentReport
    ) -> tuple[Receipt | None, list[RefusedError]]: ...


class ReceivedReport(NamedTuple):
    """An authentic incident report. Store it, and then call `FleetServer.report_filed`."""

    gateway: str
    report: IncidentReport
    challenge: bytes


@dataclass
class _RunningRound:
    round: SecAggServer
    announcement: RoundDescription
    invited: Sequence[str]
    ledger_size: int
    transfer: ChunkedTransfer
    began: float
    remind: Backoff
    up: Counter[str] = field(default_factory=Counter)
    down: Counter[str] = field(default_factory=Counter)

    def sent(self, outgoing: list[Outgoing]) -> list[Outgoing]:
        for name, wire in outgoing:
            self.down[name] += len(wire)
        return outgoing


class FleetServer:
    """Runs one round at a time, tracks who is present, and brings each gateway its release.

    It touches no socket, clock or file. Send every `Outgoing` that its methods return.

    Args:
        answers: The review queue. Without one, reports are refused and gateways keep them.
    """

    def __init__(
        self,
        identity: Identity,
        ledger: LedgerProofs,
        registry: RegistryPort,
        answers: ReviewPort | None = None,
    ) -> None:
        self._identity, self._ledger, self._registry = identity, ledger, registry
        self._answers, self._trust = answers, registry.trust
        self.refused = Refusals("the coordinator")
        self._sessions: dict[str, GatewaySession] = {}
        self._running: _RunningRound | None = None
        self._deliveries = Deliveries(identity, ledger, registry)

    def connected(self, now: float) -> list[Outgoing]:
        """The link has come up, and anything sent before may be lost."""
        outgoing = [self._roll_call(EVERYONE)]
        if running := self._running:
            outgoing += running.sent(self._reminders(running) + running.round.requests())
        return outgoing

    def receive(self, wire: bytes, now: float) -> Sequence[Outgoing | ReceivedReport]:
        """Handle untrusted bytes. What is refused is counted in `refused`."""
        try:
            message = Envelope.parse(wire)
            session, kind = self._authenticate(message), message.header.kind
            if kind is Kind.HEARTBEAT:
                return self._on_heartbeat(message, session, now)
            if kind is Kind.NEED:
                return self._on_need(message, session)
            if kind is Kind.REPORT:
                return [self._on_report(message, session)]
            require(kind in _ANSWERS, f"a gateway cannot send {kind.name}")
            return self._on_answer(message, session, now)
        except RefusedError as error:
            self.refused.add(error)
            if isinstance(error, OtherVersionError):
                with suppress(RefusedError):
                    return self._on_other_version(Envelope.parse(wire, any_version=True), now)
            return []

    def report_filed(
        self, received: ReceivedReport, receipt: Receipt | None, refusals: Iterable[RefusedError]
    ) -> list[Outgoing]:
        """Count what was refused of a report, and send its receipt if it was stored."""
        for refusal in refusals:
            self.refused.add(refusal)
        if receipt is None or not (session := self._sessions.get(received.gateway)):
            return []
        return [session.seal_message(Kind.RECEIPT, 0, received.challenge, receipt, introduce=False)]

    def tick(self, now: float) -> list[Outgoing]:
        # A roll call prompts a heartbeat, so the gateway learns of its answers at once.
        answered = self._answers.take_gateways_to_notify() if self._answers else ()
        outgoing = [self._roll_call(name) for name in answered if name in self._sessions]
        if running := self._running:
            outgoing += running.sent(running.round.tick(now))
            if running.remind.due(now):
                outgoing += running.sent(self._reminders(running))
        return outgoing + self._deliveries.reminders(now)

    def start(
        self,
        number: int,
        task: Task,
        invited: Sequence[str],
        now: float,
        *,
        group_size: int,
        deadline_s: float,
        stage_deadline_s: float,
        choose: Choose | None = None,
    ) -> list[Outgoing]:
        """Announce a round under an unused number. Call `conclude` once it has `finished`."""
        if self._running:
            raise FleetError("a round is already running")
        if not 2 <= group_size <= MAX_COHORT:
            raise FleetError(f"a group has 2 to {MAX_COHORT} gateways, not {group_size}")
        if not 0 < min(deadline_s, stage_deadline_s) <= max(deadline_s, stage_deadline_s) <= 1e6:
            raise FleetError("a deadline must be above 0 and at most 1,000,000 seconds")
        head = self._ledger.head

        def invite(session: GatewaySession, chunks_follow: bool) -> Outgoing:
            catch_up = session.catch_up(self._ledger, head.size, self._trust)
            invitation = Invitation(announcement, catch_up, chunks_follow)
            return session.seal_message(Kind.INVITATION, number, b"", invitation)

        transfer = ChunkedTransfer(self._identity, number, encode(task), invite)
        announcement = RoundDescription(
            self._identity.epoch,
            number,
            transfer.blob,
            float(deadline_s + len(STAGES) * stage_deadline_s),
            head.note,
            self._trust.revocations.number,
        )
        # Sums of labels are compared from one poll to the next, so their groups must not vary.
        planner = self._planner(0 if task.kind == LABELS else number, group_size)
        invited = list(dict.fromkeys(invited))
        if choose:
            invited = planner.invite(invited, task.kind, choose)
        round_ = SecAggServer(
            self._identity,
            announcement,
            task,
            invited,
            now,
            arrange=planner.arrange,
            deadline_s=deadline_s,
            stage_deadline_s=stage_deadline_s,
        )
        remind = Backoff.within(now, deadline_s, recipients=len(invited))
        self._running = _RunningRound(
            round_, announcement, invited, head.size, transfer, now, remind
        )
        outgoing = []
        for name in invited:
            try:
                session, takes = self._session(name), planner.takes(name, task.kind)
                require(takes, f"declined: it takes no {task.kind} task for now")
                outgoing += transfer.send(session)
            except RefusedError as error:
                outgoing += round_.drop(name, str(error), now)
        return self._running.sent(outgoing)

    @property
    def finished(self) -> bool:
        return self._running is not None and self._running.round.finished

    def conclude(self, now: float) -> RoundResult:
        """The finished round's result. The caller records it in the ledger."""
        running, self._running = self._running, None
        assert running is not None
        round_, number = running.round, running.announcement.round
        costs = {
            name: GatewayCost(running.up[name], running.down[name], round_.stage_seconds(name))
            for name in running.invited
        }
        seconds = now - running.began
        return RoundResult(
            number, round_.sums, seconds, costs, round_.left_out, round_.timed_out, round_.partners
        )

    def publish(self, bundle: bytes, to: Sequence[str] | None, now: float) -> list[Outgoing]:
        """Record a release and send it to those present. The others get it when they appear."""
        self._registry.publish(bundle, to)
        sessions = self._sessions.values()
        outgoing = [out for each in sessions for out in self._deliveries.update(each, now)]
        self._deliveries.forget_unused()
        return outgoing

    def revoke(self, revocations: Revocations, now: float) -> list[Outgoing]:
        """Adopt a later list. Gateways get it with the next thing that they are sent."""
        outgoing = []
        if self._registry.revoke(revocations):
            for name, session in list(self._sessions.items()):
                if self._trust.is_revoked(session.certificate):
                    del self._sessions[name]
                    self._deliveries.stop(name)
                    if running := self._running:
                        outgoing += running.sent(
                            running.round.drop(name, f"{name} is revoked", now)
                        )
        return outgoing

    def presence(self, name: str, now: float) -> Presence:
        revoked = self._trust.is_revoked(self._registry.gateways[name])
        meant, session = self._registry.meant_for(name), self._sessions.get(name)
        upgrade = session.upgrade if session and not revoked else ""
        if not session or not (last := session.heartbeat):
            return Presence(meant, revoked, upgrade=upgrade)
        online, silent_s = session.is_online(now), now - session.heard_at
        return Presence(
            meant,
            revoked,
            online,
            silent_s,
            last.release,
            last.rejected,
            last.status,
            version=last.version,
            unconfirmed=last.unconfirmed,
            min_cohort=last.min_cohort,
            upgrade=upgrade,
        )

    def _planner(self, turn: int, group_size: int) -> RoundPlanner:
        heartbeats = {name: it.heartbeat for name, it in self._sessions.items() if it.heartbeat}
        revoked = {n for n, it in self._registry.gateways.items() if self._trust.is_revoked(it)}
        return RoundPlanner(turn, group_size, heartbeats, self._registry.partners, revoked)

    def _on_other_version(self, message: Envelope, now: float) -> list[Outgoing]:
        """Note which end is out of date. The roll call tells the gateway this end's version."""
        is_first = message.version == FIRST_PROTOCOL
        asks_for_notice = is_first and message.header.kind is Kind.NEED
        require(asks_for_notice or not message.body, "not an introduction")
        session = self._authenticate(message)
        require(not session.is_online(now), "a replay from before an upgrade", "stale")
        if asks_for_notice:
            session.sync_state = decode(decrypt(session.box, message.body), Need).sync_state
            return self._upgrade_notice.send(session)
        session.upgrade = upgrade_advice(gateway=message.version, coordinator=VERSION)
        notice = self._upgrade_notice.offer(session, now) if is_first else []
        return [self._roll_call(session.certificate.name), *notice]

    @cached_property
    def _upgrade_notice(self) -> UpgradeNotice:
        last, recorded = self._registry.last_release[1], self._registry.last_enrolment
        return UpgradeNotice(self._identity, self._deliveries, last, recorded)

    def _roll_call(self, name: str) -> Outgoing:
        me = self._identity
        call = Header(Kind.ROLL_CALL, me.epoch, 0, b"", me.name, name, 0, 1, me.certificate)
        return Outgoing(name, seal(me, call))

    def _session(self, name: str) -> GatewaySession:
        certificate = self._registry.gateways.get(name)
        if certificate is None:
            raise RefusedError("stranger", f"{name} is not enrolled")
        self._trust.check_not_revoked(certificate)
        if name not in self._sessions or self._sessions[name].certificate is not certificate:
            self._deliveries.stop(name)  # its offers were for another key
            self._sessions[name] = GatewaySession(self._identity, certificate)
        return self._sessions[name]

    def _authenticate(self, message: Envelope) -> GatewaySession:
        header = message.header
        require(header.recipient == COORDINATOR, "not for the coordinator", "misaddressed")
        introduces = header.kind is Kind.HEARTBEAT and not message.body
        if introduces and header.certificate:
            self._trust.check(header.certificate, "gateway")
            message.verify(header.certificate)
            self._registry.enrol([header.certificate])
            session = self._session(header.sender)
            require(session.certificate == header.certificate, "a key since replaced", "stale")
            return session
        session = self._session(header.sender)
        message.verify(session.certificate)
        require(header.epoch == self._identity.epoch, "a message from another epoch", "stale")
        # Peers check a relayed header field by field, and refuse a roster that has extra ones.
        plain = not header.certificate and (header.kind is Kind.MASKED or header.parts == 1)
        require(plain and header.part < header.parts, "a header with stray fields", "malformed")
        return session

    def _on_answer(self, message: Envelope, session: GatewaySession, now: float) -> list[Outgoing]:
        running, name = self._running, session.certificate.name
        if not running or message.header.number != running.announcement.round:
            raise RefusedError("stale", "an answer to a round that is over")
        running.up[name] += len(message.wire)
        if name in running.round.awaited:
            size = max(running.ledger_size, session.sync_state.ledger_size)
            session.sync_state = SyncState(running.announcement.revocations, size)
        return running.sent(running.round.receive(message, session.certificate, session.box, now))

    def _on_need(self, message: Envelope, session: GatewaySession) -> list[Outgoing]:
        need = decode(decrypt(session.box, message.body), Need)
        running, name, blob = self._running, session.certificate.name, message.header.group
        if running and name in running.round.awaited and blob == running.transfer.blob.sha256:
            session.sync_state = need.sync_state
            running.up[name] += len(message.wire)
            return running.sent(running.transfer.send(session, need.missing))
        if (transfer := self._deliveries.offered_to(name)) and blob == transfer.blob.sha256:
            session.sync_state = need.sync_state
            return transfer.send(session, need.missing)
        raise RefusedError("stale", "a request for a blob that is no longer on offer")

    def _on_report(self, message: Envelope, session: GatewaySession) -> ReceivedReport:
        ticket, challenge = message.header.group[:TICKET_BYTES], message.header.group[TICKET_BYTES:]
        require(ticket == session.ticket, "a report on a spent ticket", "stale")
        require(self._answers, "a report, with no review queue to put it in", "unsaved")
        report = decode(decrypt(session.box, message.body), IncidentReport)
        return ReceivedReport(session.certificate.name, report, challenge)

    def _on_heartbeat(
        self, message: Envelope, session: GatewaySession, now: float
    ) -> list[Outgoing]:
        ticket, outgoing, note, terms = message.header.group, [], "", None
        head, heard = self._ledger.head, bool(message.body) and ticket == session.ticket
        name, confirmation, settings, part = session.certificate.name, None, None, None
        if heard:
            heartbeat = decode(decrypt(session.box, message.body), Heartbeat)
            session.ticket, session.upgrade = random(TICKET_BYTES), ""
            session.heartbeat, session.heard_at, session.sync_state = (
                heartbeat,
                now,
                heartbeat.sync_state,
            )
            if heartbeat.revocations:
                outgoing += self.revoke(heartbeat.revocations, now)
                self._trust.check_not_revoked(session.certificate)
            if heartbeat.unconfirmed:
                confirmation = self._registry.confirmations.get(name)
            terms = self._registry.terms_after(heartbeat.terms_at, head.size)
            if heartbeat.settings_at is not None:
                settings = self._registry.settings_after(heartbeat.settings_at, head.size)
            part = self._registry.settings_part(heartbeat.settings_at, heartbeat.settings_from)
            note = head.note if terms or settings or heartbeat.ledger_root != head.root else ""
        elif message.body:
            self.refused["stale"] += 1  # a replay, or from before a restart; both get a reply
        size = head.size if note else session.sync_state.ledger_size
        catch_up = session.catch_up(self._ledger, size, self._trust)
        revocations = self._trust.revocations.number
        waiting = heard and self._answers and self._answers.answers_for(name, count=1)
        welcome = Welcome(
            *(session.ticket, heard, revocations, catch_up, note, bool(waiting)),
            terms=terms,
            confirmation=confirmation,
            settings=settings,
            settings_part=None if catch_up.revocations else part,  # both might not fit a message
        )
        outgoing.append(
            session.seal_message(Kind.WELCOME, 0, ticket, welcome, introduce=not message.body)
        )
        if heard:
            session.sync_state = SyncState(revocations, size)
            outgoing += self._deliveries.update(session, now)
        return outgoing

    def _reminders(self, running: _RunningRound) -> list[Outgoing]:
        return [running.transfer.remind(self._sessions[name]) for name in running.round.awaited]
